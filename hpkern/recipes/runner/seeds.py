"""Seeds made from a key, such as (seed, epoch, index), so that a resumed run repeats its draws."""

import contextlib
from collections.abc import Iterator

import numpy as np
import torch


def derive_seed(*key: int) -> int:
    """A seed unrelated to that of any other key."""
    return int(np.random.SeedSequence([len(key), *key]).generate_state(1)[0])


def reseed(*key: int) -> None:
    seed = derive_seed(*key)
    torch.default_generator.manual_seed(seed)  # torch.manual_seed is 100 times slower
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)


@contextlib.contextmanager
def seeded(*key: int) -> Iterator[None]:
    """Draw from torch's generator as `key` decides, and leave the caller's sequence alone."""
    with torch.random.fork_rng(devices=[]):
        reseed(*key)
        yield
