"""How well hpkern/ops/conv/costs.py chooses between the kernels and PyTorch on this machine.

python -m benchmarks.conv_rule [SECONDS]

It times random convolutions both ways, and lists those for which the rule chose worst.
"""

import math
import random
import sys
import time
import timeit

import torch

from hpkern.ops.conv import functional as conv
from hpkern.ops.conv import operators

FILTERS = [(3, 1)] * 5 + [(3, 2), (3, 2), (2, 2), (2, 2), (1, 1), (5, 1)]
CHANNELS = [1, 3, 8, 14, 16, 24, 32, 32, 48, 64, 64, 128, 128, 256, 320, 512]


def draw():
    dims, (taps, stride) = random.choice([2, 3]), random.choice(FILTERS)
    side = random.choice([4, 6, 8, 12, 16, 24, 32, 48, 64]) * (1 if dims == 3 else 4)
    transposed = stride == 2 and random.random() < 0.5
    shape = random.choice([1, 2, 4]), random.choice(CHANNELS), *[side] * dims
    outputs = random.choice([shape[1], random.choice(CHANNELS)])
    work = math.prod(shape) * outputs
    if work * taps**dims > 2e9 or work / min(shape[1], outputs) > 4e6:
        return draw()
    weight = torch.randn(
        *((shape[1], outputs) if transposed else (outputs, shape[1])), *[taps] * dims
    )
    x = torch.randn(shape)
    if random.random() < 0.5:
        x = x.movedim(1, -1).contiguous().movedim(-1, 1)
    padding = ((taps - 1) // 2,) * dims
    return (
        x,
        weight,
        conv.Options((stride,) * dims, padding, (1,) * dims, transposed, (0,) * dims, 1),
    )


def seconds(x, weight, options, backward, backend):
    grad = conv.run(x, weight, None, options, backend)

    def call():
        if backward:
            return conv.convolution_backward(grad, x, weight, options, (True, True, False), backend)
        return conv.run(x, weight, None, options, backend)

    return min(timeit.repeat(call, number=1, repeat=4))


@torch.no_grad()
def main(duration=60):
    random.seed(1)
    rows, end = [], time.monotonic() + float(duration)
    while time.monotonic() < end:
        x, weight, options = draw()
        for backward in False, True:
            ours, theirs = (
                seconds(x, weight, options, backward, name) for name in ("cpu", "reference")
            )
            chosen = ours if operators.is_faster(x, weight, options, backward) else theirs
            name = f"{tuple(x.shape)} by {tuple(weight.shape)}, stride {options.stride[0]}"
            rows.append((chosen, ours, theirs, f"{name}, {'backward' if backward else 'forward'}"))
    best = sum(min(row[1:3]) for row in rows)
    slower = sum(chosen > 1.1 * theirs for chosen, _, theirs, _ in rows)
    print(
        f"{len(rows)} passes took {sum(row[0] for row in rows) / best:.2f}× the best choices' time"
    )
    print(f"{slower / len(rows):.1%} were over 10% slower than PyTorch")
    for _, ours, theirs, name in sorted(rows, key=lambda row: min(row[1:3]) - row[0])[:10]:
        print(f"kernels {ours * 1e3:6.1f} ms, PyTorch {theirs * 1e3:6.1f} ms: {name}")


if __name__ == "__main__":
    main(*sys.argv[1:])
