"""Noticing a scan that is unlike all those of the data set, which a network would mislabel."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from hpkern.data.volumes import Grid, Volume
from hpkern.recipes.segmentation.intensities import Histogram
from hpkern.recipes.segmentation.segmenter import Channel, Segmenter

# How far beyond the data set's own range a scan may lie. The first three are factors.
_EXTENT, _SPACING, _CONTRAST = 2, 3, 4
_LEVEL = 0.2  # of the range from the darkest to the brightest value, so about 350 HU
_DECILES = 0.2  # on average, on the scale from 0 to 1
_SPACING_OF_FORMAT_1 = 20  # such a run knows only the spacing that it resampled to


@dataclass(frozen=True)
class Seen:
    """What the cases of a run's data set were like. It is saved with the results."""

    is_oriented: bool
    extents: list[tuple[float, ...]]
    """The least and the most along each canonical axis, in millimetres."""
    spacings: list[tuple[float, ...]]
    histograms: list[list[Histogram]]
    """Of each channel, in each case."""

    @classmethod
    def of(cls, grids: Sequence[Grid], histograms: Sequence[Sequence[Histogram]]) -> "Seen":
        """`histograms` has those of each case."""
        canonical = [grid.canonical() for grid in grids]
        return cls(
            grids[0].is_oriented,
            _bounds([grid.extent for grid in canonical]),
            _bounds([grid.spacing for grid in canonical]),
            [list(channel) for channel in zip(*histograms, strict=True)],
        )


def oddities(image: Volume, segmenter: Segmenter, seen: Seen | None) -> Iterator[str]:
    """A phrase for each way in which the image is unlike the data set's."""
    grid = image.grid.canonical()
    if seen is None:
        yield from _far(
            "voxels measure", grid.spacing, [segmenter.spacing] * 2, _SPACING_OF_FORMAT_1
        )
        return
    if image.grid.is_oriented != seen.is_oriented:
        lacking = "it records" if seen.is_oriented else "the training data record"
        yield f"{lacking} no orientation, so one may be the mirror image of the other"
    yield from _far("sides measure", grid.extent, seen.extents, _EXTENT)
    yield from _far("voxels measure", grid.spacing, seen.spacings, _SPACING)
    for channel, values, known in zip(
        segmenter.channels, image.channels, seen.histograms, strict=True
    ):
        if oddity := _odd_values(channel, Histogram.of(values), known):
            which = f" in {channel.name!r}" if len(segmenter.channels) > 1 else ""
            yield f"its intensities{which} {oddity}"


def _bounds(rows: Sequence[Sequence[float] | np.ndarray]) -> list[tuple[float, ...]]:
    table = np.array(rows)
    return [tuple(table.min(0).tolist()), tuple(table.max(0).tolist())]


def _far(
    subject: str,
    sizes: Sequence[float] | np.ndarray,
    bounds: list[tuple[float, ...]],
    factor: float,
) -> Iterator[str]:
    least, most = np.array(bounds)
    if (sizes < least / factor).any() or (sizes > most * factor).any():
        own, *known = ("×".join(f"{size:.3g}" for size in each) for each in (sizes, least, most))
        trained = " to ".join(dict.fromkeys(known))
        yield f"its {subject} {own} mm, and those of the training data {trained} mm"


def _odd_values(channel: Channel, own: Histogram, known: Sequence[Histogram]) -> str | None:
    if channel.window:
        levels = np.array([(each.darkest, each.tissue, each.brightest) for each in known])
        spans = levels[:, 2] - levels[:, 0]
        is_shifted = _beyond((own.darkest, own.tissue), levels[:, :2]).max() > _LEVEL * np.median(
            spans
        )
        if is_shifted or own.brightest - own.darkest < spans.min() / _CONTRAST:
            darkest, tissue, brightest = np.median(levels, axis=0)
            return (
                f"run from {own.darkest:.4g} to {own.brightest:.4g}, with tissue at "
                f"{own.tissue:.4g}, and those of the training data from {darkest:.4g} to "
                f"{brightest:.4g}, with tissue at {tissue:.4g}"
            )
    elif own.is_ct and not any(each.is_ct for each in known):
        return "are those of a CT, and those of the training data are not"
    elif _beyond(own.deciles, np.array([each.deciles for each in known])).mean() > _DECILES:
        return "are distributed unlike those of any training case, as in another contrast"
    return None


def _beyond(values: Sequence[float], known: np.ndarray) -> np.ndarray:
    """How far each value lies outside the range of its column."""
    return np.abs(values - np.clip(values, known.min(0), known.max(0)))
