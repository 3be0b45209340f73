"""Normalisers that match a few statistics of the source to the template's."""

import math
import numbers
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from hpkern.stain import artefacts, ink, tissue
from hpkern.stain.blocks import batch_slices, block_size_for_steps, blocks, subsample
from hpkern.stain.normalizer import Normalizer
from hpkern.stain.samples import batches_in
from hpkern.stain.staining import H_AND_E, Staining, staining_named
from hpkern.stain.survey import Pool, Survey
from hpkern.stain.tissue import Sample


class MatchingNormalizer(Normalizer):
    """Measures a few statistics of the source, and maps colours so that they match the template's.

    A subclass defines `measure` and `match`. Statistics are float64 arrays that stay on the host,
    so `to`, `half` and `cuda` are never needed and change nothing.
    """

    statistics_shape: ClassVar[tuple[int, ...]]
    measured_pixels: ClassVar[int]  # Of a larger image, an even grid is measured.
    stainings: ClassVar[Sequence[Staining]] = (H_AND_E,)  # Those that a template may have.

    # Whether the slide's map takes pale greys for glass. One that was fitted by 0.3.0 does not.
    source_spares_dim_glass = False
    source_glass: np.ndarray | None = None  # The levels of the slide's glass, if it is tinted.
    source_white: np.ndarray | None = None  # The slide's brightest levels, if its ink can be told.
    source_has_marker = False

    def __init__(self, max_gain: float = 5.0) -> None:
        super().__init__()
        self.max_gain = _checked_gain(max_gain)
        self.template: np.ndarray | None = None
        self.source: np.ndarray | None = None

    def measure(self, sample: Sample, staining: Staining) -> np.ndarray:
        """(N, *statistics_shape), finite even if the sample has no tissue."""
        raise NotImplementedError

    def match(self, images: Tensor, source: np.ndarray, template: np.ndarray) -> Tensor:
        """Recolour the images. `source` has the statistics of each, or one set for them all.

        After `fit_source`, a pixel's result must depend on its colour and the statistics alone.
        """
        raise NotImplementedError

    def check_template(self, statistics: np.ndarray, staining: Staining) -> None:
        """Raise if images cannot be matched to it."""

    @property
    def is_fitted(self) -> bool:
        return self.template is not None

    def fit(self, template: Any) -> Self:
        statistics, staining, *_ = self._measure_together(template, "template", self.stainings)
        self.check_template(statistics, staining)
        return self.set_template(statistics, staining)

    def set_template(self, statistics: np.ndarray, staining: Staining) -> Self:
        if self.source is not None and staining is not self.staining:
            raise ValueError(
                f"the template is {staining.name}, but the source is {self.staining.name}; "
                "call fit_source(None) first"
            )
        self.template, self.staining = statistics, staining
        return self

    def fit_source(self, tiles: Any) -> Self:
        if tiles is None:
            self.source = self.source_glass = self.source_white = None
            self.source_has_marker = False
        else:
            stainings = [self.staining] if self.is_fitted else self.stainings
            measured = self._measure_together(tiles, "source", stainings)
            self.source, self.staining, self.source_glass, pool = measured
            self.source_white = pool.white if self.staining.tells_translucent_ink else None
            self.source_has_marker = pool.has_marker
        self.source_spares_dim_glass = True
        return self

    def _measure_together(
        self, samples: Any, role: str, stainings: Sequence[Staining]
    ) -> tuple[np.ndarray, Staining, np.ndarray | None, Pool]:
        """The statistics, the staining, the colour of the glass if that is tinted, and the pool."""
        survey = Survey(stainings, role)
        pools = {each: Pool(each, self.measured_pixels, role) for each in stainings}
        for staining, image in survey.usable_images(batches_in(samples)):
            pools[staining].add(image)
        staining = survey.staining()
        statistics = self.measure(pools[staining].sample(), staining)[0]
        return statistics, staining, survey.tinted_glass(staining), pools[staining]

    def find_marker(self, part: Tensor) -> Tensor | None:
        return None if self.source_white is None else ink.find_marker(part, self.source_white)

    def hide_artefacts(self, images: Tensor) -> artefacts.Hidden:
        if self.source is None:
            return super().hide_artefacts(images)
        if self.source_has_marker:  # Looking for it takes longer than the map itself.
            return artefacts.hide_found(images, self.find_marker)
        return artefacts.Hidden(images, {})

    def find_blank(self, images: Tensor) -> np.ndarray:
        if self.source is None:
            return tissue.judge(images, self.staining).unusable
        return tissue.is_blank_in_slide(images, self.staining)

    def normalize(self, images: Tensor) -> Tensor:
        assert self.template is not None
        if self.source is not None:
            return self.normalize_part(images)
        grid = subsample(images, self.measured_pixels)
        parts = batch_slices(len(grid), grid.shape[2] * grid.shape[3], block_size_for_steps(grid))
        samples = (tissue.sample(grid[part], self.staining) for part in parts)
        source = np.concatenate([self.measure(each, self.staining) for each in samples])
        return self.match(images, source, self.template)

    def normalize_part(self, images: Tensor) -> Tensor:
        assert self.source is not None and self.template is not None
        result = self.match(images, self.source[None], self.template)
        if self.source_glass is not None:
            for block in blocks(images, block_size_for_steps(images)):
                weights = artefacts.glass_weights(images[block], self.source_glass)
                result[block] = artefacts.blend(result[block], images[block], weights)
        return result

    def has_dim_glass(self, images: Tensor) -> np.ndarray:
        """(N,) bool, for `Staining.recoloured`. All tiles of a slide get the same answer."""
        if self.source is None:
            return tissue.has_dim_glass(images)
        return np.full(len(images), self.source_spares_dim_glass)

    def get_extra_state(self) -> dict[str, Any]:
        fitted = {"template": self.template, "source": self.source}
        fitted |= {"glass": self.source_glass, "white": self.source_white}
        tensors = {name: torch.tensor(each) for name, each in fitted.items() if each is not None}
        options = {
            "max_gain": self.max_gain,
            "staining": self.staining.name,
            "spares_dim_glass": self.source_spares_dim_glass,
            "has_marker": self.source_has_marker,
        }
        return super().get_extra_state() | options | tensors

    def set_extra_state(self, state: dict[str, Any]) -> None:
        super().set_extra_state(state)
        white = _checked_statistics(state.get("white"), (3,))
        self.max_gain, self.staining, self.template, self.source, self.source_glass = (
            _checked_gain(state.get("max_gain")),
            staining_named(state.get("staining", H_AND_E.name)),
            _checked_statistics(state.get("template"), self.statistics_shape),
            _checked_statistics(state.get("source"), self.statistics_shape),
            _checked_statistics(state.get("glass"), (3,)),
        )
        self.source_spares_dim_glass = bool(state.get("spares_dim_glass"))
        self.source_white, self.source_has_marker = white, bool(state.get("has_marker"))

    def extra_repr(self) -> str:
        source = "each image" if self.source is None else "one slide"
        return f"max_gain={self.max_gain}, fitted={self.is_fitted}, source={source!r}"


def _checked_statistics(saved: Any, shape: tuple[int, ...]) -> np.ndarray | None:
    if saved is None:
        return None
    if not (isinstance(saved, Tensor) and saved.shape == shape and saved.isfinite().all()):
        raise ValueError(f"expected finite statistics of the shape {shape}, got {saved}")
    return np.array(saved.tolist())


def _checked_gain(gain: Any) -> float:
    if not (isinstance(gain, numbers.Real) and 1 <= float(gain) < math.inf):
        raise ValueError(
            f"max_gain must be a finite number of at least 1, got {gain!r:.60}; "
            "a template goes to fit()"
        )
    return float(gain)
