"""Agreement with other libraries, on a pretrained network and a photograph."""

import numpy as np
import pytest
import pytorch_grad_cam
import timm
import torch
from captum.attr import LayerGradCam
from matplotlib import cbook
from PIL import Image
from pytorch_grad_cam.utils.model_targets import ClassifierOutputTarget

from hpkern import Explainer, reference
from tests.explain.models import assert_near, features_and_gradient, raw_grad_cam

SIZE, BOW_TIE = (128, 96), 457


@pytest.fixture(scope="module")
def model():
    return timm.create_model("resnet18.a1_in1k", pretrained=True).eval()


@pytest.fixture(scope="module")
def inputs():
    photograph = Image.open(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False))
    image = torch.tensor(np.array(photograph.resize(SIZE[::-1]))).movedim(-1, 0)
    return (torch.stack([image, image.flip(-1)]) / 255 - 0.45) / 0.225


@pytest.mark.parametrize("layer", ["layer3", "layer4"])
@pytest.mark.parametrize("method", ["GradCAM", "XGradCAM", "HiResCAM", "LayerCAM"])
def test_agrees_with_pytorch_grad_cam(model, inputs, method, layer):
    with getattr(pytorch_grad_cam, method)(model, [model.get_submodule(layer)]) as peer:
        expected = peer(inputs, [ClassifierOutputTarget(BOW_TIE)] * 2)
    maps = Explainer(model, layer, method)(inputs, BOW_TIE).maps
    assert_near(maps[:, 0], torch.from_numpy(expected))


def test_agrees_with_captum_and_float64(model, inputs):
    result = Explainer(model)(inputs, BOW_TIE)
    assert_near(result.raw, LayerGradCam(model, model.layer4).attribute(inputs, BOW_TIE))
    pair = features_and_gradient(model, "layer4", inputs, lambda y: y[:, BOW_TIE].sum())
    assert_near(result.maps, reference.cam(raw_grad_cam(*pair)[:, None], torch.ones(1, 1), SIZE))
