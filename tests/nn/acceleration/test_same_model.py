"""An accelerated model is the model that it was, to everything that looks at it."""

import copy
import functools
import io
import pickle
import weakref
from collections import OrderedDict

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from monai.data import MetaTensor
from torch import nn
from torch.testing import assert_close

import hpkern
from hpkern.bench.meters import saved_bytes
from tests.nn.acceleration.networks import (
    UNet,
    assert_alike,
    assert_same_step,
    output_and_gradients,
    volume,
    with_accelerated_copy,
)

ACTIVATIONS = {
    "ReLU in place": functools.partial(nn.ReLU, inplace=True),
    "ReLU": nn.ReLU,
    "LeakyReLU in place": functools.partial(nn.LeakyReLU, 0.2, inplace=True),
    "PReLU": nn.PReLU,
}
each_activation = pytest.mark.parametrize("activation", ACTIVATIONS.values(), ids=ACTIVATIONS)


@each_activation
def test_same_results_from_one_saved_tensor_per_block(activation):
    (stock, fast), x = with_accelerated_copy(UNet(activation)), volume()
    for model in stock, fast:
        model.second.norm.weight.data[1] = 0  # Its output says nothing of its input.
    assert_same_step((stock, fast), lambda model: output_and_gradients(model, x))
    with torch.inference_mode():
        assert_alike([fast(x)], [stock(x)])
    # The input, the three full-size norms' inputs, and at an eighth of the size 4 + 8 channels and
    # 4 of int64 indices. The rest is statistics and copies of parameters.
    expected = x.nbytes * (1 + 3 * 4 + (4 + 8 + 2 * 4) / 8)
    assert expected <= saved_bytes(lambda: fast(x)) <= 1.04 * expected


LAYERS = {
    "conv": lambda: nn.Conv2d(4, 4, 3, padding=1),
    "reflecting conv": lambda: nn.Conv2d(4, 4, 3, padding=1, padding_mode="reflect"),
    "depthwise conv": lambda: nn.Conv2d(4, 4, 3, padding="same", groups=4),
    "transposed conv": lambda: nn.ConvTranspose2d(4, 4, 2, 2),
    "group norm": lambda: nn.GroupNorm(2, 4),
    "instance norm": lambda: nn.InstanceNorm2d(4),
    "tracking instance norm": lambda: nn.InstanceNorm2d(4, track_running_stats=True),
    "batch norm": lambda: nn.BatchNorm2d(4),
    "ReLU": nn.ReLU,
    "PReLU": lambda: nn.PReLU(4),
    "dropout": lambda: nn.Dropout(0.3),
    "no dropout": lambda: nn.Dropout(0.0),
    "pool": lambda: nn.MaxPool2d(2),
    "overlapping pool": lambda: nn.MaxPool2d(3, 1, 1),
}


@given(
    names=st.lists(st.sampled_from(list(LAYERS)), min_size=2, max_size=5), training=st.booleans()
)
def test_any_sequence_of_layers(names, training):
    layers = [nn.Conv2d(2, 4, 3), nn.GroupNorm(1, 4), *(LAYERS[name]() for name in names)]
    models, x = (
        with_accelerated_copy(nn.Sequential(*layers).train(training)),
        torch.randn(2, 2, 66, 66),
    )

    def step(model):
        torch.manual_seed(0)
        with torch.no_grad():
            y = model(x)
        return y, *output_and_gradients(model, x)

    assert_same_step(models, step, 1e-3)  # Rounding may move a value across a kink.
    assert_close(models[1].state_dict(), models[0].state_dict())


@pytest.mark.parametrize("hooked", [None, "0", "1", "1.0"])
def test_inference_overwrites_only_what_nobody_else_has(hooked):
    def step(model):
        seen, x = [], original.clone()
        if hooked:
            layer = model.get_submodule(hooked)
            layer.register_forward_hook(lambda _, inputs, output: seen.extend([*inputs, output]))
        with torch.no_grad():
            return model(x), model[1](x), x, *seen

    block = nn.Sequential(nn.GroupNorm(2, 4), nn.ReLU())
    original = volume(4)
    assert_same_step(with_accelerated_copy(nn.Sequential(nn.Conv3d(4, 4, 3), block)), step)


def test_parameters_state_and_classes_stay():
    model = UNet()
    before, text, kinds = (
        model.state_dict(keep_vars=True),
        repr(model),
        [*map(type, model.modules())],
    )
    names = hpkern.accelerate(model)
    assert {"first.conv", "first.norm", "first.act", "pool", "up"} <= set(names)
    after = model.state_dict(keep_vars=True)
    assert list(after) == list(before) and all(after[key] is before[key] for key in before)
    assert repr(model) == text and all(map(isinstance, model.modules(), kinds))
    assert hpkern.accelerate(model) == []


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))]
)
def test_copies_stay_accelerated(duplicate):
    (_, fast), x = with_accelerated_copy(UNet()), volume()
    twin = duplicate(fast)
    assert all(type(a) is type(b) for a, b in zip(twin.modules(), fast.modules(), strict=True))
    assert torch.equal(twin(x), fast(x)) and twin.head.weight is not fast.head.weight


def test_weights_that_change_between_calls():
    models, x = with_accelerated_copy(UNet()), volume()
    models[1](x)
    for model in models:
        model.second.conv.weight.data.mul_(-1)
        model.up.weight = nn.Parameter(model.up.weight.detach().flip(0))
    assert_same_step(models, lambda model: output_and_gradients(model, x))


@pytest.mark.filterwarnings("ignore:Full backward hook")
@pytest.mark.parametrize("container", ["Sequential", "by hand"])
@pytest.mark.parametrize("name", ["norm", "act"])
def test_hooks_see_each_layers_own_values_and_gradients(container, name):
    def step(model):
        seen = []

        def look(layer, inputs, output):
            seen.append(output.detach().clone())
            output.register_hook(seen.append)

        model.second.get_submodule(name).register_forward_hook(look)
        return *output_and_gradients(model, x), *seen

    model, x = UNet(), volume()
    model.second.norm = nn.GroupNorm(2, 4)
    if container == "Sequential":
        model.second = nn.Sequential(OrderedDict(model.second.named_children()))
    assert_same_step(with_accelerated_copy(model), step)


@each_activation
@pytest.mark.parametrize("how", ["autograd.grad", "a late hook"])
def test_the_gradient_of_a_norms_output(activation, how):
    def step(model):
        kept, seen = [], []
        model.second.norm.register_forward_hook(lambda *arguments: kept.append(arguments[2]))
        loss = (model(x) * direction).sum()
        if how == "autograd.grad":
            return torch.autograd.grad(loss, [*kept, *model.second.parameters()])
        kept.pop().register_hook(seen.append)
        loss.backward()
        assert len(seen) == 1
        return seen

    # A norm subtracts its gradient's mean, so a nearly constant gradient would magnify rounding.
    x, direction = volume(), volume(channels=3).flatten(1)
    assert_same_step(with_accelerated_copy(UNet(activation)), step)


@pytest.mark.parametrize("name", ["up", "last.act", "second.act", "last"])
@pytest.mark.parametrize("recorded", [True, False])
def test_a_tensor_that_is_changed_in_place_is_not_made_again(name, recorded):
    def scale(layer, inputs, output=None):
        with torch.set_grad_enabled(recorded):
            (inputs[0] if output is None else output)[:, 1].mul_(3)

    def step(model):
        layer = model.get_submodule(name)
        (layer.register_forward_pre_hook if name == "last" else layer.register_forward_hook)(scale)
        return output_and_gradients(model, x)

    x = volume()
    assert_same_step(with_accelerated_copy(UNet(nn.LeakyReLU)), step)


@each_activation
def test_second_derivatives(activation):
    def gradient_penalty(model):
        first = torch.autograd.grad(
            model(x).sin().sum(), [x, model.last.conv.weight], create_graph=True
        )
        return torch.autograd.grad(
            sum(each.square().sum() for each in first), model.first.conv.weight
        )

    x = volume().requires_grad_()
    assert_same_step(with_accelerated_copy(UNet(activation)), gradient_penalty, 1e-4)


def test_frozen_weights_and_several_backward_passes():
    def step(model):
        model.last.requires_grad_(False)
        loss = model(x).sin().sum()
        saliency = torch.autograd.grad(loss, x, retain_graph=True)
        loss.backward(inputs=[model.up.bias, model.second.conv.weight])
        return *saliency, model.up.bias.grad, model.second.conv.weight.grad

    x = volume().requires_grad_()
    assert_same_step(with_accelerated_copy(UNet()), step)


def test_the_backward_pass_frees_everything():
    (_, fast), inputs = with_accelerated_copy(UNet()), []
    for block in fast.first, fast.second, fast.last:
        block.conv.register_forward_hook(
            lambda *a: inputs.append(weakref.ref(a[2].untyped_storage()))
        )
    loss = fast(volume()).sum()
    assert all(each() is not None for each in inputs)
    loss.backward()
    assert all(each() is None for each in inputs)


@pytest.mark.parametrize("channels", [1, 3])
def test_an_input_that_happens_to_be_channels_last_still_takes_view(channels):
    x, model = torch.randn(2, 6, 8, 10, channels).movedim(-1, 1), UNet(channels=channels)
    assert_same_step(with_accelerated_copy(model), lambda m: output_and_gradients(m, x))


@given(
    order=st.sampled_from([(0, 2, 3, 4, 1)]) | st.permutations(range(5)),
    batch=st.integers(1, 2),
    channels=st.sampled_from([1, 4]),
)
def test_each_layer_returns_pytorchs_layout(order, batch, channels):
    layers = [
        nn.Conv3d(channels, 4, 3),
        nn.ConvTranspose3d(channels, 4, 2, 2),
        nn.GroupNorm(1, channels),
        nn.InstanceNorm3d(channels),
    ]
    x = torch.empty_permuted((batch, channels, 4, 5, 6), order).normal_()
    for stock, fast in zip(*with_accelerated_copy(nn.ModuleList(layers)), strict=True):
        assert fast(x).squeeze().stride() == stock(x).squeeze().stride(), stock


def test_channels_last_weights_keep_the_norms_channels_last():
    layout = torch.channels_last_3d
    _, fast = with_accelerated_copy(UNet().second.to(memory_format=layout))
    assert fast(volume(4)).is_contiguous(memory_format=layout)


def test_small_inputs_go_to_pytorch():
    (stock, fast), x = with_accelerated_copy(UNet()), volume()
    with hpkern.use_backend("auto"):
        assert saved_bytes(lambda: fast(x)) == saved_bytes(lambda: stock(x))
        large = torch.randn(2, 1, 32, 32, 32)
        assert saved_bytes(lambda: fast(large)) < 0.7 * saved_bytes(lambda: stock(large))


def test_an_earlier_layer_may_be_updated_before_the_backward_pass():
    def step(model):
        loss = model(x).sin().sum()
        with torch.no_grad():
            for parameter in *model.second.parameters(), *model.up.parameters():
                parameter.add_(1)
        return torch.autograd.grad(loss, model.last.conv.weight)

    x = volume()
    assert_same_step(with_accelerated_copy(UNet()), step)


@each_activation
def test_monai_meta_tensors(activation):
    (stock, fast), x = with_accelerated_copy(UNet(activation)), MetaTensor(volume(), meta={"id": 7})
    y, gradients = output_and_gradients(fast, x)
    assert isinstance(y, MetaTensor) and y.meta["id"] == 7
    assert_alike((y.as_tensor(), gradients), output_and_gradients(stock, x.as_tensor()))
    if getattr(fast.first.act, "inplace", False):
        assert saved_bytes(lambda: fast(x)) == saved_bytes(lambda: fast(x.as_tensor()))


@pytest.mark.parametrize(
    "x",
    [volume(2), volume().double(), volume().long(), torch.ones(2, 1, 2, 2, 2), volume().numpy()],
)
def test_bad_input_still_raises(x):
    for model in with_accelerated_copy(UNet()):
        with pytest.raises((RuntimeError, ValueError, TypeError)):
            model(x)


def test_one_sample_without_a_batch_axis_and_float64():
    models, x = with_accelerated_copy(UNet().first), volume()
    assert_same_step(models, lambda model: output_and_gradients(model, x[0]))
    assert_same_step(models, lambda model: output_and_gradients(model.double(), x.double()), 1e-12)


def test_layers_that_compute_something_of_their_own_are_left():
    class Doubling(nn.GroupNorm):
        def forward(self, x):
            return 2 * super().forward(x)

    class Halving(nn.InstanceNorm2d):
        def _apply_instance_norm(self, x):
            return super()._apply_instance_norm(x) / 2

    class Residual(nn.Sequential):
        def __call__(self, x):
            return x + super().__call__(x)

    weight_norm = nn.utils.parametrizations.weight_norm(nn.Conv2d(2, 2, 3))
    layers = Doubling(1, 2), Halving(2), weight_norm, nn.LazyConv2d(2, 3)
    assert hpkern.accelerate(nn.Sequential(*layers, nn.ReLU())) == []
    assert hpkern.accelerate(Residual(nn.GroupNorm(1, 2))) == ["0"]


@pytest.mark.parametrize("with_norms", [True, False])
def test_attributes_that_were_set_by_hand(with_norms):
    model, x = UNet(), volume()
    model.second.act.slope, model.second.conv.original = 0.1, True
    model.second.conv.dilation, model.up.stride = 1, 2
    model.last.norm = nn.InstanceNorm3d(4, track_running_stats=True)
    model.last.norm.track_running_stats = False  # PyTorch still updates the buffers.
    for block in () if with_norms else (model.first, model.second, model.bottom, model.last):
        block.norm = nn.Identity()
    assert_same_step(
        with_accelerated_copy(model),
        lambda model: [*output_and_gradients(model, x), *map(torch.Tensor.float, model.buffers())],
    )


def test_a_parametrisation_that_is_added_later_runs_once_per_call():
    def step(model):
        torch.manual_seed(0)
        for layer in model.up, model.second.conv, model.second.norm:
            nn.utils.parametrize.register_parametrization(layer, "weight", nn.Dropout(0.1))
        return output_and_gradients(model, x)

    x = volume()
    assert_same_step(with_accelerated_copy(UNet()), step)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript():
    (stock, fast), x = with_accelerated_copy(UNet()), volume()
    torch.jit.save(torch.jit.trace(fast, x), io.BytesIO())
    assert torch.equal(torch.jit.script(fast)(x), stock(x))
