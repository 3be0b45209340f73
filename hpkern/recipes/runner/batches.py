"""The stream of training batches, which is the same however many processes share it."""

import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from hpkern.recipes.runner.seeds import derive_seed, reseed

Draw = tuple[int, tuple[int, ...]]  # an item's index, and the place that seeds its loading
Collate = Callable[[list[Any]], Any]


@dataclass(frozen=True)
class Plan:
    """One training: `steps` full batches from shuffled epochs of `dataset`, laid end to end."""

    dataset: Any
    """Anything with a length and items."""
    steps: int
    batch_size: int
    """In all, over the processes."""
    seed: int = 0
    validation: Any = None
    """Picks the checkpoint. Without it, that is the last."""
    validate_every: int | None = None
    """In steps; the last step is always validated. By default, ten times in all."""
    validation_batch_size: int | None = None
    """By default, `batch_size`."""
    collate: Collate | None = None
    weights: Sequence[float] | Tensor | None = None
    """Draw items with replacement, in proportion to these, instead of shuffling."""
    shuffle: bool = True
    """False keeps the order of a dataset that has one of its own."""


@dataclass(frozen=True)
class _Seeding(Dataset):
    items: Any

    def __getitem__(self, draw: Draw) -> Any:
        index, place = draw
        reseed(*place)
        return self.items[index]


def loader(dataset: Any, draws: Any, collate: Collate | None, workers: int) -> DataLoader:
    """Loads each list of draws as one batch."""
    return DataLoader(
        _Seeding(dataset), batch_sampler=draws, collate_fn=collate, num_workers=workers
    )


class Batches:
    """One process's share of a plan's batches. Lightning saves and restores its position."""

    def __init__(self, plan: Plan, rank: int, processes: int, workers: int) -> None:
        if not len(plan.dataset):
            raise ValueError("there is nothing to train on: the training set is empty")
        if plan.batch_size % processes:
            raise ValueError(
                f"--batch-size is the total over the {processes} processes and must be a multiple "
                f"of their number, got {plan.batch_size}"
            )
        self.plan, self.rank, self.processes, self.workers = plan, rank, processes, workers
        self.step, self.loading_seconds = 0, 0.0

    def __len__(self) -> int:
        return self.plan.steps

    def __iter__(self) -> Iterator[Any]:
        begin = time.perf_counter()
        for batch in self._load():
            self.step += 1
            self.loading_seconds = time.perf_counter() - begin
            yield batch
            begin = time.perf_counter()

    def state_dict(self) -> dict[str, int]:
        return {"step": self.step}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.step = state["step"]

    def _load(self) -> Iterable[Any]:
        dataset, collate = self.plan.dataset, self.plan.collate
        if isinstance(dataset, range) and collate is None:  # bare indices need no seeds or workers
            return (torch.tensor([dataset[index] for index, _ in each]) for each in self._draws())
        return loader(dataset, self._draws(), collate, self.workers)

    def _draws(self) -> Iterator[list[Draw]]:
        size = self.plan.batch_size
        stream = self._stream(self.step * size)
        for _ in range(self.step, self.plan.steps):
            yield list(itertools.islice(stream, size))[self.rank :: self.processes]

    def _stream(self, start: int) -> Iterator[Draw]:
        first_epoch, skipped = divmod(start, len(self.plan.dataset))
        for epoch in itertools.count(first_epoch):
            for position, index in enumerate(self._order(epoch)[skipped:], skipped):
                yield index, (self.plan.seed, epoch, position)
            skipped = 0

    def _order(self, epoch: int) -> list[int]:
        generator = torch.Generator().manual_seed(derive_seed(self.plan.seed, epoch))
        count = len(self.plan.dataset)
        if not self.plan.shuffle:
            return list(range(count))
        if self.plan.weights is None:
            return torch.randperm(count, generator=generator).tolist()
        weights = torch.as_tensor(self.plan.weights, dtype=torch.float64)
        return torch.multinomial(weights, count, replacement=True, generator=generator).tolist()
