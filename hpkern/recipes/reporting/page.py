"""The blocks that reports are made of, as one HTML file or in a terminal. All text is escaped."""

import base64
import contextlib
import io
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
import numpy as np
import rich.box
import rich.console
import rich.table
from matplotlib.figure import Figure
from numpy.typing import ArrayLike
from PIL import Image


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[Any]]
    """Floats get three decimals, an Estimate its interval, and None and NaN show as n/a."""
    caption: str = ""
    trainings: Sequence[str | Sequence[str]] = ()
    """For each row, the trainings that its figures rest on: "bpca" stands for "bpca/seed0" and all
    others in that folder. The runner marks the rows whose trainings have not converged."""


@dataclass(frozen=True)
class Plot:
    figure: Figure
    caption: str = ""


@dataclass(frozen=True)
class Gallery:
    pictures: Sequence[tuple[ArrayLike, str]]
    """Each is H×W×3 uint8, with its caption."""
    caption: str = ""


Block = str | Table | Plot | Gallery


@dataclass(frozen=True)
class Section:
    title: str
    blocks: Sequence[Block]


def plain_text() -> contextlib.AbstractContextManager[None]:
    """Build plots inside this, or Matplotlib reads a name with dollar signs as a formula."""
    return matplotlib.rc_context({"text.parse_math": False})


def render(title: str, sections: Sequence[Section]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        trim_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters.update(cell=cell, plot=_plot_address, picture=_picture_address)
    return environment.get_template("page.html").render(title=title, sections=sections)


def show(section: Section) -> None:
    """Print a section's paragraphs and tables."""
    console = rich.console.Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 160
    for block in section.blocks:
        if isinstance(block, str):
            console.print(block)
        elif isinstance(block, Table):
            columns = (rich.table.Column(str(name), overflow="fold") for name in block.header)
            table = rich.table.Table(*columns, box=rich.box.SIMPLE_HEAD)
            for row in block.rows:
                table.add_row(*map(cell, row))
            console.print(table)
            if block.caption:
                console.print(block.caption)


def cell(value: Any) -> str:
    if isinstance(value, dict):
        interval = f" ({cell(value['low'])} to {cell(value['high'])})"
        return cell(value["value"]) + ("" if "n/a" in interval else interval)
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return "n/a"
    return f"{value:.3f}" if isinstance(value, float) else str(value)


def _plot_address(figure: Figure) -> str:
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=100)
    return _address(file, "png")


def _picture_address(picture: ArrayLike) -> str:
    file = io.BytesIO()
    Image.fromarray(np.asarray(picture)).save(file, "jpeg", quality=88)
    return _address(file, "jpeg")


def _address(file: io.BytesIO, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"
