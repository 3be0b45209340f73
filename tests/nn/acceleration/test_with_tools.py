"""`accelerate` beside PyTorch's tools, and beside the rest of hpkern."""

import copy

import onnx
import onnxruntime
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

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


@pytest.mark.parametrize("activation", [nn.LeakyReLU, nn.PReLU])
def test_autocast_is_as_near_to_float32_as_pytorchs(activation):
    (stock, fast), x = with_accelerated_copy(UNet(activation)), volume()
    exact = output_and_gradients(stock, x)
    with torch.autocast("cpu", torch.bfloat16):
        assert saved_bytes(lambda: fast(x)) < 0.6 * saved_bytes(lambda: stock(x))
        results = [output_and_gradients(model, x) for model in (fast, stock)]
    for ours, theirs, expected in zip(*results, exact, strict=True):
        assert ours.dtype == theirs.dtype
        assert (ours - expected).norm() < 1.5 * (theirs - expected).norm()


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("dims", [2, 3])
def test_pooling_under_autocast_has_pytorchs_dtype(dims, training):
    x = torch.randn(2, 3, *[4] * dims, dtype=torch.bfloat16, requires_grad=training)
    with torch.autocast("cpu", torch.bfloat16):
        models = with_accelerated_copy(getattr(nn, f"MaxPool{dims}d")(2))
        assert_same_step(models, lambda model: [model(x)], 0)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("names", [["second"], ["second.act", "up"], ["last.conv", "second.norm"]])
def test_checkpointing(reentrant, names):
    (stock, fast), x = with_accelerated_copy(UNet(nn.ReLU)), volume()
    for layer in map(fast.get_submodule, names):
        layer.forward = lambda x, run=layer.forward: checkpoint(run, x, use_reentrant=reentrant)
    assert_same_step((stock, fast), lambda model: output_and_gradients(model, x))


@pytest.mark.parametrize(
    "compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.native)]
)
def test_torch_compile(compiler):
    (stock, fast), x = with_accelerated_copy(UNet()), volume()
    compiled = torch.compile(fast, backend=compiler, fullgraph=True)
    assert_same_step((stock, compiled), lambda model: output_and_gradients(model, x))


@pytest.mark.filterwarnings("ignore")
def test_exports_are_standard_operators(tmp_path):
    (stock, fast), x = with_accelerated_copy(UNet().eval()), volume()
    for strict in False, True:
        program = torch.export.export(fast, (x,), strict=strict)
        assert "hpkern" not in program.graph_module.code
        assert torch.equal(program.module()(x), stock(x))
    assert_alike([torch.fx.symbolic_trace(fast.first)(x)], [stock.first(x)])
    path = tmp_path / "model.onnx"
    torch.onnx.export(fast, (x,), path, input_names=["x"], dynamo=False)
    assert {node.domain for node in onnx.load(path).graph.node} == {""}
    (y,) = onnxruntime.InferenceSession(path).run(None, {"x": x.numpy()})
    assert_alike([torch.from_numpy(y)], [stock(x)])


def test_per_sample_gradients_by_torch_func():
    def step(model):
        def loss(parameters, sample):
            return torch.func.functional_call(model, parameters, sample[None]).sin().sum()

        return torch.vmap(torch.func.grad(loss), (None, 0))(
            dict(model.named_parameters()), x
        ).values()

    x = volume()
    assert_same_step(with_accelerated_copy(UNet(nn.ReLU)), step)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_a_vectorised_jacobian():
    def step(model):
        return [torch.autograd.functional.jacobian(lambda x: model(x)[:, :2], x, vectorize=True)]

    x = volume()
    assert_same_step(with_accelerated_copy(UNet()), step)


def test_counting_flops():
    counts = []
    for model in with_accelerated_copy(UNet()):
        with FlopCounterMode(display=False) as counter:
            output_and_gradients(model, volume())
        counts.append(counter.get_total_flops())
    assert counts[1] == counts[0] > 0


def test_a_hook_that_offloads_saved_tensors_is_asked_for_each_once():
    def step(model):
        with torch.autograd.graph.saved_tensors_hooks(lambda each: [each.clone()], list.pop):
            return output_and_gradients(model, x)

    x = volume()
    assert_same_step(with_accelerated_copy(UNet()), step)


@pytest.fixture
def process_group(tmp_path):
    dist.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def test_distributed_data_parallel(process_group):
    (stock, fast), x = with_accelerated_copy(UNet()), volume()
    models = stock, nn.parallel.DistributedDataParallel(fast)
    for _ in range(2):
        assert_same_step(models, lambda model: output_and_gradients(model, x))


@pytest.mark.filterwarnings("ignore:.*returned a view tensor")
@pytest.mark.parametrize("reshard", [True, False])
def test_fsdp_which_releases_parameters_between_their_uses(process_group, reshard):
    def step(model):
        for unit in model.first, model.second, model.bottom, model.up, model.last, model:
            fully_shard(unit, mesh=init_device_mesh("cpu", (1,)), reshard_after_forward=reshard)
        (model(x) + model(x.square())).sin().sum().backward()
        return [torch.cat([each.grad.to_local().flatten() for each in model.parameters()])]

    x = volume()
    assert_same_step(with_accelerated_copy(UNet()), step)


@pytest.mark.parametrize("swap_first", [True, False])
def test_before_or_after_swap_pooling(swap_first):
    stock, x = UNet(), volume()
    fast = copy.deepcopy(stock)
    hpkern.swap_pooling(stock)
    for change in [hpkern.swap_pooling, hpkern.accelerate][:: 1 if swap_first else -1]:
        change(fast)
    assert isinstance(fast.pool, hpkern.BPCAPool3d)
    assert_same_step((stock, fast), lambda model: output_and_gradients(model, x), 1e-4)


@pytest.mark.parametrize("layer", [None, "1", "2", "3"])
def test_explainer(layer):
    features = nn.Conv2d(3, 4, 3), nn.GroupNorm(2, 4), nn.ReLU(), nn.Conv2d(4, 6, 3), nn.ReLU()
    model = nn.Sequential(*features, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(6, 2)).eval()
    x = torch.randn(2, 3, 24, 24)
    assert_same_step(
        with_accelerated_copy(model), lambda model: [hpkern.Explainer(model, layer)(x).maps], 1e-4
    )


@pytest.mark.filterwarnings("ignore:Setting forward, backward hooks", "ignore:Input Tensor")
def test_captums_deep_lift_which_looks_layers_up_by_type():
    from captum.attr import DeepLift

    features = nn.Conv2d(3, 4, 3), nn.GroupNorm(2, 4), nn.ReLU(), nn.MaxPool2d(2)
    model, x = nn.Sequential(*features, nn.Flatten(), nn.Linear(36, 2)), torch.randn(2, 3, 8, 8)
    baseline = torch.randn_like(x)
    assert_same_step(
        with_accelerated_copy(model), lambda m: [DeepLift(m).attribute(x, baseline, target=1)], 1e-4
    )


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_on_a_gpu(dtype):
    models, x = with_accelerated_copy(UNet().cuda()), torch.randn(2, 1, 64, 64, 64).cuda()
    with hpkern.use_backend("auto"), torch.autocast("cuda", dtype, enabled=dtype != torch.float32):
        assert_same_step(
            models,
            lambda model: output_and_gradients(model, x),
            0.1 if dtype.itemsize == 2 else 1e-2,
        )
        assert saved_bytes(lambda: models[1](x)) < 0.6 * saved_bytes(lambda: models[0](x))


@pytest.mark.gpu
def test_a_float32_forward_pass_is_not_repeated_under_autocast():
    def step(model):
        loss = model(x).sin().sum()
        with torch.autocast("cuda", torch.bfloat16):
            return torch.autograd.grad(loss, model.last.conv.weight)

    x = torch.randn(2, 1, 64, 64, 64).cuda()
    with hpkern.use_backend("auto"), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert_same_step(with_accelerated_copy(UNet().cuda()), step, 1e-3)
