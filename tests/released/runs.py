"""The stored run folders: one finished and one half-way run of each recipe, and their data."""

import contextlib
import itertools
import json
import shutil
import signal
import tempfile
from pathlib import Path

import nibabel as nib
import numpy as np
import torch
from PIL import Image
from torch.optim.optimizer import register_optimizer_step_post_hook

from hpkern.bench.normalizers import tissue
from hpkern.recipes.classification.predictor import load_predictor
from tests import tiny_resnet
from tests.commands import invoke

_IMAGES = "--data data/images.csv --size 64 --batch-size 4"
FLAGS = {
    "segmentation": "--data data/volumes --preset quick --pool bpca,bpca-running --width 2 "
    "--steps 60 --validations 1 --batch-size 1 --learning-rate 0.03",
    "registration": "--data data/volumes --width 4 --steps 60 --validations 1",
    "cam-audit": f"{_IMAGES} --backbone {tiny_resnet.NAME} --no-pretrained --folds 2 --epochs 8 "
    "--gallery 1 --learning-rate 0.1",
    "transfer": f"{_IMAGES} --backbones {tiny_resnet.NAME} --starts scratch --splits 1 --epochs 1 "
    "--rates 0.01 --examples 1",
    "mvt-ofml": f"{_IMAGES} --backbone {tiny_resnet.NAME} --no-pretrained --patches 32,16,16 "
    "--widths 4,4,4 --heads 1,1,1 --depth 4 --epochs 1 --learning-rate 0.01",
    "stain-study": "--data data/images.csv --pairs none+identity,hed-light+macenko --repeats 1 "
    "--steps 8 --batch-size 8 --patch-size 16 --width 1",
}
# Calls of an optimiser's `step` before the half-way run is stopped. Few steps remain, so that
# resuming is quick and rounding differences have no time to grow.
_STEPS_BEFORE_STOPPING = {
    "segmentation": 117,
    "registration": 110,
    "cam-audit": 22,
    "transfer": 2,
    "mvt-ofml": 9,
    "stain-study": 3,
}


def succeed(line, *more):
    result = invoke(line, *more)
    assert result.exit_code == 0, result.output


def apply(run, data, out):
    """What a finished run makes of its release's data, as tensors by name."""
    recipe = json.loads((run / "settings.json").read_text())["recipe"]
    first, second = data / "volumes/s0.nii.gz", data / "volumes/s1.nii.gz"
    image = data / "images/0.png"
    if recipe == "segmentation":
        for pool in "bpca", "bpca-running":
            succeed(f"segment --model {pool}", run, first, "--out", out / f"{pool}.nii")
        return {pool: _read_volume(out / f"{pool}.nii") for pool in ("bpca", "bpca-running")}
    if recipe == "registration":
        succeed("register --no-refine --align headers", run, first, second, "--out", out)
        return {name: _read_volume(out / f"{name}.nii.gz") for name in ("warped", "field")}
    if recipe == "stain-study":
        succeed("stain normalize", image, "--load", run / "normalizers/macenko.pt", "--out", out)
        return {"normalized": _read_image(out / image.name)}
    succeed("explain", run, image, "--out", out)
    logits, maps = load_predictor(run)(_read_image(image)[None])
    return {"logits": logits, "maps": maps}


def _read_volume(path):
    return torch.tensor(np.asarray(nib.load(path).dataobj))


def _read_image(path):
    return torch.tensor(np.asarray(Image.open(path))).movedim(2, 0)


def store(release):
    """Runs record where their data lay, so they are made in a folder that tells nothing."""
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        torch.manual_seed(0)
        _write_volumes(Path("data/volumes"))
        _write_images(Path("data/images"))
        for recipe, flags in FLAGS.items():
            place = Path("runs", recipe)
            line = f"train {recipe} {flags} --accelerator cpu --out"
            succeed(line, place / "finished")
            with _terminated_after(_STEPS_BEFORE_STOPPING[recipe]):
                invoke(line, place / "half-way")
            assert any(place.glob("half-way/**/last.ckpt")), f"{recipe} did not stop half-way"
            expected = apply(place / "finished", Path("data"), Path("applied", recipe))
            torch.save(expected, place / "expected.pt")
        shutil.copytree("data", release / "data")
        # Only people read a report and its pictures, which would be most of the size.
        unread = shutil.ignore_patterns("*.html", "*.png", ".lock")
        shutil.copytree("runs", release / "runs", ignore=unread)


@contextlib.contextmanager
def _terminated_after(steps):
    taken = itertools.count(1)

    def count_step(*_):
        if next(taken) == steps:
            signal.raise_signal(signal.SIGTERM)

    with register_optimizer_step_post_hook(count_step):
        yield


def _write_volumes(folder):
    """A ball with a brighter core, of another size and in another place for each subject."""
    folder.mkdir(parents=True)
    random = np.random.default_rng(0)
    for subject in range(8):
        centre = random.uniform(6.5, 8.5, (3, 1, 1, 1))
        radius = np.linalg.norm(np.indices((16, 16, 16)) - centre, axis=0) / random.uniform(5, 6.5)
        labels = np.digitize(-radius, [-1, -0.6]).astype(np.uint8)
        image = (100 * labels + random.integers(0, 16, labels.shape)).astype(np.uint8)
        for name, values in (f"s{subject}", image), (f"s{subject}_seg", labels):
            nib.save(nib.Nifti1Image(values, np.diag([2.0, 2, 2, 1])), folder / f"{name}.nii.gz")


def _write_images(folder):
    """Twelve patients at two sites. Malignant tiles have the darker nuclei."""
    folder.mkdir(parents=True)
    rows = ["path,label,group,site"]
    for number in range(24):
        label, strength = ("malignant", 1.4) if number % 2 else ("benign", 0.8)
        tile = tissue((1, 64, 64), strengths=(strength, 1.0))[0]
        Image.fromarray(tile.movedim(0, 2).numpy()).save(folder / f"{number}.png")
        rows.append(f"images/{number}.png,{label},patient{number // 2},site{number // 12}")
    folder.with_suffix(".csv").write_text("\n".join(rows) + "\n")
