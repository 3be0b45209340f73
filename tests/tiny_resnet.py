"""Registers `tiny_resnet` with timm. It has a few thousand weights; timm's smallest has 500,000."""

from timm.models import build_model_with_cfg, register_model, resnet

NAME = "tiny_resnet"


def tiny_resnet(pretrained=False, **options):
    shape = {"layers": (1, 1, 1, 1), "channels": (4, 4, 4, 8), "stem_type": "deep", "stem_width": 4}
    # avg_down avoids strided 1×1 convolutions. With so few channels, their channels-last backward
    # pass corrupts the heap in PyTorch 2.14.
    return build_model_with_cfg(
        resnet.ResNet, NAME, pretrained, block=resnet.BasicBlock, avg_down=True, **shape, **options
    )


# timm takes a model's family and configuration from the module that defines it.
tiny_resnet.__module__ = resnet.__name__
resnet.default_cfgs[NAME] = resnet.default_cfgs["test_resnet"]
register_model(tiny_resnet)
