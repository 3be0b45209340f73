"""Gradients, and how the operators fit into PyTorch."""

import pytest
import torch

import hpkern
from hpkern import functional as HF
from hpkern.check.case import error
from hpkern.ops.color.functional import HED_STAINS

STANDARDISED = {"mean": (0.7, 0.5, 0.6), "std": (0.2, 0.25, 0.15)}


def hed_inputs(device="cpu", dtype=torch.float32):
    alpha, beta = torch.empty(2, 2, 3).uniform_(-0.1, 0.1)
    inputs = torch.rand(2, 3, 4, 6), 1 + alpha, beta
    return [each.to(device, dtype).requires_grad_() for each in inputs]


def hsv_inputs(device="cpu", dtype=torch.float32):
    inputs = torch.rand(2, 3, 4, 6), torch.tensor([0.3, -0.1]), torch.tensor([0.5, -0.4])
    return [each.to(device, dtype).requires_grad_() for each in inputs]


both = pytest.mark.parametrize(
    ("name", "make_inputs"), [("hed_jitter", hed_inputs), ("hsv_jitter", hsv_inputs)]
)


def assert_gradients_match(name, inputs, loss=lambda y: y.square().sum(), **options):
    leaves = [each for each in inputs if each.requires_grad]
    actual = torch.autograd.grad(loss(getattr(HF, name)(*inputs, **options)), leaves)
    doubles = [each.double() if each.is_floating_point() else each for each in inputs]
    exact = torch.autograd.grad(loss(getattr(hpkern.reference, name)(*doubles, **options)), leaves)
    for pair, leaf in zip(zip(actual, exact, strict=True), leaves, strict=True):
        assert error(*pair) < 2e-5
        assert pair[0].device == leaf.device


@both
def test_gradcheck(name, make_inputs):
    assert torch.autograd.gradcheck(
        getattr(HF, name), make_inputs(dtype=torch.float64), fast_mode=True
    )


@both
@pytest.mark.parametrize("wanted", [0, 1, 2])
def test_each_gradient_alone(name, make_inputs, wanted, device):
    inputs = [each.requires_grad_(i == wanted) for i, each in enumerate(make_inputs(device))]
    assert_gradients_match(name, inputs, **STANDARDISED)


@both
def test_parameters_learn_from_uint8_images_and_may_be_shared(name, make_inputs, device):
    images, *parameters = (each.detach() for each in make_inputs())
    inputs = [(255 * images).byte().to(device), *(each[0].requires_grad_() for each in parameters)]
    assert_gradients_match(name, inputs, dtype=torch.float32)


def test_upstream_gradients_of_any_strides(device):
    assert_gradients_match("hed_jitter", hed_inputs(device), loss=torch.sum)
    weights = torch.rand(2, 4, 6, 3, device=device)
    assert_gradients_match(
        "hed_jitter", hed_inputs(device), lambda y: (y.movedim(1, -1).contiguous() * weights).sum()
    )


def test_gradient_passes_at_black_and_white_but_not_beyond(device):
    x = torch.tensor([-0.2, 0.0, 1.0, 1.2], device=device).repeat(3, 1, 1).requires_grad_()
    for jitter in (HF.hed_jitter, hpkern.reference.hed_jitter):
        [grad] = torch.autograd.grad(jitter(x, (1, 1, 1), (0, 0, 0)).sum(), x)
        assert grad[:, 0].tolist() == [[0, 1, 1, 0]] * 3


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, in Triton's interpreter
def test_gradients_are_zero_where_the_exponential_overflows(device):
    images, alpha, _ = hed_inputs(device)
    result = HF.hed_jitter(images, alpha, (-500, -500, -500))
    assert (result == 1).all()
    assert not any(grad.any() for grad in torch.autograd.grad(result.sum(), (images, alpha)))


def test_double_backward_raises():
    inputs = hed_inputs()
    [grad] = torch.autograd.grad(HF.hed_jitter(*inputs).sum(), inputs[0], create_graph=True)
    with pytest.raises(RuntimeError, match="double backward"):
        grad.sum().backward()


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_opcheck(layout):
    scaling = (1.0, 2.0, 3.0, 0.0, 0.1, 0.2)
    images, alpha, beta = hed_inputs()
    images = images.detach().contiguous(memory_format=layout).requires_grad_()
    constants = HED_STAINS, "tellez", scaling
    opcheck = torch.library.opcheck
    opcheck(torch.ops.hpkern.hed_jitter, (images, alpha, beta, *constants, torch.float32, "auto"))
    opcheck(
        torch.ops.hpkern.hsv_jitter, (images, *hsv_inputs()[1:], scaling, torch.float32, "auto")
    )
    plain = [each.detach() for each in (images, images, alpha, beta)]
    opcheck(torch.ops.hpkern.hed_jitter_backward, (*plain, *constants, True, "auto"))


@both
def test_compiles_to_one_graph(name, make_inputs):
    own = (
        {"stains": ((0.6, 0.7, 0.3), (0.1, 1, 0.1), (0.3, 0.6, 0.8))}
        if name == "hed_jitter"
        else {}
    )

    def loss(*inputs):
        return getattr(HF, name)(*inputs, **STANDARDISED, **own).square().sum()

    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    inputs = make_inputs("cuda" if torch.cuda.is_available() else "cpu")
    torch.testing.assert_close(
        torch.autograd.grad(compiled(*inputs), inputs), torch.autograd.grad(loss(*inputs), inputs)
    )


@both
def test_meta_tensors(name, make_inputs):
    images, *parameters = make_inputs("meta")
    result = getattr(HF, name)(images.byte(), *parameters, dtype=torch.bfloat16)
    assert (result.shape, result.dtype, result.is_meta) == (images.shape, torch.bfloat16, True)


@both
def test_autocast_changes_nothing(name, make_inputs):
    inputs = make_inputs()
    for jitter in (getattr(HF, name), getattr(hpkern.reference, name)):
        expected = jitter(*inputs)
        with torch.autocast("cpu", torch.bfloat16):
            assert torch.equal(jitter(*inputs), expected)
