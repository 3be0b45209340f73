import pytest
import torch
from torch import nn
from torch.nn import functional as F

from hpkern import Explainer
from tests.explain.models import assert_near, classifier, features_and_gradient, raw_grad_cam


def total(values):
    return values.sum(tuple(range(2, values.dim())), keepdim=True)


def grad_cam_plus_plus(a, g):
    """Equations 10 and 11 of Chattopadhay et al., for Y = exp(score) and without that factor."""
    alpha = (g**2 / (2 * g**2 + total(a) * g**3)).nan_to_num()
    return (total(alpha * g.relu()) * a).sum(1)


FORMULAS = {
    "gradcam": raw_grad_cam,
    "gradcam++": grad_cam_plus_plus,
    "xgradcam": lambda a, g: ((total(a * g) / total(a)).nan_to_num() * a).sum(1),
    "hirescam": lambda a, g: (g * a).sum(1),
    "layercam": lambda a, g: (g.relu() * a).sum(1),
}


@pytest.mark.parametrize("size", [(30,), (20, 28), (8, 12, 10)], ids=str)
@pytest.mark.parametrize("method", FORMULAS)
def test_matches_its_formula_in_float64(method, size):
    model, inputs = classifier(axes=len(size)), torch.randn(2, 3, *size)
    model.stem[1].bias.data[0] = -100  # a dead channel, for the divisions
    result = Explainer(model, "stem", method)(inputs, [2, 0])
    for k, klass in enumerate([2, 0]):
        pair = features_and_gradient(model, "stem", inputs, lambda y, c=klass: y[:, c].sum())
        raw = FORMULAS[method](*pair)
        assert_near(result.raw[:, k], raw)
        mode = ["linear", "bilinear", "trilinear"][len(size) - 1]
        maps = F.interpolate(raw[:, None].relu(), size, mode=mode).flatten(1)
        low, high = maps.aminmax(dim=1, keepdim=True)
        maps = ((maps - low) / (high - low)).nan_to_num().float()
        torch.testing.assert_close(result.maps[:, k].flatten(1), maps, rtol=0, atol=1e-4)


def test_cam_uses_the_heads_weights_and_grad_cam_is_cam_over_the_area():
    model, inputs = classifier(), torch.randn(2, 3, 20, 28)
    raw = Explainer(model, method="cam")(inputs, "all").raw
    assert_near(raw, torch.einsum("kc,nchw->nkhw", model.head.weight, model[:2](inputs)))
    assert_near(Explainer(model, method="Grad-CAM")(inputs, "all").raw, raw / (5 * 7))


def test_cam_sees_through_a_relu_before_the_pooling():
    model, inputs = classifier(), torch.randn(2, 3, 20, 28)
    before, after = (Explainer(model, name, "cam")(inputs).raw for name in ("body.1", "body"))
    assert_near(before, after)


@pytest.mark.parametrize("layer", ["stem", "body"])
def test_cam_refuses_a_layer_that_is_not_average_pooled(layer):
    model = classifier()
    model.pool = nn.AdaptiveMaxPool2d(1)
    with pytest.raises(ValueError, match="global average pooling"):
        Explainer(model, layer, "cam")(torch.randn(1, 3, 16, 16))


def test_classes_may_be_predicted_shared_per_image_or_all():
    model, inputs = classifier(), torch.randn(2, 3, 16, 16)
    explain = Explainer(model)
    every = explain(inputs, "all")
    assert torch.equal(every.logits, model(inputs))
    for given, classes in [
        (None, every.logits.argmax(1, keepdim=True).tolist()),
        ([2, 0], [[2, 0], [2, 0]]),
        (range(2), [[0, 1], [0, 1]]),
        (torch.tensor([[1, 2], [0, 0]]), [[1, 2], [0, 0]]),
    ]:
        result = explain(inputs, given)
        assert result.classes.tolist() == classes
        assert torch.equal(result.maps, every.maps[torch.arange(2)[:, None], result.classes])


def test_a_target_explains_a_segmentation():
    model = nn.Sequential(*classifier()[:2], nn.Conv2d(8, 2, 1), nn.Upsample(scale_factor=4))
    inputs, region = torch.randn(2, 3, 16, 16), torch.rand(2, 16, 16) > 0.5

    def foreground(logits):
        return (logits.softmax(1)[:, 1] * region).sum((1, 2))

    result = Explainer(model)(inputs, target=foreground)
    assert (result.layer, result.logits.shape) == ("1", (2, 2, 16, 16))
    pair = features_and_gradient(model, "1", inputs, lambda y: foreground(y).sum())
    assert_near(result.raw[:, 0], raw_grad_cam(*pair))


def test_saves_nothing_from_before_the_layer_and_runs_the_trunk_once():
    model, inputs = classifier(), torch.randn(4, 3, 64, 64, requires_grad=True)
    explain, saved, trunk = Explainer(model, "body"), [], []
    explain(inputs)
    model.stem.register_forward_hook(lambda *call: trunk.append(call[2].requires_grad))
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        result = explain(inputs, "all")
    assert trunk == [False]
    assert max(each.numel() for each in saved) <= model.head.weight.numel()
    assert not (
        result.maps.requires_grad or result.raw.requires_grad or result.logits.requires_grad
    )


@pytest.mark.gpu
@pytest.mark.parametrize("method", FORMULAS)
def test_on_a_gpu_matches_the_cpu_and_never_waits_for_it(method):
    model, inputs = classifier().double(), torch.randn(2, 3, 20, 28).double()
    expected = Explainer(model, "stem", method)(inputs, [2, 0])
    explain, inputs = Explainer(model.cuda(), "stem", method), inputs.cuda()
    explain(inputs, [2, 0])
    torch.cuda.set_sync_debug_mode("error")
    try:
        explain(inputs)
        result = explain(inputs, [2, 0])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_near(result.maps.cpu(), expected.maps)
