import pytest
import timm
import torch

from hpkern.models.backbones import Classifier, Normalize, create_backbone


@pytest.fixture
def no_hub(monkeypatch):
    def refuse(*arguments, **options):
        raise ConnectionError("no route to the hub")

    monkeypatch.setattr(timm.models._hub, "hf_hub_download", refuse)


@pytest.mark.parametrize(
    ("name", "width", "side", "parameters"),
    [
        ("vgg16.tv_in1k", 512, 7, 14_714_688),
        ("inception_v3.tv_in1k", 2048, 5, 21_785_568),
        ("resnet50.a1_in1k", 2048, 7, 23_508_032),
    ],
)
def test_the_papers_backbones_end_in_a_feature_map(no_hub, name, width, side, parameters):
    network = Classifier(name, 2, pretrained=False)
    assert (network.head.in_features, network.map_size(224)) == (width, side)
    assert sum(each.numel() for each in network.backbone.parameters()) == parameters
    assert network.training


def test_a_maps_mean_is_the_logit_without_its_bias():
    network, images = Classifier("test_resnet", 3, False).eval(), torch.randn(2, 3, 64, 96)
    logits, maps = network.maps(images)
    torch.testing.assert_close(logits, network(images))
    torch.testing.assert_close(maps.mean((2, 3)), logits - network.head.bias)
    with torch.autocast("cpu", torch.bfloat16):
        assert [each.dtype for each in network.maps(images)] == [torch.float32] * 2


def test_images_get_their_checkpoints_statistics():
    white = torch.full((1, 3, 2, 2), 255, dtype=torch.uint8)
    assert Normalize.of("inception_v3.tv_in1k")(white).unique().tolist() == [1]
    result = Normalize.of("resnet50.a1_in1k")(white)
    assert result[0, 0, 0, 0].item() == pytest.approx((1 - 0.485) / 0.229)
    assert result.is_contiguous(memory_format=torch.channels_last)
    with pytest.raises(TypeError, match="must be uint8"):
        Normalize.of("resnet50")(result)


def test_a_failed_download_names_the_model_and_the_cause(no_hub):
    with pytest.raises(OSError, match=r"weights of test_resnet.*HF_HOME.*no route to the hub"):
        create_backbone("test_resnet", pretrained=True)


@pytest.mark.parametrize("name", ["resnet51x", "resnet50.no_such_tag", "hf-hub:someone/model"])
def test_unknown_names_are_refused(no_hub, name):
    with pytest.raises(ValueError, match=f"timm model.*{name}"):
        create_backbone(name, pretrained=True)


def test_backbones_that_give_no_map_are_refused():
    with pytest.raises(ValueError, match="vgg11 cannot take images of 16 pixels"):
        Classifier("vgg11", 2, False).map_size(16)
    with pytest.raises(ValueError, match="expected a convolutional backbone"):
        Classifier("test_vit", 2, False).map_size(160)
