"""Random colour jitter. The modules draw the parameters; the kernels receive them."""

import math
import numbers

import numpy as np
import torch
from torch import Tensor

from hpkern.ops.color import arguments
from hpkern.ops.color.arguments import Density, Numbers
from hpkern.ops.color.function import hed_jitter, hsv_jitter
from hpkern.stain.samples import ImageTransform

_VALUES_PER_SUM = 1 << 20


class HEDJitter(ImageTransform):
    """Randomly scale and shift each stain: `hed_jitter` with α ~ U(1−σ, 1+σ) and β ~ U(−σ, σ).

    Takes (3, H, W) and (N, 3, H, W) tensors, H×W×3 and N×H×W×3 arrays and RGB PIL images, alone or
    with masks and labels, which it leaves alone; and returns the same types. Each image has its
    own draw, from torch's generator for its device.

    Args:
        sigma: 0.05 is the light setting of Tellez et al., and 0.2 the strong one.
        density, stains, mean, std, dtype: As in `hpkern.functional.hed_jitter`. With a float
            result, a PIL image comes back as a (3, H, W) tensor.
        cutoff: (low, high). An image whose mean, in [0, 1], lies outside is not jittered.
    """

    def __init__(
        self,
        sigma: float = 0.05,
        density: Density = "tellez",
        *,
        stains: Numbers | None = None,
        cutoff: tuple[float, float] | None = None,
        mean: Numbers | None = None,
        std: Numbers | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        arguments.offset_and_white(density)
        arguments.stain_matrix(stains)
        arguments.output_format(torch.uint8, mean, std, dtype)
        if cutoff is not None and not (
            np.shape(cutoff) == (2,) and 0 <= cutoff[0] < cutoff[1] <= 1
        ):
            raise ValueError(f"cutoff must be (low, high) within [0, 1], got {cutoff}")
        self.sigma, self.density, self.cutoff = _strength(sigma, "sigma"), density, cutoff
        self.stains, self.mean, self.std = map(arguments.constant, (stains, mean, std))
        self.dtype = dtype

    def transform(self, images: Tensor, masks: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        self.check_first_gpu_batch(images)
        draws = _empty_draws(images, 2, 3).uniform_(-self.sigma, self.sigma)
        if self.cutoff is not None:
            level = _mean_level(images)
            draws *= (level.clamp(*self.cutoff) == level).view(-1, 1)
        gain, beta = draws.unbind()
        options = {"stains": self.stains, "mean": self.mean, "std": self.std}
        return hed_jitter(images, gain + 1, beta, self.density, dtype=self.dtype, **options), masks

    def extra_repr(self) -> str:
        return _settings(self, "sigma", "density", "stains", "cutoff", "mean", "std", "dtype")


class HSVJitter(ImageTransform):
    """Randomly turn the hue and change the saturation: `hsv_jitter` with draws of U(−x, x).

    Takes and returns what `HEDJitter` does.

    Args:
        hue, saturation: 0.1 is the light setting of Tellez et al., and 1 the strong one.
        mean, std, dtype: As in `hpkern.functional.hed_jitter`.
    """

    def __init__(
        self,
        hue: float = 0.1,
        saturation: float = 0.1,
        *,
        mean: Numbers | None = None,
        std: Numbers | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        arguments.output_format(torch.uint8, mean, std, dtype)
        self.hue, self.saturation = _strength(hue, "hue", 1), _strength(saturation, "saturation", 1)
        self.mean, self.std, self.dtype = arguments.constant(mean), arguments.constant(std), dtype

    def transform(self, images: Tensor, masks: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        self.check_first_gpu_batch(images)
        hue, saturation = _empty_draws(images, 2).unbind()
        hue.uniform_(-self.hue, self.hue)
        saturation.uniform_(-self.saturation, self.saturation)
        return hsv_jitter(
            images, hue, saturation, mean=self.mean, std=self.std, dtype=self.dtype
        ), masks

    def extra_repr(self) -> str:
        return _settings(self, "hue", "saturation", "mean", "std", "dtype")


def _strength(value: float, name: str, most: float = math.inf) -> float:
    if not (isinstance(value, numbers.Real) and math.isfinite(value) and 0 <= value <= most):
        limits = "that is not negative" if most == math.inf else f"from 0 to {most}"
        raise ValueError(f"{name} must be one finite number {limits}, got {value!r}")
    return float(value)


def _empty_draws(images: Tensor, parameters: int, *shape: int) -> Tensor:
    count = images.shape[0] if images.ndim == 4 else 1
    return torch.empty(parameters, count, *shape, dtype=torch.float32, device=images.device)


def _mean_level(images: Tensor) -> Tensor:
    """Each image's mean in [0, 1]. Summing converts narrow types, so they go by strips."""
    if not (images.dtype == torch.uint8 or (images.is_cpu and images.element_size() < 4)):
        return images.detach().mean((-3, -2, -1), dtype=torch.float32)
    height, width = images.shape[-2:]
    budget = _VALUES_PER_SUM if images.is_cpu else 32 * _VALUES_PER_SUM
    strips = images.detach().split(max(budget * height // max(images.numel(), 1), 1), dim=-2)
    total = images.new_zeros(images.shape[:-3], dtype=torch.float32)
    for strip in strips:  # a list of the sums would pin the freed copies in the heap
        total += strip.sum((-3, -2, -1), dtype=torch.float32)
    return total / (3 * height * width * (255 if images.dtype == torch.uint8 else 1))


def _settings(module: ImageTransform, *names: str) -> str:
    values = {name: getattr(module, name) for name in names}
    return ", ".join(f"{name}={value!r}" for name, value in values.items() if value is not None)
