"""The augmentation steps in plain PyTorch. functional.py describes their arguments."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from hpkern.ops.augment import checks
from hpkern.ops.augment.checks import KNOT_MARGIN, KNOT_SPACING

_BLUR_RADIUS = 3  # 3σ at the groups' strongest blur
_MIN_EXPONENT = -25  # Smaller weights do not matter, and their products would be slow subnormals.
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


def reorient(source: Tensor, orientations: Tensor) -> Tensor:
    checks.check_reorient(source, orientations)
    flip_rows, flip_columns, transpose = orientations.T[..., None, None, None]
    x = _signed(source)
    x = torch.where(flip_rows, x.flip(2), x)
    x = torch.where(flip_columns, x.flip(3), x)
    if x.shape[2] == x.shape[3]:
        x = torch.where(transpose, x.mT, x)
    return _stored_like(x, source)


def warp(
    images: Tensor,
    orientations: Tensor,
    zoom: Tensor,
    knots: Tensor,
    strength: Tensor,
    sigma: Tensor,
    with_nearest: bool,
) -> tuple[Tensor, Tensor]:
    checks.check_warp(images, orientations, zoom, knots, strength, sigma)
    count, _, height, width = images.shape
    grid = sampling_grid(orientations, zoom, elastic_field(knots, strength, sigma, height, width))
    colours = resample(images / 255 if images.dtype == torch.uint8 else images.clamp(0, 1), grid)
    if not with_nearest:
        return colours, grid.new_empty((count, 1, 0), dtype=torch.int64)
    # Rows and columns are sampled apart, since float32 cannot count a large image's pixels.
    axes = [torch.arange(size, device=grid.device) for size in (height, width)]
    places = torch.stack(torch.meshgrid(axes, indexing="ij")).float().expand(count, -1, -1, -1)
    rows, columns = resample(places, grid, "nearest").long().flatten(2).split(1, 1)
    return colours, columns.add(rows, alpha=width)


def take_pixels(source: Tensor, nearest: Tensor) -> Tensor:
    """Move (N, C, H, W) masks as `warp` moved their images. Values are copied, never rounded."""
    taken = _signed(source).flatten(2).gather(2, nearest.expand(-1, source.shape[1], -1))
    return _stored_like(taken.view(source.shape), source)


def elastic_field(
    knots: Tensor, strength: Tensor, sigma: Tensor, height: int, width: int
) -> Tensor:
    """(N, 2, H, W) displacements in pixels, distributed as strength × Gaussian_σ(U(−1, 1)).

    Such a smooth field is normally distributed, so its covariance determines it. Normal noise at
    the knots alone gives the same covariance, and two matrix products smooth it.
    """
    strength, sigma = _per_image(strength), _per_image(sigma)
    noise = knots * (strength * KNOT_SPACING / (math.sqrt(3) * 2 * math.pi * sigma**2))
    weights = _knot_weights(sigma, max(height, width))
    down, across = weights[..., :height, : knots.shape[2]], weights[..., :width, : knots.shape[3]]
    with torch.autocast(sigma.device.type, enabled=False):
        rows = (down @ noise).flatten(1, 2)
        return torch.bmm(rows, across[:, 0].mT).unflatten(1, (2, height))


def _knot_weights(sigma: Tensor, length: int) -> Tensor:
    positions = torch.arange(-KNOT_MARGIN, length + KNOT_MARGIN, device=sigma.device)
    distances = positions[KNOT_MARGIN:-KNOT_MARGIN, None] - positions[::KNOT_SPACING]
    return (distances.square() * (-0.5 / sigma**2)).clamp_(min=_MIN_EXPONENT).exp_()


def sampling_grid(orientations: Tensor, zoom: Tensor, field: Tensor) -> Tensor:
    """Where each pixel comes from, as `grid_sample` takes it. The field is overwritten.

    The field's two components have one distribution and are independent, so they need not be
    swapped for a transposed image.
    """
    height, width = field.shape[2:]
    down = torch.arange(height, device=field.device)[:, None] - (height - 1) / 2
    across = torch.arange(width, device=field.device) - (width - 1) / 2
    flip_rows, flip_columns, transpose = orientations.T[..., None, None, None]
    if height != width:
        transpose = torch.zeros_like(transpose)
    field += torch.where(torch.cat([transpose, ~transpose], 1), down, across)
    signs = torch.where(torch.cat([flip_columns, flip_rows], 1), -2.0, 2.0).to(field.dtype)
    steps = torch.cat([signs[:, :1] / width, signs[:, 1:] / height], 1) / _per_image(zoom)
    return field.mul_(steps).movedim(1, -1)


def resample(source: Tensor, grid: Tensor, mode: str = "bilinear") -> Tensor:
    """The result is float32, or float64 if the source is."""
    source = source.to(torch.promote_types(source.dtype, torch.float32))
    return F.grid_sample(source, grid.to(source), mode, "reflection", align_corners=False)


def degrade(
    colours: Tensor,
    brightness: Tensor | None,
    contrast: Tensor | None,
    noise: Tensor,
    blur: Tensor,
    seeds: Tensor,
    dtype: torch.dtype,
    channels_last: bool,
) -> Tensor:
    checks.check_degrade(colours, brightness, contrast, noise, blur, seeds, dtype)
    x = colours
    if brightness is not None and contrast is not None:
        x = change_contrast((x * _per_image(brightness)).clamp_(0, 1), contrast)
    # A GPU would need a hundred launches for the generator that the CPU's kernel uses.
    normal = seeded_normal(seeds, *x.shape[2:]) if x.is_cpu else torch.randn_like(x)
    x = gaussian_blur(x.addcmul(normal, _per_image(noise)).clamp_(0, 1), blur).clamp_(0, 1)
    layout = torch.channels_last if channels_last else torch.contiguous_format
    x = x.mul_(255).round_() if dtype == torch.uint8 else x
    return torch.empty_like(x, dtype=dtype, memory_format=layout).copy_(x)


def change_contrast(x: Tensor, factor: Tensor) -> Tensor:
    red, green, blue = x.mean((2, 3), keepdim=True).split(1, dim=1)
    luma, factor = 0.299 * red + 0.587 * green + 0.114 * blue, _per_image(factor)
    return (x * factor).add_(luma * (1 - factor)).clamp_(0, 1)


def gaussian_blur(x: Tensor, sigma: Tensor) -> Tensor:
    """Each image has its own sigma, which torchvision's blur does not allow."""
    offsets = torch.arange(-_BLUR_RADIUS, _BLUR_RADIUS + 1, device=x.device)
    exponents = (offsets.square() * (-0.5 / _per_image(sigma) ** 2)).clamp_(min=_MIN_EXPONENT)
    weights, size = exponents.softmax(-1).split(1, dim=-1), x.shape
    x = F.pad(x, [_BLUR_RADIUS] * 4, mode="replicate")
    for axis in (2, 3):
        total = x.narrow(axis, 0, size[axis]) * weights[0]
        for shift in range(1, len(weights)):
            total.addcmul_(x.narrow(axis, shift, size[axis]), weights[shift])
        x = total
    return x


def seeded_normal(seeds: Tensor, height: int, width: int) -> Tensor:
    """(N, 3, H, W) standard normal noise. Box and Muller's method makes each pair of neighbours."""
    pairs = torch.arange((width + 1) // 2, dtype=torch.int32, device=seeds.device)
    lines = torch.arange(3 * height, dtype=torch.int32, device=seeds.device)
    a, b = _threefry(pairs, lines[:, None], seeds[:, None, None])
    uniform = ((a >> 1) & 0x7FFFFFFF | 1) * 2.0**-31
    radius = uniform.log_().mul_(-2).sqrt_()
    # The angle is on the right half of the circle, and the lowest bit mirrors it.
    angle, mirror = b * (math.pi / 2 * 2.0**-31), 1 - 2 * (b & 1)
    normal = torch.stack([radius * angle.cos() * mirror, radius * angle.sin()], -1)
    return normal.flatten(2)[..., :width].unflatten(1, (3, height))


def _threefry(a: Tensor, b: Tensor, seeds: Tensor) -> tuple[Tensor, Tensor]:
    """Threefry-2x32 with 13 rounds (Salmon et al. 2011): random bits from two int32 counters."""
    low, high = seeds.int(), (seeds >> 32).int()
    keys = low, high, low ^ high ^ 0x1BD11BDA
    for step, rotation in enumerate((13, 15, 26, 6, 17, 29, 16, 24, 13, 15, 26, 6, 17)):
        if step % 4 == 0:
            index = step // 4
            a, b = a + keys[index % 3], b + (keys[(index + 1) % 3] + index)
        a = a + b
        b = (b << rotation | (b >> 32 - rotation) & (1 << rotation) - 1) ^ a
    return a, b


def _per_image(values: Tensor) -> Tensor:
    return values.view(-1, 1, 1, 1)


def _signed(x: Tensor) -> Tensor:
    """PyTorch can neither flip nor gather the wide unsigned types."""
    return x.view(_SIGNED[x.dtype]) if x.dtype in _SIGNED else x


def _stored_like(values: Tensor, source: Tensor) -> Tensor:
    out = torch.empty_like(source)
    _signed(out).copy_(values)
    return out
