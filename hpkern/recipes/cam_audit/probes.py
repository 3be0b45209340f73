"""A frozen backbone, and the small classifiers that are trained on top of it."""

import copy
from collections.abc import Sequence

import torch
from timm.models.resnet import ResNet
from torch import Tensor, nn

from hpkern.models.backbones import Classifier
from hpkern.ops.cam.functional import cam


class Probe(nn.Module):
    """`block`, global average pooling and a linear head. It takes what the trunk gives."""

    def __init__(self, block: nn.Module, channels: int, classes: int) -> None:
        super().__init__()
        self.block = block
        self.head = nn.Linear(channels, classes)
        # A random start would stay in the maps as noise.
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)

    def train(self, mode: bool = True) -> "Probe":
        """Batch normalisation keeps its pretrained statistics."""
        return super().train(False)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.head(self.block(inputs).mean((2, 3)))

    def maps(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """The logits (N, K), and every class's signed map (N, K, h, w), which omits the bias."""
        features = self.block(inputs)
        raw = cam(features, self.head.weight, relu=False, normalize=False)
        return self.head(features.mean((2, 3))), raw


class Trunk(nn.Module):
    """The part of a classifier's backbone that no probe changes. It takes normalised images.

    With `last_convolution`, a ResNet's last block moves into the probes, which train its last
    convolution.
    """

    def __init__(self, classifier: Classifier, last_convolution: bool) -> None:
        super().__init__()
        self.backbone = classifier.backbone.requires_grad_(False)
        self.channels, self.classes = classifier.head.in_features, classifier.head.out_features
        self.last_block: nn.Module = nn.Identity()
        if last_convolution:
            if not isinstance(self.backbone, ResNet):
                raise ValueError(f"--last-convolution needs a ResNet, got {classifier.name}")
            stage = self.backbone.get_submodule("layer4")
            assert isinstance(stage, nn.Sequential)
            self.last_block, stage[-1] = stage[-1], nn.Identity()
        self.eval()

    def forward(self, images: Tensor) -> Tensor:
        return self.backbone.forward_features(images)

    def new_probe(self) -> Probe:
        block = copy.deepcopy(self.last_block)
        if convolutions := [each for each in block.children() if isinstance(each, nn.Conv2d)]:
            convolutions[-1].requires_grad_()
        return Probe(block, self.channels, self.classes).eval()


class ProbeEnsemble(nn.Module):
    """The mean of several probes on one trunk."""

    def __init__(self, trunk: Trunk, probes: Sequence[Probe]) -> None:
        super().__init__()
        self.trunk, self.probes = trunk, nn.ModuleList(probes)

    def maps(self, images: Tensor) -> tuple[Tensor, Tensor]:
        inputs = self.trunk(images)
        each = [probe.maps(inputs) for probe in self.probes.children() if isinstance(probe, Probe)]
        logits, raw = zip(*each, strict=True)
        return torch.stack(logits).mean(0), torch.stack(raw).mean(0)
