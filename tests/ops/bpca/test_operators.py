"""The operators under PyTorch's own checks and compilers."""

import pytest
import torch
from torch.testing import assert_close

import hpkern
from hpkern import functional as HF
from hpkern.check.bpca import smooth
from hpkern.ops.bpca import operators

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
KERNEL = [2, 2, 2]


def leaf(tensor):
    return tensor.detach().requires_grad_()


class Hourglass(torch.nn.Module):
    def __init__(self, window=(), **options):
        super().__init__()
        self.pool = hpkern.BPCAPool3d(*window, return_basis=True, **options)
        self.unpool = hpkern.BPCAUnpool3d(*window)

    def forward(self, x):
        y, basis = self.pool(x)
        return self.unpool(y.tanh(), basis, x.shape)


def with_gradient(model, x):
    y = model(x := leaf(x))
    return y, torch.autograd.grad(y.square().sum(), x)[0]


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_per_sample_gradients_by_torch_func():
    model, x = Hourglass(), smooth(2, 3, 4, 5, 6)
    gradients = torch.vmap(torch.func.grad(lambda sample: model(sample).square().sum()))(x)
    assert_close(gradients, with_gradient(model, x)[1])


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.trace")
def test_jit_trace():
    model, x = Hourglass(), smooth(2, 3, 4, 5, 6)
    assert_close(torch.jit.trace(model, torch.rand_like(x))(x), model(x))


@pytest.mark.parametrize("place", DEVICES)
@pytest.mark.parametrize("channels_last", [False, True])
def test_opcheck(place, channels_last):
    x = leaf(smooth(2, 3, 4, 5, 6, channels_last=channels_last).to(place))
    y, mean, components, spectrum = operators.pool(x.detach(), KERNEL, False, 1, True, "auto")
    restored = operators.expand(
        y, mean, components, KERNEL, [4, 4, 6], channels_last, "auto", False
    )
    _, moments = operators.project(x.detach(), mean, components, KERNEL, True, "auto")
    layer = hpkern.BPCAPool3d(track_running_stats=True).to(place)
    _, *state = layer.buffers()
    ops = torch.ops.hpkern
    calls = [
        (ops.bpca_pool, x, KERNEL, False, 1, True),
        (ops.bpca_pool, x, KERNEL, True, 2, False),
        (
            ops.bpca_pool_backward,
            y,
            mean,
            components,
            components,
            x.detach(),
            mean,
            spectrum,
            KERNEL,
        ),
        (ops.bpca_project, x, mean, components, KERNEL, True),
        (
            ops.bpca_expand,
            *map(leaf, (y, mean, components)),
            KERNEL,
            [4, 5, 6],
            channels_last,
        ),
        (ops.bpca_expand_backward, restored, y, components, KERNEL),
        (ops.bpca_update, moments, *state, 0.1),
    ]
    if place == "cpu":
        calls.append((ops.bpca_pool, x, [3, 2, 1, 1] * 3 + [0], False, 1, True))
    for operator, *arguments in calls:
        assert set(torch.library.opcheck(operator, (*arguments, "auto")).values()) == {"SUCCESS"}
    basis = ops.bpca_basis_of_step(*state[:2], torch.float32)
    torch.library.opcheck(ops.bpca_record_or_restore, (x.detach(), *basis, layer._history))


def test_an_operator_runs_only_kernels():
    with pytest.raises(RuntimeError, match="bpca has no 'reference' kernels"):
        torch.ops.hpkern.bpca_pool(smooth(2, 3, 4, 5, 6), KERNEL, False, 1, True, "reference")


@pytest.mark.parametrize("scope", ["sample", "batch", "channel"])
def test_gradcheck(scope):
    def outputs(x, decoded):
        y, basis = HF.bpca_pool2d(x, return_basis=True, scope=scope)
        return y, *basis, HF.bpca_unpool2d(decoded, basis, output_size=x.shape)

    x = leaf(smooth(2, 2, 1, 5, 6, dtype=torch.float64)[:, :, 0])
    assert torch.autograd.gradcheck(outputs, (x, leaf(torch.randn(2, 2, 2, 3).double())))


@pytest.mark.native
@pytest.mark.parametrize("place", DEVICES)
@pytest.mark.parametrize("tracks", [False, True], ids=["exact", "running"])
def test_inductor(place, tracks):
    eager, model = (Hourglass(track_running_stats=tracks).to(place) for _ in range(2))
    compiled = torch.compile(model, fullgraph=True)
    for _ in range(2):
        x = smooth(2, 3, 4, 7, 8, channels_last=True).to(place)
        assert_close(with_gradient(compiled, x), with_gradient(eager, x))
    assert_close(model.state_dict(), eager.state_dict())


@pytest.mark.parametrize(
    "options", [{}, {"ceil_mode": True, "scope": "channel"}, {"window": (3, 2, 1)}], ids=str
)
def test_dynamic_shapes(options):
    model = Hourglass(**options)
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for shape in ((2, 3, 4, 6, 8), (3, 5, 7, 9, 11)):
        x = smooth(*shape)
        assert_close(with_gradient(compiled, x), with_gradient(model, x))


@pytest.mark.parametrize("window", [(), (3, 2, 1)], ids=str)
def test_export(window):
    model, x = Hourglass(window), smooth(2, 3, 4, 6, 8).detach()
    program = torch.export.export(model, (x,), dynamic_shapes=[{0: torch.export.Dim("batch")}])
    x = smooth(5, 3, 4, 6, 8)
    assert_close(with_gradient(program.module(), x), with_gradient(model, x))


@pytest.mark.parametrize(
    ("name", "released"),
    [
        ("bpca_pool", "x kernel shared rank basis_grad backend"),
        ("bpca_project", "x mean components kernel measure backend"),
        ("bpca_expand", "y mean components kernel sizes channels_last backend"),
    ],
)
def test_saved_exports_find_their_arguments(name, released):
    arguments = getattr(torch.ops.hpkern, name).default._schema.arguments
    assert [each.name for each in arguments if not each.has_default_value()] == released.split()


@pytest.mark.parametrize("tracks", [False, True])
def test_meta_tensors(tracks):
    x = torch.empty(2, 3, 5, 6, 8, device="meta")
    restored, gradient = with_gradient(Hourglass(track_running_stats=tracks).to("meta"), x)
    assert restored.shape == gradient.shape == x.shape
    assert gradient.is_meta


@pytest.mark.parametrize("place", DEVICES)
@pytest.mark.parametrize("name", ["auto", "reference"])
def test_autocast_and_inference_mode_change_nothing(place, name):
    x = smooth(2, 3, 4, 6, 8).to(place)
    with hpkern.use_backend(name):
        for each in (x, x.bfloat16()):
            expected = Hourglass()(each)
            with torch.autocast(place, torch.bfloat16):
                assert_close(Hourglass()(each), expected, rtol=0, atol=0)
            with torch.inference_mode():
                assert_close(Hourglass()(each.clone()), expected, rtol=0, atol=0)
