"""The segmentation recipe's network and whole-volume inference, against MONAI's."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from monai.inferers import sliding_window_inference
from monai.networks.nets import BasicUNet
from torch import nn

from hpkern.data.volumes import resample
from hpkern.recipes.segmentation import segmenter as module
from hpkern.recipes.segmentation import windows
from hpkern.recipes.segmentation.network import unet
from hpkern.recipes.segmentation.segmenter import Segmenter
from tests.commands import python
from tests.data.volume_samples import centred, noise, triples


class Small(nn.Module):
    """Like the U-Net, but quick. Its norm makes each window's scores differ from the next one's."""

    def __init__(self, classes):
        super().__init__()
        self.features = nn.Sequential(nn.Conv3d(1, 3, 3, padding=1), nn.InstanceNorm3d(3))
        self.final_conv = nn.Conv3d(3, classes, 1)

    def forward(self, x):
        return self.final_conv(self.features(x))


def by_monai(network, image, patch):
    return sliding_window_inference(image[None], patch, 4, network, mode="gaussian")[0]


@pytest.mark.parametrize(
    ("norm", "options"),
    [("group", {"num_groups": 2}), ("instance", {"affine": True}), ("batch", {})],
)
def test_the_network_is_monais_basic_unet(norm, options):
    ours = unet(3, 2, norm, "max", channels=2)
    torch.manual_seed(0)
    theirs = BasicUNet(3, 2, 3, (2, 2, 4, 8, 16, 2), norm=(norm, options))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    x = torch.rand(1, 2, 32, 32, 32)
    torch.testing.assert_close(ours(x), theirs(x), rtol=0, atol=1e-4)


@torch.no_grad()
@given(triples(st.integers(4, 8)), triples(st.integers(0, 14)), st.integers(0, 2))
def test_slabs_join_into_monais_scores(patch, extra, axis):
    network, image = Small(2), torch.rand(1, *np.add(patch, extra))
    slabs = [each.clone() for each in windows.blended_slabs(network, image, patch, axis)]
    assert max(slab.shape[1] for slab in slabs) <= patch[axis]
    whole = torch.cat(slabs, 1).movedim(1, axis + 1)
    torch.testing.assert_close(whole, by_monai(network, image, patch))


@torch.no_grad()
@given(
    shape=triples(st.integers(3, 20)),
    degrees=triples(st.sampled_from([0, 90, 180, 7])),
    spacing=triples(st.sampled_from([0.6, 1, -1, 1.7])),
    classes=st.sampled_from([2, 7]),
    run_format=st.sampled_from([1, 2]),
)
def test_labels_are_the_argmax_of_whole_scores(
    monkeypatch, shape, degrees, spacing, classes, run_format
):
    monkeypatch.setattr(module, "_SCORES_AT_ONCE", 500)
    image, network = noise(centred(shape, degrees, spacing)), Small(classes)
    ids = (0, *range(299, 298 + classes))
    segmenter = Segmenter((1, 1, 1), (8, 8, 8), ids, format=run_format)
    prepared = segmenter.prepare(image)
    scores = prepared.with_values(by_monai(network, prepared.values, (8, 8, 8)))
    if run_format == 2:  # the padding is cropped, so that its scores reach no voxel
        size = np.round(image.grid.canonical().extent).astype(int)
        scores = resample(scores, prepared.grid.with_shape(size))
    scores = resample(scores, image.grid).values
    found = segmenter.segment(network, image)
    assert found.grid.matches(image.grid)
    chosen = torch.searchsorted(torch.tensor(ids), found.values.long().contiguous())
    assert (scores.amax(0) - scores.gather(0, chosen[None])).max() < 1e-3


def test_many_classes_are_never_all_held(monkeypatch):
    monkeypatch.setattr(module, "_SCORES_AT_ONCE", 118 * 16 * 16 * 2)
    network, shapes = Small(118), []
    network.final_conv.register_forward_hook(lambda *call: shapes.append(call[2].shape[2:]))
    segmenter = Segmenter((1, 1, 1), (8, 8, 8), tuple(range(118)), format=2)
    segmenter.segment(network, noise(centred((16, 16, 40))))
    assert shapes == [(2, 16, 16)] * 20


@pytest.mark.slow
def test_118_classes_of_a_whole_ct_fit_in_3_gib(much_memory):
    program = """
import resource, numpy, torch
from hpkern.data.volumes import Volume
from hpkern.recipes.segmentation.network import unet
from hpkern.recipes.segmentation.segmenter import Segmenter
segmenter = Segmenter((1, 1, 1), (96, 96, 96), tuple(range(118)), format=2)
image = Volume(torch.rand(256, 256, 400), numpy.eye(4))
segmenter.segment(unet(118, 16, "group", "bpca").eval(), image)
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20)
"""
    assert float(python("-c", program).stdout) < 3
