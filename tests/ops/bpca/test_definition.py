"""What block PCA computes, and the numerical corners."""

import math

import pytest
import torch
from torch.testing import assert_close

import hpkern
from hpkern import functional as HF
from hpkern import reference
from hpkern.check.bpca import smooth
from hpkern.check.case import error
from hpkern.ops.bpca import rescaling
from tests.conftest import backend_params

pytestmark = pytest.mark.parametrize("backend", [*backend_params(), "reference"], indirect=True)


def with_gradient(function, x, **options):
    x = x.detach().requires_grad_()
    y = function(x, **options)
    upstream = torch.randn(y.shape, generator=torch.Generator().manual_seed(1))
    return y.detach(), torch.autograd.grad(y, x, upstream.to(y))[0]


def errors(x, device, **options):
    actual = with_gradient(HF.bpca_pool3d, x.to(device), **options)
    exact = with_gradient(reference.bpca_pool3d, x.double(), **options)
    return error(actual[0], exact[0]), error(actual[1], exact[1])


def test_worked_example(device):
    x = (torch.arange(64.0, device=device).reshape(1, 1, 4, 4, 4) ** 2 % 17).requires_grad_()
    y, basis = HF.bpca_pool3d(x, 2, return_basis=True)
    y.flatten()[0].backward()
    expected = {
        basis.mean: "6.375 6.875 9.75 9.75 7.875 6.375 7.5 9.75",
        basis.components: "0.468944 0.251710 -0.306170 0.271593 "
        "0.438114 0.468944 -0.208898 -0.306170",
        y: "-15.085626 1.362418 14.794783 6.229494 1.461700 -15.085626 -8.471926 14.794783",
        x.grad[0, 0, 0, 0]: "0.409737 0.262716 -0.067689 -0.040197",
    }
    for actual, numbers in expected.items():
        assert actual.flatten().tolist() == pytest.approx(
            list(map(float, numbers.split())), abs=2e-5
        )


@pytest.mark.parametrize(
    ("direction", "sign"),
    [([1, 1, 1, 1], 1), ([-1, 1, 1, 1], 1), ([1, -3, 0, 0], -1), ([0, -2, 3, 0], -1)],
)
def test_sign(direction, sign, device):
    """The last direction is level under the weights 1 / (i + 1), so its first entry decides."""
    direction = torch.tensor(direction, dtype=torch.float64)
    x = (torch.randn(9, 1, dtype=torch.float64) * direction).view(1, 9, 2, 2).to(device)
    _, basis = HF.bpca_pool2d(x, 2, return_basis=True)
    assert_close(basis.components.flatten().cpu(), sign * direction / direction.norm())


@pytest.mark.parametrize("value", [0.0, 0.1, -1234.567])
def test_constant_input(value, device):
    x = torch.full((1, 3, 6, 6, 6), value, device=device, requires_grad=True)
    y, basis = HF.bpca_pool3d(x, return_basis=True, n_components=2)
    y.backward(torch.randn_like(y))
    assert not y.any()
    assert_close(basis.components, torch.full_like(basis.components, 8**-0.5))
    assert x.grad.isfinite().all()


def test_tied_eigenvalues(device):
    x = torch.cat([torch.eye(8), -torch.eye(8)]).view(1, 16, 2, 2, 2).to(device)
    y, gradient = with_gradient(HF.bpca_pool3d, x)
    assert y.square().sum().item() == pytest.approx(2)
    assert gradient.isfinite().all()
    assert torch.equal(y, HF.bpca_pool3d(x))


@pytest.mark.parametrize(("poison", "position"), [(math.nan, 77), (math.inf, 0), (-math.inf, 5)])
def test_a_value_that_is_not_finite_spoils_only_its_group(poison, position, device):
    x = smooth(2, 2, 4, 4, 8).detach().to(device)
    x[0].view(-1)[position] = poison
    y, gradient = with_gradient(HF.bpca_pool3d, x)
    assert y[0].isnan().all()
    assert gradient[1].isfinite().all()
    assert torch.equal(y[1:], HF.bpca_pool3d(x[1:]))


def test_large_offset(device):
    assert max(errors(smooth(1, 8, 16, 16, 24) + 1000, device)) <= 1e-3


def test_outlier_in_the_first_block(device):
    x = smooth(1, 8, 16, 16, 24).detach()
    x[0, 0, :2, :2, :2] += 100
    forward, gradient = errors(x, device)
    assert forward <= 1e-5
    assert gradient <= 1e-4


@pytest.mark.parametrize("scale", [1e-30, 1e-18, 1e25])
def test_variance_outside_the_range_of_float32(scale, device):
    forward, gradient = errors(smooth(1, 4, 8, 8, 16) * scale, device)
    assert forward <= 1e-5
    assert gradient <= 1e-4


@pytest.mark.parametrize(
    ("dtype", "exponent"),
    [(torch.float32, -130), (torch.float32, 110), *((torch.float64, e) for e in (-900, -520, 900))],
    ids=str,
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy, in the Triton interpreter
def test_samples_of_extreme_size(dtype, exponent, device):
    """Scaling by a power of two scales the output, and leaves the gradient as it was."""
    scale = torch.tensor([2.0**exponent, 1], dtype=torch.float64).view(2, 1, 1, 1, 1)
    x = (smooth(2, 4, 4, 6, 8).double() * scale).to(dtype)
    y, gradient = with_gradient(HF.bpca_pool3d, x.to(device))
    if device == "cuda" and exponent == -130:
        assert gradient.isfinite().all()  # it would stall a GPU to look for subnormals
        return
    exact, exact_gradient = with_gradient(reference.bpca_pool3d, x.double() / scale)
    assert error(y.cpu() / scale, exact) <= 1e-5
    assert error(gradient, exact_gradient) <= 1e-4


@pytest.mark.parametrize("kernel", [2, (2, 3, 6)], ids=str)
def test_subnormals_have_a_finite_gradient_without_rescaling(kernel, device, monkeypatch):
    monkeypatch.setattr(rescaling, "scale_for", lambda *_: None)  # as on a GPU
    x = (smooth(1, 4, 4, 6, 12) * 2.0**-136).to(device)
    assert with_gradient(HF.bpca_pool3d, x, kernel_size=kernel)[1].isfinite().all()


def test_real_brain(real_data, device):
    nibabel = pytest.importorskip("nibabel")
    path = real_data / "oasis" / "OASIS_OAS1_0001_MR1" / "aligned_norm.nii.gz"
    volume = torch.tensor(nibabel.load(path).get_fdata(dtype="float32"))
    forward, gradient = errors(volume[None, None, 10:61, 80:120, 90:141], device)
    assert forward <= 1e-5
    assert gradient <= 1e-4


def test_scopes(device):
    x = smooth(2, 2, 4, 8, 8, channels_last=True).detach().to(device)
    as_one_sample = reference.bpca_pool3d(x.reshape(1, 4, 4, 8, 8)).view(2, 2, 2, 4, 4)
    assert_close(HF.bpca_pool3d(x, scope="batch"), as_one_sample)
    one_by_one = reference.bpca_pool3d(x.reshape(4, 1, 4, 8, 8)).view(2, 2, 2, 4, 4)
    y = HF.bpca_pool3d(x, scope="channel")
    assert_close(y, one_by_one)
    assert y.is_contiguous(memory_format=torch.channels_last_3d)


@pytest.mark.parametrize("scope", ["sample", "batch", "channel"])
def test_all_components_unpool_exactly(scope, device):
    x = smooth(1, 2, 1, 7, 9).detach()[:, :, 0].to(device)
    y, basis = HF.bpca_pool2d(x, 2, return_basis=True, ceil_mode=True, scope=scope, n_components=4)
    assert y.shape == (1, 8, 4, 5)
    assert_close(HF.bpca_unpool2d(y, basis, 2, output_size=x.shape), x)


def test_constant_basis_keeps_the_gradient_of_the_mean(device):
    x = smooth(2, 2, 1, 7, 8).detach()[:, :, 0].to(device).requires_grad_()
    y, basis = HF.bpca_pool2d(x, return_basis=True, basis_grad=False, n_components=2)
    rows = x[:, :, :6].unfold(2, 2, 2).unfold(3, 2, 2)
    mean = rows.mean((1, 2, 3))
    centred = rows - mean[:, None, None, None]
    expected = torch.einsum("nchwij,nrij->ncrhw", centred, basis.components).flatten(1, 2)
    upstream = torch.randn_like(y), torch.randn_like(mean)
    assert not basis.components.requires_grad
    assert_close(
        torch.autograd.grad((y, basis.mean), x, upstream),
        torch.autograd.grad((expected, mean), x, upstream),
    )


def test_decoder_may_have_other_channels(device):
    _, basis = HF.bpca_pool3d(smooth(2, 3, 4, 4, 8).to(device), return_basis=True)
    basis = hpkern.Basis(*(each.detach() for each in basis))
    y = torch.randn(2, 5, 2, 2, 4, device=device)
    actual = with_gradient(HF.bpca_unpool3d, y, basis=basis)
    assert actual[0].shape == (2, 5, 4, 4, 8)
    assert_close(actual, with_gradient(reference.bpca_unpool3d, y, basis=basis))
