"""What PyTorch's dispatcher would add to small calls, were `Operator.__call__` not to skip it.

python -m benchmarks.dispatcher
"""

import timeit
from unittest import mock

import torch

import hpkern
from hpkern._runtime import torch_compat


def microseconds(call):
    return min(timeit.repeat(call, number=300, repeat=15)) / 300 * 1e6


def main():
    pool, jitter = hpkern.BPCAPool3d(2), hpkern.HEDJitter()
    x, grad = torch.randn(2, 64, 12, 12, 12, requires_grad=True), torch.randn(2, 64, 6, 6, 6)
    tile = torch.randint(256, (3, 224, 224), dtype=torch.uint8)
    calls = {
        "BPCAPool3d, forward + backward, 2×64×12³": lambda: torch.autograd.grad(pool(x), x, grad),
        "HEDJitter, one 224×224 tile": lambda: jitter(tile),
    }
    for name, call in calls.items():
        direct = microseconds(call)
        with mock.patch.object(torch_compat, "in_dispatch_mode", lambda: True):
            dispatched = microseconds(call)
        print(f"{name}: {direct:.0f} µs; through the dispatcher {dispatched:.0f} µs")


if __name__ == "__main__":
    main()
