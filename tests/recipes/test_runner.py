import json
import os
import signal

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hpkern.recipes.runner import Plan, load_run, open_run
from hpkern.recipes.runner.batches import Batches
from tests.commands import python
from tests.recipes.toy import train as toy
from tests.recipes.toy.settings import Settings


class Killed(BaseException):
    pass


def stop_at(monkeypatch, call, stop):
    """Call `stop` in that training step of the run, counted from 1. Returns the steps taken."""
    steps, training_step = [], toy.Line.training_step

    def counted(task, batch):
        steps.append(task.global_step)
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
    assert json.loads((out / "settings.json").read_text())["format"] == 1
    saved = load_run(out, Settings)
    assert saved.settings == Settings() and saved.results == results


def test_validation_picks_the_saved_weights(finished):
    out, results = finished
    for arm, scores in results.items():
        best = min(scores["validation"], key=lambda each: each["error"])
        task = toy.Line(Settings()).eval()
        task.network.load_state_dict(load_run(out, Settings).weights(arm))
        cases = task.validation_cases(
            torch.utils.data.default_collate([toy.Points(10, 3)[i] for i in range(3)])
        )
        assert scores["best_step"] == best["step"]
        assert sum(case["error"] for case in cases) / 3 == pytest.approx(best["error"])
    assert any(scores["best_step"] < 12 for scores in results.values())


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


def test_a_damaged_checkpoint_is_named(tmp_path):
    with open_run(Settings(), tmp_path, None) as run:
        run.write("a/last.ckpt", lambda path: path.touch())
    with pytest.raises(ValueError, match=r"cannot read .*last\.ckpt"):
        toy.train(Settings(), tmp_path)


def test_another_slurm_job_s_checkpoint_is_left_alone(finished, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "hpc_ckpt_1.ckpt").write_text("from a requeued job")
    for name in ("NTASKS", "JOB_ID"):
        monkeypatch.setenv(f"SLURM_{name}", "1")
    assert toy.train(Settings(arms="a"), tmp_path / "run")["a"] == finished[1]["a"]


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
    assert toy.train(Settings(arms="a", workers=1), tmp_path)["a"] == finished[1]["a"]


def test_max_steps_caps_every_training(tmp_path):
    results = toy.train(Settings(max_steps=2, precision="bf16"), tmp_path)
    assert [scores["history"][-1]["step"] for scores in results.values()] == [2, 2]
    assert (tmp_path / "report.html").exists()


def test_divergence_is_an_error(tmp_path):
    with pytest.raises(FloatingPointError, match="a diverged"):
        toy.train(Settings(rate=1e30), tmp_path)


def test_weights_that_the_last_step_ruins_are_not_kept(tmp_path, monkeypatch):
    def ruin(task, optimizer):
        task.network[0].weight.grad.fill_(torch.nan)

    monkeypatch.setattr(toy.Line, "on_before_optimizer_step", ruin)
    # As with Dice, which is finite whatever the network gives.
    monkeypatch.setattr(toy.Line, "validation_cases", lambda *_: [{"error": 1.0}])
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
    assert load_run(tmp_path, Settings).results and (tmp_path / "report.html").exists()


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
        run.once("work", lambda: 1)
    with pytest.raises(ValueError, match="steps was 12 and is now 3"):
        toy.train(Settings(steps=3), out, ["x"])
    with pytest.raises(ValueError, match="data have changed"):
        toy.train(Settings(), out, ["y"])


def test_a_later_format_is_refused(tmp_path):
    (tmp_path / "settings.json").write_text('{"format": 2, "recipe": "toy", "settings": {}}')
    with pytest.raises(ValueError, match=r"format 2.*upgrade"):
        load_run(tmp_path, Settings)


@pytest.mark.parametrize(
    ("launcher", "flags"),
    [
        ("-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2", ""),
        pytest.param("", "--devices 2", marks=pytest.mark.slow),
    ],
    ids=["torchrun", "lightning"],
)
def test_two_processes_give_the_same_results(launcher, flags, tmp_path):
    alone = toy.train(Settings(dropout=False), tmp_path / "one")
    line = f"{launcher} -m tests.recipes.toy.train --accelerator cpu --no-dropout {flags} --out"
    done = python(*line.split(), tmp_path / "two")
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Report:") == 1
    shared = load_run(tmp_path / "two", Settings).results
    assert [case["id"] for case in shared["a"]["test"]] == [13, 14, 15, 16, 17]
    torch.testing.assert_close(shared, alone, rtol=1e-4, atol=1e-5)


@given(st.integers(1, 9), st.integers(1, 3), st.integers(1, 3), st.integers(0, 9))
def test_processes_share_whole_epochs_from_any_step(count, share, processes, start):
    plan = Plan(range(count), steps=9, batch_size=share * processes)
    whole = torch.stack(list(Batches(plan, 0, 1, 0)))
    epochs = whole.flatten()[: whole.numel() // count * count].view(-1, count)
    assert (epochs.sort().values == torch.arange(count)).all()
    for rank in range(processes):
        batches = Batches(plan, rank, processes, 0)
        batches.load_state_dict({"step": start})
        assert [each.tolist() for each in batches] == whole[start:, rank::processes].tolist()
