"""The map belongs to the explained input and to the place, or the layer is refused."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

import hpkern
from hpkern import Explainer, deletion_insertion
from tests.explain.models import Net, assert_near, classifier, detector


def spot(shape, *position):
    inputs = torch.zeros(shape)
    inputs[(slice(None), slice(None), *position)] = 1
    return inputs


def peak(result):
    return tuple(map(int, torch.unravel_index(result.maps[0, 0].argmax(), result.maps.shape[2:])))


def encoder(channels=1):
    return nn.Sequential(nn.Conv2d(channels, 8, 4, 4), nn.ReLU())


def pooled(x):
    return x.flatten(2).mean(2)


def count_passes(model):
    passes = []
    model.register_forward_hook(lambda _, inputs, __: passes.append(len(inputs[0])))
    return passes


@st.composite
def rearrangements(draw):
    axes = draw(st.integers(1, 3))
    size = draw(st.tuples(*[st.sampled_from([6, 9])] * axes))
    position = [draw(st.integers(0, length - 1)) for length in size]
    flipped = draw(st.sets(st.integers(2, axes + 1)))
    order = draw(st.permutations(range(2, axes + 2)))
    return size, tuple(position), list(flipped), order, draw(st.integers(1, axes + 1))


@given(rearrangements(), st.sampled_from([None, "net.0"]), st.sampled_from([1, 3]))
def test_axes_in_any_order_or_direction_give_the_map_in_the_input_s(drawn, layer, channels):
    size, position, flipped, order, channel_axis = drawn
    model = Net(
        lambda m, x: m.net(x.movedim(channel_axis, 1).flip(flipped).permute(0, 1, *order)),
        net=detector(len(size), channels),
    )
    inputs = spot((2, channels, *size), *position).movedim(1, channel_axis)
    result = Explainer(model, layer)(inputs)
    assert (result.maps.shape[2:], peak(result)) == (size, position)
    assert result.overlay().shape == (2, 1, 3, *size)
    curve = deletion_insertion(model, inputs, result.maps, steps=2).deletion_curve
    assert curve[0, 0, 0] > curve[0, 0, 1] == 0.5


def test_a_reshape_does_not_hide_that_the_input_is_channels_last():
    model = Net(lambda m, x: m.net(x.movedim(-1, 1)), net=detector(channels=3))
    inputs = spot((1, 3, 8, 10), 2, 7).movedim(1, -1)
    assert peak(Explainer(model, "net.0", reshape=lambda x: x)(inputs)) == (2, 7)


@pytest.mark.parametrize("size", [(40,), (8, 12), (4, 6, 8)], ids=str)
@pytest.mark.parametrize(("before", "after"), [(0, 0), (1, 0), (5, 0), (0, 1)])
@pytest.mark.parametrize("reversed_axes", [False, True])
def test_tokens_in_any_raster_order_with_extra_ones_at_either_end(
    size, before, after, reversed_axes
):
    def forward(m, x):
        x = x.permute(0, 1, *range(x.dim() - 1, 1, -1)) if reversed_axes else x
        tokens = F.pad(m.embed(x.flatten(2).mT), (0, 0, before, after))
        return m.mix(tokens + 0.1 * tokens.mean(1, keepdim=True)).mean((1, 2))

    model = Net(forward, embed=nn.Linear(1, 4, bias=False), mix=nn.Identity())
    nn.init.ones_(model.embed.weight)
    position = (1, 4, 2)[: len(size)]
    result = Explainer(model)(spot((1, 1, *size), *position))
    assert (result.layer, result.raw.shape[2:], peak(result)) == ("mix", size, position)


def gate_of(width, outputs, end):
    return nn.Sequential(nn.Conv2d(8, width, 1), nn.Tanh(), nn.Conv2d(width, outputs, 1), end)


GATES = {
    "one channel": (lambda: gate_of(32, 1, nn.Sigmoid()), lambda x, g: pooled(x * g)),
    "every channel": (lambda: gate_of(4, 8, nn.Sigmoid()), lambda x, g: pooled(x + x * g)),
    "not squashed": (lambda: gate_of(4, 1, nn.Softplus()), lambda x, g: pooled(x * g) / pooled(g)),
    "coarse": (
        lambda: gate_of(4, 1, nn.MaxPool2d(2)),
        lambda x, g: pooled(x * (1 + F.interpolate(g, scale_factor=2).sigmoid())),
    ),
    "attention pooling": (
        lambda: gate_of(16, 1, nn.Identity()),
        lambda x, g: (x.flatten(2) @ g.flatten(2).softmax(2).mT)[..., 0],
    ),
}


@pytest.mark.parametrize("kind", GATES)
def test_a_gate_is_passed_over_for_the_features_that_it_weights(kind):
    make_gate, combine = GATES[kind]

    def forward(m, x):
        features = m.backbone(x)
        return m.head(combine(features, m.gate(features)))

    model = Net(forward, backbone=encoder(), gate=make_gate(), head=nn.Linear(8, 2))
    assert Explainer(model)(torch.randn(2, 1, 32, 32)).layer == "backbone"


def test_of_two_streams_that_are_multiplied_the_gate_is_the_squashed_one():
    model = Net(
        lambda m, x: pooled(m.backbone(x) * m.gate(x)),
        backbone=encoder(),
        gate=nn.Sequential(nn.Conv2d(1, 8, 4, 4), nn.Sigmoid()),
    )
    assert Explainer(model)(torch.randn(1, 1, 32, 32)).layer == "backbone"


LOOK_ALIKES = {
    "a dense layer's output as a grid": (
        lambda: nn.Sequential(
            nn.Flatten(), nn.Linear(512, 64), nn.Unflatten(1, (4, 4, 4)), nn.Conv2d(4, 8, 1)
        ),
        lambda m, x: m(x),
    ),
    "learnt queries": (
        lambda: nn.Sequential(nn.Flatten(2), nn.Linear(64, 16), nn.Tanh()),
        lambda m, x: m(x).mT,
    ),
    "a decoder behind a bottleneck": (
        lambda: nn.Sequential(nn.Conv2d(8, 8, 8), nn.ConvTranspose2d(8, 8, 4)),
        lambda m, x: m(x),
    ),
    "a spectrum": (lambda: nn.Conv2d(8, 8, 1), lambda m, x: m(torch.fft.fft2(x).abs())),
    "windows": (
        lambda: nn.Linear(8, 8),
        lambda m, x: m(x.view(-1, 8, 2, 4, 2, 4).permute(0, 2, 4, 3, 5, 1).flatten(1, 4)),
    ),
    "a crop": (lambda: nn.Conv2d(8, 8, 3, 1, 1), lambda m, x: m(x[..., 2:6, 2:6])),
    "a crop of one side": (lambda: nn.Conv2d(8, 8, 1), lambda m, x: m(x[..., :6])),
    "a shift": (lambda: nn.Conv2d(8, 8, 1), lambda m, x: m(x.roll(3, 2))),
    "padding": (lambda: nn.Conv2d(8, 8, 1), lambda m, x: m(F.pad(x, (0, 8)))),
}


@pytest.mark.parametrize("kind", LOOK_ALIKES)
def test_a_tensor_whose_positions_are_not_the_input_s_is_passed_over_or_refused(kind):
    make_part, run_part = LOOK_ALIKES[kind]
    model = Net(
        lambda m, x: m.last(run_part(m.part, m.backbone(x))).flatten(1)[:, ::3].square().mean(1),
        backbone=encoder(),
        part=make_part(),
        last=nn.Identity(),
    )
    inputs = torch.randn(2, 1, 32, 32)
    assert Explainer(model)(inputs).layer in ("backbone", "part.0")[: 1 + ("queries" in kind)]
    with pytest.raises(ValueError, match=r"'last' .* a crop.* among .*'backbone'"):
        Explainer(model, "last")(inputs)


def test_a_model_that_crops_its_input_is_refused_with_the_reasons():
    model = Net(
        lambda m, x: pooled(m.backbone(m.prepare(x)[..., 8:24, 8:24])),
        prepare=nn.Tanh(),
        backbone=encoder(),
    )
    with pytest.raises(ValueError, match=r"Pass layer=.*\n- .*'backbone' .* a crop"):
        Explainer(model)(torch.randn(2, 1, 32, 32))


def blurring_detector(axes):
    """Its map peaks where the input does, and each position sees its neighbours, as in a CNN."""
    model, bell = detector(axes), 9.0 - torch.arange(-8, 9).abs()
    model[0] = getattr(nn, f"Conv{axes}d")(1, 1, 17, padding=8, bias=False)
    model[0].weight.data[0, 0] = bell if axes == 1 else bell.outer(bell)
    return model


PREPARATIONS = {
    "a central crop": lambda x: x[..., 6:-6, 8:-8],
    "a crop of one side": lambda x: x[..., 8:],
    "a flipped crop": lambda x: x[..., 8:, :].flip(2).mT,
    "a crop after enlarging": lambda x: F.interpolate(x, scale_factor=2)[..., 16:-16, 16:-16],
    "a crop that is enlarged": lambda x: F.interpolate(x[..., 7:-7, 7:-7], (64, 80)),
    "a standardised crop": lambda x: (x[..., 8:] - x[..., 8:].mean()) / 3,
    "padding": lambda x: F.pad(x, (0, 8, 6, 0)),
    "a mask": lambda x: x * F.pad(torch.ones(58, 74), [3] * 4),
    "resizing": lambda x: F.interpolate(x, (101, 93), mode="bilinear"),
}


@pytest.mark.parametrize("kind", PREPARATIONS)
def test_the_map_allows_for_what_the_model_crops_or_pads(kind):
    model = Net(lambda m, x: m.net(PREPARATIONS[kind](x)), net=blurring_detector(2))
    result = Explainer(model)(spot((2, 1, 64, 80), 11, 68), 0)
    assert peak(result) == pytest.approx((11, 68), abs=1)
    assert bool(result.margins) == (kind not in ("a mask", "resizing"))
    brightest = result.overlay(colormap="gray", alpha=1)[0, 0, 0].argmax()
    assert divmod(int(brightest), 80) == peak(result)


def test_margins_are_measured_for_each_size_and_only_on_the_layer_s_own_branch():
    model = Net(lambda m, x: m.net(F.pad(x, (0, -x.shape[2] % 8))), net=blurring_detector(1))
    explain = Explainer(model)
    for length in 64, 59:
        assert peak(explain(spot((1, 1, length), 55))) == (55,)
    model = Net(lambda m, x: m.part(x[..., 4:]) + m.whole(x), part=detector(1), whole=detector(1))
    assert Explainer(model, "whole.0")(spot((1, 1, 64), 9)).margins == ()
    assert Explainer(model, "part.0")(spot((1, 1, 64), 9)).margins == ((4, 0),)


def test_a_grid_too_small_to_show_an_order_takes_the_layout_of_the_layers_before_it():
    blocks = [nn.Conv2d(8, 8, 7, stride, 3) for stride in (2, 2, 1, 1)]
    net = nn.Sequential(encoder(), *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten())
    inputs = torch.randn(1, 1, 32, 48)
    expected = Explainer(net, "4", reshape=lambda x: x)(inputs.mT).raw.mT
    for layer in (None, "net.4"):
        assert_near(Explainer(Net(lambda m, x: m.net(x.mT), net=net), layer)(inputs).raw, expected)


@pytest.mark.parametrize("layer", [None, "2"])
def test_a_layer_that_is_silent_for_the_first_input_is_still_chosen(layer):
    conv, *pooling = detector()
    model = nn.Sequential(conv, nn.Identity(), nn.Threshold(2, 0), *pooling)
    inputs = torch.cat([torch.rand(1, 1, 8, 8), 5 * spot((1, 1, 8, 8), 2, 6)])
    result = Explainer(model, layer)(inputs)
    assert (result.layer, result.blank.flatten().tolist()) == ("2", [True, False])


def test_a_recurrent_layer_of_which_only_the_last_step_is_read_is_passed_over():
    model = Net(
        lambda m, x: m.lstm(m.conv(x).mT)[0][:, -1],
        conv=nn.Conv1d(2, 8, 4, 4),
        lstm=nn.LSTM(8, 8, batch_first=True),
    )
    assert Explainer(model)(torch.randn(2, 2, 48)).layer == "conv"


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("explained_first", [False, True])
def test_another_input_s_branch_is_never_explained(shared, explained_first):
    def forward(m, image, other):
        steps = [lambda: m.own(image), lambda: (m.own if shared else m.other)(other)]
        return sum(step() for step in (steps if explained_first else reversed(steps)))

    model = Net(forward, own=detector(), other=detector())
    image, other = spot((2, 1, 12, 12), 2, 3), 5 * spot((2, 1, 12, 12), 9, 9)
    assert peak(Explainer(model)(image, args=(other,))) == (2, 3)
    if not shared:
        with pytest.raises(ValueError, match=r"not change with the explained input.*\['own\.0'\]"):
            Explainer(model, "other.0")(image, args=(other,))


@pytest.mark.parametrize("given_as", ["args", "kwargs", "held by the model"])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_further_inputs_reach_the_model(given_as, mode):
    def forward(m, x, ages=None, *, scale=1):
        return (
            scale
            * m.net(x)
            * torch.cat([x[:, 0, 0, :1] * 0, held if ages is None else ages], 1).sum(1, True)
        )

    model, inputs = Net(forward, net=classifier()), torch.randn(3, 3, 16, 16)
    expected = Explainer(model.net)(inputs, 1).raw
    with mode():
        held = torch.tensor([[1.0], [2], [3]])
        further = {
            "args": {"args": (held,)},
            "kwargs": {"kwargs": {"ages": held / 2, "scale": 2}},
            "held by the model": {},
        }[given_as]
        result = Explainer(model)(inputs, 1, **further)
        curves = deletion_insertion(model, inputs, result.maps, 1, steps=1, **further)
    assert_near(result.raw, expected * held.view(3, 1, 1, 1))
    torch.testing.assert_close(curves.deletion_curve[:, 0, 0], result.probabilities[:, 1])


def test_a_held_tensor_that_broadcasts_one_input_into_a_batch():
    masks = torch.rand(3, 1, 16, 16)
    model = Net(
        lambda m, x: m.net(m.first(x) * masks)[:, 0], first=nn.Conv2d(3, 3, 1), net=classifier()
    )
    assert Explainer(model)(torch.randn(3, 3, 16, 16)).layer == "net.body"


def test_a_call_that_takes_another_path_gets_its_own_layer():
    model = Net(
        lambda m, x, view: m.get_submodule(f"view{view}")(x), view0=detector(), view1=detector()
    )
    explain, inputs = Explainer(model), torch.rand(1, 1, 8, 8)
    layers = [explain(inputs, args=(view,)).layer for view in (0, 1, 0)]
    assert layers == ["view0.0", "view1.0", "view0.0"]


@pytest.mark.parametrize("layer", [None, "body"])
def test_later_calls_run_the_model_once_whatever_their_size(layer):
    model = classifier()
    explain, passes = Explainer(model, layer), count_passes(model)
    explain(torch.randn(4, 3, 24, 24))
    assert passes == [1] * (5 if layer else 7) + [4]
    passes.clear()
    for size in [(24, 24), (17, 30), (64, 41)]:
        assert explain(torch.randn(2, 3, *size)).maps.shape == (2, 1, *size)
    assert passes == [2] * 3


def test_a_crop_that_only_a_larger_input_meets_is_noticed():
    explain = Explainer(Net(lambda m, x: m.net(x[..., :16, :16]), net=classifier()))
    explain(torch.randn(1, 3, 16, 16))
    with pytest.raises(ValueError, match="crop"):
        explain(torch.randn(1, 3, 32, 32))


def test_integer_inputs_constant_inputs_and_the_generator():
    model = Net(lambda m, x: m.net(x / 255), net=classifier())
    images = torch.randint(256, (1, 3, 16, 16), dtype=torch.uint8)
    state = torch.get_rng_state()
    assert_near(Explainer(model)(images).raw, Explainer(model.net)(images / 255).raw)
    assert Explainer(model)(torch.zeros_like(images)).layer == "net.body"
    assert torch.equal(torch.get_rng_state(), state)


def test_a_long_signal():
    model = nn.Sequential(nn.AvgPool1d(5), detector(1))
    assert peak(Explainer(model)(spot((1, 1, 400_000), 333_332))) == (333_332,)


@pytest.mark.parametrize("running", [False, True])
def test_a_model_with_bpca_pooling(running):
    model = classifier()
    model.stem.append(nn.MaxPool2d(2))
    hpkern.swap_pooling(model, track_running_stats=running)
    model.train()(torch.randn(2, 3, 32, 32))
    assert Explainer(model)(torch.randn(2, 3, 32, 32)).layer == "body"
