"""Keeps the disk, the CPU and the GPU busy at once."""

import collections
import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")


@contextlib.contextmanager
def in_order(jobs: Iterable[Callable[[], T]], workers: int) -> Iterator[Iterator[T]]:
    """Their results. Up to `workers` jobs run ahead of the caller, and with none, each runs as it is asked for."""
    if not workers:
        yield (job() for job in jobs)
        return
    pool = ThreadPoolExecutor(workers)
    started = map(pool.submit, jobs)

    def results() -> Iterator[T]:
        running = collections.deque(itertools.islice(started, workers))
        while running:
            result = running.popleft().result()
            running.extend(itertools.islice(started, 1))
            yield result

    try:
        yield results()
    finally:
        pool.shutdown(cancel_futures=True)
