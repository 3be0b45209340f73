from monai.losses import LocalNormalizedCrossCorrelationLoss

from hpkern.bench import spatial


def comparisons(device):
    for size in (35, 51, 35), (80, 96, 112), (160, 192, 224):
        yield from spatial.warp_comparisons(size, device)
        monai = LocalNormalizedCrossCorrelationLoss(kernel_size=9).to(device)
        yield from spatial.ncc_comparisons(size, 9, device, {"MONAI": monai})


def test_spatial(time_contender, comparison, contender):
    time_contender(comparison, contender)
