"""The stream of training batches, which is the same however many processes share it."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from hpkern.recipes.runner.seeds import derive_seed, reseed


class Items(Protocol):
    """A map-style data set."""

    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> Any: ...


@dataclass(frozen=True)
class Plan:
    """One training: `steps` full batches, cut from shuffled epochs of `dataset` end to end."""

    dataset: Items
    steps: int
    batch_size: int
    """The total over all processes."""
    seed: int = 0
    validation: Items | None = None
    """The cases that pick the checkpoint. Without them, the last weights are kept."""
    validate_every: int | None = None
    """Steps between validations; the last step is always validated. By default a tenth of all."""
    validation_batch_size: int | None = None
    """By default, `batch_size`."""
    weights: Sequence[float] | Tensor | None = None
    """Draw items with replacement, in proportion to these, instead of shuffling."""
    shuffle: bool = True
    """False keeps the order of a dataset that has one of its own."""
    patience: int | None = None
    """Stop early after this many validations in a row that do not improve on the best."""


class Sample(NamedTuple):
    index_in_dataset: int
    seed_key: tuple[int, ...]
    """Seeds the loading of the item, so that its augmentation does not depend on the worker."""


@dataclass(frozen=True)
class _SeededDataset(Dataset):
    items: Items

    def __getitem__(self, sample: Sample) -> Any:
        reseed(*sample.seed_key)
        return self.items[sample.index_in_dataset]


def loader(dataset: Items, batches: Iterable[list[Sample]], workers: int) -> DataLoader:
    """Loads each list of samples as one batch."""
    return DataLoader(_SeededDataset(dataset), batch_sampler=batches, num_workers=workers)


def training_batches(
    plan: Plan, first_step: int, rank: int, processes: int, workers: int
) -> Iterable[Any]:
    """One process's share of each batch of a plan, from `first_step` on."""
    dataset = plan.dataset
    if not len(dataset):
        raise ValueError("there is nothing to train on: the training set is empty")
    if plan.batch_size % processes:
        raise ValueError(
            f"--batch-size is the total over the {processes} processes and must be a multiple "
            f"of their number, got {plan.batch_size}"
        )
    samples = _samples(plan, first_step * plan.batch_size)
    batches = (
        list(itertools.islice(samples, plan.batch_size))[rank::processes]
        for _ in range(first_step, plan.steps)
    )
    if isinstance(dataset, range):  # bare indices need no seeds and no workers
        return (torch.tensor([dataset[index] for index, _ in batch]) for batch in batches)
    return loader(dataset, batches, workers)


def _samples(plan: Plan, start: int) -> Iterator[Sample]:
    first_epoch, skipped = divmod(start, len(plan.dataset))
    for epoch in itertools.count(first_epoch):
        for position, index in enumerate(_order(plan, epoch)[skipped:], skipped):
            yield Sample(index, (plan.seed, epoch, position))
        skipped = 0


def _order(plan: Plan, epoch: int) -> list[int]:
    generator = torch.Generator().manual_seed(derive_seed(plan.seed, epoch))
    count = len(plan.dataset)
    if not plan.shuffle:
        return list(range(count))
    if plan.weights is None:
        return torch.randperm(count, generator=generator).tolist()
    weights = torch.as_tensor(plan.weights, dtype=torch.float64)
    return torch.multinomial(weights, count, replacement=True, generator=generator).tolist()
