"""The network that some settings describe."""

import copy
from typing import cast

from timm.models import ResNet, is_model_in_modules

from hpkern.models.backbones import create_backbone
from hpkern.models.multi_view import MultiViewTransformer, PlainTransformer, View
from hpkern.models.mvt_ofml import MvtOfml
from hpkern.recipes.mvt_ofml.settings import Settings
from hpkern.recipes.mvt_ofml.variants import Variant


def create_resnet(name: str, pretrained: bool) -> ResNet:
    if not is_model_in_modules(name, ["resnet"]):
        raise ValueError(
            f"--backbone must be a timm ResNet, such as resnet50.a1_in1k, got {name!r}"
        )
    return cast(ResNet, create_backbone(name, pretrained))


def create_network(settings: Settings, variant: Variant, classes: int, resnet: ResNet) -> MvtOfml:
    """The network gets a copy of `resnet`, so that all variants can start from the same one."""
    views = list(map(View, settings.patches, settings.widths, settings.heads))
    transformer: MultiViewTransformer | PlainTransformer | None = None
    if variant.transformer == "multi-view":
        transformer = MultiViewTransformer(views, settings.size, settings.depth)
    elif variant.transformer == "plain":
        transformer = PlainTransformer(views[1], settings.size, settings.depth)
    return MvtOfml(
        classes,
        copy.deepcopy(resnet) if variant.resnet else None,
        transformer,
        ensemble=variant.ensemble,
        fusion=variant.fusion,
        tap=variant.tap,
    )
