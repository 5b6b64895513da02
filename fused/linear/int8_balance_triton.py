"""int8_balance.py's `balanced` in one program, where torch would take forty launches for each layer of each run."""

import triton
import triton.language as tl
from torch import Tensor

from ..runtime.launch_triton import Launch, await_inputs
from . import int8_balance

BLOCK = tl.constexpr(4096)
IDLE, FLOOR = tl.constexpr(int8_balance.IDLE), tl.constexpr(int8_balance.FLOOR)
MOST_OCTAVES = tl.constexpr(int8_balance.MOST_OCTAVES)


@triton.jit
def _squares(variances: tl.tensor, means: tl.tensor, k: tl.tensor, K: tl.tensor) -> tl.tensor:
    squares = tl.load(variances + k, k < K, 0)
    if means is not None:
        mean = tl.load(means + k, k < K, 0)
        squares += mean * mean
    return squares


@triton.jit
def _typical(variances: tl.tensor, means: tl.tensor, K: tl.tensor) -> tl.tensor:
    total = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, K, BLOCK):
        total += _squares(variances, means, start + tl.arange(0, BLOCK), K)
    least, logs = tl.sum(total) / K * IDLE + 1e-30, tl.zeros((BLOCK,), tl.float32)
    for start in range(0, K, BLOCK):
        k = start + tl.arange(0, BLOCK)
        logs += tl.where(k < K, tl.log2(_squares(variances, means, k, K) + least), 0.0)
    return tl.exp2(tl.sum(logs) / K)


@triton.jit
def int8_balance_kernel(
    table: tl.tensor, variances: tl.tensor, means: tl.tensor, columns: tl.tensor, K: tl.tensor, CHAINED: tl.constexpr
) -> None:
    await_inputs(CHAINED)
    of_x, of_weight = _typical(variances, means, K), _typical(columns, None, K)
    squares = tl.zeros((BLOCK,), tl.float32)
    for writing in tl.static_range(2):
        length = tl.maximum(tl.sqrt(tl.sum(squares)), 1e-12)
        for start in range(0, K, BLOCK):
            k = start + tl.arange(0, BLOCK)
            ratios = (_squares(variances, means, k, K) / of_x + FLOOR) / (
                _squares(columns, None, k, K) / of_weight + FLOOR
            )
            octaves = tl.minimum(tl.maximum(tl.log2(ratios) / 4, -MOST_OCTAVES), MOST_OCTAVES)
            direction = tl.load(means + k, k < K, 0) * tl.exp2(-octaves)
            squares += direction * direction
            if writing:
                tl.store(table + k, tl.exp2(octaves), k < K)
                tl.store(table + K + k, tl.exp2(-octaves), k < K)
                tl.store(table + 2 * K + k, direction / length, k < K)


_launch = Launch(int8_balance_kernel, num_warps=16)


def balance_(table: Tensor, rows: Tensor, column_squares: Tensor) -> None:
    _launch((1, 1), table, *int8_balance.moments(rows), column_squares, table.shape[1])
