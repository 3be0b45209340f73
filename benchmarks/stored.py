"""Stored speed figures, and the manual's page that is made from them.

A benchmark calls `store`, which rewrites the page. So does `python -m benchmarks.stored`.
"""

import json
import subprocess
from pathlib import Path

import torch

from hpkern.bench.meters import machine

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "benchmarks/results/speed"
PAGE = ROOT / "docs/benchmarks.md"

TITLES = {
    "training": "Training a network",
    "inference": "Inference",
    "layers": "Convolution, norm and loss",
    "pool": "Block PCA",
    "segment": "Segmenting scans",
    "spatial": "Registration kernels",
    "register": "Registering a pair",
    "stain": "Stains",
    "slides": "Whole slides",
    "cam": "Class activation maps",
    "gpu": "On a GPU",
}

INTRODUCTION = """\
<!-- Written by `python -m benchmarks.stored` from benchmarks/results/speed. -->
# Speed

Each peer runs in its fastest form that we found, in the same run and on the same threads as hpkern.
A gain is the peer's time divided by hpkern's, so one below 1 is a loss. The commands need a clone
and `pip install -e ".[recipes,slides,dev,peers]"`. [Back ends](backends.md) says how to time your
own machine and shapes.
"""


def store(topic, command, method, rows):
    """Keep one table. `rows` are dicts from column to value; floats are shown to three digits."""
    if topic not in TITLES:
        raise ValueError(f"the topic must be one of {list(TITLES)}, got {topic!r}")
    commit = subprocess.check_output(["git", "rev-parse", "--short", "HEAD"], cwd=ROOT, text=True)
    facts = {"command": command, "commit": commit.strip(), "machine": machine(torch.device("cpu"))}
    text = json.dumps({**facts, "method": method, "rows": rows}, indent=1, ensure_ascii=False)
    RESULTS.mkdir(parents=True, exist_ok=True)
    (RESULTS / f"{topic}.json").write_text(f"{text}\n")
    PAGE.write_text(page())


def page():
    paths = {title: RESULTS / f"{topic}.json" for topic, title in TITLES.items()}
    stored = {title: json.loads(path.read_text()) for title, path in paths.items() if path.exists()}
    return "\n".join([INTRODUCTION, *(_section(title, **each) for title, each in stored.items())])


def _section(title, command, commit, machine, method, rows):
    columns = list(dict.fromkeys(column for row in rows for column in row))
    cells = [[_cell(row.get(column, "")) for column in columns] for row in rows]
    table = "\n".join(f"|{'|'.join(line)}|" for line in [columns, ["---"] * len(columns), *cells])
    facts = ", ".join(f"{key} {value}" for key, value in machine.items()).removeprefix("device ")
    return f"## {title}\n\n{method}\n\n{table}\n\n`{command}`, commit {commit}; {facts}.\n"


def _cell(value):
    if not isinstance(value, float):
        return str(value)
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


if __name__ == "__main__":
    PAGE.write_text(page())
