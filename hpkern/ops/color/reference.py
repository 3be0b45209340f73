"""The colour maps in plain PyTorch. They compute in float64 if an argument is, else in float32."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hpkern._runtime import torch_compat
from hpkern._runtime.dtypes import widest_dtype
from hpkern.ops.color import checks
from hpkern.ops.color.checks import GAMUT_SHAPE, UNSCALED, Density, Numbers, StainSpace

# From linear sRGB to X, Y and Z, each divided by its value for white; and back.
_TO_XYZ = (
    *(0.4124 / 0.9505, 0.2126, 0.0193 / 1.089),
    *(0.3576 / 0.9505, 0.7152, 0.1192 / 1.089),
    *(0.1805 / 0.9505, 0.0722, 0.9505 / 1.089),
)
_FROM_XYZ = checks.invert(_TO_XYZ)
_SRGB_KNEE, _LAB_KNEE = 0.04045, 6 / 29
_LAB_SLOPE = 3 * _LAB_KNEE**2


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
    x = _colours(images, alpha, beta)
    checks.check_range(images)
    alpha, beta = _parameter(alpha, "alpha", x, (3,)), _parameter(beta, "beta", x, (3,))
    space = _stain_space(stains, density)
    change = (alpha - 1) * _amounts(x, space) + beta
    y = x + (x + space.offset) * torch.expm1(-_times(change, space.mix).clamp(-64, 64))
    return _jittered(y, images.dtype, mean, std, dtype)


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
    x = _colours(images, hue, saturation)
    checks.check_range(images)
    y = shift_hsv(x, _parameter(hue, "hue", x, ()), _parameter(saturation, "saturation", x, ()))
    return _jittered(y, images.dtype, mean, std, dtype)


def shift_hsv(x: Tensor, hue_shift: Tensor, change: Tensor) -> Tensor:
    """The formula of `hsv_jitter`, on floats that broadcast."""
    x = _clip(x, 0, 1)
    r, g, b = x.split(1, dim=-3)
    value = x.amax(-3, keepdim=True)
    chroma = value - x.amin(-3, keepdim=True)
    difference = torch.where(value == r, g - b, torch.where(value == g, b - r, r - g))
    sector = torch.where(value == r, 0, torch.where(value == g, 2, 4))
    angle = sector + difference / chroma.where(chroma > 0, 1) + 6 * (hue_shift % 1)
    s = chroma / value.where(value > 0, 1)
    s = _clip(s * (1 + change * torch.where(change < 0, 1, 1 - s)), 0, 1)
    distance = torch.cat([3 - ((angle - centre) % 6 - 3).abs() for centre in (0, 2, 4)], dim=-3)
    return value * (1 - s * _clip(distance - 1, 0, 1))


def separate_stains(
    images: Tensor, density: Density = "tellez", *, stains: Numbers | None = None
) -> Tensor:
    """See `hpkern.functional.separate_stains`."""
    x = _colours(images)
    checks.check_range(images)
    return _amounts(x, _stain_space(stains, density))


def combine_stains(
    amounts: Tensor,
    density: Density = "tellez",
    *,
    stains: Numbers | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """See `hpkern.functional.combine_stains`."""
    checks.check_is_tensor(amounts)
    checks.check_images(amounts)
    checks.check_amounts(amounts)
    dtype, space = dtype or amounts.dtype, _stain_space(stains, density)
    checks.check_output_dtype(torch.uint8, dtype, UNSCALED)
    amounts = amounts.to(torch.promote_types(amounts.dtype, torch.float32))
    transmitted = _times(amounts, [-each for each in space.mix]).exp_()
    return _stored((space.white * transmitted).sub_(space.offset), dtype)


# The steps of the stain normalisers, which functional.py describes.


def log_affine(
    images: Tensor, matrix: Tensor, offset: float, white: float, bound: Tensor, gamut: Tensor
) -> Tensor:
    x = _colours(images, matrix)
    checks.check_range(images)
    logs = torch.log((x + offset) / white)
    change = (logs.unsqueeze(-3) * _parameter(matrix, "matrix", x, (3, 3))).sum(-4) - logs
    y = x + (x + offset) * torch.expm1(change.clamp(-64, 64))
    level, slope, max_change = _parameter(bound, "bound", x, (3,)).split(1, -3)
    limit = (slope * (level - x[..., 1:2, :, :])).clamp(min=0).minimum(max_change)
    return _blended(x, y.clamp(x - limit, x + limit), gamut, images.dtype)


def rgb_to_lab(images: Tensor) -> Tensor:
    return _to_lab(_colours(images))


def lab_affine(images: Tensor, gain: Tensor, shift: Tensor, gamut: Tensor) -> Tensor:
    x = _colours(images, gain, shift)
    lab = _to_lab(x) * _parameter(gain, "gain", x, (3,)) + _parameter(shift, "shift", x, (3,))
    return _blended(x, _from_lab(lab), gamut, images.dtype)


def gamut_weights(images: Tensor, gamut: Tensor) -> Tensor:
    return _depth(_colours(images, gamut), gamut).clamp(0, 1)


def gamut_counts(images: Tensor, gamuts: Tensor) -> Tensor:
    x = _colours(images, gamuts)
    return torch.cat([(_depth(x, gamut) >= 1).sum((-2, -1)) for gamut in gamuts], -1)


def gamut_blend(images: Tensor, colours: Tensor, gamut: Tensor) -> Tensor:
    x = _colours(images, colours)
    return _blended(x, colours.to(x), gamut, images.dtype)


def look_up(images: Tensor, table: Tensor) -> Tensor:
    red, green, blue = (each.int() for each in images.unbind(1))
    index = red.add_(green, alpha=1 << 8).add_(blue, alpha=1 << 16)
    found = table.flatten().index_select(0, index.flatten())
    colours = found.view(torch.uint8).view(*index.shape, 4)[..., :3]
    return torch.empty_like(images).copy_(colours.movedim(-1, 1))


def replace_colours(images: Tensor, colours: Tensor) -> Tensor:
    is_opaque = images[:, 3:] >= (0.5 if images.is_floating_point() else 128)
    out = images.clone()
    out[:, :3] = torch.where(is_opaque, colours, images[:, :3])
    return out


def _blended(x: Tensor, y: Tensor, gamut: Tensor, dtype: torch.dtype) -> Tensor:
    return _stored(x + _depth(x, gamut).clamp(0, 1) * (y.clamp(0, 1) - x), dtype)


def _depth(x: Tensor, gamut: Tensor) -> Tensor:
    r, g, b = x.split(1, -3)
    to_r, to_g, to_b, bias = _parameter(gamut, "gamut", x, GAMUT_SHAPE).unbind(-3)
    depths = torch.addcmul(bias, r, to_r).addcmul_(g, to_g).addcmul_(b, to_b)
    either, others = depths.split([2, 3], -3)
    return torch.minimum(either.amax(-3, keepdim=True), others.amin(-3, keepdim=True))


def _to_lab(x: Tensor) -> Tensor:
    linear = torch.where(x > _SRGB_KNEE, ((x + 0.055) / 1.055) ** 2.4, x / 12.92)
    xyz = _times(linear, _TO_XYZ)
    roots = torch.where(xyz > _LAB_KNEE**3, xyz ** (1 / 3), xyz / _LAB_SLOPE + 4 / 29)
    fx, fy, fz = roots.split(1, -3)
    return torch.cat([116 * fy - 16, 500 * (fx - fy), 200 * (fy - fz)], -3)


def _from_lab(lab: Tensor) -> Tensor:
    lightness, a, b = lab.split(1, -3)
    fy = (lightness + 16) / 116
    roots = torch.cat([fy + a / 500, fy, fy - b / 200], -3)
    xyz = torch.where(roots > _LAB_KNEE, roots**3, _LAB_SLOPE * (roots - 4 / 29))
    linear = _times(xyz, _FROM_XYZ)
    encoded = 1.055 * linear ** (1 / 2.4) - 0.055
    return torch.where(linear > _SRGB_KNEE / 12.92, encoded, 12.92 * linear)


def _colours(images: Tensor, *parameters: Numbers) -> Tensor:
    """Validate the images, and return them in [0, 1], in the type that the map computes in."""
    checks.check_is_tensor(images)
    checks.check_images(images)
    given = (images, *parameters)
    exact = any(isinstance(each, Tensor) and each.dtype == torch.float64 for each in given)
    x = images.to(widest_dtype(images.device) if exact else torch.float32)
    return x / 255 if images.dtype == torch.uint8 else _clip(x, 0, 1)


def _parameter(values: Numbers, name: str, x: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Validate a parameter, and shape it to broadcast against the colours."""
    tensor = checks.per_image(values, x, shape)
    checks.check_per_image(tensor, name, x.shape[0] if x.ndim == 4 else 1, shape)
    if tensor.is_cpu and not torch.compiler.is_compiling():
        checks.check_finite(tensor.detach().to(widest_dtype(x.device)), name)
    return tensor.to(x).view(*x.shape[:-3], *(shape or (1,)), 1, 1)


def _stain_space(stains: Numbers | None, density: Density) -> StainSpace:
    return checks.stain_space(checks.parse_stains(stains), *checks.offset_and_white(density))


def _amounts(x: Tensor, space: StainSpace) -> Tensor:
    logs = (x + space.offset).div_(space.white).log_()
    return _times(logs, [-each for each in space.unmix])


def _times(pixels: Tensor, matrix: Sequence[float]) -> Tensor:
    """Each pixel as a row, times a matrix. A matmul would be rounded by autocast and by TF32."""
    first, second, third = pixels.split_with_sizes((1, 1, 1), -3)
    rows = pixels.new_tensor(matrix).view(3, 3, 1, 1).unbind()
    return (first * rows[0]).addcmul_(second, rows[1]).addcmul_(third, rows[2])


def _clip(x: Tensor, low: float, high: float) -> Tensor:
    """Clamp, with a gradient of 1 at the bounds themselves: white and black are common colours."""
    if x.requires_grad or torch_compat.is_tracing() or torch_compat.in_function_transform():
        return x.where((x >= low) & (x <= high), x.detach().clamp(low, high))
    return x.clamp(low, high)


def _jittered(
    y: Tensor,
    source: torch.dtype,
    mean: Numbers | None,
    std: Numbers | None,
    dtype: torch.dtype | None,
) -> Tensor:
    scaling, dtype = checks.parse_output(source, mean, std, dtype)
    checks.check_output_dtype(source, dtype, scaling)
    if scaling == UNSCALED:
        return _stored(y, dtype)
    scale, shift = y.new_tensor(scaling).view(2, 3, 1, 1)
    return (_clip(y, 0, 1) * scale + shift).to(dtype)


def _stored(y: Tensor, dtype: torch.dtype) -> Tensor:
    y = _clip(y, 0, 1)
    return ((255 * y).round() if dtype == torch.uint8 else y).to(dtype)
