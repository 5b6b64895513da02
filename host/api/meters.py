"""Measures a running node without making its steps wait for the GPU."""

import time
from dataclasses import dataclass
from typing import Any

import torch


def vram_in_use(device: torch.device) -> int | None:
    """Of the whole card, as the driver counts it.

    torch's peak counters miss dynamic VRAM's weights, and other packs would lose theirs to a reset. Its allocator keeps
    what a step has freed, so a reading after the step still holds the step's peak.
    """
    if device.type != "cuda":
        return None
    free, total = torch.cuda.mem_get_info(device)
    return total - free


def _now(device: torch.device) -> Any:
    """On a GPU, when it gets this far: Python may be most of a step ahead of it."""
    if device.type != "cuda":
        return time.perf_counter()
    return torch.cuda.current_stream(device).record_event(torch.cuda.Event(enable_timing=True))


def _seconds(start: Any, end: Any) -> float:
    if isinstance(end, float):
        return float(end - start)
    end.synchronize()
    return float(start.elapsed_time(end)) / 1000


@dataclass
class _Bar:
    total: float
    first: float
    last: float
    start: Any
    end: Any


class Steps:
    """Follows a node's progress bars. It has several if it samples a list or tiles."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._bars: list[_Bar] = []

    def reach(self, value: float, total: float) -> None:
        bar = self._bars[-1] if self._bars else None
        if bar and bar.total == total and bar.last < value:
            bar.last, bar.end = value, _now(self._device)
        elif value > 0 and not (bar and (bar.total, bar.last) == (total, value)):
            self._bars.append(_Bar(total, value, value, now := _now(self._device), now))

    def count(self) -> int:
        return round(sum(bar.last for bar in self._bars))

    def seconds_each(self) -> float | None:
        """Without each bar's first step, which loads the model and tunes its kernels. Ask once the node has ended."""
        timed = sum(bar.last - bar.first for bar in self._bars)
        return sum(_seconds(bar.start, bar.end) for bar in self._bars) / timed if timed else None
