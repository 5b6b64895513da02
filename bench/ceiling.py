"""The least time that some work could take on this GPU, from its best rates for a large GEMM and for a plain copy."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from . import measure

T = TypeVar("T")
ROUNDS, REPEATS = 5, 4
INT8_SPEEDUP = 2  # over 16 bits, on the tensor cores from sm_80 to sm_90


def _best_ms(run: Callable[[], Any]) -> float:
    def repeat() -> None:
        for _ in range(REPEATS):
            run()

    return min(measure.elapsed(repeat) for _ in range(ROUNDS)) / REPEATS


@functools.cache
def copy_rate(device: torch.device) -> float:
    """Bytes read and written in a millisecond."""
    source, target = torch.ones((2, 1 << 30 if device.type == "cuda" else 1 << 20), dtype=torch.uint8, device=device)
    return 2 * source.nbytes / _best_ms(lambda: target.copy_(source))


@functools.cache
def gemm_rate(device: torch.device, dtype: torch.dtype) -> float:
    """Multiplications and additions in a millisecond."""
    side = 8192 if device.type == "cuda" else 64
    x, weight = torch.randn((2, side, side), dtype=dtype, device=device)
    return 2 * side**3 / _best_ms(lambda: F.linear(x, weight))


class Products(NamedTuple):
    """Multiplications and additions."""

    linear: float
    other: float = 0  # in attention and convolutions

    def least_ms(self, device: torch.device, dtype: torch.dtype, precision: str = "strict") -> float:
        """Under fast, linear layers may use the next narrower type."""
        rate = linear_rate = gemm_rate(device, dtype)
        if precision == "fast":
            linear_rate = gemm_rate(device, torch.bfloat16) if dtype.itemsize == 4 else INT8_SPEEDUP * rate
        return self.linear / linear_rate + self.other / rate


def counted(run: Callable[[], T]) -> tuple[T, Products]:
    """The result, and the products that torch's own ops did for it."""
    with FlopCounterMode(display=False) as counter:
        result = run()
    counts = counter.get_flop_counts().get("Global", {})
    linear = sum(counts.get(op, 0) for op in (torch.ops.aten.mm, torch.ops.aten.addmm))
    return result, Products(linear, sum(counts.values()) - linear)


def traffic_ms(device: torch.device, values: Iterable[Any]) -> float:
    """One read or write of each tensor among these."""
    return sum(value.nbytes for value in values if isinstance(value, Tensor)) / copy_rate(device)
