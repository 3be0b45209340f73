"""The interface of all stain normalisers."""

import math
import numbers
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

import hpkern.stain
from hpkern.ops.color import arguments
from hpkern.stain import pixels
from hpkern.stain.samples import ImageTransform, batches_in


class Normalizer(ImageTransform):
    """Brings images to one appearance: `normalizer.fit(template)(images)`.

    Takes and returns what `HEDJitter` does, with the same dtype, layout and device, and without
    gradients. No image's result depends on the others in its batch. Images without tissue come
    back unchanged.

    A subclass defines `normalize`; and, if it learns anything, `fit` and `is_fitted`. What is no
    parameter or buffer goes into the state_dict through `get_extra_state` and `set_extra_state`.
    """

    format_version: ClassVar[int] = 1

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

    def find_blank(self, images: Tensor) -> np.ndarray:
        return pixels.find_blank(images)

    def forward(self, *inputs: Any, return_blank: bool = False) -> Any:
        """With `return_blank`, also a bool tensor, (N,) or (), of the images left unchanged."""
        if torch.compiler.is_compiling():  # the steps depend on the data, and some are NumPy's
            return torch.compiler.disable(self.forward)(*inputs, return_blank=return_blank)
        if not self.is_fitted:
            name = type(self).__name__
            raise RuntimeError(f"this {name} is not fitted; call fit(template) or load_state_dict")
        flags = []

        def transform(images: Tensor, masks: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
            result, blank = self._on_batch(images if images.ndim == 4 else images[None])
            if return_blank:
                flags.append(torch.from_numpy(blank).to(images.device).view(images.shape[:-3]))
            return (result if images.ndim == 4 else result[0]), masks

        result = self._on_sample(inputs[0] if len(inputs) == 1 else inputs, transform)
        return (result, *flags) if return_blank else result

    @torch.no_grad()
    def _on_batch(self, images: Tensor) -> tuple[Tensor, np.ndarray]:
        images = images.detach()
        self.check_first_gpu_batch(images)
        if images.is_cpu:
            arguments.require_colours(images)
        blank = self.find_blank(images)
        if blank.all():
            return images.clone(), blank
        result = self.normalize(images)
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

    def find_blank(self, images: Tensor) -> np.ndarray:
        # Dim glass takes no harm from turning grey, and its tint would tell its scanner.
        return pixels.find_bare(images, pixels.LEAST_SHARE)

    def normalize(self, images: Tensor) -> Tensor:
        luma = np.array([[0.299], [0.587], [0.114]])
        return pixels.map_colours(images, lambda x, _: pixels.mix(x, luma).clamp_(0, 255))


class MatchingNormalizer(Normalizer):
    """Measures a few statistics of the source, and maps colours so that they match the template's.

    A subclass defines `measure` and `match`. Statistics are float64 arrays that stay on the host,
    so `to`, `half` and `cuda` are never needed and change nothing.
    """

    statistics_shape: ClassVar[tuple[int, ...]]
    measured_pixels: ClassVar[int]  # of a larger image, an even grid is measured

    def __init__(self, max_gain: float = 5.0) -> None:
        super().__init__()
        self.max_gain = _checked_gain(max_gain)
        self.template: np.ndarray | None = None
        self.source: np.ndarray | None = None

    def measure(self, levels: Tensor) -> np.ndarray:
        """(N, *statistics_shape), finite even for glass."""
        raise NotImplementedError

    def match(self, images: Tensor, source: np.ndarray, template: np.ndarray) -> Tensor:
        """`source` has the statistics of each image, or one set for them all."""
        raise NotImplementedError

    def check_template(self, statistics: np.ndarray) -> None:
        """Raise if images cannot be matched to it."""

    @property
    def is_fitted(self) -> bool:
        return self.template is not None

    def fit(self, template: Any) -> Self:
        statistics = self._measure_together(template, "template")
        self.check_template(statistics)
        self.template = statistics
        return self

    def fit_source(self, tiles: Any) -> Self:
        self.source = None if tiles is None else self._measure_together(tiles, "source")
        return self

    def _measure_together(self, samples: Any, role: str) -> np.ndarray:
        levels = pixels.pool(batches_in(samples), self.measured_pixels)
        if levels is None:
            raise pixels.no_tissue(role)
        return self.measure(levels)[0]

    def find_blank(self, images: Tensor) -> np.ndarray:
        # A slide's map needs no tissue to measure, and a sliver left out would show as a seam.
        return pixels.find_blank(images) if self.source is None else pixels.find_bare(images)

    def normalize(self, images: Tensor) -> Tensor:
        assert self.template is not None
        if self.source is not None:
            return self.match(images, self.source[None], self.template)
        grid = pixels.thin_out(images, self.measured_pixels)
        groups = pixels.groups(grid, grid.shape[2] * grid.shape[3])
        source = np.concatenate([self.measure(pixels.to_levels(grid[each])) for each in groups])
        return self.match(images, source, self.template)

    def get_extra_state(self) -> dict[str, Any]:
        fitted = {"template": self.template, "source": self.source}
        tensors = {name: torch.tensor(each) for name, each in fitted.items() if each is not None}
        return super().get_extra_state() | {"max_gain": self.max_gain} | tensors

    def set_extra_state(self, state: dict[str, Any]) -> None:
        super().set_extra_state(state)
        self.max_gain, self.template, self.source = (
            _checked_gain(state.get("max_gain")),
            self._checked_statistics(state.get("template")),
            self._checked_statistics(state.get("source")),
        )

    def _checked_statistics(self, saved: Any) -> np.ndarray | None:
        if saved is None:
            return None
        shape = self.statistics_shape
        if not (isinstance(saved, Tensor) and saved.shape == shape and saved.isfinite().all()):
            raise ValueError(f"expected finite statistics of the shape {shape}, got {saved}")
        return np.array(saved.tolist())

    def extra_repr(self) -> str:
        source = "each image" if self.source is None else "one slide"
        return f"max_gain={self.max_gain}, fitted={self.is_fitted}, source={source!r}"


def _checked_gain(gain: Any) -> float:
    if not (isinstance(gain, numbers.Real) and 1 <= float(gain) < math.inf):
        raise ValueError(
            f"max_gain must be a finite number of at least 1, got {gain!r:.60}; "
            "a template goes to fit()"
        )
    return float(gain)
