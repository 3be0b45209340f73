"""The experiments of docs/results.md.

    OMP_NUM_THREADS=1 python -m benchmarks.recipes.run DATA WORK [EXPERIMENT...]

DATA holds glas, kather2016, monuseg and msd_hippocampus. The runs go to WORK, where they resume,
and their figures to benchmarks/results/recipes.
"""

import contextlib
import json
import subprocess
import sys
import time
from pathlib import Path

import torch

from hpkern.bench.meters import machine
from hpkern.cli import app
from hpkern.data.images.layouts import find_records
from hpkern.data.tables import write_csv

ROOT = Path(__file__).parents[2]

# Slide 05 always validates, and no fold tests it or slide 06. So tuning scores no test slide.
KATHER_TESTS = {"fold1": ("01", "03"), "fold2": ("02", "07"), "fold3": ("04", "08")}
KATHER_TESTS["tuning"] = ("06",)

SIZES = {"vgg16.tv_in1k": 48, "inception_v3.tv_in1k": 75, "resnet50.tv_in1k": 48}


def transfer(table, backbone, start, rates):
    return (
        f"transfer --data {table}.csv --backbones {backbone} --starts {start} --rates {rates} "
        f"--size {SIZES.get(backbone, 48)} --splits 1 --examples 0"
    )


FOLDS = (1, 2, 3)
RATES = {("vgg16.tv_in1k", "scratch"): "1e-2"}  # as tuned; every other arm prefers 1e-3
STAIN = "stain-study --data data/monuseg --patch-size 32 --width 8 --batch-size 32"

EXPERIMENTS = {
    "transfer-tuning": {
        f"{backbone}/{start}": f"{transfer('tuning', backbone, start, '1e-3,1e-2')} --epochs 4"
        for backbone, start in [
            *((backbone, start) for backbone in SIZES for start in ("scratch", "pretrained")),
            ("resnet50.a1_in1k", "pretrained"),
        ]
    },
    "transfer": {
        f"{backbone}/{start}/fold{fold}": transfer(
            f"fold{fold}", backbone, start, RATES.get((backbone, start), "1e-3")
        )
        + f" --patience 8 --seed {fold}"
        for fold in FOLDS
        for backbone in SIZES
        for start in ("scratch", "pretrained")
    },
    "stain-study": {
        name: f"{STAIN} --learning-rate 3e-3 {flags}"
        for name, flags in {
            "strong": "--augmentations hed-strong,hsv-strong --normalizers identity --steps 10000",
            "light": "--augmentations bc,hsv-light,hed-light --normalizers identity --steps 5000",
        }.items()
    },
    "cam-audit-tuning": {
        weights: f"cam-audit --data tuning.csv --backbone {weights} --size 150 --gallery 0"
        for weights in ("resnet50.a1_in1k", "resnet50.tv_in1k")
    },
    "mvt-ofml-tuning": {
        f"{weights}/{rate}": f"mvt-ofml --data tuning.csv --preset quick --backbone {weights} "
        f"--ablation {models} --learning-rate {rate} --epochs 12 --max-steps 240"
        for weights, models, rates in [
            ("resnet18.tv_in1k", "A,B,full", ("1e-4", "3e-4", "1e-3")),
            ("resnet18.a1_in1k", "full", ("1e-3",)),
        ]
        for rate in rates
    },
}


def write_kather_tables():
    """Without the class EMPTY, which only one slide has."""
    tiles = [each for each in find_records(Path("data/kather2016"))[0] if "EMPTY" not in each.label]
    for name, tested in KATHER_TESTS.items():
        parts = {"05": "validation", **dict.fromkeys(tested, "test")}
        rows = [(t.path, t.label, t.group, parts.get(t.group, "train")) for t in tiles]
        write_csv(Path(f"{name}.csv"), ("path", "label", "group", "split"), rows)


def run_once(out, arguments):
    """Train, unless that is done, and return how it was done."""
    stamp = Path(f"{out}.json")
    if not stamp.exists():
        commit = subprocess.check_output(
            ["git", "rev-parse", "--short", "HEAD"], cwd=ROOT, text=True
        )
        command, begin = f"train {arguments} --out {out}", time.process_time()
        if app(command.split(), standalone_mode=False):
            sys.exit(f"failed: hpkern {command}")
        facts = {"command": f"hpkern {command}", "commit": commit.strip()}
        facts["cpu_seconds"] = round(time.process_time() - begin)
        stamp.write_text(json.dumps({**facts, "machine": machine(torch.device("cpu"))}))
    return json.loads(stamp.read_text())


def main(data, work, *experiments):
    data, work = Path(data).resolve(), Path(work)
    work.mkdir(parents=True, exist_ok=True)
    with contextlib.chdir(work):
        if not Path("data").exists():
            Path("data").symlink_to(data)
        write_kather_tables()
        for experiment in experiments or EXPERIMENTS:
            for name, arguments in EXPERIMENTS[experiment].items():
                run_once(Path(experiment, name), arguments)


if __name__ == "__main__":
    main(*sys.argv[1:])
