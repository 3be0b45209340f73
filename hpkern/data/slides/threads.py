"""Working through a slide's parts on all cores, in bounded memory."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import torch

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

_MEMORY = 512 << 20  # For the parts that the threads are working on.
_BYTES_PER_PIXEL = 12  # A part is held in a few forms at once.


def in_threads(
    function: Callable[[_Item], _Result], items: Iterable[_Item], pixels_each: int
) -> Iterator[_Result]:
    """`map`, on as many threads as PyTorch has, and only a few items ahead of the caller."""
    threads = torch.get_num_threads()
    count = max(min(threads, _MEMORY // (_BYTES_PER_PIXEL * pixels_each)), 1)
    running: deque[Future[_Result]] = deque()
    # A kernel that one of the threads calls must not start as many threads again.
    pool = ThreadPoolExecutor(
        count, initializer=torch.set_num_threads, initargs=(threads // count,)
    )
    try:
        for item in items:
            running.append(pool.submit(function, item))
            if len(running) > 2 * count:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(threads)
