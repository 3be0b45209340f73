"""The colour maps in plain PyTorch. They compute in float64 if an argument is, else in float32."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hpkern._runtime.eager import is_traced
from hpkern.ops.color import arguments
from hpkern.ops.color.arguments import Density, Numbers


def hed_jitter(
    images: Tensor,
    alpha: Numbers,
    beta: Numbers,
    density: Density = "tellez",
    *,
    stains: Numbers | None = None,
    mean: Numbers | None = None,
    std: Numbers | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """See `hpkern.functional.hed_jitter`."""
    x, alpha, beta = _operands(images, (3,), alpha=alpha, beta=beta)
    offset, white = arguments.offset_and_white(density)
    mix = arguments.stain_matrix(stains)
    change = (alpha - 1) * _amounts(x + offset, white, mix) + beta
    y = x + (x + offset) * torch.expm1(-_times(change, mix).clamp(-64, 64))
    return _stored(y, *arguments.output_format(images.dtype, mean, std, dtype))


def hsv_jitter(
    images: Tensor,
    hue: Numbers,
    saturation: Numbers,
    *,
    mean: Numbers | None = None,
    std: Numbers | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """See `hpkern.functional.hsv_jitter`."""
    y = shift_hsv(*_operands(images, (), hue=hue, saturation=saturation))
    return _stored(y, *arguments.output_format(images.dtype, mean, std, dtype))


def log_affine(
    images: Tensor, matrix: Tensor, offset: float, white: float, bound: Numbers | None = None
) -> Tensor:
    """See `hpkern.ops.color.function.log_affine`."""
    x, matrix = _operands(images, (3, 3), matrix=matrix)
    logs = torch.log((x + offset) / white)
    change = (logs.unsqueeze(-3) * matrix).sum(-4) - logs
    y = x + (x + offset) * torch.expm1(change.clamp(-64, 64))
    if bound is not None:
        bound = arguments.per_image(bound, "bound", x, (3,)).to(x)
        level, slope, most = bound.T.reshape(3, *x.shape[:-3], 1, 1, 1)
        reach = (slope * (level - x[..., 1:2, :, :])).clamp(min=0).minimum(most)
        y = y.clamp(x - reach, x + reach)
    return _stored(y, *arguments.output_format(images.dtype, None, None, None))


def shift_hsv(x: Tensor, turn: Tensor, change: Tensor) -> Tensor:
    """The formula of `hsv_jitter`, on floats that broadcast."""
    x = _clip(x, 0, 1)
    r, g, b = x.split(1, dim=-3)
    value = x.amax(-3, keepdim=True)
    chroma = value - x.amin(-3, keepdim=True)
    lean = torch.where(value == r, g - b, torch.where(value == g, b - r, r - g))
    sector = torch.where(value == r, 0, torch.where(value == g, 2, 4))
    angle = sector + lean / chroma.where(chroma > 0, 1) + 6 * (turn % 1)
    s = chroma / value.where(value > 0, 1)
    s = _clip(s * (1 + change * torch.where(change < 0, 1, 1 - s)), 0, 1)
    distance = torch.cat([3 - ((angle - centre) % 6 - 3).abs() for centre in (0, 2, 4)], dim=-3)
    return value * (1 - s * _clip(distance - 1, 0, 1))


def separate_stains(
    images: Tensor, density: Density = "tellez", *, stains: Numbers | None = None
) -> Tensor:
    """See `hpkern.functional.separate_stains`."""
    [x] = _operands(images, ())
    offset, white = arguments.offset_and_white(density)
    return _amounts(x.add_(offset), white, arguments.stain_matrix(stains))


def combine_stains(
    amounts: Tensor,
    density: Density = "tellez",
    *,
    stains: Numbers | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """See `hpkern.functional.combine_stains`."""
    dtype = arguments.check_amounts(amounts, dtype)
    offset, white = arguments.offset_and_white(density)
    amounts = amounts.to(torch.promote_types(amounts.dtype, torch.float32))
    transmitted = _times(amounts, [-each for each in arguments.stain_matrix(stains)]).exp_()
    return _stored((white * transmitted).sub_(offset), arguments.UNSCALED, dtype)


def _operands(images: Tensor, shape: tuple[int, ...], **parameters: Numbers) -> list[Tensor]:
    """A copy of the colours in [0, 1], then each parameter, shaped to broadcast against them."""
    arguments.check_images(images)
    tensors = [arguments.per_image(each, name, images, shape) for name, each in parameters.items()]
    if not torch.compiler.is_compiling():
        for name, each in zip(parameters, tensors, strict=True):
            arguments.require_finite(each.detach().double() if each.is_cpu else each, name)
        if images.is_cpu:
            arguments.require_colours(images)
    given = (images, *parameters.values())
    exact = any(isinstance(each, Tensor) and each.dtype == torch.float64 for each in given)
    x = images.to(torch.float64 if exact else torch.float32)
    x = x / 255 if images.dtype == torch.uint8 else _clip(x, 0, 1)
    return [x, *(each.to(x).view(*x.shape[:-3], *(shape or (1,)), 1, 1) for each in tensors)]


def _amounts(shifted: Tensor, white: float, stains: Sequence[float]) -> Tensor:
    """From x + offset, which is overwritten."""
    logs = shifted.div_(white).log_()
    return _times(logs, [-each for each in arguments.inverse(stains)])


def _times(pixels: Tensor, matrix: Sequence[float]) -> Tensor:
    """Each pixel as a row, times a matrix. Not a matmul, which autocast and TF32 would round."""
    first, second, third = pixels.split_with_sizes((1, 1, 1), -3)
    rows = pixels.new_tensor(matrix).view(3, 3, 1, 1).unbind()
    return (first * rows[0]).addcmul_(second, rows[1]).addcmul_(third, rows[2])


def _clip(x: Tensor, low: float, high: float) -> Tensor:
    """Clamp, with a gradient of 1 at the bounds themselves: white and black are common colours."""
    if not x.requires_grad and not is_traced():
        return x.clamp(low, high)
    return x.where((x >= low) & (x <= high), x.detach().clamp(low, high))


def _stored(y: Tensor, scaling: tuple[float, ...], dtype: torch.dtype) -> Tensor:
    y = _clip(y, 0, 1)
    if dtype == torch.uint8:
        return (255 * y).round().to(dtype)
    if scaling == arguments.UNSCALED:
        return y.to(dtype)
    scale, shift = y.new_tensor(scaling).view(2, 3, 1, 1)
    return (y * scale + shift).to(dtype)
