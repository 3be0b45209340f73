"""Marks on the figures that rest on a training that went wrong."""

import dataclasses
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from hpkern.recipes.reporting.page import Block, Section, Table

Problems = Mapping[str, str | None]
"""For each training by name, what is wrong with it, if anything."""

_ADVICE = {
    "blew up": "Blew up: the training loss rose, or was not finite. Lower the learning rate.",
    "near chance": "Near chance: in training or in validation, the network did little better than "
    "an untrained one. Train for longer, or at another learning rate.",
    "not converged": "Not converged: the training was still improving in its last quarter, or was "
    "too short to tell, so its figures may be too low. Train for longer.",
}


def marked(section: Section, problems: Problems) -> Section:
    """Add a column to each table that has an affected row, and say what its words mean."""
    blocks = [each for block in section.blocks for each in _marked(block, problems)]
    return Section(section.title, blocks)


def _marked(block: Block, problems: Problems) -> Iterator[Block]:
    rests_on = block.trainings if isinstance(block, Table) else ()
    found = [_problems_under(names, problems) for names in rests_on]
    advice = [text for kind, text in _ADVICE.items() if any(kind in each for each in found)]
    if isinstance(block, Table) and advice:
        rows = [(*row, _summary(each)) for row, each in zip(block.rows, found, strict=True)]
        block = dataclasses.replace(block, header=(*block.header, "Warning"), rows=rows)
    yield block
    yield from advice


def _problems_under(names: str | Sequence[str], problems: Problems) -> list[str | None]:
    folders = tuple(f"{name}/" for name in ([names] if isinstance(names, str) else names))
    return [problem for name, problem in problems.items() if f"{name}/".startswith(folders)]


def _summary(found: Sequence[str | None]) -> str:
    counts = Counter(filter(None, found))
    if len(found) == 1:
        return found[0] or ""
    return ", ".join(f"{count} of {len(found)} {kind}" for kind, count in counts.items())
