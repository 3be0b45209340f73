import torch

from hpkern.bench import registration


def comparisons(device):
    for shape in ((32, 48, 32), (64, 80, 64)):
        for dtype in (torch.float32, torch.bfloat16):
            yield registration.training_step(shape, dtype, device)


def test_registration(time_contender, comparison, contender):
    time_contender(comparison, contender)
