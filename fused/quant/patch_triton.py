"""Decoding with a LoKr, LoHa or DoRA merged on the way, so that the weight is written once and never read back."""

import functools

import triton
import triton.language as tl

from ..runtime.bytes_triton import one_per_thread, unit_weights
from ..runtime.launch_triton import Launch, await_inputs
from .decode_triton import add_low_rank, reading, table_for
from .patch import Patch

TILE = {"BLOCK_N": 64, "BLOCK_K": 128, "BLOCK_R": 32, "num_warps": 4, "num_stages": 1}


@triton.jit(do_not_specialize=["N", "inner_rows", "outer_columns"])
def patch_kernel(
    out: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    strength: tl.tensor,
    alpha: tl.tensor,
    by_row: tl.tensor,
    by_column: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    rank: tl.tensor,
    second_left: tl.tensor,
    second_right: tl.tensor,
    second_rank: tl.tensor,
    outer: tl.tensor,
    inner: tl.tensor,
    outer_columns: tl.tensor,
    inner_rows: tl.tensor,
    inner_columns: tl.tensor,
    down: tl.tensor,
    up: tl.tensor,
    plain_rank: tl.tensor,
    raw: tl.tensor,
    table: tl.tensor,
    DECODE: tl.constexpr,
    PLAIN: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_R: tl.constexpr,
    WHOLE_RUNS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """K is a multiple of BLOCK_K."""
    first_n, first_k = tl.program_id(0) // (K // BLOCK_K) * BLOCK_N, tl.program_id(0) % (K // BLOCK_K) * BLOCK_K
    wanted, k = first_n + tl.arange(0, BLOCK_N), first_k + tl.arange(0, BLOCK_K)
    n = tl.minimum(wanted, N - 1)
    t = one_per_thread(raw, BLOCK_N * BLOCK_K // 16)
    raw += await_inputs(CHAINED)

    change = tl.zeros((BLOCK_N, BLOCK_K), tl.float32)
    if left is not None:
        change = add_low_rank(change, left, right, rank, n, k, K, BLOCK_R)
    if second_left is not None:
        change *= add_low_rank(tl.zeros_like(change), second_left, second_right, second_rank, n, k, K, BLOCK_R)
    rows = tl.minimum(first_n + t // (BLOCK_K // 16), N - 1)
    if outer is not None:
        # Where no run of 16 weights crosses a block's edge, it has one outer factor and a run of the inner ones.
        RUN: tl.constexpr = 16 if WHOLE_RUNS else 1
        starts = first_k + tl.arange(0, BLOCK_K // RUN) * RUN
        factor = tl.load(outer + (n // inner_rows)[:, None] * outer_columns + (starts // inner_columns)[None, :])
        at = (n % inner_rows)[:, None] * inner_columns + (starts % inner_columns)[None, :]
        runs = tl.load(inner + tl.multiple_of(at, (RUN, RUN))[:, :, None] + tl.arange(0, RUN))
        change = tl.reshape(factor.to(tl.float32)[:, :, None] * runs.to(tl.float32), (BLOCK_N, BLOCK_K))

    weights = unit_weights(raw, rows * (K // BLOCK), first_k // 16 + t % (BLOCK_K // 16), table, DECODE, PLAIN, True)
    acc = tl.reshape(weights, (BLOCK_N, BLOCK_K))
    gain = strength
    if by_row is not None:
        gain = strength * tl.load(by_row + n)[:, None]
        acc *= 1 - strength + gain
    if by_column is not None:
        gain = strength * tl.load(by_column + k)[None, :]
        acc *= 1 - strength + gain
    acc += change * (gain * alpha)
    if down is not None:
        acc = add_low_rank(acc, up, down, plain_rank, n, k, K, BLOCK_R)
    tl.store(out + wanted[:, None].to(tl.int64) * K + k[None, :], acc, mask=(wanted < N)[:, None])


@functools.cache
def _launch(type_name: str, whole_runs: bool) -> Launch:
    return Launch(patch_kernel, **reading(type_name), **TILE, WHOLE_RUNS=whole_runs)


def patch_(call: Patch) -> None:
    (n, k), ratio = call.out.shape, call.ratio
    rank, second_rank, plain_rank = (
        0 if each is None else len(each) for each in (call.right, call.second_right, call.down)
    )
    inner_rows, inner_columns = (0, 0) if call.inner is None else call.inner.shape
    by_row, by_column = (ratio, None) if ratio is not None and ratio.shape[1] == 1 else (None, ratio)
    _launch(call.type_name, inner_columns % 16 == 0)(
        (-(-n // TILE["BLOCK_N"]) * (k // TILE["BLOCK_K"]), 1),
        *(call.out, n, k, float(call.strength), float(call.alpha), by_row, by_column),
        *(call.left, call.right, rank, call.second_left, call.second_right, second_rank),
        *(call.outer, call.inner, 0 if call.outer is None else call.outer.shape[1], inner_rows, inner_columns),
        *(call.down, call.up, plain_rank, call.raw, table_for(call.raw, call.type_name)),
    )
