"""Running statistics."""

import copy
import math

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import hpkern
from hpkern import reference
from hpkern.check.bpca import smooth
from tests.conftest import backend_params

every_backend = pytest.mark.parametrize("backend", [*backend_params(), "reference"], indirect=True)


def tracking(kernel_size=2, **options):
    return hpkern.BPCAPool3d(kernel_size, track_running_stats=True, **options)


def rows_of(x):
    return x.detach().double().unfold(2, 2, 2).unfold(3, 2, 2).unfold(4, 2, 2).reshape(-1, 8)


@every_backend
def test_steps(device):
    layer = tracking(momentum=0.3, return_basis=True).to(device)
    first, second = smooth(2, 2, 4, 6, 8).to(device), 2 * smooth(2, 2, 4, 6, 8).to(device) + 1

    y, _ = layer(first)
    assert_close(y, math.sqrt(8) * torch.nn.functional.avg_pool3d(first, 2))
    assert_close(layer.running_mean, rows_of(first).mean(0), rtol=1e-6, atol=1e-6)

    y, basis = layer(second)
    _, before = reference.bpca_pool3d(first, return_basis=True, scope="batch")
    assert_close(basis, before)
    scores = (rows_of(second) - basis.mean.flatten()) @ basis.components.flatten().double()
    assert_close(y.flatten(), scores.float())
    upstream = torch.randn_like(y)
    (gradient,) = torch.autograd.grad(y, second, upstream)
    assert_close(rows_of(gradient).float(), upstream.reshape(-1, 1) * basis.components.flatten())

    covariances = [rows_of(x).T.cov(correction=0) for x in (first, second)]
    assert_close(layer.running_cov, covariances[0].lerp(covariances[1], 0.3), rtol=1e-5, atol=1e-5)
    assert layer.num_batches_tracked == 2


@every_backend
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_step_that_is_not_finite_updates_nothing(poison, device):
    layer, x = tracking().to(device), smooth(1, 2, 4, 4, 8).detach().to(device)
    spoiled = x.clone()
    spoiled[0, 1, 2, 2, 2] = poison
    for _ in range(2):
        before = copy.deepcopy(layer.state_dict())
        assert layer(spoiled).isfinite().logical_not().nonzero().tolist() == [[0, 1, 1, 1, 1]]
        assert layer(x[:0]).shape == (0, 2, 2, 2, 4)
        assert_close(layer.state_dict(), before, rtol=0, atol=0)
        layer(x)


def test_frozen_tiles_agree_exactly(device):
    layer, x = tracking().to(device), smooth(1, 2, 8, 8, 24).to(device)
    layer(x)
    assert torch.equal(layer.eval()(x[..., 2:, 4:, 8:]), layer(x)[..., 1:, 2:, 4:])
    assert layer.num_batches_tracked == 1


@pytest.mark.parametrize(("kernel", "rank"), [(2, 3), ((3, 4, 3), 1)])
def test_options_match_the_reference(kernel, rank):
    results, x = [], smooth(2, 4, 7, 8, 12, dtype=torch.float64)
    for name in ("cpu", "reference"):
        layer = tracking(kernel, n_components=rank, ceil_mode=True)
        with hpkern.use_backend(name):
            y = [layer(each) for each in (x, x.sin(), x)][-1]
        results.append((y, torch.autograd.grad(y.square().sum(), x), layer.state_dict()))
    assert_close(*results)


@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_reuses_each_calls_basis(place, reentrant):
    inputs, results = [smooth(1, 3, 8, 8, 8).detach().to(place) * (1 + i) for i in range(3)], []
    for wrap in (lambda f, x: f(x), lambda f, x: checkpoint(f, x, use_reentrant=reentrant)):
        layer, leaves = (
            tracking(momentum=0.5).to(place),
            [x.clone().requires_grad_() for x in inputs],
        )
        sum(
            wrap(lambda x, pool=layer: pool(pool(x).sin()).square(), x).sum() for x in leaves
        ).backward()
        results.append(([x.grad for x in leaves], layer.state_dict()))
    assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_needs_no_random_state_and_survives_plain_steps(reentrant):
    plain, saving, x = tracking(), tracking(), smooth(1, 3, 8, 8, 8)

    def recomputed(x):
        options = {"use_reentrant": reentrant, "preserve_rng_state": False}
        return checkpoint(lambda x: saving(x).square(), x, **options)

    def gradient(network):
        leaf = x.detach().requires_grad_()
        loss = (network(leaf) + network(leaf.flip(4)) + network(leaf + 3)).sum()
        loss.backward(retain_graph=True)
        loss.backward()
        return leaf.grad

    for network in recomputed, lambda x: saving(x).square(), recomputed, recomputed:
        assert_close(gradient(network), gradient(lambda x: plain(x).square()))
    assert_close(saving.state_dict(), plain.state_dict(), rtol=0, atol=0)


def test_checkpointing_refuses_calls_that_it_cannot_tell_apart():
    layer, x = tracking(), smooth(1, 3, 8, 8, 8)
    losses = [checkpoint(lambda x: layer(x).square(), x, use_reentrant=False) for _ in range(2)]
    with pytest.raises(RuntimeError, match="on differing inputs"):
        sum(losses).sum().backward()


def test_training_draws_no_random_number():
    layer, x, before = tracking(), smooth(1, 3, 8, 8, 8), torch.get_rng_state()
    layer(x)
    checkpoint(layer, x, use_reentrant=False).square().sum().backward()
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize("compiled_part", ["outside", "inside"])
def test_checkpointing_and_the_compiler(compiled_part):
    def loss(pool, x):
        return checkpoint(lambda x: pool(x).square(), x, use_reentrant=False).sum()

    eager, layer, x = tracking(), tracking(), smooth(1, 3, 8, 8, 8)
    step = torch.compile(loss, backend="aot_eager") if compiled_part == "outside" else loss
    pool = torch.compile(layer, backend="aot_eager") if compiled_part == "inside" else layer
    for _ in range(2):
        assert_close(torch.autograd.grad(step(pool, x), x), torch.autograd.grad(loss(eager, x), x))
    assert_close(layer.state_dict(), eager.state_dict())


def test_buffers_survive_half_precision():
    layer, x = tracking(), smooth(1, 3, 8, 8, 8)
    layer(x)
    before = copy.deepcopy(layer.state_dict())
    assert_close(torch.nn.Sequential(layer).half().float()[0].state_dict(), before, rtol=0, atol=0)
    assert layer.half()(x.half()).dtype == torch.float16


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("how", ["as FSDP does", "assigned"])
@pytest.mark.parametrize("scale", [1, 1000])  # The larger overflows a float16 covariance.
def test_buffers_that_were_cast_to_a_half_type(dtype, how, scale):
    exact, x = tracking(), scale * smooth(1, 3, 8, 8, 8).detach()
    exact(x)
    layer = copy.deepcopy(exact)
    for buffer in filter(torch.is_floating_point, layer.buffers()):
        buffer.data = buffer.to(dtype)
    if how == "assigned":
        state, layer = layer.state_dict(), tracking().to("meta")
        layer.load_state_dict(state, assign=True)
    for _ in range(2):
        assert_close(layer(x), exact(x), rtol=0, atol=0.2 * scale)
    assert layer.running_cov.dtype == torch.float64
    assert_close(layer.running_components, exact.running_components, rtol=0, atol=0.02)


def test_assigned_components_may_have_any_strides():
    layer, x = tracking(n_components=2), smooth(2, 2, 4, 6, 8)
    layer(x)
    expected = layer.eval()(x)
    layer.running_components = layer.running_components.T.contiguous().T
    assert torch.equal(layer(x), expected)


def test_training_on_fake_tensors():
    with FakeTensorMode():
        assert tracking()(torch.empty(2, 3, 4, 6, 8)).shape == (2, 3, 2, 3, 4)
