"""The matplotlib figures of one input's maps."""

import math
from collections.abc import Sequence

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

_PANEL_INCHES = 2.6


def of_image(pictures: Tensor, titles: Sequence[str]) -> Figure:
    """One panel for each overlay (K, 3, H, W)."""
    figure, panels = _titled_panels(titles, columns=min(len(titles), 4))
    for axes, picture in zip(panels, pictures, strict=True):
        _show(axes, picture)
    return figure


def of_volume(pictures: Tensor, raw: Tensor, titles: Sequence[str]) -> Figure:
    """Three slices of each overlay (K, 3, D, H, W), through the peak of its raw map."""
    slices, slice_titles = [], []
    for picture, raw_map, title in zip(pictures, raw.cpu(), titles, strict=True):
        for axis, fraction in enumerate(_peak(raw_map)):
            at = int(fraction * picture.shape[1 + axis])
            slices.append(picture.select(1 + axis, at))
            slice_titles.append(f"{title}, {'DHW'[axis]} = {at}")
    figure, panels = _titled_panels(slice_titles, columns=3)
    for axes, picture in zip(panels, slices, strict=True):
        _show(axes, picture)
    return figure


def of_signal(
    signal: Tensor, maps: Tensor, titles: Sequence[str], colormap: str, alpha: float
) -> Figure:
    """A signal's channels (C, L), one below the other, over the colours of each map (K, L)."""
    values = signal.float().cpu()
    finite = values.nan_to_num(0, 0, 0)
    low, high = finite.aminmax(dim=1, keepdim=True)
    lanes = torch.arange(len(values))[:, None]
    curves = lanes + 0.95 - 0.9 * (values - low) / torch.where(high > low, high - low, 1)
    extent = (-0.5, values.shape[1] - 0.5, len(values), 0)
    figure, panels = _titled_panels(titles, columns=1, aspect=3)
    for axes, colors in zip(panels, maps.cpu().numpy(), strict=True):
        axes.imshow(
            colors[None], colormap, aspect="auto", alpha=alpha, vmin=0, vmax=1, extent=extent
        )
        axes.plot(curves.T.numpy(), color="black", linewidth=0.6)
        axes.set_yticks([])
    return figure


def _titled_panels(
    titles: Sequence[str], columns: int, aspect: float = 1
) -> tuple[Figure, list[Axes]]:
    rows = math.ceil(len(titles) / columns)
    figure = Figure((columns * aspect * _PANEL_INCHES, rows * _PANEL_INCHES), layout="constrained")
    for place, title in enumerate(titles, start=1):
        axes = figure.add_subplot(rows, columns, place)
        axes.set_title(title, fontsize="medium", parse_math=False)
    return figure, figure.axes


def _show(axes: Axes, picture: Tensor) -> None:
    axes.imshow(picture.movedim(0, -1).cpu().numpy())
    axes.set_axis_off()


def _peak(raw: Tensor) -> list[float]:
    """The middle of the map's peak, as a fraction of each axis; the centre if it has no peak.

    The resized map would mislead: it is flat from a border cell's middle to the volume's face.
    """
    if not (raw.isfinite().all() and raw.max() > raw.min().clamp(min=0)):
        return [0.5] * raw.dim()
    excess = raw - raw.max() / 2
    peak = [int(at) for at in torch.unravel_index(raw.argmax(), raw.shape)]
    fractions = [0.5] * raw.dim()
    # The highest value may lie on a plateau's rim. So move, twice along each axis, to the centre
    # of mass of the stretch around it that is above half of it.
    for axis in [*range(raw.dim())] * 2:
        line = excess.movedim(axis, -1)[(*peak[:axis], *peak[axis + 1 :])]
        stretches = (line <= 0).cumsum(0)
        mass = line.clamp(min=0).double() * (stretches == stretches[peak[axis]])
        centre = float(mass @ (torch.arange(len(line)).double() + 0.5) / mass.sum())
        peak[axis], fractions[axis] = int(centre), centre / len(line)
    return fractions
