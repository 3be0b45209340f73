"""Situations in which CAM libraries are known to fail, and bad input."""

import contextlib
import gc
import weakref

import pytest
import torch
from torch import distributed, nn
from torch.utils.checkpoint import checkpoint

from hpkern import Explainer
from tests.explain.models import Net, assert_near, classifier, state_of


@pytest.fixture
def model():
    return classifier()


@pytest.fixture
def inputs():
    return torch.randn(4, 3, 16, 24)


def rewired(model, forward):
    """A classifier's modules under another forward pass."""
    return Net(forward, stem=model.stem, body=model.body, rest=model[2:])


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("frozen", [False, True])
def test_any_grad_mode_gives_the_same_map_and_is_restored(model, inputs, mode, frozen):
    expected = Explainer(model)(inputs, 1).maps
    model[:2].requires_grad_(not frozen)
    with mode():
        before = state_of(model)
        result = Explainer(model)(inputs.clone(), torch.ones(4, 1, dtype=torch.long))
        assert state_of(model) == before
    assert torch.equal(result.maps, expected)


def test_a_model_that_was_loaded_under_inference_mode(model, inputs):
    with torch.inference_mode():
        loaded = classifier()
        loaded.load_state_dict(model.state_dict())
        weight = loaded.head.weight
        result = Explainer(loaded, "stem")(inputs)
    assert torch.equal(result.raw, Explainer(model, "stem")(inputs).raw)
    assert loaded.head.weight is weight


@pytest.mark.parametrize("layer", [None, "stem", "body.0"])
def test_gradient_checkpointing(model, inputs, layer):
    def forward(m, x):
        return checkpoint(lambda x: m.rest(m.body(m.stem(x))), x, use_reentrant=False)

    result = Explainer(rewired(model, forward), layer)(inputs, "all")
    assert torch.equal(result.raw, Explainer(model, layer)(inputs, "all").raw)


def test_a_backbone_under_the_models_own_no_grad(model, inputs):
    backbone = torch.no_grad()(lambda m, x: m.body(m.stem(x)))
    wired = rewired(model, lambda m, x: m.rest(backbone(m, x)))
    assert_near(Explainer(wired)(inputs).raw, Explainer(model)(inputs).raw)


@pytest.mark.parametrize("method", ["gradcam", "hirescam"])
def test_an_in_place_operation_after_the_layer(model, inputs, method):
    expected = Explainer(model, "body.1", method)(inputs).raw
    model.body[2].inplace = True
    assert torch.equal(Explainer(model, "body.1", method)(inputs).raw, expected)


def test_one_class_is_broadcast_over_the_batch(model, inputs):
    explain = Explainer(model)
    singles = torch.cat([explain(image[None], 2).raw for image in inputs])
    assert_near(explain(inputs, 2).raw, singles)
    assert_near(explain(inputs, [2]).raw, singles)


def test_a_batch_with_different_predictions_equals_its_singles(model, inputs):
    model.head.bias.data -= model(inputs).mean(0)
    explain = Explainer(model)
    batch = explain(inputs)
    assert len(batch.classes.unique()) > 1
    assert_near(batch.raw, torch.cat([explain(image[None]).raw for image in inputs]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_constant_and_negative_maps_are_zeros_and_flagged(model, inputs, dtype):
    model.body[1].weight.data[0], model.body[1].bias.data[0] = 0, 1
    model.head.weight.data = torch.stack([torch.eye(8)[0], -torch.ones(8), torch.ones(8)])
    result = Explainer(model.to(dtype))(inputs.to(dtype), "all")
    assert result.blank.tolist() == [[True, True, False]] * 4
    assert not result.maps[:, :2].any()
    assert result.maps[:, 2].amax((1, 2)).tolist() == [1] * 4


@pytest.mark.parametrize("method", ["cam", "gradcam", "gradcam++", "xgradcam", "layercam"])
def test_bfloat16_and_autocast(model, inputs, method):
    exact = Explainer(model, method=method)(inputs, 0).raw
    with torch.autocast("cpu"):
        mixed = Explainer(model, method=method)(inputs, 0)
    narrow = Explainer(model.bfloat16(), method=method)(inputs.bfloat16(), 0)
    for result in (mixed, narrow):
        assert result.maps.dtype == torch.float32
        assert_near(result.raw, exact, 0.03)


def test_a_model_in_training_is_left_exactly_as_it_was(model, inputs):
    model.train()
    model.stem[1].eval()
    model(inputs).sum().backward()
    before = state_of(model)
    result = Explainer(model)(inputs)
    assert state_of(model) == before
    assert torch.equal(result.maps, Explainer(model.eval())(inputs).maps)


def test_hooks_and_activations_live_only_during_the_call(model, inputs):
    seen = []
    model.pool.register_forward_pre_hook(lambda _, given: seen.append(weakref.ref(given[0])))
    before = state_of(model)
    gc.disable()
    try:
        explainers = [Explainer(model) for _ in range(3)]
        results = [explain(inputs) for explain in explainers]
        assert results and seen and not any(reference() is not None for reference in seen)
    finally:
        gc.enable()
    assert state_of(model) == before
    with torch.no_grad(), pytest.raises(RuntimeError, match="channels"):
        explainers[0](inputs[:, :2])
    assert state_of(model) == before


@pytest.fixture
def process_group(tmp_path):
    distributed.init_process_group("gloo", f"file://{tmp_path}/store", world_size=1, rank=0)
    yield
    distributed.destroy_process_group()


def never_compiled(*_):
    raise AssertionError("the explainer must run the model eagerly")


@pytest.mark.parametrize("layer", [None, "body", "module.body"])
@pytest.mark.parametrize("wrap", [nn.DataParallel, nn.parallel.DistributedDataParallel])
def test_parallel_models_are_unwrapped(model, inputs, wrap, layer, process_group):
    expected, wrapped = Explainer(model)(inputs).maps, wrap(model)
    result = Explainer(wrapped, layer)(inputs.to(model.head.weight.device))
    assert result.layer == "body"
    torch.testing.assert_close(result.maps.cpu(), expected)


def test_compiled_models_and_parts_run_eagerly(model, inputs):
    expected = Explainer(model, "body.0")(inputs).maps
    model.body.compile(backend=never_compiled)
    compiled = torch.compile(model, backend=never_compiled)
    assert torch.equal(Explainer(compiled, "body.0")(inputs).maps, expected)


@pytest.mark.parametrize("squeezed", [False, True])
@pytest.mark.parametrize("batch", [1, 4])
def test_a_single_logit(inputs, squeezed, batch):
    model = classifier(classes=1)
    wired = rewired(model, lambda _, x: model(x).squeeze() if squeezed else model(x))
    result = Explainer(wired)(inputs[:batch], 0)
    assert result.maps.shape == (batch, 1, 16, 24)
    assert_near(result.raw, Explainer(model, method="cam")(inputs[:batch], 0).raw / 24)
    assert_near(Explainer(wired)(inputs[:batch], target=torch.neg).raw, -result.raw)


def test_sizes_are_in_tensor_order():
    result = Explainer(classifier(axes=3))(torch.randn(2, 3, 8, 12, 20), [0, 1])
    assert (result.raw.shape, result.maps.shape) == ((2, 2, 2, 3, 5), (2, 2, 8, 12, 20))


WIRINGS = {
    "plain": lambda m, x: m.rest(m.body(m.stem(x))),
    "twice": lambda m, x: m.rest(m.body(m.stem(x)) + m.body(m.stem(-x))),
    "skipped": lambda m, x: m.stem(x).mean((2, 3)),
    "unused": lambda m, x: (m.stem(x).mean((2, 3)), m.body(x.repeat(1, 2, 1, 1))),
    "detached": lambda m, x: m.rest(m.body(m.stem(x)).detach()),
    "spatial": lambda m, x: m.body(m.stem(x)),
}


@pytest.mark.parametrize(
    ("wiring", "options", "call", "kind", "message"),
    [
        ("twice", {"layer": "body"}, {}, ValueError, "'body' is called 2 times"),
        ("twice", {}, {}, ValueError, r"(?s)no layer .* 'body' is called 2 times"),
        ("skipped", {"layer": "body"}, {}, ValueError, "does not depend on layer 'body'"),
        ("unused", {"layer": "body"}, {}, ValueError, "does not depend on layer 'body'"),
        ("detached", {"layer": "body"}, {}, ValueError, "does not depend on layer 'body'"),
        ("spatial", {}, {}, ValueError, r"gave \(4, 8, 4, 6\); pass target="),
        ("plain", {"layer": "bdy"}, {}, ValueError, r"no layer 'bdy'; the nearest .* \['body'"),
        ("plain", {"layer": nn.ReLU()}, {}, ValueError, "part of the model"),
        ("plain", {"layer": ["body"]}, {}, TypeError, r"got \['body'\]"),
        ("plain", {"layer": "rest.head"}, {}, ValueError, r"no feature map .* among \['body'"),
        ("plain", {"method": "lime"}, {}, ValueError, "'layercam'], got 'lime'"),
        ("plain", {}, {"classes": 3}, ValueError, "class 3 is out of range: .* 0 to 2"),
        ("plain", {}, {"classes": [0, -1]}, ValueError, "class -1 is out of range"),
        ("plain", {}, {"classes": 1.0}, TypeError, "got 1.0"),
        ("plain", {}, {"classes": "cat"}, TypeError, "got 'cat'"),
        ("plain", {}, {"classes": []}, TypeError, r"got \[\]"),
        ("plain", {}, {"classes": torch.sum}, TypeError, "passed as target="),
        ("plain", {}, {"classes": torch.arange(4)}, ValueError, r"labels\[:, None\]"),
        ("plain", {}, {"target": torch.sum}, ValueError, r"target must return .* got \(\)"),
        ("plain", {}, {"inputs": torch.ones(3, 8)}, ValueError, r"got \(3, 8\)"),
        ("plain", {}, {"inputs": [torch.ones(1, 3, 8, 8)]}, TypeError, "go in args="),
        ("plain", {}, {"args": torch.ones(4)}, TypeError, "args must be a tuple"),
        ("plain", {"layer": "body", "reshape": torch.flatten}, {}, ValueError, "no feature map"),
    ],
)
def test_bad_input_is_named_and_leaves_the_model(
    model, inputs, wiring, options, call, kind, message
):
    wired = rewired(model, WIRINGS[wiring]).train()
    before = state_of(wired)
    with pytest.raises(kind, match=message):
        Explainer(wired, **options)(**{"inputs": inputs, **call})
    assert state_of(wired) == before


def test_the_search_passes_over_an_unused_branch(model, inputs):
    assert Explainer(rewired(model, WIRINGS["unused"]))(inputs).layer == "stem"
