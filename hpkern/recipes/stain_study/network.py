"""The small patch classifier, following Tellez et al. 2019."""

from typing import Any

import torch
from torch import Tensor, nn

from hpkern.models.backbones import create_backbone

_MULTIPLES = (1, 2, 2, 4, 4, 8, 8, 16, 16)
_SLOPE = 0.2


class PatchClassifier(nn.Module):
    """Nine 3×3 convolutions, every second one at stride 2, then pooling and two linear layers.

    Takes (N, 3, H, W) patches of any size and returns (N, classes) logits.

    Args:
        classes: The number of logits.
        width: The channels of the first convolution. The last has 16 times as many, as has the
            hidden linear layer.
    """

    def __init__(self, classes: int, width: int = 32) -> None:
        super().__init__()
        self.features = nn.Sequential()
        channels = 3
        for index, multiple in enumerate(_MULTIPLES):
            inputs, channels = channels, width * multiple
            self.features.append(
                nn.Sequential(
                    nn.Conv2d(inputs, channels, 3, stride=1 + index % 2, padding=1, bias=False),
                    nn.BatchNorm2d(channels),
                    nn.LeakyReLU(_SLOPE, inplace=True),
                )
            )
        self.head = nn.Sequential(
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Dropout(0.5),
            nn.Linear(channels, channels),
            nn.LeakyReLU(_SLOPE, inplace=True),
            nn.Linear(channels, classes),
        )
        self.to(memory_format=torch.channels_last)

    def forward(self, patches: Tensor) -> Tensor:
        return self.head(self.features(patches))


def timm_classifier(name: str, classes: int, size: int, pretrained: bool) -> nn.Module:
    """Any timm model under a new linear head. One with a fixed input size gets resized patches."""
    backbone: Any = create_backbone(name, pretrained)
    network = nn.Sequential()
    if backbone.pretrained_cfg.get("fixed_input_size"):
        network.append(nn.Upsample(backbone.pretrained_cfg["input_size"][1:], mode="bilinear"))
    network.append(backbone)
    try:
        with torch.no_grad():
            features = network.eval()(torch.zeros(1, 3, size, size))
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"{name} cannot take patches of {size} pixels: {error}") from error
    return network.append(nn.Linear(features.shape[1], classes)).train()
