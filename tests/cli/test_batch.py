from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from hpkern.cli.batch import Batch, flat_targets
from tests import tiny_resnet  # noqa: F401 (the stored run uses it)
from tests.commands import invoke
from tests.released import RELEASES

COMMANDS = {
    "jitter": ("stain jitter",),
    "normalize": ("stain normalize",),
    "explain": ("explain", RELEASES[-1] / "runs/transfer/finished"),
}


def names(inputs):
    return [target.name for target in flat_targets(map(Path, inputs), Path("o"), ".png").values()]


def test_only_equal_names_get_their_folders_and_suffixes():
    inputs = ["a/x.jpg", "b/c/x.jpg", "a/y.tif", "a/z.jpg", "a/z.png", "a/../a/y.tif"]
    assert names(inputs) == ["a_x.png", "b_c_x.png", "y.png", "z_jpg.png", "z_png.png"]


PARTS = ["", "a/", "a/b/"], ["x", "X", "a_x", "x-2", "b_x", "x_png"], [".png", ".jpg"]


@given(st.sets(st.tuples(*map(st.sampled_from, PARTS)).map("".join), min_size=1))
def test_no_two_inputs_share_a_target(inputs):
    assert len({name.casefold() for name in names(inputs)}) == len(inputs)


@pytest.fixture
def tiles(tmp_path):
    (tmp_path / "tiles/.cache").mkdir(parents=True)
    Image.new("RGB", (32, 32), (180, 100, 170)).save(tmp_path / "tiles/jitter.png")
    return tmp_path / "tiles"


@pytest.mark.parametrize("command", COMMANDS.values(), ids=COMMANDS)
def test_every_skipped_file_is_listed(command, tiles, tmp_path):
    others = [tiles / f"slide{number}.jp2" for number in range(12)]
    for path in others:
        path.touch()
    result = invoke(*command, tiles, "--out", tmp_path / "out")
    assert result.exit_code == 0, result.output
    assert all(f"Skipped: {path}: it is not an image" in result.stderr for path in others)
    assert ".cache: it is hidden" in result.stderr and result.stderr.count("Skipped") == 13


@pytest.mark.parametrize("command", COMMANDS.values(), ids=COMMANDS)
def test_overwrite_never_replaces_an_input(command, tiles):
    before = (tiles / "jitter.png").read_bytes()
    result = invoke(*command, tiles / "jitter.png", "--out", tiles, "--overwrite")
    assert result.exit_code == 1 and "one of the inputs" in result.stderr
    assert (tiles / "jitter.png").read_bytes() == before


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("", (0, 1)),
        ("RANK=2 WORLD_SIZE=3", (2, 3)),
        ("SLURM_PROCID=1 SLURM_NTASKS=4 SLURM_STEP_NUM_TASKS=2", (1, 2)),
        ("RANK=5 WORLD_SIZE=8 SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2", (5, 8)),
        ("SLURM_PROCID=0 SLURM_NTASKS=4", (0, 1)),  # a job script without srun
        ("SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=4 SLURM_PTY_PORT=1", (0, 1)),
        ("SLURM_ARRAY_TASK_ID=2 SLURM_ARRAY_TASK_COUNT=4", (0, 1)),
    ],
)
def test_files_are_divided_only_among_copies_of_the_command(variables, expected, monkeypatch):
    monkeypatch.setattr("os.environ", dict(each.split("=") for each in variables.split()))
    launched, by_hand = Batch(None, False, False), Batch("1/1", False, False)
    assert (launched.rank, launched.processes) == expected and by_hand.share("abc") == [*"abc"]


@pytest.mark.parametrize("shard", ["0/2", "3/2", "2", "a/b", ""])
def test_a_wrong_shard_is_refused(shard):
    with pytest.raises(ValueError, match="--shard must be I/N"):
        Batch(shard, False, False)


@pytest.mark.parametrize("name", ["normalize", "explain"])
def test_shards_and_resuming_give_the_results_of_one_process(name, tmp_path):
    def run(out, *options):
        result = invoke(*COMMANDS[name], tmp_path / "in", "--out", tmp_path / out, *options)
        assert result.exit_code == 0, result.output
        return {path.name: path.read_bytes() for path in (tmp_path / out).glob("?.png")}

    (tmp_path / "in").mkdir()
    for number in range(3):
        Image.new("RGB", (32, 32), (180, 100 + number, 170)).save(tmp_path / f"in/{number}.png")
    expected = run("one")
    assert run("many", "--shard", "1/2").keys() == {"0.png", "2.png"}
    assert run("many", "--shard", "2/2") == expected == run("many", "--shard", "4/4")
    (tmp_path / "many/0.png").unlink()
    (tmp_path / "many/2.png").write_bytes(b"done")
    assert run("many", "--shard", "1/2", "--resume") == expected | {"2.png": b"done"}


def test_an_input_is_not_taken_for_a_finished_result(tiles):
    result = invoke("stain normalize", tiles / "jitter.png", "--out", tiles, "--resume")
    assert result.exit_code == 1 and "one of the inputs" in result.stderr
