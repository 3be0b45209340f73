"""Normalisers that match a few statistics of the source to the template's."""

import math
import numbers
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from hpkern.stain import tissue
from hpkern.stain.blocks import batch_slices, block_size_for_steps, subsample
from hpkern.stain.normalizer import Normalizer
from hpkern.stain.samples import batches_in
from hpkern.stain.tissue import Sample


class MatchingNormalizer(Normalizer):
    """Measures a few statistics of the source, and maps colours so that they match the template's.

    A subclass defines `measure` and `match`. Statistics are float64 arrays that stay on the host,
    so `to`, `half` and `cuda` are never needed and change nothing.
    """

    statistics_shape: ClassVar[tuple[int, ...]]
    measured_pixels: ClassVar[int]  # Of a larger image, an even grid is measured.

    # Whether the slide's map takes pale greys for glass. One that was fitted by 0.3.0 does not.
    source_spares_dim_glass = False

    def __init__(self, max_gain: float = 5.0) -> None:
        super().__init__()
        self.max_gain = _checked_gain(max_gain)
        self.template: np.ndarray | None = None
        self.source: np.ndarray | None = None

    def measure(self, sample: Sample) -> np.ndarray:
        """(N, *statistics_shape), finite even if the sample has no tissue."""
        raise NotImplementedError

    def match(self, images: Tensor, source: np.ndarray, template: np.ndarray) -> Tensor:
        """Recolour the images. `source` has the statistics of each, or one set for them all."""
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
        self.source_spares_dim_glass = True
        return self

    def _measure_together(self, samples: Any, role: str) -> np.ndarray:
        images = tissue.usable_images(batches_in(samples), self.staining, role)
        return self.measure(tissue.pool(images, self.staining, self.measured_pixels))[0]

    def find_blank(self, images: Tensor) -> np.ndarray:
        return tissue.judge(images, self.staining, of_one_slide=self.source is not None).unusable

    def normalize(self, images: Tensor) -> Tensor:
        assert self.template is not None
        if self.source is not None:
            return self.match(images, self.source[None], self.template)
        grid = subsample(images, self.measured_pixels)
        parts = batch_slices(len(grid), grid.shape[2] * grid.shape[3], block_size_for_steps(grid))
        source = [self.measure(tissue.sample(grid[part], self.staining)) for part in parts]
        return self.match(images, np.concatenate(source), self.template)

    def has_dim_glass(self, images: Tensor) -> np.ndarray:
        """(N,) bool, for `Staining.recoloured`. All tiles of a slide get the same answer."""
        if self.source is None:
            return tissue.has_dim_glass(images)
        return np.full(len(images), self.source_spares_dim_glass)

    def get_extra_state(self) -> dict[str, Any]:
        fitted = {"template": self.template, "source": self.source}
        tensors = {name: torch.tensor(each) for name, each in fitted.items() if each is not None}
        options = {"max_gain": self.max_gain, "spares_dim_glass": self.source_spares_dim_glass}
        return super().get_extra_state() | options | tensors

    def set_extra_state(self, state: dict[str, Any]) -> None:
        super().set_extra_state(state)
        self.max_gain, self.template, self.source = (
            _checked_gain(state.get("max_gain")),
            self._checked_statistics(state.get("template")),
            self._checked_statistics(state.get("source")),
        )
        self.source_spares_dim_glass = bool(state.get("spares_dim_glass"))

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
