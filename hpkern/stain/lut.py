"""A table from RGB to RGB that aligns nuclei and eosin separately, after Bejnordi et al. 2016."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hpkern._runtime.memory import with_huge_pages
from hpkern.ops.color.arguments import HED_STAINS
from hpkern.stain import pixels
from hpkern.stain.normalizer import MatchingNormalizer

_COLOURS = 1 << 24
_HAEMATOXYLIN = np.linalg.inv(np.reshape(HED_STAINS, (3, 3)))[:, :1]  # its amount, from densities

# Hue-saturation-density: the mean of the three densities, and two chromas relative to it. These
# lead from densities to the products (D·cx, D·cy, D), and back.
_HSD = np.array([[2 / 3, 0, 1 / 3], [-1 / 3, 3**-0.5, 1 / 3], [-1 / 3, -(3**-0.5), 1 / 3]])
_DENSITIES = np.linalg.inv(_HSD)
_LEAST_DENSITY = 0.05  # below it, chroma is noise

_BINS, _MOST_HAEMATOXYLIN = 256, 6.0
_LEAST_SEPARATION = 0.1  # between the classes' mean amounts of haematoxylin
_LEAST_NUCLEAR_CX = -0.5  # eosin has about -0.6; nuclei in four H&E collections had -0.48 or more
_ONE_CLASS = 100.0  # log odds
_LEAST_VARIANCE = 1e-6


class _Table(NamedTuple):
    """What has been done for one slide's map on one device."""

    key: tuple[Any, ...]
    pixels_mapped: int = 0
    colours: Tensor | None = None  # red, green, blue and a spare byte in each int32


class LUT(MatchingNormalizer):
    """Align the chroma and density of nuclei, and those of the other tissue, with the template's.

    Pixels are sorted by their amount of haematoxylin. Each class gets its own affine map in
    hue-saturation-density space, and each colour a blend of the two. Glass is neither measured nor
    changed. After `fit_source` this is one `table()` for the slide.

    Args:
        max_gain: The most that a class's spread of chroma or density is multiplied by.
    """

    # For nuclei and for the rest: the log odds of the class (slope and intercept in the amount of
    # haematoxylin), the means of cx, cy and D, and their 3×3 covariance.
    statistics_shape = (2, 14)
    measured_pixels = 256 * 256

    def __init__(self, max_gain: float = 5.0) -> None:
        super().__init__(max_gain)
        self._table = _Table(())

    def measure(self, levels: Tensor) -> np.ndarray:
        tissue, density = pixels.is_tissue(levels), _to_density(levels)
        odds = _split(pixels.mix(density, _HAEMATOXYLIN), tissue)
        statistics = _classes(density, tissue, odds)
        is_thick_eosin = statistics[:, 0, 2] < _LEAST_NUCLEAR_CX
        if is_thick_eosin.any():
            odds[is_thick_eosin] = 0, -_ONE_CLASS
            return _classes(density, tissue, odds)
        return statistics

    def check_template(self, statistics: np.ndarray) -> None:
        if statistics[0, 0] == 0:
            raise ValueError(
                "the template shows only one stain; choose tissue with both nuclei and eosin"
            )

    def match(self, images: Tensor, source: np.ndarray, template: np.ndarray) -> Tensor:
        if self.source is not None and images.dtype == torch.uint8:
            # Filling the table costs as much as mapping as many pixels, so it waits until then.
            table = self._current_table(images.device)
            mapped = table.pixels_mapped + images.numel() // 3
            self._table = table._replace(pixels_mapped=mapped)
            if table.colours is not None or mapped > _COLOURS:
                return _look_up(images, self._colours(images.device))
        return self._compute(images, source, template)

    def table(self, device: torch.device | str = "cpu") -> Tensor:
        """The slide's (256, 256, 256, 3) uint8 colours, indexed by red, green and blue."""
        colours = self._colours(torch.empty(0, device=device).device)
        return colours.view(torch.uint8).view(256, 256, 256, 4)[..., :3].clone()

    def _current_table(self, device: torch.device) -> _Table:
        if self.source is None or self.template is None:
            raise RuntimeError("a LUT has a table only after fit(template) and fit_source(tiles)")
        key = (device, self.max_gain, self.source.tobytes(), self.template.tobytes())
        table = self._table
        return table if table.key == key else _Table(key)

    def _colours(self, device: torch.device) -> Tensor:
        table = self._current_table(device)
        if table.colours is not None:
            return table.colours
        assert self.source is not None and self.template is not None
        colours = with_huge_pages(torch.zeros(256, 256, 256, 4, dtype=torch.uint8, device=device))
        levels = torch.arange(256, dtype=torch.uint8, device=device)
        for reds, part in zip(levels.split(16), colours.split(16), strict=True):
            grid = torch.stack(torch.meshgrid(reds, levels, levels, indexing="ij"), 1)
            part[..., :3] = self._compute(grid, self.source[None], self.template).movedim(1, -1)
        packed = colours.view(torch.int32).flatten()
        self._table = table._replace(colours=packed)
        return packed

    def _compute(self, images: Tensor, source: np.ndarray, template: np.ndarray) -> Tensor:
        odds, matrix, bias = (
            np.broadcast_to(each, (len(images), *each.shape[1:]))
            for each in (source[:, 0, :2], *_alignment(source, template, self.max_gain))
        )

        def recolour(levels: Tensor, group: slice) -> Tensor:
            density = _to_density(levels)
            share, hsd = _nuclear_share(density, odds[group]), _to_hsd(density)
            nuclei, rest = (pixels.mix(hsd, matrix[group, k], bias[group, k]) for k in (0, 1))
            return pixels.spare_glass(levels, _from_hsd(nuclei.sub_(rest).mul_(share).add_(rest)))

        return pixels.map_colours(images, recolour)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_table": _Table(())}  # 64 MiB that can be made again


def _to_density(levels: Tensor) -> Tensor:
    return (levels + 1).mul_(1 / 256).log_().neg_()


def _to_hsd(density: Tensor) -> Tensor:
    hsd = pixels.mix(density, _HSD)
    hsd[:, :2] /= hsd[:, 2:].clamp(min=_LEAST_DENSITY)
    return hsd


def _from_hsd(hsd: Tensor) -> Tensor:
    hsd[:, :2] *= hsd[:, 2:].clamp_(min=0).clamp(min=_LEAST_DENSITY)
    return pixels.mix(hsd, -_DENSITIES).exp_().mul_(256).sub_(1)


def _nuclear_share(density: Tensor, odds: np.ndarray) -> Tensor:
    """The logistic function of the odds. `sigmoid` rounds a tensor's last values differently."""
    against = pixels.mix(density, -odds[:, None, :1] * _HAEMATOXYLIN, -odds[:, 1:])
    return against.clamp_(-30, 30).exp_().add_(1).reciprocal_()


def _classes(density: Tensor, tissue: Tensor, odds: np.ndarray) -> np.ndarray:
    nuclei, hsd = _nuclear_share(density, odds).mul_(tissue), _to_hsd(density)
    classes = []
    for sign, weights in (1, nuclei), (-1, tissue - nuclei):
        _, mean, covariance = pixels.moments(hsd, weights)
        classes.append(np.concatenate([sign * odds, mean, covariance.reshape(-1, 9)], 1))
    return np.stack(classes, 1)


def _split(amounts: Tensor, tissue: Tensor) -> np.ndarray:
    """(N, 2) log odds of a nucleus, for two classes of equal variance about Otsu's threshold."""
    width = _MOST_HAEMATOXYLIN / _BINS
    bins = amounts.mul_(1 / width).clamp_(0, _BINS - 1).long()
    counts = tissue.new_zeros(len(bins), 1, _BINS).scatter_add_(2, bins, tissue)
    shares = counts[:, 0].cpu().numpy().astype(np.float64)
    shares /= np.maximum(shares.sum(1, keepdims=True), 1)
    centres = width * (np.arange(_BINS) + 0.5)

    below, sum_below = shares.cumsum(1), (shares * centres).cumsum(1)
    above, sum_above = below[:, -1:] - below, sum_below[:, -1:] - sum_below
    lows, highs = sum_below / np.maximum(below, 1e-9), sum_above / np.maximum(above, 1e-9)
    between = below * above * (highs - lows) ** 2
    best = np.arange(len(shares)), between.argmax(1)
    low, high, mean = lows[best], highs[best], sum_below[:, -1]
    within = (shares * centres**2).sum(1) - mean**2 - between[best]

    slope = (high - low) / np.maximum(within, (high - low) ** 2 / 16 + _LEAST_VARIANCE)
    two = np.stack([slope, -slope * (high + low) / 2], 1)
    one = np.stack([np.zeros_like(mean), np.where(mean > 0.5, _ONE_CLASS, -_ONE_CLASS)], 1)
    return np.where(((high - low >= _LEAST_SEPARATION) & (between[best] > 0))[:, None], two, one)


def _alignment(
    source: np.ndarray, template: np.ndarray, max_gain: float
) -> tuple[np.ndarray, np.ndarray]:
    """Each class's matrix and bias. Chroma and density are aligned apart from one another."""
    source_spread, template_spread = (
        _square_root(each[..., 5:].reshape(*each.shape[:-1], 3, 3)) for each in (source, template)
    )
    left, gains, right = np.linalg.svd(np.linalg.solve(source_spread, template_spread))
    matrix = (left * np.minimum(gains, max_gain)[..., None, :]) @ right
    return matrix, template[:, 2:5] - (source[..., None, 2:5] @ matrix)[..., 0, :]


def _square_root(covariance: np.ndarray) -> np.ndarray:
    variances, axes = np.linalg.eigh(covariance * [[1, 1, 0], [1, 1, 0], [0, 0, 1]])
    return (axes * np.sqrt(variances.clip(_LEAST_VARIANCE))[..., None, :]) @ axes.swapaxes(-1, -2)


def _look_up(images: Tensor, colours: Tensor) -> Tensor:
    out = with_huge_pages(torch.empty_like(images))
    for block in pixels.blocks(images):
        red, green, blue = images[block].unbind(1)
        index = blue.int().add_(green.int(), alpha=1 << 8).add_(red.int(), alpha=1 << 16)
        found = colours.index_select(0, index.flatten()).view(torch.uint8).view(*index.shape, 4)
        for channel, plane in enumerate(out[block].unbind(1)):
            plane.copy_(found[..., channel])
    return out
