"""Bad input names its cause."""

import pytest
import torch

import hpkern
from hpkern import functional as HF

X = torch.randn(2, 3, 4, 6, 8)


@pytest.mark.parametrize(
    ("x", "options", "kind", "message"),
    [
        (X[0, 0], {}, ValueError, r"5D .* or 4D .* got shape \(4, 6, 8\)"),
        (X[:, :0], {}, ValueError, r"only N may be 0, got shape \(2, 0, 4, 6, 8\)"),
        (X.long(), {}, TypeError, "float32.* got torch.int64"),
        (X.numpy(), {}, TypeError, "expected a tensor, got ndarray"),
        (X, {"kernel_size": 5}, ValueError, r"spans \(5, 5, 5\).* \(4, 6, 8\)"),
        (X, {"kernel_size": (2, 2)}, ValueError, r"kernel_size must be one or 3 .* \(2, 2\)"),
        (X, {"kernel_size": 2.0}, ValueError, "kernel_size .* got 2.0"),
        (X, {"kernel_size": torch.tensor([1, 2, 2])}, ValueError, "kernel_size .* got tensor"),
        (X, {"kernel_size": 11}, ValueError, "at most 1024 values, got kernel_size=11"),
        (X, {"stride": 2**70}, ValueError, "at most 4096, got .* stride=11805"),
        (X, {"dilation": 10**9, "padding": 10**8}, ValueError, "span .* at most 4096"),
        (X, {"stride": 0}, ValueError, "stride .* at least 1, got 0"),
        (X, {"padding": 2}, ValueError, "at most half .* padding=2"),
        (X, {"scope": "image"}, ValueError, "scope must be one of .* got 'image'"),
        (X, {"n_components": 9}, ValueError, "from 1 to the 8 .* got 9"),
        (X, {"backend": "fast"}, ValueError, "got 'fast'"),
        (X[..., :2, :2, :2], {"scope": "channel"}, ValueError, "more than one block"),
        (X[:1, :1, :1, :1, :1].expand(1, 2**20, 32, 32, 32), {}, ValueError, "at most .* blocks"),
    ],
)
def test_pooling(x, options, kind, message):
    with pytest.raises(kind, match=message):
        HF.bpca_pool3d(x, **options)


def test_unpooling():
    y, basis = HF.bpca_pool3d(X, return_basis=True)
    _, per_channel = HF.bpca_pool3d(X, return_basis=True, scope="channel")
    _, two_components = HF.bpca_pool3d(X, return_basis=True, n_components=2)
    for arguments in (
        (y[:1], basis),
        (y, basis, (1, 2, 4)),
        (y[:, :2], per_channel),
        (y, two_components),
    ):
        with pytest.raises(ValueError, match=r"a basis with mean \(2, .* does not fit"):
            HF.bpca_unpool3d(*arguments)
    with pytest.raises(
        ValueError, match=r"output_size \(4, 6, 10\) does not pool to .*\(2, 3, 4\)"
    ):
        HF.bpca_unpool3d(y, basis, output_size=(4, 6, 10))
    for size in (6, 8), (4, 6, 8.5):
        with pytest.raises(ValueError, match=r"output_size must be .* 3 to 5 integers"):
            HF.bpca_unpool3d(y, basis, output_size=size)
    with pytest.raises(TypeError, match="return_basis=True, got Tensor"):
        HF.bpca_unpool3d(y, y.long())
    with pytest.raises(RuntimeError, match="one device"):
        HF.bpca_unpool3d(y, basis._replace(mean=basis.mean.to("meta")))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"momentum": 1.5}, "got 1.5"),
        ({"sync": True}, "needs track_running_stats"),
        ({"track_running_stats": True, "scope": "channel"}, "one basis per layer"),
        ({"kernel_size": 0}, "got 0"),
    ],
)
def test_layer_options(options, message):
    with pytest.raises(ValueError, match=message):
        hpkern.BPCAPool3d(**options)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_double_backward_raises(backend):
    x = X.clone().requires_grad_()
    loss = HF.bpca_pool3d(x, backend=backend).pow(3).sum()
    (gradient,) = torch.autograd.grad(loss, x, create_graph=True)
    with pytest.raises(RuntimeError, match="double backward"):
        torch.autograd.grad(gradient.square().sum(), x)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")  # PyTorch's own use of it
def test_forward_mode_raises():
    with pytest.raises(NotImplementedError, match="forward mode"):
        torch.func.jvp(HF.bpca_pool3d, (X,), (X,))


@pytest.mark.parametrize("training", [True, False])
def test_running_statistics_that_do_not_fit(training):
    layer = hpkern.BPCAPool3d(track_running_stats=True).train(training)
    layer.kernel_size = 4
    with pytest.raises(ValueError, match=r"\(1, 8\) do not fit kernel_size=\(4, 4, 4\)"):
        layer(X)
    with pytest.raises(RuntimeError, match="one device, got cpu and meta"):
        layer.to("meta")(X)
