"""The manual's table of block PCA beside PyTorch's max pooling and unpooling."""

import dataclasses
import os

import torch

from benchmarks.stored import store
from hpkern.bench import pool
from hpkern.bench.harness import measure

COMMAND = "THP_MEM_ALLOC_ENABLE=1 python -m benchmarks.pool_table"
METHOD = (
    "Median ms, forward + backward, in float32; hpkern's input is contiguous and its window 2×2×2 "
    "unless stated. The peer is `MaxPool3d` or `MaxUnpool3d` with huge pages, and the gain is over "
    "its faster layout. [Block PCA](bpca.md#speed-and-memory) explains the losses."
)
LARGE = (2, 24, 72, 88, 100)
JOBS = [
    ("Pooling", "exact", pool.Problem(LARGE)),
    ("Pooling", "exact", pool.Problem((3, 20, 36, 50, 44))),
    ("Pooling", "exact", pool.Problem((2, 48, 12, 14, 10))),
    ("Pooling, channels-last", "exact", pool.Problem(LARGE, layout="channels-last")),
    ("Running statistics", "running", pool.Problem(LARGE)),
    ("Unpooling", "unpool", pool.Problem(LARGE)),
    ("Unpooling to an odd size", "unpool", pool.Problem((2, 24, 73, 89, 101))),
    (
        "Pooling 1×5×5, stride 1",
        "exact",
        pool.Problem(
            (2, 24, 8, 88, 100), window=(1, 5, 5), options={"stride": 1, "padding": (0, 2, 2)}
        ),
    ),
]


def both_directions(problem, mode):
    *_, comparison = pool.comparisons(problem, mode, reference=False)
    return comparison


def peer(problem, mode, layout):
    comparison = both_directions(dataclasses.replace(problem, layout=layout), mode)
    return next(each for each in comparison.contenders if each.name.startswith("Max"))


def row(label, mode, problem):
    comparison = both_directions(problem, mode)
    contenders = [comparison.contenders[0], *(peer(problem, mode, each) for each in pool.LAYOUTS)]
    comparison = dataclasses.replace(comparison, contenders=contenders)
    ours, *theirs = (1e3 * each.seconds for each in measure(comparison, torch.device("cpu"), 1.5))
    return {
        "Job": label,
        "Volume": "×".join(map(str, problem.shape)),
        "hpkern": ours,
        **{f"PyTorch, {layout}": ms for layout, ms in zip(pool.LAYOUTS, theirs, strict=True)},
        "Gain": min(theirs) / ours,
    }


if __name__ == "__main__":
    if os.environ.get("THP_MEM_ALLOC_ENABLE") != "1":
        raise SystemExit(f"PyTorch needs huge pages too; run {COMMAND}")
    store("pool", COMMAND, METHOD, [row(*job) for job in JOBS])
