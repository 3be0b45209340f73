import pytest
import torch

from hpkern.recipes.runner.precision import precision_plugin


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
    layer = getattr(torch.nn, f"Conv{len(shape)}d")(32, 32, 3, stride, padding=1)
    x = torch.randn(2, 32, *shape).bfloat16()
    with precision_plugin("bf16", x.device).forward_context():
        y = layer(x)
    assert y.dtype == dtype
    found, expected = (
        torch.autograd.grad(each.float().square().sum(), layer.weight)[0]
        for each in (y, layer(x.float()))
    )
    assert (found - expected).norm() < 0.02 * expected.norm()
