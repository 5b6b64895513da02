"""What the suites share: result rows, errors, wall clocks and peak memory."""

import contextlib
import gc
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch

from ..dispatch import DISPATCHER, policy

T = TypeVar("T")
GIB = 1 << 30
MAX_STOCK_ERROR = 0.05


class WrongResult(Exception):
    """A result failed its check, so it is not timed."""


@dataclass
class Row:
    work: str
    baseline: str
    ours_ms: float
    baseline_ms: float
    error: float | None  # None where torch is the only candidate, and nothing was compared
    baseline_error: float | None
    peak_gib: float | None = None
    baseline_peak_gib: float | None = None
    first_run_peak_gib: float | None = None
    max_ratio: float | None = None  # targets, set for an H100
    max_peak_gib: float | None = None
    ops: list[dict[str, Any]] = field(default_factory=list)

    @property
    def ratio(self) -> float:
        return self.ours_ms / self.baseline_ms

    @property
    def on_target(self) -> bool | None:
        if self.max_ratio is None:
            return None
        fits = self.max_peak_gib is None or (self.peak_gib is not None and self.peak_gib <= self.max_peak_gib)
        return self.ratio <= self.max_ratio and fits


def checked_errors(work: str, ours: torch.Tensor, stock: torch.Tensor, reference: torch.Tensor) -> tuple[float, float]:
    """Relative L2 errors of ours and of stock. Raises unless ours is within the strict policy's factor."""
    size = torch.linalg.vector_norm(reference, dtype=torch.float64)
    error, stock_error = (
        float(torch.linalg.vector_norm(result.float() - reference, dtype=torch.float64) / size)
        for result in (ours, stock)
    )
    if not stock_error < MAX_STOCK_ERROR:
        raise WrongResult(f"{work}: stock's own error against float32 is {stock_error:.3e}, too large to check by")
    if not error <= max(policy.L2_FACTOR * stock_error, policy.L2_FLOOR):
        raise WrongResult(f"{work}: the error against float32 is {error:.3e}, and stock's is {stock_error:.3e}")
    return error, stock_error


def now() -> float:
    """The wall clock in milliseconds, once the GPU has finished."""
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() * 1e3


def elapsed(run: Callable[[], Any]) -> float:
    start = now()
    run()
    return now() - start


def with_peak(run: Callable[[], T]) -> tuple[T, float | None]:
    """The result, and the most GiB that torch held on the GPU meanwhile above what it held before."""
    if not torch.cuda.is_available():
        return run(), None
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    result = run()
    return result, (torch.cuda.max_memory_allocated() - before) / GIB


@contextlib.contextmanager
def exact_float32() -> Iterator[None]:
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def roomy(device: torch.device, nbytes: int) -> torch.device:
    """Where to build a model that needs this much: in place if it fits, which saves a slow trip through RAM."""
    return device if device.type == "cuda" and torch.cuda.mem_get_info(device)[0] > nbytes else torch.device("cpu")


def release_models() -> None:
    """Free the models that nothing refers to any more, without first copying them to the CPU."""
    gc.collect()
    torch.cuda.empty_cache()


def ops_used(device: torch.device) -> list[dict[str, Any]]:
    ops: list[dict[str, Any]] = DISPATCHER.report(device)["ops"]
    return ops
