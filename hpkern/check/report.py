"""Running the cases on each back end, and saying how they did."""

from collections import Counter
from collections.abc import Sequence

import torch
from rich.console import Console
from rich.table import Table

from hpkern._runtime import backends, native
from hpkern._runtime.backends import KERNEL_BACKENDS
from hpkern.check.case import Case
from hpkern.check.cases import CASES

_COLUMNS = ("output", "one element", "gradient", "one element")


def run(names: Sequence[str] = (), only: str = "") -> None:
    """Print each case's errors, then a table of operations and back ends. Raise if any is wrong.

    A back end that cannot run here is a failure only if `names` asks for it.
    """
    if unknown := [name for name in names if name not in KERNEL_BACKENDS]:
        raise ValueError(f"the back end must be one of {KERNEL_BACKENDS}, got {unknown[0]!r}")
    if not (cases := [case for case in CASES if only in case.name]):
        raise ValueError(f"no case has {only!r} in its name")

    console = Console(markup=False, highlight=False, soft_wrap=True)
    verdicts, failed = [], []
    matches: dict[str, Counter[str]] = {}  # by back end, then by operation
    for name in names or KERNEL_BACKENDS:
        own = [case for case in cases if name in case.kernels.backends]
        if reason := backends.unavailable_reason(name):
            verdict, passed = f"cannot run: {reason}", not names
        else:
            heading = "".join(f"{column:>11} (allowed) " for column in _COLUMNS)
            console.print(f"{name}\n   {heading}", style="bold")
            matches[name] = Counter(c.kernels.name for c in own if _matches(c, name, console))
            count = matches[name].total()
            verdict = f"{count} of {len(own)} cases match the reference on {_hardware(name)}"
            passed = count == len(own)
        verdicts.append(f"{name:7} {verdict}")
        if not passed:
            failed.append(f"{name}: {verdict}")
    console.print()
    console.print(_table(cases, matches))
    console.print("", *verdicts, sep="\n")
    if failed:
        raise RuntimeError("; ".join(failed))


def _matches(case: Case, backend: str, console: Console) -> bool:
    try:
        errors = case.errors(backend, backends.device_type(backend))
    except Exception as error:  # One broken kernel must not hide how the others do.
        console.print(f"BAD {case.name}: {type(error).__name__}: {error}", style="red")
        return False
    matches = errors.passes
    figures = "".join(f"{each.error:11.1e} ({each.allowed:7.1e}) " for each in errors)
    console.print(
        f"{'ok ' if matches else 'BAD'}{figures} {case.name}", style=None if matches else "red"
    )
    return matches


def _table(cases: Sequence[Case], matches: dict[str, Counter[str]]) -> Table:
    """Which back ends each operation has, and how many of its cases match on them."""
    table = Table("operation", *KERNEL_BACKENDS, box=None, pad_edge=False)
    for kernels, total in Counter(case.kernels for case in cases).items():
        cells = []
        for backend in KERNEL_BACKENDS:
            if backend not in kernels.backends:
                cells.append("no kernels")
            elif backend not in matches:
                cells.append("not run")
            else:
                cells.append(f"{matches[backend][kernels.name]} of {total}")
        table.add_row(kernels.name, *cells)
    return table


def _hardware(backend: str) -> str:
    if backends.device_type(backend) == "cuda":
        return torch.cuda.get_device_name()
    return native.instruction_set() if backend == "cpu" else "the CPU, standing in for a GPU"
