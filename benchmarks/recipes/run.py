"""The experiments of docs/results.md.

    OMP_NUM_THREADS=1 python -m benchmarks.recipes.run DATA WORK [PATTERN...]

DATA holds glas, kather2016, monuseg and msd_hippocampus. The runs go to WORK, where they resume,
and their figures to benchmarks/results/recipes. A pattern such as "transfer/*/fold1" selects runs.
"""

import contextlib
import json
import subprocess
import sys
import time
from fnmatch import fnmatch
from pathlib import Path

import torch

from benchmarks.recipes import splitters
from benchmarks.recipes.figures import figures_of
from hpkern.bench.meters import machine
from hpkern.cli import app
from hpkern.data.images.layouts import find_records
from hpkern.data.tables import write_csv

ROOT = Path(__file__).parents[2]
RESULTS = ROOT / "benchmarks/results/recipes"

# Slide 05 always validates, and no fold tests it or slide 06. So tuning scores no test slide.
KATHER_TESTS = {"fold1": ("01", "03"), "fold2": ("02", "07"), "fold3": ("04", "08")}
KATHER_TESTS["tuning"] = ("06",)

SIZES = {"vgg16.tv_in1k": 48, "inception_v3.tv_in1k": 75, "resnet50.tv_in1k": 48}
ARMS = [(backbone, start) for backbone in SIZES for start in ("scratch", "pretrained")]
RATES = {("vgg16.tv_in1k", "scratch"): "1e-2"}  # as tuned; every other arm prefers 1e-3
SEEDS = (1, 2, 3)  # and Kather's folds
HIPPOCAMPUS = "--data data/msd_hippocampus --repeats 5"

# Site G9 trains. Every fourth of the other sites validates, and the rest are the test.
MONUSEG_TRAIN, MONUSEG_VALIDATION = "G9", ("18", "44", "AO", "E2", "GL", "KB")
STAIN = f"stain-study --train-sites {MONUSEG_TRAIN} --patch-size 32 --batch-size 32"
NORMALIZERS = ("identity", "grayscale", "macenko", "reinhard", "lut", "network")
GROUPS = ("bc", "hsv-light", "hed-light", "hsv-strong", "hed-strong")
STAIN_PAIRS = [f"basic+{each}" for each in NORMALIZERS] + [f"{each}+identity" for each in GROUPS]


def transfer(table, backbone, start, rates):
    return (
        f"transfer --data {table}.csv --backbones {backbone} --starts {start} --rates {rates} "
        f"--size {SIZES.get(backbone, 48)} --splits 1 --examples 0 --precision bf16"
    )


def stain_tuning(pairs, rate="1e-3"):
    return f"{STAIN} --data monuseg-tuning.csv --pairs {pairs} --repeats 1 --learning-rate {rate}"


def mvt_ofml(table, model, rate, steps, weights="resnet18.a1_in1k"):
    return (
        f"mvt-ofml --data {table}.csv --preset quick --backbone {weights} --ablation {model} "
        f"--learning-rate {rate} --epochs 20 --max-steps {steps}"
    )


EXPERIMENTS = {
    "registration": {
        "pools": f"registration {HIPPOCAMPUS} --validations 4 --variant max,avg,bpca --width 16 "
        "--steps 600"
    },
    "segmentation": {
        "pools": f"segmentation {HIPPOCAMPUS} --steps 2000 --validations 10 --pool max,avg,bpca "
        "--patch 32 --width 8"
    },
    "stain-study-tuning": {
        **{
            rate: stain_tuning("bc+identity,hed-strong+identity", rate) for rate in ("3e-4", "1e-3")
        },
        "1e-2": stain_tuning("hed-strong+identity", "1e-2"),
        **{
            f"steps{steps}": f"{stain_tuning('hed-strong+identity')} --width 8 --steps {steps}"
            for steps in (6000, 12000)
        },
    },
    "stain-study": {
        "monuseg": f"{STAIN} --data monuseg-test.csv --pairs {','.join(STAIN_PAIRS)} --width 8 "
        "--steps 6000 --learning-rate 1e-3 --repeats 1"
    },
    "transfer-tuning": {
        f"{backbone}/{start}": f"{transfer('tuning', backbone, start, '1e-3,1e-2')} --epochs 4"
        for backbone, start in [*ARMS, ("resnet50.a1_in1k", "pretrained")]
    },
    "transfer": {
        f"{backbone}/{start}/fold{fold}": transfer(
            f"fold{fold}", backbone, start, RATES.get((backbone, start), "1e-3")
        )
        + f" --patience 5 --seed {fold}"
        for fold in SEEDS
        for backbone, start in ARMS
    },
    "cam-audit": {"glas": "cam-audit --data data/glas --gallery 0"},
    "cam-audit-tuning": {
        weights: f"cam-audit --data tuning.csv --backbone {weights} --size 150 --gallery 0"
        for weights in ("resnet50.a1_in1k", "resnet50.tv_in1k")
    },
    "mvt-ofml-tuning": {
        f"{weights}/{rate}": mvt_ofml("tuning", "full", rate, 160, weights)
        for weights, rates in [
            ("resnet18.tv_in1k", ("1e-4", "3e-4", "1e-3")),
            ("resnet18.a1_in1k", ("1e-3", "3e-3")),
        ]
        for rate in rates
    },
    "mvt-ofml": {
        f"{model}/fold{fold}": f"{mvt_ofml(f'fold{fold}', model, rate, steps)} --seed {fold}"
        for fold in SEEDS
        for model, rate, steps in [("A", "1e-3", 200), ("B", "1e-3", 400), ("full", "1e-3", 400)]
    },
}


def write_kather_tables():
    """Without the class EMPTY, which only one slide has."""
    tiles = [each for each in find_records(Path("data/kather2016"))[0] if "EMPTY" not in each.label]
    for name, tested in KATHER_TESTS.items():
        parts = {"05": "validation", **dict.fromkeys(tested, "test")}
        rows = [(t.path, t.label, t.group, parts.get(t.group, "train")) for t in tiles]
        write_csv(Path(f"{name}.csv"), ("path", "label", "group", "split"), rows)


def write_monuseg_tables():
    images = find_records(Path("data/monuseg"))[0]
    for name, validates in {"tuning": True, "test": False}.items():
        rows = [
            (each.path, each.mask, each.group, each.site)
            for each in images
            if each.site == MONUSEG_TRAIN or (each.site in MONUSEG_VALIDATION) == validates
        ]
        write_csv(Path(f"monuseg-{name}.csv"), ("path", "mask", "group", "site"), rows)


def provenance():
    commit = subprocess.check_output(["git", "rev-parse", "--short", "HEAD"], cwd=ROOT, text=True)
    return {"commit": commit.strip(), "machine": machine(torch.device("cpu"))}


def train(out, arguments):
    """Train, unless that is done, and return how it was done."""
    stamp = Path(f"{out}.json")
    if not stamp.exists():
        command, begin = f"train {arguments} --out {out}", time.process_time()
        if app(command.split(), standalone_mode=False):
            sys.exit(f"failed: hpkern {command}")
        facts = {"command": f"hpkern {command}", "cpu_seconds": round(time.process_time() - begin)}
        stamp.write_text(json.dumps(facts | provenance()))
    return json.loads(stamp.read_text())


def store(experiment, name, figures):
    """One line for each run, beside those that are stored already."""
    path = RESULTS / f"{experiment}.json"
    runs = (json.loads(path.read_text()) if path.exists() else {}) | {name: figures}
    lines = (
        f"{json.dumps(key)}: {json.dumps(each)}".replace("NaN", "null")
        for key, each in runs.items()
    )
    RESULTS.mkdir(parents=True, exist_ok=True)
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main(data, work, *patterns):
    def is_wanted(name):
        return any(fnmatch(name, pattern) for pattern in patterns or ["*"])

    data, work = Path(data).resolve(), Path(work)
    work.mkdir(parents=True, exist_ok=True)
    with contextlib.chdir(work):
        if not Path("data").exists():
            Path("data").symlink_to(data)
        write_kather_tables()
        write_monuseg_tables()
        for experiment, runs in EXPERIMENTS.items():
            for name in runs:
                if is_wanted(f"{experiment}/{name}"):
                    out = Path(experiment, name)
                    facts = train(out, runs[name])
                    store(experiment, name, facts | figures_of(out, "tuning" in experiment))
        if is_wanted("splitters/glas"):
            store("splitters", "glas", provenance() | {"splitters": splitters.compare("data/glas")})


if __name__ == "__main__":
    main(*sys.argv[1:])
