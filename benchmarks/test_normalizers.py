"""The stain normalisers beside torchstain.

`python -m benchmarks.test_normalizers [THREADS [PART OF A NAME]]` prints the tables of
docs/benchmarks.md.
"""

import sys

import torch
from torchstain.base.normalizers import MacenkoNormalizer, ReinhardNormalizer

from hpkern.bench import normalizers, report
from hpkern.bench.harness import Contender
from hpkern.stain import LUT, Macenko, Reinhard

JOBS = [
    ((64, 224, 224), "planar"),
    ((64, 224, 224), "interleaved"),
    ((1, 224, 224), "interleaved"),
    ((256, 64, 64), "planar"),
    ((1, 2048, 2048), "interleaved"),
]


def torchstain(kind, **options):
    """It takes one image at a time, and always measures it."""
    normalizer = kind(backend="torch")
    normalizer.fit(normalizers.template())
    return Contender(
        "torchstain", lambda images: [normalizer.normalize(each, **options) for each in images]
    )


def comparisons(device):
    peers = {
        Macenko: [torchstain(MacenkoNormalizer, stains=False)],
        Reinhard: [torchstain(ReinhardNormalizer)],
        LUT: [],
    }
    for kind, others in peers.items():
        for shape, layout in JOBS:
            yield normalizers.comparison(kind, shape, layout, device, others * (device == "cpu"))


def test_normalizers(comparison, contender, time_contender):
    time_contender(comparison, contender)


if __name__ == "__main__":
    torch.set_num_threads(int(sys.argv[1]) if sys.argv[1:] else torch.get_num_threads())
    part = "".join(sys.argv[2:3])
    report.run([each for each in comparisons("cpu") if part in each.name], "cpu")
