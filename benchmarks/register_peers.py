"""`hpkern register` beside greedy and ANTs SyN: Dice, time and memory of each whole command.

    python -m benchmarks.register_peers DATA WORK [--pairs ibsr] [--tools greedy] [--store]

DATA holds oasis/, ibsr18/ and msd_hippocampus/. Every tool is a process that reads two .nii.gz
files and the moving labels, registers, and writes the warped image and labels and both fields. The
peers take minutes for a brain, so their results stay in WORK, and are not made again.
"""

import argparse
import json
import os
import shutil
import statistics
import sys
import time
from pathlib import Path
from typing import NamedTuple

TOOLS = ("hpkern", "greedy", "ants")
THREADS = 2
METHOD = (
    "Whole commands, with their files. greedy has `-m WNCC 2x2x2 -n 100x100x40 -s 1.5mm 0.5mm`, "
    "in float32 for brains. Run separately on the same pairs, greedy's Dice on IBSR was 0.8406, "
    "and that of ANTs' default SyN was 0.7463, 0.7494 and 0.7323, in the table's order. hpkern's "
    "defaults were chosen on hippocampi and on one pair each of OASIS and IBSR. On the "
    "hippocampus crops, importing PyTorch is most of its time and memory."
)


class Pair(NamedTuple):
    dataset: str
    name: str
    files: tuple[Path, ...]
    """The moving image, the fixed image, and their labels."""


def pairs(data):
    def pair(dataset, image, labels, *cases):
        files = [data / pattern.format(case) for pattern in (image, labels) for case in cases]
        return Pair(dataset, "{}-{}-to-{}".format(dataset, *cases), tuple(files))

    oasis = "oasis/OASIS_OAS1_{}_MR1/aligned_"
    ibsr = "ibsr18/IBSR_{0}/IBSR_{0}"
    crop = "msd_hippocampus/{}Tr/hippocampus_{{}}.nii.gz"
    # Cases 2k - 1 and 2k may be the two sides of one person.
    numbers = sorted(path.name[12:15] for path in data.glob(crop.format("images").format("*")))
    odd = [each for each in numbers if int(each) % 2]
    for first in range(0, 24, 2):
        yield pair("hippocampus", *map(crop.format, ("images", "labels")), *odd[first : first + 2])
    yield pair("oasis", oasis + "norm.nii.gz", oasis + "seg35.nii.gz", "0002", "0001")
    for cases in ("01", "03"), ("07", "12"), ("16", "04"):
        yield pair("ibsr", ibsr + ".nii.gz", ibsr + "_seg.nii.gz", *cases)


def run_greedy(dataset, moving, fixed, labels, out):
    from picsl_greedy import Greedy3D, GreedyFloat3D

    # The float32 build, with half the memory traffic, fails on some of the crops.
    build = Greedy3D if dataset == "hippocampus" else GreedyFloat3D

    def greedy(options):
        build().execute(f"-threads {os.environ['OMP_NUM_THREADS']} -V 0 {options}")

    images = f"-i {fixed} {moving} -m WNCC 2x2x2"
    affine, field = "", f"{out}/field.nii.gz"
    if dataset != "oasis":  # those brains are aligned already
        affine = f"{out}/affine.mat"
        levels = "100x50" if dataset == "hippocampus" else "100x50x0"
        greedy(f"{images} -a -ia-image-centers -n {levels} -o {affine}")
    start = f"-it {affine}" if affine else ""
    outputs = f"-o {field} -oinv {out}/inverse_field.nii.gz"
    greedy(f"{images} {start} -n 100x100x40 -s 1.5mm 0.5mm {outputs}")
    greedy(
        f"-rf {fixed} -rm {moving} {out}/warped.nii.gz -ri NN -rm {labels} "
        f"{out}/warped_labels.nii.gz -r {field} {affine}"
    )


def run_ants(dataset, moving, fixed, labels, out):
    import ants

    moving, fixed, labels = map(ants.image_read, (moving, fixed, labels))
    found = ants.registration(fixed, moving, "SyN", outprefix=f"{out}/", random_seed=1)
    ants.image_write(found["warpedmovout"], f"{out}/warped.nii.gz")
    warped = ants.apply_transforms(fixed, labels, found["fwdtransforms"], "nearestNeighbor")
    ants.image_write(warped, f"{out}/warped_labels.nii.gz")


def command(tool, dataset, moving, fixed, labels, out):
    if tool == "hpkern":
        return ["-m", "hpkern", "register", moving, fixed, "--labels", labels, "--out", out]
    call = f"import sys, benchmarks.register_peers as peers; peers.run_{tool}(*sys.argv[1:])"
    return ["-c", call, dataset, moving, fixed, labels, out]


def measure(tool, pair, work):
    import nibabel as nib

    out = work / pair.name / tool
    record = out / "record.json"
    if tool != "hpkern" and record.exists():
        return json.loads(record.read_text())
    shutil.rmtree(out, ignore_errors=True)
    out.mkdir(parents=True)
    inputs = [out.parent / f"{name}.nii.gz" for name in ("moving", "fixed", "labels", "truth")]
    for source, copy in zip(pair.files, inputs, strict=True):
        if not copy.exists():  # ANTs would take IBSR's fourth axis, of length 1, for time
            nib.save(nib.squeeze_image(nib.load(source)), copy)

    limits = dict.fromkeys(
        ["OMP_NUM_THREADS", "ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS"], str(THREADS)
    )
    words = [sys.executable, *map(str, command(tool, pair.dataset, *inputs[:3], out))]
    begin = time.perf_counter()
    _, status, usage = os.wait4(os.posix_spawn(words[0], words, os.environ | limits), 0)
    seconds = time.perf_counter() - begin
    if status:
        raise RuntimeError(f"{tool} failed on {pair.name}")
    result = {
        "tool": tool,
        "dataset": pair.dataset,
        "pair": pair.name,
        "dice": mean_dice(out / "warped_labels.nii.gz", inputs[3], inputs[2]),
        "seconds": seconds,
        "cpu_seconds": usage.ru_utime + usage.ru_stime,
        "peak_mib": usage.ru_maxrss / 1024,
    }
    record.write_text(json.dumps(result))
    return result


def mean_dice(*paths):
    """Of the warped and the fixed labels, over those that the fixed and the moving map have."""
    import nibabel as nib
    import numpy as np

    warped, fixed, moving = (np.asarray(nib.load(path).dataobj).round() for path in paths)
    masks = ((warped == label, fixed == label) for label in np.intersect1d(fixed, moving)[1:])
    return statistics.fmean(2 * (a & b).sum() / (a.sum() + b.sum()) for a, b in masks)


def summary(results):
    """A row for each set and tool. Dice is rounded here, since four digits matter."""
    for dataset, tool in dict.fromkeys((each["dataset"], each["tool"]) for each in results):
        rows = [each for each in results if (each["dataset"], each["tool"]) == (dataset, tool)]
        yield {
            "set": dataset,
            "tool": tool,
            "pairs": len(rows),
            "Dice": f"{statistics.fmean(row['dice'] for row in rows):.4f}",
            "seconds": statistics.fmean(row["seconds"] for row in rows),
            "peak MiB": max(row["peak_mib"] for row in rows),
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--pairs", default="", help="part of a pair's name")
    parser.add_argument("--tools", nargs="+", choices=TOOLS, default=TOOLS)
    parser.add_argument("--store", action="store_true", help="measure nothing; tabulate WORK")
    options = parser.parse_args()

    if not options.store:
        for pair in pairs(options.data):
            for tool in options.tools if options.pairs in pair.name else ():
                print(measure(tool, pair, options.work), flush=True)
        return
    from benchmarks.stored import store  # it imports PyTorch, which the peers must not pay for

    records = sorted(options.work.glob("*/*/record.json"))
    rows = list(summary([json.loads(path.read_text()) for path in records]))
    store("register", "python -m benchmarks.register_peers DATA WORK", METHOD, rows)


if __name__ == "__main__":
    main()
