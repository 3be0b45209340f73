import pytest
import torch
from torch import nn

from hpkern.recipes.stain_study.network import PatchClassifier, timm_classifier


def test_the_default_has_the_papers_layers():
    with torch.device("meta"):
        layers = list(PatchClassifier(3).modules())
    convolutions = [each for each in layers if isinstance(each, nn.Conv2d)]
    assert [each.out_channels for each in convolutions] == [
        32,
        64,
        64,
        128,
        128,
        256,
        256,
        512,
        512,
    ]
    assert [each.stride[0] for each in convolutions] == [1, 2, 1, 2, 1, 2, 1, 2, 1]
    assert [each.out_features for each in layers if isinstance(each, nn.Linear)] == [512, 3]


@pytest.mark.parametrize("name", ["test_resnet", "test_vit"])
def test_a_timm_model_stands_in_at_any_patch_size(name):
    network = timm_classifier(name, 3, size=40, pretrained=False)
    assert network.training and network(torch.randn(2, 3, 40, 40)).shape == (2, 3)


def test_a_patch_too_small_for_a_timm_model_is_named():
    with pytest.raises(ValueError, match="test_convnext cannot take patches of 16 pixels"):
        timm_classifier("test_convnext", 2, size=16, pretrained=False)
