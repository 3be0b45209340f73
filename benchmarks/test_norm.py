import torch

from hpkern.bench import norm

VOLUME = (2, 32, 64, 64, 64)


def comparisons(device):
    for shape, groups, dtype, channels_last in (
        (VOLUME, 32, torch.float32, False),
        (VOLUME, 32, torch.float32, True),
        (VOLUME, 32, torch.bfloat16, False),
        ((2, 64, 24, 24, 24), 8, torch.float32, False),
        ((2, 320, 4, 4, 4), 320, torch.float32, False),
        ((8, 32, 256, 256), 32, torch.float32, False),
    ):
        yield from norm.comparisons(shape, groups, dtype, channels_last, device)


def test_norm(time_contender, comparison, contender):
    time_contender(comparison, contender)
