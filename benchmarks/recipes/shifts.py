"""How much a trained network's output changes when its input moves by one voxel.

The network sees two boxes of the same test case, one voxel apart, and its outputs are compared
where the boxes overlap. Each function gives the mean over the cases and the three axes.
"""

from statistics import fmean

import torch

from hpkern.data.volumes import resample
from hpkern.recipes.registration import data as registration_data
from hpkern.recipes.registration import settings as registration_settings
from hpkern.recipes.registration.pairs import ScoredPairs
from hpkern.recipes.registration.trained import load_registrar
from hpkern.recipes.runner import load_run
from hpkern.recipes.segmentation import data as segmentation_data
from hpkern.recipes.segmentation import settings as segmentation_settings
from hpkern.recipes.segmentation.predict import TrainedUNet

AXES = (-3, -2, -1)


def box(volume, moved_along=None):
    """All but the last slice along each axis, or along one axis all but the first."""
    parts = (slice(1, None) if axis == moved_along else slice(-1) for axis in AXES)
    return volume[..., *parts].contiguous()


@torch.no_grad()
def overlaps(network, *volumes):
    """For each axis, the outputs of the two boxes at the same voxels."""
    still = network(*map(box, volumes))
    for axis in AXES:
        moved, length = network(*(box(each, axis) for each in volumes)), still.shape[axis] - 1
        yield still.narrow(axis, 1, length), moved.narrow(axis, 0, length)


def changed_labels(run, trainings):
    """The percentage of the voxels that either box labels, whose label differs."""
    data = segmentation_data.load(load_run(run, segmentation_settings.Settings).settings)
    images = [data.segmenter.prepare(case.read()[0]) for case in data.parts["test"]]
    shape = tuple(side + 1 for side in data.segmenter.patch)
    images = [resample(each, each.grid.with_shape(shape)).values[None] for each in images]
    for name in trainings:
        network, shares = TrainedUNet(run, name).network, []
        for image in images:
            for scores in overlaps(network, image):
                first, second = (each.argmax(1) for each in scores)
                shares.append(((first != second).sum() / (first + second > 0).sum()).item())
        yield 100 * fmean(shares)


def changed_field(run, trainings):
    """The length of the difference between the two displacements, in voxels."""
    data = registration_data.load(load_run(run, registration_settings.Settings).settings)
    scored = ScoredPairs(data, "test")
    pairs = [scored[index][1] for index in range(len(scored))]
    for name in trainings:
        network = load_registrar(run, name).displacement
        yield fmean(
            (first - second).norm(dim=1).mean().item()
            for pair in pairs
            for first, second in overlaps(network, pair.moving[None], pair.fixed[None])
        )
