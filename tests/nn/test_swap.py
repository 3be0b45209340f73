"""`swap_pooling` on small models that each pose one difficulty."""

import copy
import functools
import pickle

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import hpkern
from hpkern import BPCAPool2d, BPCAPool3d, BPCAUnpool3d, swap_pooling


def volume(channels=1, size=(8, 9, 10)):
    return torch.randn(2, channels, *size).cumsum(-1)


def plain():
    return nn.Sequential(nn.Conv3d(1, 6, 3, padding=1), nn.MaxPool3d(2), nn.MaxPool3d(2))


def strided(**second):
    second = {"kernel_size": 3, "stride": 2, "padding": 1} | second
    return nn.Sequential(nn.Conv3d(1, 6, 3, padding=1), nn.Conv3d(6, 6, **second))


def holding(**attributes):
    model = nn.Module()
    for name, value in attributes.items():
        setattr(model, name, value)
    return model


def pairs():
    return holding(
        down1=nn.MaxPool3d(2, return_indices=True),
        down2=nn.MaxPool3d((2, 2, 2), return_indices=True),
        up2=nn.MaxUnpool3d(2),
        up1=nn.MaxUnpool3d(2),
    )


def test_keeps_the_window_and_passes_the_options():
    window = {"kernel_size": 3, "stride": (1, 2, 2), "padding": 1, "ceil_mode": True}
    model, x = nn.Sequential(nn.MaxPool3d(**window), nn.MaxPool3d([1, 2, 2], dilation=2)), volume()
    shape = model(x).shape
    assert swap_pooling(model, scope="batch") == ["0", "1"]
    assert model(x).shape == shape
    assert torch.equal(model[0](x), BPCAPool3d(**window, scope="batch")(x))


def test_images_and_kernel_one():
    model = nn.Sequential(nn.MaxPool2d(1, stride=2), nn.MaxPool2d([1, 1]), nn.MaxPool2d(2))
    assert swap_pooling(model) == ["2"]
    assert [type(each) for each in model] == [nn.MaxPool2d, nn.MaxPool2d, BPCAPool2d]


def test_finds_pools_in_plain_containers_and_keeps_them_shared():
    shared = nn.MaxPool3d(2)
    inner = holding(pools=[nn.MaxPool3d(2), shared], more=(3, {"a": nn.MaxPool3d(2)}))
    model = holding(first=shared, inner=inner, second=shared).eval()
    assert swap_pooling(model) == ["first", "inner.pools.0", "inner.more.1.a"]
    assert model.first is model.second is inner.pools[1]
    for layer in (*inner.pools, inner.more[1]["a"]):
        assert isinstance(layer, BPCAPool3d) and not layer.training


def test_running_statistics_in_a_plain_list_follow_the_model():
    model = holding(pools=[nn.MaxPool3d(2), nn.MaxPool3d(2)])
    swap_pooling(model, track_running_stats=True)
    model.pools[1](volume())
    model = copy.deepcopy(model).eval()
    assert model.state_dict()["bpca_pools.1.num_batches_tracked"] == 1
    assert not model.pools[1].training


def test_keeps_each_layer_s_mode_hooks_and_device():
    model, calls = plain(), []
    model[2].eval()
    handle = model[1].register_forward_hook(lambda layer, *_: calls.append(type(layer)))
    swap_pooling(model)
    model(volume())
    handle.remove()
    model(volume())
    assert calls == [BPCAPool3d]
    assert model[1].training and not model[2].training

    model = plain().to("meta")
    swap_pooling(model, track_running_stats=True)
    assert model[1].running_mean.is_meta


def test_only_takes_layers_and_their_parents():
    model = holding(a=plain(), ab=plain(), b=plain())
    assert swap_pooling(model, only=["a", "b.2"]) == ["a.1", "a.2", "b.2"]
    assert swap_pooling(model, only="ab.1") == ["ab.1"]


def test_pools_with_indices_take_their_unpools_along():
    model = pairs()
    assert swap_pooling(model, only=["down2", "up2"]) == ["down2", "up2"]
    assert swap_pooling(model, only="down1") == ["down1", "up1"]
    assert model.down1.return_basis and isinstance(model.up1, BPCAUnpool3d)
    x = volume()
    assert model.up1(*model.down1(x), output_size=x.shape).shape == x.shape


@given(
    st.lists(
        st.tuples(st.sampled_from([1, 3]), st.integers(1, 3), st.integers(1, 2), st.integers(1, 9)),
        min_size=2,
        max_size=3,
    ).filter(lambda axes: any(stride > 1 and size > stride for _, stride, _, size in axes))
)
def test_a_strided_convolution_becomes_pooling_and_the_same_convolution(axes):
    kernel, stride, dilation, size = zip(*axes, strict=True)
    padding = [gap * (each - 1) // 2 for each, gap in zip(kernel, dilation, strict=True)]
    kind, pool, convolve = [(nn.Conv2d, BPCAPool2d, F.conv2d), (nn.Conv3d, BPCAPool3d, F.conv3d)][
        len(axes) - 2
    ]
    layer, x = kind(6, 4, kernel, stride, padding, dilation), volume(6, size)
    model = nn.Sequential(kind(1, 6, 1), layer)
    shape, state = layer(x).shape, model.state_dict(keep_vars=True)

    assert swap_pooling(model, strided=True) == ["1"]
    pooled = pool(stride, ceil_mode=True)(x)
    expected = convolve(pooled, layer.weight, layer.bias, 1, padding, dilation)
    assert expected.shape == shape
    assert torch.equal(model[1](x), expected) and torch.equal(model[1](input=x), expected)
    after = model.state_dict(keep_vars=True)
    assert list(after) == [*state, "1.bpca_pool.uses_bpca"]
    assert all(after[key] is state[key] for key in state)


@pytest.mark.parametrize(
    ("kernel", "stride", "padding"),
    [(2, 2, 0), (2, 2, "valid"), (4, 2, 1), ((3, 2, 2), (1, 2, 2), 0)],
)
@pytest.mark.parametrize("size", [(6, 8, 4), (5, 7, 9)], ids=str)
def test_an_even_kernel_that_halves_keeps_its_output_size(kernel, stride, padding, size):
    layer, x = nn.Conv3d(6, 4, kernel, stride, padding), volume(6, size)
    original = copy.deepcopy(layer)
    assert swap_pooling(nn.Sequential(nn.Conv3d(1, 6, 1), layer), strided=True) == ["1"]
    pooled = F.pad(BPCAPool3d(stride)(x), (0, 1, 0, 1, 0, original.stride[0] - 1))
    assert layer(x).shape == original(x).shape
    assert torch.equal(layer(x), F.conv3d(pooled, layer.weight, layer.bias, 1, padding))


def in_a_list(owner):
    owner.pools = [nn.MaxPool3d(2), nn.MaxPool3d(2)]
    return owner


SWAPS = {
    "registered": (plain, {}),
    "shared": (lambda: holding(**dict.fromkeys("ab", nn.MaxPool3d(2))), {}),
    "with unpools": (pairs, {}),
    "plain list": (lambda: holding(inner=in_a_list(holding(conv=nn.Conv3d(1, 1, 1)))), {}),
    "plain list of a Sequential": (lambda: in_a_list(nn.Sequential(nn.Conv3d(1, 1, 1))), {}),
    "odd kernel": (strided, {"strided": True}),
    "even kernel": (lambda: strided(kernel_size=2, padding=0), {"strided": True}),
}


@pytest.mark.parametrize("kind", SWAPS)
def test_swapped_weights_load_only_into_a_swapped_model_and_older_ones_still_do(kind):
    make, options = SWAPS[kind]
    model, original = make(), make()
    swap_pooling(model, **options)
    assert len(list(model.children())) == len(list(original.children()))
    with pytest.raises(RuntimeError, match=r"Unexpected key.*uses_bpca"):
        original.load_state_dict(model.state_dict())
    for other in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        other.load_state_dict(model.state_dict())
        # 0.3.0 added no keys, so its weights look like those of the model before the swap.
        older = make().state_dict()
        other.load_state_dict(older)
        assert all(torch.equal(other.state_dict()[key], older[key]) for key in older)


@pytest.mark.parametrize("kind", ["registered", "shared", "plain list", "odd kernel"])
def test_running_statistics_load_without_the_marker_as_0_3_0_saved_them(kind):
    make, options = SWAPS[kind]
    model = make()
    swap_pooling(model, track_running_stats=True, **options)
    state = {key: value + 1 for key, value in model.state_dict().items() if "uses_bpca" not in key}
    model.load_state_dict(state)
    assert all(torch.equal(model.state_dict()[key], state[key]) for key in state)


def halve(x):
    return torch.max_pool3d(x, 2)


class Direct(nn.Module):
    def forward(self, x):
        return F.max_pool3d(x, 2)


class ThroughItsBase(Direct):
    def forward(self, x):
        return super().forward(x)


class ThroughHelpers(nn.Module):
    @torch.no_grad()
    def forward(self, x):
        return [self.down(each) for each in x]

    @staticmethod
    def down(x):
        return halve(x)


class ThroughAnAttribute(nn.Module):
    def __init__(self, pool):
        super().__init__()
        self.max_pool3d = pool

    def forward(self, x):
        return self.max_pool3d(x)


@pytest.mark.parametrize(
    "make",
    [
        Direct,
        ThroughItsBase,
        ThroughHelpers,
        lambda: ThroughAnAttribute(functools.partial(F.max_pool2d, kernel_size=2)),
        lambda: ThroughAnAttribute(lambda x: F.max_pool3d(x, 2)),
        lambda: torch.fx.symbolic_trace(Direct()),
    ],
)
def test_names_a_functional_max_pool_that_it_leaves(make):
    named = r"'down' \(\w+ calls a functional max pool.*bpca_pool3d"
    with pytest.warns(UserWarning, match=named):
        assert swap_pooling(holding(down=make(), pool=nn.MaxPool3d(2))) == ["pool"]
    with pytest.raises(ValueError, match=named):
        swap_pooling(holding(down=make()))


@pytest.mark.filterwarnings("error")
def test_does_not_name_a_layer_called_max_pool3d_or_what_only_leaves_out():
    assert swap_pooling(ThroughAnAttribute(nn.MaxPool3d(2))) == ["max_pool3d"]
    assert swap_pooling(holding(down=Direct(), pool=nn.MaxPool3d(2)), only="pool") == ["pool"]


def test_reports_the_convolutions_that_it_leaves():
    model = holding(
        stem=nn.Conv3d(1, 6, 3, 2, 1),
        shortcut=nn.Conv3d(1, 6, 1, 2),
        unpadded=nn.Conv3d(6, 6, 3, 2),
        down=nn.Conv3d(6, 6, 3, 2, 1),
        up=nn.ConvTranspose3d(6, 6, 3, 2, 1),
    )
    with pytest.warns(UserWarning, match=r"'stem' .*raw input.*'shortcut'.*'unpadded' .*size"):
        assert swap_pooling(model, strided=True) == ["down"]
    assert swap_pooling(model, strided=True, only="stem") == ["stem"]


class OwnPool(nn.MaxPool3d):
    def forward(self, x):
        return -super().forward(-x)


@pytest.mark.parametrize(
    ("make", "arguments", "message"),
    [
        (strided, {}, r"nothing to swap.*'1'.*strided=True"),
        (strided, {"only": "1"}, r"'1'.*strided=True"),
        (lambda: strided(padding=0), {"strided": True}, r"'1'.*padding=\(0, 0, 0\)"),
        (lambda: strided(stride=1), {"strided": True}, "no MaxPool2d or MaxPool3d"),
        (lambda: nn.MaxPool3d(2), {}, "no parent"),
        (lambda: nn.Sequential(OwnPool(2)), {}, "OwnPool has a forward"),
        (plain, {"only": ["1", "pool"]}, r"'pool'.*\['1', '2'\]"),
        (plain, {"only": []}, "only= .*empty"),
        (plain, {"scope": "voxel"}, "'1'.*'voxel'"),
        (plain, {"n_components": 2}, "n_components=2"),
        (lambda: plain().append(nn.MaxPool3d(11)), {}, "'3'.*kernel_size=11"),
        (lambda: plain().append(nn.MaxPool3d(2, return_indices=True)), {}, "'3'.*MaxUnpool"),
        (pairs, {"only": "down1"}, "'down1' alone"),
        (pairs, {"only": ["down1", "up1", "up2"]}, "'down1' alone"),
    ],
)
def test_refuses_and_changes_nothing(make, arguments, message):
    model = make()
    before = repr(model)
    with pytest.raises(ValueError, match=message):
        swap_pooling(model, **arguments)
    assert repr(model) == before


def test_refuses_unknown_arguments():
    with pytest.raises(TypeError, match=r"scope.*got \['kernel_size'\]"):
        swap_pooling(plain(), kernel_size=3)
    with pytest.raises(TypeError, match="got OrderedDict"):
        swap_pooling(plain().state_dict())


@pytest.mark.parametrize("track_running_stats", [False, True])
def test_a_swapped_model_can_be_copied_pickled_and_traced(track_running_stats):
    model = strided().extend([nn.MaxPool3d(2), nn.Conv3d(6, 6, 2, 2)])
    x = volume(size=(16, 9, 10))
    hpkern.swap_pooling(model, strided=True, track_running_stats=track_running_stats)
    model(x)
    expected = model.eval()(x)
    copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    traced = (
        torch.compile(model, backend="aot_eager", fullgraph=True),
        torch.export.export(model, (x,)).module(),
    )
    for other in (*copies, *traced):
        torch.testing.assert_close(other(x), expected)
    del model[1].bpca_pool  # a copy must use its own
    for other in copies:
        assert torch.equal(other(x), expected)


def test_names_in_place_of_strided_are_refused():
    with pytest.raises(TypeError, match=r"got \['0'\]; pass names as only="):
        hpkern.swap_pooling(nn.Sequential(nn.MaxPool3d(2), nn.MaxPool3d(2)), ["0"])


def test_a_convolution_with_its_own_forward_is_converted_only_by_name():
    class Causal(nn.Conv3d):
        def forward(self, x):
            return super().forward(nn.functional.pad(x, (0, 0, 0, 0, 2, 0)))

    model = nn.Sequential(nn.Conv3d(1, 8, 1), Causal(8, 8, 3, 2, 1), nn.MaxPool3d(2))
    with pytest.warns(UserWarning, match="'1' .Causal has a forward method of its own"):
        assert hpkern.swap_pooling(model, strided=True) == ["2"]
    assert hpkern.swap_pooling(model, strided=True, only="1") == ["1"]


def test_containers_that_hold_themselves_or_nest_deeply():
    model = plain()
    model.settings = {"pool": nn.MaxPool3d(2), "steps": []}
    model.settings["self"] = model.settings
    model.steps = (model.settings["steps"], nn.MaxPool3d(2))
    model.settings["steps"].append(model.steps)
    model.nested = innermost = [nn.MaxPool3d(2)]
    for _ in range(2000):
        model.nested = [model.nested] * 2
    assert swap_pooling(model)[:4] == ["1", "2", "settings.pool", "settings.steps.0.1"]
    pools = model.settings["self"]["pool"], model.steps[1], model.steps[0][0][1], innermost[0]
    assert all(isinstance(each, BPCAPool3d) for each in pools)
