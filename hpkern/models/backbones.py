"""timm backbones as classifiers: a feature map, global average pooling and a linear head."""

import logging
from collections.abc import Sequence
from typing import Any, Self

import timm
import torch
from timm.models import VGG, PretrainedCfg
from torch import Tensor, nn

from hpkern.ops.cam.functional import cam


def create_backbone(name: str, pretrained: bool) -> nn.Module:
    """A channels-last timm model without its classifier. Only `pretrained` downloads anything."""
    _pretrained_config(name)
    # VGG's 4096-wide layers are dropped below, and take seconds to initialise.
    narrow = name.startswith("vgg") and not pretrained
    options: dict[str, Any] = {"mlp_ratio": 1 / 4096} if narrow else {}
    loader = logging.getLogger("timm.models._builder")
    loader.addFilter(_not_about_auxiliary_head)
    try:
        model = timm.create_model(name, pretrained=pretrained, num_classes=0, **options)
    except Exception as error:  # the hub's client and the weights' reader share no base class
        if not pretrained:
            raise
        raise OSError(
            f"cannot get the pretrained weights of {name} from the Hugging Face hub. Check the "
            "connection, or copy a cache that holds them and point HF_HOME at it. "
            f"The cause: {error}"
        ) from error
    finally:
        loader.removeFilter(_not_about_auxiliary_head)
    if isinstance(model, VGG):
        model.pre_logits = nn.Identity()  # type: ignore[assignment]
    return model.to(memory_format=torch.channels_last)


class Normalize(nn.Module):
    """uint8 RGB (N, 3, H, W) to channels-last floats: (images / 255 − mean) / std."""

    offset: Tensor
    scale: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.register_buffer("offset", 255 * torch.tensor(mean).view(3, 1, 1), persistent=False)
        self.register_buffer("scale", 255 * torch.tensor(std).view(3, 1, 1), persistent=False)

    @classmethod
    def of(cls, backbone: str) -> Self:
        """Use the mean and deviation that the backbone's published weights were trained on."""
        checkpoint = _pretrained_config(backbone)
        return cls(checkpoint.mean, checkpoint.std)

    def forward(self, images: Tensor) -> Tensor:
        if images.dtype != torch.uint8:
            raise TypeError(f"images must be uint8, got {images.dtype}")
        values = images.to(self.scale.dtype, memory_format=torch.channels_last)
        return values.sub_(self.offset).div_(self.scale)


class Classifier(nn.Module):
    """A convolutional timm backbone under a linear head. It takes normalised images."""

    def __init__(self, backbone: str, classes: int, pretrained: bool) -> None:
        super().__init__()
        self.name = backbone
        backbone_model: Any = create_backbone(backbone, pretrained)  # timm has no common base class
        self.backbone = backbone_model
        self.head = nn.Linear(backbone_model.num_features, classes)

    def features(self, images: Tensor) -> Tensor:
        """The last feature map, (N, C, h, w)."""
        return self.backbone.forward_features(images)

    def forward(self, images: Tensor) -> Tensor:
        return self.classify(self.features(images))

    def classify(self, features: Tensor) -> Tensor:
        """Logits in the head's own precision, since bfloat16 would tie many of them."""
        with torch.autocast(features.device.type, enabled=False):
            return self.head(features.mean((2, 3), dtype=self.head.weight.dtype))

    def maps(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The logits (N, K), and every class's signed activation map (N, K, h, w)."""
        features = self.features(images)
        return self.classify(features), cam(features, self.head.weight, relu=False, normalize=False)

    def map_size(self, size: int) -> int:
        """The side of the maps of images of this size. Raises if the backbone cannot make any."""
        training = self.training
        try:
            with torch.no_grad():
                shape = self.eval().features(self.head.weight.new_zeros(1, 3, size, size)).shape
        except (RuntimeError, AssertionError) as error:
            raise ValueError(f"{self.name} cannot take images of {size} pixels: {error}") from error
        finally:
            self.train(training)
        if len(shape) != 4 or shape[1] != self.head.in_features:
            raise ValueError(
                f"expected a convolutional backbone, but the features of {self.name} have the "
                f"shape {tuple(shape)}, not (N, {self.head.in_features}, h, w)"
            )
        return shape[2]


def _pretrained_config(name: str) -> PretrainedCfg:
    try:
        checkpoint = timm.get_pretrained_cfg(name) if timm.is_model(name) else None
    except RuntimeError:  # an unknown tag
        checkpoint = None
    if checkpoint is None:
        raise ValueError(
            f"expected the name of a timm model, such as resnet50.tv_in1k, got {name!r}"
        )
    return checkpoint


def _not_about_auxiliary_head(record: logging.LogRecord) -> bool:
    """Inception's checkpoint has one, which is meant to go unused."""
    return "AuxLogits" not in record.getMessage()
