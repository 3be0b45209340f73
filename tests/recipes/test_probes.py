import copy

import pytest
import torch

from hpkern.models.backbones import Classifier
from hpkern.recipes.cam_audit.probes import Trunk


@pytest.mark.parametrize(
    ("last_convolution", "trained"), [(False, []), (True, ["block.conv2.weight"])]
)
def test_trunk_and_probe_make_up_the_classifier(last_convolution, trained):
    classifier = Classifier("test_resnet", 3, pretrained=False).eval()
    for weight in classifier.parameters():
        torch.nn.init.normal_(weight, std=0.2)
    trunk = Trunk(copy.deepcopy(classifier), last_convolution)
    probe = trunk.new_probe().train()
    probe.head.load_state_dict(classifier.head.state_dict())
    images = torch.randn(2, 3, 64, 64)
    logits, raw = probe.maps(trunk(images))
    torch.testing.assert_close((logits, raw), classifier.maps(images))
    torch.testing.assert_close(probe(trunk(images)), raw.mean((2, 3)) + probe.head.bias)
    names = [name for name, weight in probe.named_parameters() if weight.requires_grad]
    assert names == [*trained, "head.weight", "head.bias"]
    assert not any(weight.requires_grad for weight in trunk.parameters())


def test_the_last_convolution_needs_a_resnet():
    with pytest.raises(ValueError, match="needs a ResNet, got test_convnext"):
        Trunk(Classifier("test_convnext", 2, pretrained=False), last_convolution=True)
