"""Who each image or volume comes from, and which part of a split a data set puts it in.

Tables of images and of volumes share these rules, so that neither lets a person leak.
"""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence


def _headings(*nouns: str) -> tuple[str, ...]:
    endings = ("", "id", "number", "no", "nr", "code", "name")
    return tuple(f"{noun} {ending}".strip() for noun in nouns for ending in endings)


PERSON_HEADINGS = (
    *_headings("patient", "subject", "subj", "participant", "person", "donor", "animal", "mouse"),
    *("pid", "mrn"),
)
SUBJECT_HEADINGS = (*PERSON_HEADINGS, *_headings("group", "case", "slide"))
"""The columns that a split keeps whole, the preferred first. A bare id may only count the rows."""

SPLIT_HEADINGS = ("part", "set", "subset", "partition")
PARTS = ("train", "validation", "test")
_PART_NAMES = (r"train(ing)?", r"val(id(ation)?)?", r"test(ing)?")


def part_named(name: str) -> str | None:
    """Which of the `PARTS` a folder's name or a table's cell stands for."""
    bare = re.sub(r"[_-]?(set|data)$", "", plain_spelling(name))
    named = zip(PARTS, _PART_NAMES, strict=True)
    return next((part for part, pattern in named if re.fullmatch(pattern, bare)), None)


def plain_spelling(name: str) -> str:
    """Drop what a typist varies by accident: case, spacing, a full stop, unseen characters."""
    letters = unicodedata.normalize("NFKC", name).casefold()
    return "".join(each for each in letters if each.isprintable() and each != " ").rstrip(".")


def spelt_alike(names: Iterable[str]) -> list[str]:
    """Each name in its first spelling. Taking "p1" and "P 1" for one can never cause a leak."""
    first: dict[str, str] = {}
    return [first.setdefault(plain_spelling(name), name) for name in names]


def repeats(keys: Iterable[Hashable]) -> list[list[int]]:
    """The indices of each key that occurs more than once. An empty key is like no other."""
    indices = defaultdict(list)
    for index, key in enumerate(keys):
        indices[key].append(index)
    return [same for key, same in indices.items() if key and len(same) > 1]


def merged(groups: Sequence[str], linked: Iterable[Sequence[int]]) -> list[str]:
    """Each item's group, after the groups of `linked` items are joined under the lowest name."""
    parents = {group: group for group in groups}

    def root(group: str) -> str:
        while parents[group] != group:
            parents[group] = parents[parents[group]]
            group = parents[group]
        return group

    for same in linked:
        first, *others = sorted({root(groups[index]) for index in same})
        parents.update(dict.fromkeys(others, first))
    return [root(group) for group in groups]
