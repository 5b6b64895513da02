"""Clocks, and the interleaved comparison that uses them."""

import contextlib
import math
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from ..environment import describe_device
from ..graphs import capture

Run = Callable[[], Any]
Timer = Callable[[], float]  # runs once and returns microseconds
Clock = Callable[[Run], Timer]
OpenClock = Callable[[torch.device, float, bool], contextlib.AbstractContextManager[Clock]]  # as CudaClock

ROUNDS = 7
# Below this, the gaps between a candidate's launches are a visible part of its time.
SHORT_US = 300
# About half a millisecond of spinning, in which the CPU queues a candidate's launches.
HEAD_START_CYCLES = 1_000_000


def compare(timers: Mapping[str, Timer], rounds: int = ROUNDS) -> dict[str, float]:
    """Median microseconds of each, run in turn with the order rotating. Stops timing one that scores infinity."""
    names = list(timers)
    samples: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(rounds):
        first = turn % len(names)
        for name in names[first:] + names[:first]:
            if math.inf not in samples[name]:
                samples[name].append(timers[name]())
    return {name: math.inf if math.inf in times else statistics.median(times) for name, times in samples.items()}


def wall_clock(run: Run) -> Timer:
    def timer() -> float:
        start = time.perf_counter()
        run()
        return (time.perf_counter() - start) * 1e6

    return timer


class CudaClock:
    """Device time between two events, with L2 flushed first. Runs shorter than `short_us` replay as a graph."""

    def __init__(self, device: torch.device, short_us: float, flush: bool = True) -> None:
        self._device, self._short_us = device, short_us
        self._flush = torch.zeros(flush * flush_bytes(device) // 4, dtype=torch.float32, device=device)
        self._graphs: list[torch.cuda.CUDAGraph] = []

    def __call__(self, run: Run) -> Timer:
        if self._short_us and self._elapsed(run) < self._short_us:
            # Graphs replay one at a time, so they can share their memory.
            self._graphs.append(capture(self._device, run, self._graphs[0].pool() if self._graphs else None))
            run = self._graphs[-1].replay
        return lambda: self._elapsed(run)

    def _elapsed(self, run: Run) -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        self._flush.sum()  # a read, so that the candidate does not pay to write back dirty lines
        torch.cuda._sleep(HEAD_START_CYCLES)
        start.record()
        run()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) * 1e3

    def close(self) -> None:
        for graph in self._graphs:
            graph.reset()
        del self._graphs, self._flush


def flush_bytes(device: torch.device) -> int:
    return 2 * describe_device(device).l2_cache


@contextlib.contextmanager
def open_clock(device: torch.device, short_us: float, flush: bool) -> Iterator[Clock]:
    if device.type != "cuda":
        yield wall_clock
        return
    with contextlib.closing(CudaClock(device, short_us, flush)) as clock:
        yield clock
