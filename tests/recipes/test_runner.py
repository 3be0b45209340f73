import json
import os
import signal
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hpkern.recipes.runner import Plan, load_run, open_run
from hpkern.recipes.runner.batches import training_batches
from hpkern.recipes.runner.machine import Machine
from tests.commands import python
from tests.recipes.toy import train as toy
from tests.recipes.toy.settings import Settings

pytestmark = pytest.mark.usefixtures("blank_plots")


class Killed(BaseException):
    pass


def stop_at(monkeypatch, call, stop):
    """Call `stop` in that training step of the run, counted from 1. Returns the steps taken."""
    steps, training_step = [], toy.Line.training_step

    def counted(task, batch):
        steps.append(task.step)
        if len(steps) == call:
            stop()
        return training_step(task, batch)

    monkeypatch.setattr(toy.Line, "training_step", counted)
    return steps


def kill():
    raise Killed


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    return out, toy.train(Settings(), out)


def test_the_folder_holds_the_run(finished):
    out, results = finished
    files = {str(path.relative_to(out)) for path in out.rglob("[!.]*") if path.is_file()}
    each = {f"{arm}/{name}" for arm in "ab" for name in ("model.pt", "metrics.json", "test.pt")}
    records = {f"{name}.json" for name in ("settings", "splits", "contents", "results")}
    assert files == {*records, "report.html", *each}
    assert json.loads((out / "settings.json").read_text())["format"] == 2
    saved = load_run(out, Settings)
    assert saved.settings == Settings() and saved.results(dict) == results


def test_validation_picks_the_saved_weights(finished):
    out, results = finished
    for arm, scores in results["arms"].items():
        best = min(scores["validation"], key=lambda each: each["error"])
        task = toy.Line(Settings()).eval()
        load_run(out, Settings).load_weights(task.network, arm)
        cases = task.validation_step(
            torch.utils.data.default_collate([toy.Points(10, 3)[i] for i in range(3)])
        )
        assert scores["best_step"] == best["step"]
        assert sum(case["error"] for case in cases) / 3 == pytest.approx(best["error"])
    assert any(scores["best_step"] < 12 for scores in results["arms"].values())


@pytest.mark.parametrize("call", [1, 5, 12, 13, 19])
def test_a_killed_run_resumes_to_the_same_results(call, finished, tmp_path, monkeypatch):
    steps = stop_at(monkeypatch, call, kill)
    with pytest.raises(Killed):
        toy.train(Settings(checkpoint_seconds=0), tmp_path)
    for checkpoint in tmp_path.rglob("*.ckpt"):
        assert torch.load(checkpoint, weights_only=True)["global_step"] == steps[-1]
    with pytest.raises(ValueError, match="not finished"):
        load_run(tmp_path, Settings)
    (tmp_path / ".draft-left").mkdir()
    assert toy.train(Settings(), tmp_path) == finished[1]
    assert len(steps) == 2 * 12 + 1 and not (tmp_path / ".draft-left").exists()


def test_a_run_killed_twice_in_one_training_resumes(finished, tmp_path, monkeypatch):
    for call in (4, 2):
        with monkeypatch.context() as patch, pytest.raises(Killed):
            stop_at(patch, call, kill)
            toy.train(Settings(checkpoint_seconds=0), tmp_path)
    assert toy.train(Settings(), tmp_path) == finished[1]


@pytest.mark.parametrize("save", [Path.touch, lambda path: torch.save({"other": 1}, path)])
def test_an_unusable_checkpoint_is_named_with_the_remedy(save, tmp_path):
    with open_run(Settings(), tmp_path, None) as run:
        run.write("a/last.ckpt", save)
    with pytest.raises(ValueError, match=r"last\.ckpt.*Delete it"):
        toy.train(Settings(), tmp_path)


def test_fp16_resumes_with_its_loss_scale(tmp_path, monkeypatch):
    settings = Settings(arms="a", precision="fp16", checkpoint_seconds=0, accelerator="cpu")
    whole = toy.train(settings, tmp_path / "whole")
    stop_at(monkeypatch, 8, kill)
    with pytest.raises(Killed):
        toy.train(settings, tmp_path / "resumed")
    assert torch.load(tmp_path / "resumed/a/last.ckpt")["MixedPrecision"]["scale"] < 2**16
    assert toy.train(settings, tmp_path / "resumed") == whole


ONE_TASK = {"SLURM_NTASKS": "1", "SLURM_JOB_ID": "1", "SLURM_PROCID": "0", "SLURM_LOCALID": "0"}
TWO_TASKS = ONE_TASK | {"SLURM_NODEID": "0", "SLURM_NTASKS": "2", "SLURM_NTASKS_PER_NODE": "2"}


@pytest.mark.parametrize(
    ("variables", "starts_the_others"),
    [
        (ONE_TASK, True),
        (ONE_TASK | {"SLURM_STEP_NUM_TASKS": "1"}, True),
        (TWO_TASKS, True),
        (TWO_TASKS | {"SLURM_STEP_NUM_TASKS": "2"}, False),
    ],
    ids=["one task", "srun of one task", "two tasks without srun", "srun of two tasks"],
)
def test_under_slurm_processes_are_started_unless_srun_has(
    variables, starts_the_others, monkeypatch
):
    monkeypatch.setattr(os, "environ", os.environ | variables)
    monkeypatch.setattr("lightning.Fabric.launch", lambda _: None)
    cluster = Machine(Settings(accelerator="cpu", devices=2))._fabric.strategy.cluster_environment
    assert cluster.creates_processes_externally != starts_the_others


def test_too_few_slurm_tasks_are_refused(monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ | TWO_TASKS | {"SLURM_STEP_NUM_TASKS": "2"})
    with pytest.raises(ValueError, match="needs 4 tasks, but srun started 2"):
        Machine(Settings(accelerator="cpu", devices=4))


def test_skipped_files_are_all_listed(tmp_path, capsys):
    skipped = [tmp_path / f"{number}.txt" for number in range(20)]
    with open_run(Settings(), tmp_path / "run", None, skipped=[*skipped, tmp_path / "run/own"]):
        listed = (tmp_path / "run/skipped.txt").read_text().splitlines()
    assert listed == list(map(str, skipped))
    assert "7.txt, and 12 more" in capsys.readouterr().err


@pytest.mark.parametrize("call", [7, 12])
def test_sigterm_saves_the_step_and_is_an_error(call, finished, tmp_path, monkeypatch):
    steps = stop_at(monkeypatch, call, lambda: os.kill(os.getpid(), signal.SIGTERM))
    with pytest.raises(InterruptedError, match="resumes"):
        toy.train(Settings(), tmp_path)
    assert toy.train(Settings(), tmp_path) == finished[1] and len(steps) == 2 * 12
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


@pytest.mark.slow
def test_sigterm_to_one_process_saves_the_step_and_stops_both(tmp_path):
    line = "-m tests.recipes.toy.stopped --accelerator cpu --devices 2 --out"
    done = python(*line.split(), tmp_path)
    assert done.returncode != 0 and "the same command resumes" in done.stderr
    assert torch.load(tmp_path / "a/last.ckpt", weights_only=True)["global_step"] == 7


def test_the_test_set_is_read_once(finished, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(toy, "sections", lambda *_: kill())
        toy.train(Settings(), tmp_path)
    monkeypatch.setattr(toy.Points, "__getitem__", lambda *_: kill())
    assert toy.train(Settings(), tmp_path) == finished[1]


def test_workers_change_nothing(finished, tmp_path):
    results = toy.train(Settings(arms="a", workers=1), tmp_path)
    assert results["arms"]["a"] == finished[1]["arms"]["a"]


def test_max_steps_caps_every_training(tmp_path):
    results = toy.train(Settings(max_steps=2, precision="bf16"), tmp_path)
    assert [scores["history"][-1]["step"] for scores in results["arms"].values()] == [2, 2]
    assert (tmp_path / "report.html").exists()


def test_divergence_is_an_error(tmp_path):
    with pytest.raises(FloatingPointError, match="a diverged"):
        toy.train(Settings(rate=1e30), tmp_path)


def test_weights_that_the_last_step_ruins_are_not_kept(tmp_path, monkeypatch):
    def ruin(task):
        task.network[0].weight.data.fill_(torch.nan)

    monkeypatch.setattr(toy.Line, "after_step", ruin)
    # As with Dice, which is finite whatever the network gives.
    monkeypatch.setattr(toy.Line, "validation_step", lambda *_: [{"error": 1.0}])
    with pytest.raises(FloatingPointError, match="a diverged"):
        toy.train(Settings(steps=1), tmp_path)


def test_a_run_that_saved_nothing_starts_again_with_other_settings(tmp_path, monkeypatch):
    stop_at(monkeypatch, 1, kill)
    with pytest.raises(Killed):
        toy.train(Settings(), tmp_path, ["x"])
    toy.train(Settings(arms="a", steps=2), tmp_path, ["y"])
    assert load_run(tmp_path, Settings).settings.steps == 2
    assert json.loads((tmp_path / "splits.json").read_text()) == ["y"]


def test_a_machine_that_is_not_there_is_refused(tmp_path, monkeypatch):
    monkeypatch.delenv("MASTER_ADDR", raising=False)
    monkeypatch.setattr("lightning.Fabric.launch", lambda _: kill())
    with pytest.raises(ValueError, match=r"--nodes is 2.*torchrun"):
        toy.train(Settings(accelerator="cpu", nodes=2), tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with pytest.raises(ValueError, match="4 devices, but PyTorch finds 2"):
        toy.train(Settings(devices=4), tmp_path)


def test_the_run_is_finished_before_it_prints(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "hpkern.recipes.reporting.page.show", lambda _: kill()
    )  # as a closed pipe does
    with pytest.raises(Killed):
        toy.train(Settings(arms="a", steps=1), tmp_path)
    assert load_run(tmp_path, Settings).results(dict) and (tmp_path / "report.html").exists()


def test_nothing_is_overwritten(finished, tmp_path):
    with pytest.raises(FileExistsError, match="finished run"):
        toy.train(Settings(), finished[0])
    (tmp_path / "notes.txt").touch()
    with pytest.raises(FileExistsError, match="not a run"):
        toy.train(Settings(), tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]
    out = tmp_path / "run"
    with open_run(Settings(), out, ["x"]) as run:
        with pytest.raises(OSError, match="another command"):
            toy.train(Settings(steps=3), out, ["x"])
        run.cached("work", lambda: 1)
    with pytest.raises(ValueError, match="steps was 12 and is now 3"):
        toy.train(Settings(steps=3), out, ["x"])
    with pytest.raises(ValueError, match="data have changed"):
        toy.train(Settings(), out, ["y"])


def test_a_later_format_is_refused(tmp_path):
    (tmp_path / "settings.json").write_text('{"format": 3, "recipe": "toy", "settings": {}}')
    with pytest.raises(ValueError, match=r"format 3.*upgrade"):
        load_run(tmp_path, Settings)


@pytest.mark.parametrize(
    ("launcher", "flags", "variables"),
    [
        ("-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2", "", {}),
        pytest.param("", "--devices 2", {}, marks=pytest.mark.slow),
        pytest.param("", "--devices 2", ONE_TASK, marks=pytest.mark.slow),
    ],
    ids=["torchrun", "lightning", "slurm"],
)
def test_two_processes_give_the_same_results(launcher, flags, variables, tmp_path):
    alone = toy.train(Settings(dropout=False), tmp_path / "one")
    line = f"{launcher} -m tests.recipes.toy.train --accelerator cpu --no-dropout {flags} --out"
    done = python(*line.split(), tmp_path / "two", **variables)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Report:") == 1
    shared = load_run(tmp_path / "two", Settings).results(dict)
    assert [case["id"] for case in shared["arms"]["a"]["test"]] == [13, 14, 15, 16, 17]
    torch.testing.assert_close(shared["arms"], alone["arms"], rtol=1e-4, atol=1e-5)


@given(st.integers(1, 9), st.integers(1, 3), st.integers(1, 3), st.integers(0, 9))
def test_processes_share_whole_epochs_from_any_step(count, share, processes, start):
    plan = Plan(range(count), steps=9, batch_size=share * processes)
    whole = torch.stack(list(training_batches(plan, 0, 0, 1, 0)))
    epochs = whole.flatten()[: whole.numel() // count * count].view(-1, count)
    assert (epochs.sort().values == torch.arange(count)).all()
    for rank in range(processes):
        batches = training_batches(plan, start, rank, processes, 0)
        assert [each.tolist() for each in batches] == whole[start:, rank::processes].tolist()
