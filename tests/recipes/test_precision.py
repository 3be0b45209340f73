import pytest
import torch

from hpkern.recipes.runner.precision import autocast, has_bfloat16


def convolution_and_input(shape, stride):
    layer = getattr(torch.nn, f"Conv{len(shape)}d")(32, 32, 3, stride, padding=1)
    return layer, torch.randn(2, 32, *shape).bfloat16()


def gradient_error(layer, x, y):
    """The relative error of the weight gradient through `y`, against float32."""
    found, expected = (
        torch.autograd.grad(each.float().square().sum(), layer.weight)[0]
        for each in (y, layer(x.float()))
    )
    return (found - expected).norm() / expected.norm()


@pytest.mark.parametrize(
    ("shape", "stride", "dtype"),
    [
        ((2, 5, 3), 1, torch.float32),
        ((5, 3, 1), 2, torch.float32),
        ((1, 1), 2, torch.float32),
        ((3, 3, 3), 1, torch.bfloat16),
    ],
)
def test_weight_gradients_of_small_maps_are_right(shape, stride, dtype):
    layer, x = convolution_and_input(shape, stride)
    with autocast("bf16", x.device):
        y = layer(x)
    assert y.dtype == dtype
    assert gradient_error(layer, x, y) < 0.02


@pytest.mark.skipif(not has_bfloat16(torch.device("cpu")), reason="the fault needs AVX-512 BF16")
@pytest.mark.skipif(torch.__version__ < (2, 15), reason="PyTorch 2.14 is known to have the fault")
def test_pytorch_still_needs_the_workaround():
    """If this fails, PyTorch is fixed: keep `_SmallMapsInFloat32` to the versions before it."""
    errors = []
    for shape, stride in 10 * [((2, 5, 3), 1), ((2, 2, 2), 1), ((5, 3, 1), 2), ((1, 1), 2)]:
        layer, x = convolution_and_input(shape, stride)
        torch.full((2**14,), torch.nan)  # freed at once, for the faulty kernel to read
        with torch.autocast("cpu", torch.bfloat16):
            y = layer(x)
        errors.append(gradient_error(layer, x, y))
    assert not all(error < 0.02 for error in errors)
