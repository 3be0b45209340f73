"""Whatever is wrong with a run's files or with the disk, the user gets one line about it."""

import contextlib
import json
import resource
import shutil
import zipfile

import pytest
import torch

from tests import tiny_resnet  # noqa: F401 (the stored runs use it)
from tests.commands import invoke
from tests.released import RELEASES, runs

RELEASE = RELEASES[-1]
VOLUME, IMAGE = RELEASE / "data/volumes/s0.nii.gz", RELEASE / "data/images/0.png"
COMMANDS = {
    "segmentation": lambda run: ("segment --model bpca", run, VOLUME),
    "registration": lambda run: ("register --align headers", run, VOLUME, VOLUME),
    "cam-audit": lambda run: ("explain", run, IMAGE),
    "transfer": lambda run: ("explain", run, IMAGE),
    "mvt-ofml": lambda run: ("explain", run, IMAGE),
}


def copy_of(recipe, tmp_path):
    return shutil.copytree(RELEASE / "runs" / recipe / "finished", tmp_path / "run")


def error_of(*arguments, out):
    """The one line that the command ends with. It must have written nothing."""
    result = invoke(*arguments, "--out", out)
    lines = [line for line in result.stderr.splitlines() if not line.startswith("Model:")]
    assert result.exit_code == 1 and len(lines) == 1, result.output
    assert not out.is_file() and not list(out.glob("*"))
    return lines[0]


def lose_a_block(path):
    largest = max(zipfile.ZipFile(path).infolist(), key=lambda each: each.file_size)
    with path.open("r+b") as file:
        file.seek(largest.header_offset + 200)
        file.write(bytes(16))


def fill_first_weight(value):
    def damage(path):
        weights = torch.load(path)
        next(each for name, each in weights.items() if name.endswith("weight")).fill_(value)
        torch.save(weights, path)

    return damage


DAMAGE = {
    "the file is empty": lambda path: path.write_bytes(b""),
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:3000]),
    "or damaged": lose_a_block,
    "not a PyTorch file": lambda path: path.write_text("hello"),
    "Git LFS pointer": lambda path: path.write_text("version https://git-lfs.github.com/spec/v1"),
    "No such file": lambda path: path.unlink(),
    "expected a state_dict": lambda path: torch.save([1], path),
    "another network": lambda path: torch.save({"weight": torch.ones(1)}, path),
    "NaN or": fill_first_weight(torch.nan),
    "or infinity": fill_first_weight(torch.inf),
}


@pytest.mark.parametrize("recipe", COMMANDS)
def test_damaged_weights(recipe, tmp_path):
    run = copy_of(recipe, tmp_path)
    model = min(run.rglob("model.pt"))
    whole = model.read_bytes()
    for cause, damage in DAMAGE.items():
        model.write_bytes(whole)
        damage(model)
        line = error_of(*COMMANDS[recipe](run), out=tmp_path / "out.nii")
        assert str(model) in line and cause in line


def test_finite_weights_that_overflow(tmp_path):
    run = copy_of("segmentation", tmp_path)
    fill_first_weight(3e38)(run / "bpca/seed0/model.pt")
    assert "not finite" in error_of(*COMMANDS["segmentation"](run), out=tmp_path / "out.nii")


@pytest.mark.parametrize("name", ["results.json", "settings.json"])
@pytest.mark.parametrize("recipe", COMMANDS)
def test_a_damaged_json_file(recipe, name, tmp_path):
    run = copy_of(recipe, tmp_path)
    whole = (run / name).read_bytes()
    wrong_types = json.dumps(dict.fromkeys(json.loads(whole), 7)).encode()
    for content in b"", b"{}", b"[]", b"\xff\0", whole[:200], wrong_types:
        (run / name).write_bytes(content)
        line = error_of(*COMMANDS[recipe](run), out=tmp_path / "out.nii")
        assert f"cannot read {run / name}: it is damaged" in line


@pytest.mark.parametrize(
    "name", ["contents.json", "splits.json", "bpca/seed0/metrics.json", "bpca/seed0/test.pt"]
)
def test_a_damaged_file_of_a_run_that_resumes(name, tmp_path):
    run = shutil.copytree(RELEASE / "runs/segmentation/half-way", tmp_path / "run")
    (run / name).write_text("[]")
    with contextlib.chdir(RELEASE):
        result = invoke(f"train segmentation {runs.FLAGS['segmentation']} --out", run)
    assert result.exit_code == 1 and name in result.stderr.splitlines()[-1]


@contextlib.contextmanager
def files_limited_to(size):
    """Writing past it fails as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("recipe", ["segmentation", "registration", "transfer"])
def test_a_full_disk_when_a_run_is_applied(recipe, tmp_path):
    command = COMMANDS[recipe](RELEASE / "runs" / recipe / "finished")
    with files_limited_to(1000):
        line = error_of(*command, out=tmp_path / "out.nii")
    assert f"cannot write {tmp_path / 'out.nii'}" in line and "File too large" in line


@pytest.mark.parametrize(
    ("recipe", "file"), [("registration", "model.pt"), ("transfer", "a temporary file")]
)
def test_a_full_disk_in_training(recipe, file, tmp_path):
    line = f"train {recipe} {runs.FLAGS[recipe]} --max-steps 1 --out"
    with contextlib.chdir(RELEASE), files_limited_to(10_000):
        result = invoke(line, tmp_path)
    last = result.stderr.splitlines()[-1]
    assert result.exit_code == 1 and file in last and "File too large" in last
    assert not list(tmp_path.rglob(".draft-*"))
