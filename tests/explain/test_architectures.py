import pytest
import timm
import torch
from monai.networks import nets
from timm.models.swin_transformer import SwinTransformer
from timm.models.vision_transformer import VisionTransformer
from torch import nn
from torchvision import models

from hpkern import Explainer
from tests.explain.models import assert_near, features_and_gradient, raw_grad_cam

IMAGE, VOLUME = (3, 64, 96), (1, 32, 32, 48)


def timm_vit(**options):
    return VisionTransformer(
        IMAGE[1:], 16, num_classes=3, embed_dim=16, depth=2, num_heads=2, **options
    )


def timm_swin():
    return SwinTransformer(
        IMAGE[1:], num_classes=3, embed_dim=8, depths=(1, 1), num_heads=(1, 2), window_size=4
    )


def torchvision_vit():
    model = models.VisionTransformer(64, 16, 2, 2, 16, 32, num_classes=3)
    nn.init.normal_(model.heads.head.weight)
    return model


def first(output):
    return output


def last(output):
    return output.movedim(-1, 1)


def tokens(prefix, *grid):
    return lambda output: last(output[:, prefix:].unflatten(1, grid))


# The model, its input, the layer to be found, and how that layer's output is laid out.
ARCHITECTURES = {
    "timm ResNet": (lambda: timm.create_model("test_resnet"), IMAGE, "layer4", first),
    "timm ConvNeXt": (lambda: timm.create_model("test_convnext"), IMAGE, "norm_pre", first),
    "timm ViT": (timm_vit, IMAGE, "blocks.1.norm1", tokens(1, 4, 6)),
    "timm ViT, registers": (
        lambda: timm_vit(reg_tokens=4),
        IMAGE,
        "blocks.1.norm1",
        tokens(5, 4, 6),
    ),
    "timm ViT, mean": (lambda: timm_vit(global_pool="avg"), IMAGE, "norm", tokens(1, 4, 6)),
    "timm ViT, attention pool": (
        lambda: timm_vit(global_pool="map"),
        IMAGE,
        "norm",
        tokens(1, 4, 6),
    ),
    "timm Swin": (timm_swin, IMAGE, "norm", last),
    "torchvision DenseNet": (lambda: models.DenseNet(4, (1, 1), 8), IMAGE, "features", first),
    "torchvision ViT": (
        torchvision_vit,
        (3, 64, 64),
        "encoder.layers.encoder_layer_1.ln_1",
        tokens(1, 4, 4),
    ),
    "torchvision Swin": (
        lambda: models.SwinTransformer([4, 4], 8, [1, 1], [1, 2], [4, 4]),
        IMAGE,
        "permute",
        first,
    ),
    "MONAI DenseNet": (
        lambda: nets.DenseNet(3, 1, 2, 8, 4, (1, 1)),
        VOLUME,
        "class_layers.relu",
        first,
    ),
    "MONAI DenseNet, 1D": (
        lambda: nets.DenseNet(1, 12, 2, 8, 4, (1, 1)),
        (12, 200),
        "class_layers.relu",
        first,
    ),
    "MONAI ResNet": (
        lambda: nets.resnet10(n_input_channels=1, widen_factor=1 / 16, conv1_t_size=3),
        VOLUME,
        "layer4",
        first,
    ),
    "MONAI ViT": (
        lambda: nets.ViT(
            1, VOLUME[1:], (8, 16, 16), 12, 24, 2, 2, classification=True, post_activation=None
        ),
        VOLUME,
        "blocks.1.norm1",
        tokens(1, 4, 2, 3),
    ),
}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_finds_the_layer_and_its_layout(name):
    build, shape, layer, view = ARCHITECTURES[name]
    model, inputs = build(), torch.randn(2, *shape)
    result = Explainer(model)(inputs, 1)
    assert (result.layer, result.maps.shape) == (layer, (2, 1, *shape[1:]))
    pair = features_and_gradient(
        model, layer, inputs, lambda y: (y[0] if isinstance(y, tuple) else y)[:, 1].sum()
    )
    assert_near(result.raw[:, 0], raw_grad_cam(*map(view, pair)))


@pytest.mark.parametrize(
    ("build", "layer"),
    [
        (lambda: nets.UNet(2, 1, 2, (4, 8, 8), (2, 2), num_res_units=1), "model.1"),
        (lambda: nets.AttentionUnet(2, 1, 2, (4, 8, 8), (2, 2)), "model.1"),
        (lambda: nets.BasicUNet(2, 1, 2, (4,) * 6), "upcat_1"),
    ],
    ids=["UNet", "AttentionUnet", "BasicUNet"],
)
def test_a_u_net_is_explained_before_its_logits(build, layer):
    result = Explainer(build())(torch.randn(2, 1, 32, 48), target=lambda y: y[:, 1].mean((1, 2)))
    assert (result.layer, result.probabilities) == (layer, None)


def test_a_vits_last_block_is_refused_with_the_reason():
    with pytest.raises(ValueError, match=r"patches of layer 'blocks\.1': only the class token"):
        Explainer(timm_vit(), "blocks.1")(torch.randn(2, *IMAGE))


def test_a_head_of_zeros_does_not_fix_the_choice():
    model, inputs = torchvision_vit(), torch.randn(1, 3, 64, 64)
    explain = Explainer(model)
    nn.init.zeros_(model.heads.head.weight)
    assert explain(inputs).blank.all()
    nn.init.normal_(model.heads.head.weight)
    assert explain(inputs).layer.endswith("ln_1")


def test_a_given_layer_may_be_early_channels_last_or_reshaped():
    model, inputs = timm_swin(), torch.randn(2, *IMAGE)
    result = Explainer(model, model.layers[0])(inputs)
    assert (result.layer, result.raw.shape) == ("layers.0", (2, 1, 16, 24))
    turned = Explainer(model, "layers.0", reshape=lambda x: x.permute(0, 3, 2, 1))(inputs)
    assert_near(turned.raw, result.raw.mT)


def test_a_nan_input_misleads_neither_the_search_nor_the_other_images():
    model, inputs = timm_vit(), torch.randn(2, *IMAGE)
    clean = Explainer(model)(inputs)
    inputs[0, 0, 0, 0] = torch.nan
    result = Explainer(model)(inputs)
    assert result.layer == clean.layer
    assert result.maps[0].isnan().all()
    assert torch.equal(result.maps[1], clean.maps[1])


@pytest.mark.parametrize("patch", [(4, 8, 16), (8, 8, 16)], ids=str)
def test_a_perceptron_vit_with_unequal_patch_sides(patch):
    """The first has as many tokens as patches of 8×8×8 would give."""
    options = {"proj_type": "perceptron", "classification": True}
    model = nets.ViT(1, 32, patch, 12, 12, num_layers=1, num_heads=2, **options)
    result = Explainer(model)(torch.randn(1, 1, 32, 32, 32))
    assert result.raw.shape[2:] == tuple(32 // side for side in patch)
