"""Running comparisons, and showing them as tables, JSON and a plot."""

import contextlib
import dataclasses
import json
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from rich import box
from rich.console import Console
from rich.table import Table

from hpkern._files import PLOT_SUFFIXES, Outputs, check_suffix
from hpkern.bench import meters
from hpkern.bench.harness import Comparison, Measurement, measure

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclasses.dataclass(frozen=True)
class Report:
    machine: dict[str, str]
    copy_bytes_per_second: float
    comparisons: dict[str, list[Measurement]]


def usable_device(name: str) -> torch.device:
    usable = ["cpu"]
    if torch.cuda.is_available():
        usable += ["cuda", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    if name not in usable:
        raise ValueError(f"the device must be one of {usable} on this machine, got {name!r}")
    return torch.device(name)


def run(
    comparisons: Iterable[Comparison],
    device: str,
    seconds: float = 0.5,
    json_path: Path | None = None,
    plot_path: Path | None = None,
    overwrite: bool = False,
) -> Report:
    """Measure each comparison and print its table; then save what was asked for."""
    where = usable_device(device)
    if not 0 < seconds < torch.inf:
        raise ValueError(f"seconds must be positive, got {seconds}")
    planned = list(comparisons)
    if plot_path:
        check_suffix(plot_path, PLOT_SUFFIXES)
    outputs = Outputs(filter(None, [json_path, plot_path]), overwrite=overwrite)

    console = Console(markup=False, highlight=False)
    with torch.cuda.device(where) if where.type == "cuda" else contextlib.nullcontext():
        report = Report(meters.machine(where), meters.copy_bandwidth(where), {})
        console.print(_caption(report), soft_wrap=True)
        for comparison in planned:
            report.comparisons[comparison.name] = measure(comparison, where, seconds)
            console.print(f"\n{comparison.name}", style="bold", soft_wrap=True)
            console.print(_table(report.comparisons[comparison.name], report))

    if json_path:
        text = json.dumps(dataclasses.asdict(report), indent=2) + "\n"
        outputs.write(json_path, lambda draft: draft.write_text(text))
    if plot_path:
        outputs.write(plot_path, lambda draft: _plot(report, draft))
    return report


def _caption(report: Report) -> str:
    facts = ", ".join(f"{key} {value}" for key, value in report.machine.items())
    return f"{facts.removeprefix('device ')}; copy {report.copy_bytes_per_second / 1e9:.0f} GB/s"


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.0f}" if seconds >= 0.1 else f"{seconds * 1e3:#.3g}"


def _table(measurements: list[Measurement], report: Report) -> Table:
    def cells(each: Measurement) -> dict[str, str]:
        low, high = each.quartiles
        share = (each.bytes_moved or 0) / each.seconds / report.copy_bytes_per_second
        return {
            "ms": _milliseconds(each.seconds),
            "±": f"{(high - low) / 2 / each.seconds:.0%}",
            **({"GPU ms": _milliseconds(each.gpu_seconds)} if each.gpu_seconds is not None else {}),
            "ratio": f"{each.seconds / measurements[0].seconds:.2f}×",
            "peak MiB": f"{each.peak_bytes / 2**20:.1f}",
            **(
                {"of copy": f"{share:.0%}" if share else ""}
                if each.saved_bytes is None
                else {"saved MiB": f"{each.saved_bytes / 2**20:.1f}"}
            ),
        }

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    table.add_column()
    for header in cells(measurements[0]):
        table.add_column(header, justify="right", no_wrap=True)
    for each in measurements:
        table.add_row(each.name, *cells(each).values())
    return table


def _plot(report: Report, path: Path) -> None:
    from matplotlib.figure import Figure

    comparisons = report.comparisons
    shows_memory = any(rows[0].saved_bytes is not None for rows in comparisons.values())
    heights = [len(rows) + 2.5 for rows in comparisons.values()]
    figure = Figure(figsize=(8, 0.6 + 0.3 * sum(heights)), layout="constrained")
    panels = figure.subplots(
        len(heights), 2 if shows_memory else 1, sharey="row", squeeze=False, height_ratios=heights
    )
    for (times, *memory), (name, rows) in zip(panels, comparisons.items(), strict=True):
        names, seconds = [each.name for each in rows], [each.seconds for each in rows]
        _bars(times, names, seconds, [f"{_milliseconds(each)} ms" for each in seconds])
        times.set_title(name.replace(": ", "\n", 1), loc="left", fontsize="medium")
        times.invert_yaxis()
        for axes in memory:
            peaks = [each.peak_bytes / 2**20 for each in rows]
            _bars(axes, names, peaks, [f"{each:.0f} MiB" for each in peaks])
            axes.set_title("peak memory", loc="left", fontsize="medium")
    figure.supxlabel(_caption(report), fontsize="x-small", wrap=True)
    figure.savefig(path)


def _bars(axes: "Axes", names: list[str], values: list[float], labels: list[str]) -> None:
    colours = ["tab:blue"] + ["darkgray"] * (len(names) - 1)
    axes.bar_label(axes.barh(names, values, color=colours), labels, padding=3)
    axes.set(xticks=[], xmargin=0.25)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
