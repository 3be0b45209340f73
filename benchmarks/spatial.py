"""The registration kernels beside `grid_sample` and MONAI: `python -m benchmarks.spatial`."""

import dataclasses

import torch
from monai.losses import LocalNormalizedCrossCorrelationLoss

from benchmarks.stored import store
from hpkern.bench import spatial
from hpkern.bench.harness import measure

METHOD = (
    "Forward and backward in float32, as medians of alternating turns. Fields are smooth and a few "
    "voxels long. `grid_sample` is given its identity grid ready made. Memory is the most that one "
    "call allocates; in warping and composing, hpkern's is only the result and the gradients."
)
PEERS = "grid_sample", "MONAI"


def comparisons():
    for size in (80, 96, 112), (160, 192, 224):
        yield from spatial.warp_comparisons(size, "cpu")
        monai = LocalNormalizedCrossCorrelationLoss(kernel_size=9)
        yield from spatial.ncc_comparisons(size, 9, "cpu", {"MONAI": monai})


def row(comparison):
    contenders = [comparison.contenders[0], *(c for c in comparison.contenders if c.name in PEERS)]
    ours, peer = measure(
        dataclasses.replace(comparison, contenders=contenders), torch.device("cpu"), 1
    )
    job, size = comparison.name.split(" forward + backward: ")
    return {
        "job": job.rstrip(","),
        "size": size,
        "hpkern, ms": 1000 * ours.seconds,
        "peer": peer.name,
        "peer, ms": 1000 * peer.seconds,
        "gain": peer.seconds / ours.seconds,
        "hpkern, MiB": ours.peak_bytes / 2**20,
        "peer, MiB": peer.peak_bytes / 2**20,
    }


if __name__ == "__main__":
    rows = [row(each) for each in comparisons() if "backward" in each.name]
    store("spatial", "python -m benchmarks.spatial", METHOD, rows)
