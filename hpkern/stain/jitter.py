"""Random colour jitter. The modules draw the parameters; the kernels receive them."""

import math
import numbers

import numpy as np
import torch
from torch import Tensor

from hpkern.ops.color import functional as color
from hpkern.ops.color.functional import Density, Numbers, as_constant
from hpkern.stain.transform import ImageTransform

_VALUES_PER_SUM = 1 << 20


class HEDJitter(ImageTransform):
    """Randomly scale and shift each stain: `hed_jitter` with α ~ U(1−σ, 1+σ) and β ~ U(−σ, σ).

    Takes (3, H, W) and (N, 3, H, W) tensors, H×W×3 and N×H×W×3 arrays and PIL images, alone or
    with masks and labels, which it leaves alone; and returns the same types. A fourth channel is
    alpha: it is kept, and so are the transparent pixels. Each image has its own draw, from torch's
    generator for its device.

    Args:
        sigma: 0.05 is the light setting of Tellez et al., and 0.2 the strong one.
        density, stains, mean, std, dtype: As in `hpkern.functional.hed_jitter`. With a float
            result, a PIL image comes back as a tensor. With `mean` or `std` the result has three
            channels, and transparent pixels count as white.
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
        color.check_jitter_options(density, stains, mean, std, dtype)
        if cutoff is not None and not (
            np.shape(cutoff) == (2,) and 0 <= cutoff[0] < cutoff[1] <= 1
        ):
            raise ValueError(f"cutoff must be (low, high) within [0, 1], got {cutoff}")
        self.sigma, self.density, self.cutoff = _strength(sigma, "sigma"), density, cutoff
        self.stains, self.mean, self.std = map(as_constant, (stains, mean, std))
        self.dtype = dtype

    @property
    def standardizes(self) -> bool:
        return self.mean is not None or self.std is not None

    def transform(self, images: Tensor, masks: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        self.check_first_gpu_batch(images)
        alpha = _uniform(images, 1 - self.sigma, 1 + self.sigma, 3)
        beta = _uniform(images, -self.sigma, self.sigma, 3)
        if self.cutoff is not None:
            color.check_images(images)
            level = _mean_level(images).view(-1, 1)
            is_skipped = level.clamp(*self.cutoff) != level
            alpha, beta = alpha.masked_fill_(is_skipped, 1), beta.masked_fill_(is_skipped, 0)
        jittered = color.hed_jitter(
            images, alpha, beta, self.density,
            stains=self.stains, mean=self.mean, std=self.std, dtype=self.dtype,
        )  # fmt: skip
        return jittered, masks

    def extra_repr(self) -> str:
        return _settings(self, "sigma", "density", "stains", "cutoff", "mean", "std", "dtype")


class HSVJitter(ImageTransform):
    """Randomly shift the hue and change the saturation: `hsv_jitter` with draws of U(−x, x).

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
        color.check_jitter_options("tellez", None, mean, std, dtype)
        self.hue, self.saturation = _strength(hue, "hue", 1), _strength(saturation, "saturation", 1)
        self.mean, self.std, self.dtype = as_constant(mean), as_constant(std), dtype

    @property
    def standardizes(self) -> bool:
        return self.mean is not None or self.std is not None

    def transform(self, images: Tensor, masks: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        self.check_first_gpu_batch(images)
        hue = _uniform(images, -self.hue, self.hue)
        saturation = _uniform(images, -self.saturation, self.saturation)
        return color.hsv_jitter(
            images, hue, saturation, mean=self.mean, std=self.std, dtype=self.dtype
        ), masks

    def extra_repr(self) -> str:
        return _settings(self, "hue", "saturation", "mean", "std", "dtype")


def _strength(value: float, name: str, maximum: float = math.inf) -> float:
    if not (isinstance(value, numbers.Real) and math.isfinite(value) and 0 <= value <= maximum):
        limits = "that is not negative" if maximum == math.inf else f"from 0 to {maximum}"
        raise ValueError(f"{name} must be one finite number {limits}, got {value!r}")
    return float(value)


def _uniform(images: Tensor, low: float, high: float, *shape: int) -> Tensor:
    """Draws of this shape for each image."""
    count = images.shape[0] if images.ndim == 4 else 1
    return torch.empty(count, *shape, dtype=torch.float32, device=images.device).uniform_(low, high)


def _mean_level(images: Tensor) -> Tensor:
    """Each image's mean in [0, 1]. A sum copies narrow types as floats, so they go by strips."""
    if not (images.dtype == torch.uint8 or (images.is_cpu and images.element_size() < 4)):
        return images.detach().mean((-3, -2, -1), dtype=torch.float32)
    height, width = images.shape[-2:]
    budget = _VALUES_PER_SUM if images.is_cpu else 32 * _VALUES_PER_SUM
    strips = images.detach().split(max(budget * height // max(images.numel(), 1), 1), dim=-2)
    total = images.new_zeros(images.shape[:-3], dtype=torch.float32)
    for strip in strips:  # A list of sums would keep the heap from reusing the copies' memory.
        total += strip.sum((-3, -2, -1), dtype=torch.float32)
    return total / (3 * height * width * (255 if images.dtype == torch.uint8 else 1))


def _settings(module: ImageTransform, *names: str) -> str:
    values = {name: getattr(module, name) for name in names}
    return ", ".join(f"{name}={value!r}" for name, value in values.items() if value is not None)
