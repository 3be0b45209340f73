"""The public functions: their arguments, types and choice of back end."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from hpkern._runtime.dtypes import real_dtype
from hpkern._runtime.validation import common_device
from hpkern.ops.spatial import checks, operators, reference
from hpkern.ops.spatial.checks import Padding
from hpkern.ops.spatial.primitives import KERNELS

Reduction = Literal["mean", "none"]

_MAX_SQUARINGS = 64


def warp(
    volume: Tensor,
    field: Tensor | None = None,
    padding: Padding = "zeros",
    *,
    affine: Tensor | None = None,
    size: Sequence[int] | None = None,
    mode: Literal["linear", "nearest"] = "linear",
    backend: str | None = None,
) -> Tensor:
    """Read a volume at x + field(x), at affine · x, or at affine · (x + field(x)).

    Positions are in voxels, with whole numbers at their centres. Linear interpolation is in
    float32, or float64 if the volume or the field is. It is differentiable once with respect to
    the volume, the field and the affine map.

    Args:
        volume: (N, C, D, H, W), of any real type.
        field: (N, 3, d, h, w). Channel c is the offset along axis c.
        padding: What lies outside. With "zeros" values fade over one voxel beyond the outermost
            centres, and "border" repeats them. With a number, as in ITK, they reach half a voxel
            further, and that number lies beyond.
        affine: 3×4 or 4×4, or N of those, from the output's indices to the volume's.
        size: Of the output. By default the field's, or else the volume's.
        mode: "nearest" is for labels, keeps their type, and has no gradient. Halves round up, and
            with "zeros" all beyond the outermost centres is 0, as in Learn2Reg.
        backend: Overrides `hpkern.use_backend` for this call.

    Returns:
        (N, C, d, h, w).
    """
    if mode not in ("linear", "nearest"):
        raise ValueError(f"mode must be 'linear' or 'nearest', got {mode!r}")
    size = (volume if field is None else field).shape[2:] if size is None else size
    if affine is not None and affine.shape[-2:] in ((3, 4), (4, 4)):
        affine = affine[..., :3, :]
        affine = affine.expand(volume.shape[0], 3, 4) if affine.dim() == 2 else affine
    checks.check_sampling(volume, field, affine, size)
    rule, fill = checks.split_padding(padding)
    backend = KERNELS.select(common_device(volume, field, affine), backend)
    if mode == "nearest":
        real = real_dtype(field, affine)
        field, affine = (
            None if each is None else each.detach().to(real) for each in (field, affine)
        )
        outside = torch.full((), fill, dtype=volume.dtype, device=volume.device)
        if backend == "reference":
            return reference.warp_nearest(volume.detach(), field, affine, size, rule, outside)
        return operators.warp_nearest(volume.detach(), field, affine, size, rule, outside, backend)
    real = real_dtype(volume, field)
    field, affine = (None if each is None else each.to(real) for each in (field, affine))
    if backend == "reference":
        return reference.warp(volume.to(real), field, affine, size, rule, fill)
    return operators.warp(volume.to(real), field, affine, size, rule, fill, backend)


def compose_fields(first: Tensor, second: Tensor, *, backend: str | None = None) -> Tensor:
    """The one field that warps as `first` and then `second` do: second(x) + first(x + second(x)).

    Both are (N, 3, D, H, W) in voxels, and both get gradients. The border of `first` is repeated,
    which keeps a translation exact.
    """
    checks.check_fields(first, second)
    backend = KERNELS.select(common_device(first, second), backend)
    real = real_dtype(first, second)
    fields = first.to(real), None if second is first else second.to(real)
    if backend == "reference":
        return reference.compose(*fields)
    return operators.compose(*fields, backend)


def integrate_velocity(velocity: Tensor, steps: int = 7, *, backend: str | None = None) -> Tensor:
    """The displacement field of a stationary velocity, by scaling and squaring `steps` times.

    The velocity is (N, 3, D, H, W) in voxels. Its negative gives an approximate inverse.
    """
    if not 0 <= steps <= _MAX_SQUARINGS:
        raise ValueError(f"the number of squarings must be from 0 to {_MAX_SQUARINGS}, got {steps}")
    checks.check_fields(velocity, velocity)
    field = velocity.to(real_dtype(velocity)) * 0.5**steps
    for _ in range(steps):
        field = compose_fields(field, field, backend=backend)
    return field


def gaussian_smooth(
    volume: Tensor, sigma: float | Sequence[float], *, backend: str | None = None
) -> Tensor:
    """Filter each channel of (N, C, D, H, W) with a Gaussian, in float32 or wider.

    `sigma` is in voxels, for all axes or for each. The filter ends at 3 σ and the volume is
    reflected at its faces, as in `scipy.ndimage.gaussian_filter(..., truncate=3)`.
    """
    checks.check_volume(volume)
    sigma = checks.per_axis(sigma, float, "sigma")
    backend, volume = KERNELS.select(volume.device, backend), volume.to(real_dtype(volume))
    if backend == "reference":
        return reference.gaussian_smooth(volume, sigma)
    return operators.gaussian_smooth(volume, sigma, backend)


def local_ncc(
    first: Tensor,
    second: Tensor,
    window: int | Sequence[int] = 9,
    eps: float = 1e-5,
    *,
    weight: Tensor | None = None,
    reduction: Reduction = "mean",
    backend: str | None = None,
) -> Tensor:
    """A loss in [-1, 0]: minus the mean squared correlation of the windows around each voxel.

    With C, V₁ and V₂ the sums of centred products and squares in a window, its score is
    C² / (V₁ V₂ + eps). So inverted contrast scores 1, and a flat window 0, however bright it is.
    Outside the volumes lie zeros. The loss is float32 or wider, and both volumes get gradients.

    Args:
        first, second: (N, C, D, H, W).
        window: Its odd side, for all axes or for each.
        eps: It has the units of intensity⁴, and the default suits images from 0 to 1.
        weight: (N, C or 1, D, H, W): how much each window counts in the mean. It gets no gradient.
        reduction: "none" gives the (N, C) losses, and "mean" their mean.
        backend: Overrides `hpkern.use_backend` for this call.
    """
    first, second, weight = _comparable(first, second, weight, reduction)
    window, backend = checks.per_axis(window, int, "window"), KERNELS.select(first.device, backend)
    if backend == "reference":
        sums = reference.ncc_sums(first, second, weight, window, eps)
    else:
        if second.requires_grad and not first.requires_grad:  # the first's gradient comes cheaper
            first, second = second, first
        learnt = [each for each in (first, second) if each.requires_grad]
        gradients = len(learnt) if torch.is_grad_enabled() else 0
        sums, _ = operators.ncc_sums(first, second, weight, window, eps, gradients, backend)
    # A weight is summed in another order than the scores, which must not take the loss past -1.
    total = first[0, 0].numel() if weight is None else _above_zero(weight.sum((2, 3, 4)))
    scores = sums / total
    losses = (scores.detach() - 1).relu() - scores
    return losses.mean() if reduction == "mean" else losses


def mutual_information(
    first: Tensor,
    second: Tensor,
    bins: int = 32,
    *,
    value_range: tuple[float, float] | None = None,
    weight: Tensor | None = None,
    reduction: Reduction = "mean",
    backend: str | None = None,
) -> Tensor:
    """A loss: minus the mutual information of two volumes' intensities, in nats.

    It suits images of any two contrasts. Each value is spread over four bins of a joint histogram
    by a cubic B-spline. The loss is float32 or wider, and both volumes get gradients.

    Args:
        first, second: (N, C, D, H, W).
        bins: For each volume, from 4 to 128.
        value_range: What the bins cover; other values are clamped. By default each channel's own.
        weight: (N, C or 1, D, H, W): how much each voxel counts. It gets no gradient.
        reduction: "none" gives the (N, C) losses, and "mean" their mean.
        backend: Overrides `hpkern.use_backend` for this call.
    """
    first, second, weight = _comparable(first, second, weight, reduction)
    checks.check_bins(bins)
    first, second = _to_unit_range(first, value_range), _to_unit_range(second, value_range)
    if (backend := KERNELS.select(first.device, backend)) == "reference":
        counts = reference.joint_histogram(first, second, weight, bins)
    else:
        counts = operators.joint_histogram(first, second, weight, bins, backend)
    joint = counts / _above_zero(counts.sum((2, 3), keepdim=True))
    losses = _entropy(joint.flatten(2)) - _entropy(joint.sum(2)) - _entropy(joint.sum(3))
    return losses.mean() if reduction == "mean" else losses


def _comparable(
    first: Tensor, second: Tensor, weight: Tensor | None, reduction: Reduction
) -> tuple[Tensor, Tensor, Tensor | None]:
    if reduction not in ("mean", "none"):
        raise ValueError(f"reduction must be 'mean' or 'none', got {reduction!r}")
    if weight is not None and weight.dim() == first.dim() == 5 and weight.shape[1] == 1:
        weight = weight.expand(-1, first.shape[1], -1, -1, -1)
    checks.check_pair(first, second, weight)
    common_device(first, second, weight)
    real = real_dtype(first, second)
    return first.to(real), second.to(real), None if weight is None else weight.detach().to(real)


def _to_unit_range(volume: Tensor, value_range: tuple[float, float] | None) -> Tensor:
    if value_range is None:
        above = volume - volume.amin((2, 3, 4), keepdim=True)
        return above / _above_zero(above.amax((2, 3, 4), keepdim=True))
    low, high = value_range
    if not low < high:
        raise ValueError(f"value_range must be (low, high), got {value_range}")
    return volume if (low, high) == (0, 1) else (volume - low) / (high - low)


def _above_zero(divisor: Tensor) -> Tensor:
    """So that 0 / 0 gives 0."""
    return divisor.where(divisor != 0, 1)


def _entropy(shares: Tensor) -> Tensor:
    return -(shares * (shares + 1e-12).log()).sum(-1)
