"""The network normaliser of Tellez et al. 2019: a U-Net that has learnt to undo colour jitter."""

import itertools
import numbers
from collections.abc import Iterator
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from hpkern._runtime.memory import with_huge_pages
from hpkern.ops.color.functional import gamut_blend
from hpkern.stain import ink, restoration, tissue
from hpkern.stain.blocks import LARGE_BLOCK, batch_slices
from hpkern.stain.normalizer import Normalizer
from hpkern.stain.staining import GLASS
from hpkern.stain.unet import REACH, STRIDE, UNet

_MAX_WIDTH, _MAX_STEPS = 128, 10**9
_TILE = 24 * STRIDE  # On Zen 5, larger tiles were at most a tenth faster.


class Network(Normalizer):
    """Repaint tissue in the template's colours, with a U-Net that `fit` trains on the template.

    The network learns to restore patches whose hue, saturation and value were jittered by ±1. It
    measures no source, and glass is not changed. A large image goes through in tiles that overlap
    by the network's whole reach, so they leave no seams. The weights follow the images' device.

    Args:
        width: The channels of the first level. Time grows with up to its square.
        steps: How many batches `fit` trains on. Its draws come from torch's generator.
    """

    reach = REACH

    def __init__(self, width: int = 8, steps: int = 1000) -> None:
        super().__init__()
        self.width, self.steps = _checked(width, steps)
        self.unet: UNet | None = None
        self._frozen: dict[torch.device, UNet] = {}  # Each device's copy for inference.
        self.register_load_state_dict_post_hook(_require_finite_weights)
        self.register_load_state_dict_post_hook(_drop_frozen_copies)

    @property
    def is_fitted(self) -> bool:
        return self.unet is not None

    def fit(self, template: Any) -> Self:
        """Train anew, on the template's device. Many images of one laboratory do best."""
        with torch.inference_mode(False), torch.enable_grad():
            patches = restoration.TemplatePatches(template, self.staining)
            unet = UNet(self.width).to(patches.device)
            restoration.train(unet, patches, self.steps)
        return self.adopt(unet)

    def adopt(self, unet: UNet) -> Self:
        """Use a U-Net that has finished training elsewhere, on `restoration.loss`."""
        unet.zero_grad()
        self.width, self.unet = unet.width, unet.requires_grad_(False)
        self._frozen = {}
        return self

    def find_blank(self, images: Tensor) -> np.ndarray:
        return tissue.judge(images, self.staining).unusable

    def normalize(self, images: Tensor) -> Tensor:
        return self._repaint(images, tissue.has_dim_glass(images))

    def normalize_part(self, images: Tensor) -> Tensor:
        """The part's corner must lie at a multiple of the network's stride."""
        return self._repaint(images, np.full(len(images), True))

    def find_marker(self, part: Tensor) -> Tensor | None:
        return ink.find_marker(part)

    def _repaint(self, images: Tensor, has_dim_glass: np.ndarray) -> Tensor:
        assert self.unet is not None
        if images.device not in self._frozen:
            self._frozen[images.device] = self.unet.frozen(images.device)
        out = with_huge_pages(torch.empty_like(images))
        count, _, height, width = images.shape
        # A CPU gains little from a batch, whose size would change the convolutions' rounding.
        block_size = 1 if images.is_cpu else LARGE_BLOCK
        parts = batch_slices(count, min(height, _TILE) * min(width, _TILE), block_size)
        with torch.autocast(images.device.type, enabled=False):
            for part, rows, columns in itertools.product(parts, _spans(height), _spans(width)):
                seen, kept, target = zip(rows, columns, strict=True)
                window = images[part, :, *seen]
                out[part, :, *target] = self._recolour(window, kept, has_dim_glass[part])
        return out

    def _recolour(
        self, window: Tensor, kept: tuple[slice, ...], has_dim_glass: np.ndarray
    ) -> Tensor:
        inside = window[:, :, *kept]
        is_part = inside.shape != window.shape
        if is_part and 3 * tissue.count(inside, GLASS[None]).sum() == inside.numel():
            return inside.clamp(0, 1) if inside.is_floating_point() else inside
        x = tissue.artefacts_as_glass(window, self.staining, has_dim_glass).div_(127.5).sub_(1)
        colours = self._frozen[window.device](x)[:, :, *kept]
        return gamut_blend(inside, colours, self.staining.recoloured(has_dim_glass))

    def get_extra_state(self) -> dict[str, Any]:
        own = {"width": self.width, "steps": self.steps, "fitted": self.is_fitted}
        return super().get_extra_state() | own

    def set_extra_state(self, state: dict[str, Any]) -> None:
        super().set_extra_state(state)
        self.width, self.steps = _checked(state.get("width"), state.get("steps"))
        self.unet = None
        if state.get("fitted"):
            self.adopt(UNet(self.width))

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_frozen": {}}

    def extra_repr(self) -> str:
        return f"width={self.width}, steps={self.steps}, fitted={self.is_fitted}"


def _spans(length: int) -> Iterator[tuple[slice, slice, slice]]:
    """Along one axis, for each tile: what the network sees, what of that is kept, and its place."""
    step = length if length <= _TILE + 2 * REACH else _TILE
    for start in range(0, length, step):
        first = max(start - REACH, 0)
        yield (
            slice(first, start + step + REACH),
            slice(start - first, start - first + step),
            slice(start, start + step),
        )


def _drop_frozen_copies(network: Network, _: Any) -> None:
    network._frozen = {}


def _require_finite_weights(network: Network, _: Any) -> None:
    if network.unet is not None:
        for name, values in network.unet.state_dict().items():
            if not values.isfinite().all():
                network.unet = None
                raise ValueError(f"expected finite weights, but {name} holds NaN or infinity")


def _checked(width: Any, steps: Any) -> tuple[int, int]:
    for name, value, maximum in ("width", width, _MAX_WIDTH), ("steps", steps, _MAX_STEPS):
        if not (isinstance(value, numbers.Integral) and 1 <= int(value) <= maximum):
            raise ValueError(
                f"{name} must be a whole number from 1 to {maximum}, got {value!r:.60}; "
                "a template goes to fit()"
            )
    return int(width), int(steps)
