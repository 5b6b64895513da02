"""What the suites share: result rows, errors, wall clocks and peak memory."""

import contextlib
import gc
import math
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import torch

from ..dispatch import DISPATCHER, policy
from ..dispatch.tuning.timing import CudaClock, Timer, flush_bytes, wall_clock
from . import Sweep
from .incumbent import NAME, Incumbent

T = TypeVar("T")
GIB = 1 << 30
MAX_STOCK_ERROR = 0.05
# The policy bounds a lossy layer, not a model of them. This only catches a model that has gone astray.
MAX_LOSSY_MODEL_ERROR = 0.1
MAX_COLD_COPIES = 64  # each is a launch in the timed graph


class WrongResult(Exception):
    """A result failed its check, so it is not timed."""


@dataclass(frozen=True)
class Job:
    scratch: Path
    device: torch.device
    miniature: bool
    sweep: Sweep
    incumbent: Incumbent | None = None
    failures: list[str] = field(default_factory=list)

    @contextlib.contextmanager
    def attempt(self, work: str) -> Iterator[None]:
        """For work whose failure need not cost the rows that follow. The command fails once they are done."""
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            wrong = isinstance(error, WrongResult)
            self.failures.append(f"wrong result in {error}" if wrong else f"{work} raised {error!r:.300}")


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
    cases: list[dict[str, Any]] = field(default_factory=list)  # those that a mean is over
    incumbent_ms: float | None = None
    tokens_per_s: float | None = None
    gb_per_s: float | None = None
    min_tokens_per_s: float | None = None  # a target in place of max_ratio
    max_added_s: float | None = None  # another: the most that ours may take beyond the baseline
    ceiling_ms: float | None = None  # the least that this GPU could take
    share_in_8_bits: float | None = None  # of the attention layers that are large enough for it
    share_in_int8: float | None = None  # the same of the linear layers
    run_ratio: float | None = None  # of the whole sampler node, where a row's times are a step's
    replayed: int = 0  # steps of such a run
    spare_peak_gib: float | None = None  # with VRAM to spare, where a sampler's other peaks are without

    @property
    def ratio(self) -> float:
        return self.ours_ms / self.baseline_ms

    @property
    def on_target(self) -> bool | None:
        peak = max(self.peak_gib or math.inf, self.first_run_peak_gib or 0)
        fits = self.max_peak_gib is None or peak <= self.max_peak_gib
        if self.min_tokens_per_s is not None:
            return (self.tokens_per_s or 0) >= self.min_tokens_per_s and fits
        if self.max_added_s is not None:
            return self.ours_ms - self.baseline_ms <= 1e3 * self.max_added_s
        return None if self.max_ratio is None else self.ratio <= self.max_ratio and fits


def _limit(stock_error: float, precision: str) -> float:
    return max(policy.L2_FACTOR * stock_error, policy.L2_FLOOR) if precision == "strict" else MAX_LOSSY_MODEL_ERROR


def checked_errors(
    work: str, ours: torch.Tensor, stock: torch.Tensor, reference: torch.Tensor, precision: str = "strict"
) -> tuple[float, float]:
    """Relative L2 errors of ours and of stock. Under strict, raises unless ours is within the policy's factor."""
    size = torch.linalg.vector_norm(reference, dtype=torch.float64)
    error, stock_error = (
        float(torch.linalg.vector_norm(result.float() - reference, dtype=torch.float64) / size)
        for result in (ours, stock)
    )
    if not stock_error < MAX_STOCK_ERROR:
        raise WrongResult(f"{work}: stock's own error against float32 is {stock_error:.3e}, too large to check by")
    if not error <= _limit(stock_error, precision):
        raise WrongResult(f"{work}: the error against float32 is {error:.3e}, and stock's is {stock_error:.3e}")
    return error, stock_error


def check_against_stock(work: str, ours: torch.Tensor, stock: torch.Tensor, stock_error: float, precision: str) -> None:
    """For a size with no reference, whose kernels are chosen anew: each may be as far off as on the size with one."""
    distance = float((ours.double() - stock).norm() / stock.double().norm())
    if not distance <= stock_error + _limit(stock_error, precision):
        cause = f"the full size is {distance:.3e} from stock's result, whose error on a short clip is {stock_error:.3e}"
        raise WrongResult(f"{work}: {cause}")


def check_incumbent(work: str, result: torch.Tensor, reference: torch.Tensor) -> None:
    """It has no policy to meet, but its time means nothing unless it does the same work."""
    error = float((result.double() - reference).norm() / reference.double().norm())
    if not error <= MAX_LOSSY_MODEL_ERROR:
        raise WrongResult(f"{work}: {NAME}'s error is {error:.3e}")


def now() -> float:
    """The wall clock in milliseconds, once the GPU has finished."""
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() * 1e3


def elapsed(run: Callable[[], Any]) -> float:
    start = now()
    run()
    return now() - start


def cold_copies(weight: torch.Tensor) -> list[torch.Tensor]:
    """Enough of them to fill L2 twice, up to a limit. Each is read once after the clock has flushed L2."""
    wanted = math.ceil(flush_bytes(weight.device) / weight.nbytes)
    return [weight.clone() for _ in range(min(max(wanted, 1), MAX_COLD_COPIES))]


@contextlib.contextmanager
def graph_clock(device: torch.device) -> Iterator[Callable[[Callable[[Any], Any], Sequence[Any]], Timer]]:
    """Gives timers of microseconds per call, from one CUDA graph that calls `run` on each of some weights."""
    with contextlib.ExitStack() as stack:
        clock = (
            stack.enter_context(contextlib.closing(CudaClock(device, math.inf)))
            if device.type == "cuda"
            else wall_clock
        )

        def per_call(run: Callable[[Any], Any], weights: Sequence[Any]) -> Timer:
            def each() -> None:
                for weight in weights:
                    run(weight)

            timer = clock(each)
            return lambda: timer() / len(weights)

        yield per_call


def peak_meter() -> Callable[[], float | None]:
    """Each reading is the most GiB that torch has held on the GPU since the last one, above what it holds now."""
    if not torch.cuda.is_available():
        return lambda: None
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()

    def read() -> float:
        peak = torch.cuda.max_memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        return (peak - before) / GIB

    return read


def with_peak(run: Callable[[], T]) -> tuple[T, float | None]:
    """The result, and the most GiB that torch held on the GPU meanwhile above what it held before."""
    peak = peak_meter()
    return run(), peak()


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
    """The choices made since `DISPATCHER.forget`. Raises if a strict kernel of Sear's was wrong, although it lost.

    A library's may round a little more than ComfyUI's choice, as torch's efficient attention does on long clips.
    """
    ops: list[dict[str, Any]] = DISPATCHER.report(device)["ops"]
    for op in ops:
        for verdict in op["candidates"]:
            own = verdict["name"].partition(".")[0] in ("triton", "cuda")
            if own and verdict["status"] == "wrong" and op["precision"] == "strict":
                raise WrongResult(f"{verdict['name']} on {op['key']}: {verdict['reason']}")
    return ops


def require_fused(work: str, device: torch.device) -> None:
    """A block that ran unchanged passes any check, and its time says nothing about Sear."""
    blocks = [
        block for block in DISPATCHER.report(device)["blocks"] if block["block"] not in ("step graph", "int8 layers")
    ]
    if all(block["block"] == "attention" for block in blocks):
        raise WrongResult(f"{work}: no block was fused")
    for block in blocks:
        if block["status"] != "fused":
            raise WrongResult(f"{work}: {block['block'] or block['model']} was not fused: {block['reason']}")


def verified_errors(ops: list[dict[str, Any]]) -> tuple[float | None, float | None]:
    """The largest errors that the dispatcher measured on these: of the kernels that it chose, and of torch's."""

    def worst(name: str | None) -> float | None:
        found = [v["error"] for op in ops for v in op["candidates"] if v["name"] == (name or op["chosen"])]
        return None if None in found else max(found)

    return worst(None), worst("torch")
