"""The interface of all stain normalisers."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

import hpkern.stain
from hpkern._runtime.memory import with_huge_pages
from hpkern.ops.color.functional import check_images, check_range
from hpkern.stain import artefacts, tissue
from hpkern.stain.blocks import block_size_for_steps, blocks
from hpkern.stain.levels import affine, store_levels, to_levels
from hpkern.stain.staining import H_AND_E, Staining
from hpkern.stain.transform import ImageTransform

_LUMA = np.array([[0.299], [0.587], [0.114]])  # Rec. 601


class Normalizer(ImageTransform):
    """Brings images to one appearance: `normalizer.fit(template)(images)`.

    Takes and returns what `HEDJitter` does, with the same dtype, layout and device, and without
    gradients. No image's result depends on the others in its batch. Only stained tissue is measured
    or recoloured: glass, ink, blood, and black or transparent areas are not. An image without
    tissue, or whose stains are not of the template's kind, comes back unchanged.

    A subclass defines `normalize`; and, if it learns anything, `fit` and `is_fitted`. What is no
    parameter or buffer goes into the state_dict through `get_extra_state` and `set_extra_state`.
    """

    format_version: ClassVar[int] = 1
    staining: Staining = H_AND_E
    reach: ClassVar[int] = 0
    """How many pixels away a pixel's result can depend on another, in `normalize_part`."""

    @property
    def is_fitted(self) -> bool:
        return True

    def fit(self, template: Any) -> Self:
        """Learn the wanted appearance from an image, a batch, or an iterable of either."""
        return self

    def fit_source(self, tiles: Any) -> Self:
        """Measure a slide once, from tiles as in `fit`, so that all its tiles get the same map.

        None goes back to measuring each image. Normalisers that measure nothing ignore the call.
        """
        return self

    def normalize(self, images: Tensor) -> Tensor:
        """A new tensor like the checked (N, 3, H, W) `images`, of which some may be blank."""
        raise NotImplementedError

    def normalize_part(self, images: Tensor) -> Tensor:
        """`normalize` for parts of the slide of `fit_source`, with no decision made for a part."""
        return self.normalize(images)

    def find_marker(self, part: Tensor) -> Tensor | None:
        """A (1, H, W) mask of the marker ink that `normalize_part` cannot tell from tissue."""
        return None

    def hide_artefacts(self, images: Tensor) -> artefacts.Hidden:
        """The images as `find_blank` and `normalize` get them."""
        return artefacts.hide(images, self.staining)

    def find_blank(self, images: Tensor) -> np.ndarray:
        """(N,) bool: which of the images to leave unchanged."""
        return tissue.judge(images, self.staining).blank

    def forward(self, *inputs: Any, return_blank: bool = False) -> Any:
        """With `return_blank`, also a bool tensor, (N,) or (), of the images left unchanged."""
        if torch.compiler.is_compiling():  # The steps depend on the data, and some use NumPy.
            return torch.compiler.disable(self.forward)(*inputs, return_blank=return_blank)
        if not self.is_fitted:
            name = type(self).__name__
            raise RuntimeError(f"this {name} is not fitted; call fit(template) or load_state_dict")
        flags = []

        def transform(images: Tensor, masks: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
            check_images(images)
            result, blank = self._on_batch(images if images.ndim == 4 else images[None])
            if return_blank:
                flags.append(torch.from_numpy(blank).to(images.device).view(images.shape[:-3]))
            return (result if images.ndim == 4 else result[0]), masks

        result = self._on_sample(inputs[0] if len(inputs) == 1 else inputs, transform)
        return (result, *flags) if return_blank else result

    @torch.no_grad()
    def _on_batch(self, images: Tensor) -> tuple[Tensor, np.ndarray]:
        images = images.detach()
        check_range(images, synchronize=True)
        hidden = self.hide_artefacts(images)
        blank = self.find_blank(hidden.images)
        if blank.all():
            return images.clone(), blank
        result = hidden.restore(self.normalize(hidden.images), images)
        for index in np.flatnonzero(blank):
            result[index] = images[index]
        return result, blank

    def get_extra_state(self) -> dict[str, Any]:
        return {"kind": type(self).__name__, "version": self.format_version}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        if state.get("kind") != type(self).__name__:
            raise ValueError(
                f"expected the state of a {type(self).__name__}, got that of a {state.get('kind')}"
            )
        if state.get("version") != self.format_version:
            raise ValueError(
                f"this hpkern reads format version {self.format_version} of {state['kind']}, "
                f"got {state.get('version')!r}; upgrade hpkern, or fit it again"
            )

    @staticmethod
    def from_state_dict(state_dict: Mapping[str, Any]) -> "Normalizer":
        """A normaliser of whichever kind was saved."""
        state = state_dict.get("_extra_state") if isinstance(state_dict, Mapping) else None
        name = state.get("kind") if isinstance(state, dict) else None
        kind = getattr(hpkern.stain, str(name), None)
        if not (isinstance(kind, type) and issubclass(kind, Normalizer)):
            raise ValueError(f"expected a stain normaliser's state_dict, got one of kind {name!r}")
        normalizer = kind()
        normalizer.load_state_dict(state_dict)
        return normalizer


class Grayscale(Normalizer):
    """Rec. 601 luma in all three channels. It needs no fit."""

    def hide_artefacts(self, images: Tensor) -> artefacts.Hidden:
        # Dim glass and ink take no harm from turning grey, and their tints would tell the scanner.
        return artefacts.Hidden(images, {})

    def find_blank(self, images: Tensor) -> np.ndarray:
        return tissue.is_all_glass(images)

    def normalize(self, images: Tensor) -> Tensor:
        out = with_huge_pages(torch.empty_like(images))
        for block in blocks(images, block_size_for_steps(images)):
            store_levels(out[block], affine(to_levels(images[block]), _LUMA).clamp_(0, 255))
        return out
