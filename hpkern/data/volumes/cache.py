"""Preparing each case of a training once."""

from collections.abc import Callable, Sequence
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np
import torch

from hpkern._files import replace_file
from hpkern.data.tensor_files import save_tensors

CACHE_BYTES = 2**28

Item = TypeVar("Item")


class CaseCache(Generic[Item]):
    """`prepare(case)` for each case, on demand. Results are kept until they fill `cache_bytes`.

    Items are shared, so do not change them in place. Nothing is evicted: training visits each case
    once an epoch, so recent ones are no likelier to be needed than others. With a `spill` folder,
    the rest, which must then be plain tuples, lists or dicts of tensors, are kept there and mapped
    into memory, so that a patch of a large volume costs no more than reading that patch.
    """

    def __init__(
        self,
        cases: Sequence[Any],
        prepare: Callable[[Any], Item],
        cache_bytes: int = CACHE_BYTES,
        spill: Path | None = None,
    ) -> None:
        self.cases, self._prepare = cases, prepare
        self._cache: dict[int, Item] = {}
        self._room, self._spill = cache_bytes, spill

    def __len__(self) -> int:
        return len(self.cases)

    def __getitem__(self, index: int) -> Item:
        if index in self._cache:
            return self._cache[index]
        case = self.cases[index]
        spilled = self._spill / f"{index}.pt" if self._spill else None
        if spilled and spilled.exists():
            return torch.load(spilled, weights_only=True, mmap=True)
        item = self._prepare(case)
        if (size := _bytes_in(item)) <= self._room:
            self._cache[index] = item
            self._room -= size
        elif spilled:
            replace_file(spilled, lambda draft: save_tensors(item, draft))
        return item


def _bytes_in(item: object) -> int:
    if isinstance(item, torch.Tensor):
        return item.untyped_storage().nbytes()
    if isinstance(item, np.ndarray):
        return item.nbytes
    if isinstance(item, tuple | list):
        return sum(map(_bytes_in, item))
    if isinstance(item, dict):
        return sum(map(_bytes_in, item.values()))
    return _bytes_in(vars(item)) if is_dataclass(item) else 0
