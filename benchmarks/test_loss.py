import importlib.util

import torch
from monai.losses import DiceCELoss

from hpkern.bench import loss


def peers():
    found = {"MONAI": DiceCELoss(to_onehot_y=True, softmax=True)}
    if importlib.util.find_spec("nnunetv2"):
        from nnunetv2.training.loss.compound_losses import DC_and_CE_loss
        from nnunetv2.training.loss.dice import MemoryEfficientSoftDiceLoss

        dice = {"smooth": 1e-5, "ddp": False}
        found["nnU-Net"] = DC_and_CE_loss(dice, {}, dice_class=MemoryEfficientSoftDiceLoss)
    return found


def comparisons(device):
    for shape, dtype, channels_last in (
        ((2, 3, 64, 64, 64), torch.float32, False),
        ((2, 14, 64, 64, 64), torch.float32, False),
        ((2, 14, 64, 64, 64), torch.float32, True),
        ((2, 14, 64, 64, 64), torch.bfloat16, False),
        ((2, 118, 48, 48, 48), torch.float32, False),
        ((8, 4, 256, 256), torch.float32, False),
    ):
        yield loss.comparison(shape, dtype, channels_last, device, peers())


def test_loss(time_contender, comparison, contender):
    time_contender(comparison, contender)
