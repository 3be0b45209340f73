"""Labelling scans, beside PyTorch, MONAI and nnU-Net. It stores the topic "segment".

    python -m benchmarks.segment RUN SCAN NNUNET_MODEL NNUNET_SCAN

RUN is from `hpkern train segmentation --data IBSR --pool max --spacing 2 --patch 64`, and SCAN is
one of that set. NNUNET_MODEL is a 3d_fullres model of the hippocampus set, whose NNUNET_SCAN is
first resampled to 0.4 mm. A short training will do for both.
"""

import contextlib
import dataclasses
import io
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

from benchmarks import segment_monai, stored
from benchmarks.test_resize import nnunet_export
from hpkern.bench import resize
from hpkern.bench.harness import measure
from hpkern.cli import app
from hpkern.data.volumes import read_labels, read_volume, resample, write_volume

FURTHER_SCANS = 16
METHOD = (
    "PyTorch's form is the faster of channels-last and compiled `interpolate` with an argmax. "
    "`segment` labels an IBSR brain at 2 mm, from file to file, with the same weights as MONAI's "
    "channels-last sliding windows. nnU-Net labels a hippocampus of 0.4 mm voxels with mirroring, "
    "and {agreement:.3%} of the labels agree. Whole commands include the imports and are timed "
    "once; the other rows are medians, or for nnU-Net one export and the mean of 16 scans."
)


def row(job, ours, peer, theirs):
    return {
        "job": job,
        "hpkern, ms": 1e3 * ours,
        "peer": peer,
        "peer, ms": 1e3 * theirs,
        "gain": theirs / ours,
    }


def in_turns(*calls, rounds):
    times = [[] for _ in calls]
    for _ in range(rounds):
        for own, call in zip(times, calls, strict=True):
            start = time.perf_counter()
            with contextlib.redirect_stdout(io.StringIO()):
                call()
            own.append(time.perf_counter() - start)
    return [statistics.median(each) for each in times]


def process(*words):
    return lambda: subprocess.run([*map(str, words)], check=True, capture_output=True)


def agreement(first, second):
    return (read_labels(first).values == read_labels(second).values).double().mean().item()


def kernel_rows():
    organs = (1, 25, 64, 80, 80), (128, 180, 180)
    job = "`resize_argmax`, 25×64×80×80 → 128×180×180, smooth"
    for name, blob in (job, 16), ("the same, of noise", 1):
        comparison = resize.comparison(*organs, blob=blob)
        contenders = [each for each in comparison.contenders if each.name != "interpolate, argmax"]
        comparison = dataclasses.replace(comparison, contenders=contenders)
        ours, *others = measure(comparison, torch.device("cpu"), 0.5)
        yield row(name, ours.seconds, "PyTorch", min(each.seconds for each in others))
        if blob > 1:
            inputs = comparison.checked_inputs()
            [export] = in_turns(lambda inputs=inputs: nnunet_export(*inputs), rounds=1)
            yield row("the same", ours.seconds, "nnU-Net's export", export)


def segment_rows(run, scan, folder):
    results = folder / "ours.nii.gz", folder / "monai.nii.gz"
    words = ["segment", run, scan, "--out", str(results[0]), "--overwrite"]
    ours, theirs = in_turns(
        lambda: app(words, standalone_mode=False),
        lambda: segment_monai.segment(run, scan, results[1]),
        rounds=3,
    )
    assert agreement(*results) > 0.99  # only hpkern smooths before it shrinks the scan
    yield row("`segment`, 256×128×256", ours, "MONAI", theirs)
    ours, theirs = in_turns(
        process(sys.executable, "-m", "hpkern", *words),
        process(sys.executable, "-m", "benchmarks.segment_monai", run, scan, results[1]),
        rounds=1,
    )
    yield row("the whole command", ours, "MONAI", theirs)


def nnunet_rows(model, scan, folder):
    image, scans = read_volume(scan), folder / "scans"
    fine = resample(image, image.grid.with_spacing((0.4,) * 3), fill=None)
    scans.mkdir()
    place = Path(model).resolve()
    os.environ["nnUNet_results"] = str(place.parents[1])  # noqa: SIM112
    trainer, plans, configuration = place.name.split("__")
    ours = sys.executable, "-m", "hpkern", "nnunet", "predict", model, scans, "--overwrite"
    stock = "nnUNetv2_predict", "-d", place.parent.name, "-tr", trainer, "-p", plans, "-f", 0
    stock += "-c", configuration, "-i", scans, "-device", "cpu"
    stock += "-npp", 0, "-nps", 0  # worker processes only compete for two cores

    def timed(count):
        for number in range(count):
            write_volume(scans / f"{number}_0000.nii.gz", fine)
        commands = process(*ours, "--out", folder / "ours"), process(*stock, "-o", folder / "stock")
        return np.array(in_turns(*commands, rounds=1))

    one, many = timed(1), timed(1 + FURTHER_SCANS)
    further, size = (many - one) / FURTHER_SCANS, "×".join(map(str, fine.grid.shape))
    yield row(f"`nnunet predict`, {size}, whole command", one[0], "`nnUNetv2_predict`", one[1])
    yield row("each further scan", further[0], "`nnUNetv2_predict`", further[1])


def main(run, scan, model, nnunet_scan):
    os.environ["nnUNet_def_n_proc"] = str(torch.get_num_threads())  # noqa: SIM112
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        rows = [*kernel_rows(), *segment_rows(run, scan, folder)]
        rows += nnunet_rows(model, nnunet_scan, folder)
        share = agreement(folder / "ours/0.nii.gz", folder / "stock/0.nii.gz")
    assert share >= 0.999
    command = "python -m benchmarks.segment RUN SCAN NNUNET_MODEL NNUNET_SCAN"
    stored.store("segment", command, METHOD.format(agreement=share), rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
