import importlib.util

import torch

from hpkern.bench import resize


def nnunet_export(scores, size):
    """The resampling and the argmax of nnU-Net's export, as its default plans set them."""
    from nnunetv2.preprocessing.resampling.default_resampling import resample_data_or_seg

    return resample_data_or_seg(scores[0].cpu().numpy(), size, order=1).argmax(0)


def comparisons(device):
    peers = {"nnU-Net": nnunet_export} if importlib.util.find_spec("nnunetv2") else {}
    organs = (1, 25, 64, 80, 80), (128, 180, 180)
    yield resize.comparison(*organs, device=device, peers=peers)
    yield resize.comparison(*organs, channels_last=True, device=device)
    yield resize.comparison(*organs, blob=1, device=device)
    yield resize.comparison((1, 118, 40, 64, 64), (60, 128, 128), 32, torch.float16, device=device)
    yield resize.comparison((1, 3, 96, 160, 160), (40, 256, 256), device=device)
    yield resize.comparison((1, 14, 96, 128, 128), (64, 80, 80), device=device)
    yield resize.comparison((8, 4, 256, 256), (512, 512), device=device)


def test_resize(time_contender, comparison, contender):
    time_contender(comparison, contender)
