"""Seeds that depend only on a place in the run, so that a resumed run draws the same numbers."""

import contextlib
from collections.abc import Iterator

import numpy as np
import torch


def derive_seed(*place: int) -> int:
    """A seed unrelated to that of any other place."""
    return int(np.random.SeedSequence([len(place), *place]).generate_state(1)[0])


def reseed(*place: int) -> None:
    seed = derive_seed(*place)
    torch.default_generator.manual_seed(seed)  # torch.manual_seed is 100 times slower
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)


@contextlib.contextmanager
def seeded(*place: int) -> Iterator[None]:
    """Draw from torch's generator as `place` decides, and leave the caller's sequence alone."""
    with torch.random.fork_rng(devices=[]):
        reseed(*place)
        yield
