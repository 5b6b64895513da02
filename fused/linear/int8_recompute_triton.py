"""Finds the rows that the int8 GEMM made too noisy, and computes them again in 16 bits.

int8's noise grows with the size of x's row, not of y's, so it swamps a row of y whose terms nearly cancel. Which rows
do depends on the layer and the input, so checking one layer in advance cannot find them. Instead every call applies
the rule in int8.py. The lists stay on the GPU: nothing waits for the CPU, and the same input gives the same rows.
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..quant.decode_triton import reading, table_for
from ..runtime.bytes_triton import one_per_thread, unit_weights
from ..runtime.card import multiprocessors
from ..runtime.launch_triton import Launch, await_inputs
from . import int8_reference
from .gemm_triton import add_product

SEGMENT = tl.constexpr(256)  # rows that share a list: a count, then room for all their numbers


@triton.jit
def with_extras(
    y: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    N: tl.tensor,
    bias: tl.tensor,
    low: tl.tensor,
    up: tl.tensor,
    rank: tl.tensor,
) -> tl.tensor:
    """Add the bias and low @ up^T to rows m, which all exist, and to those columns n that do."""
    if bias is not None:
        y += tl.load(bias + n, mask=n < N, other=0).to(tl.float32)[None, :]
    if low is not None:
        for start in tl.range(0, rank, 64, num_stages=2):
            r = start + tl.arange(0, 64)
            a = tl.load(low + m[:, None] * rank + r[None, :], mask=(r < rank)[None, :], other=0)
            b = tl.load(up + n[None, :] * rank + r[:, None], mask=(r < rank)[:, None] & (n < N)[None, :], other=0)
            y = tl.dot(a, b, y)
    return y


@triton.jit(do_not_specialize=["M", "n_tiles"])
def judge_kernel(
    lists: tl.tensor,
    squares: tl.tensor,
    sizes: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    n_tiles: tl.tensor,
    LIMIT: tl.constexpr,
    DEVIATIONS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    await_inputs(CHAINED)
    variances, fourths, w_squares = 0.0, 0.0, 0.0
    for start in range(0, N, 8192):
        at = 2 * start + tl.arange(0, 16384)
        steps, squared = tl.split(tl.reshape(tl.load(sizes + at, mask=at < 2 * N, other=0), (8192, 2)))
        variances += tl.sum(steps * steps)
        fourths += tl.sum(steps * steps * steps * steps)
        w_squares += tl.sum(squared)
    allowance = tl.sqrt(2 * fourths) / variances * DEVIATIONS + 1

    m = tl.program_id(0) * SEGMENT + tl.arange(0, SEGMENT)
    signal = tl.zeros((SEGMENT,), tl.float32)
    for start in range(0, n_tiles, 64):
        tile = start + tl.arange(0, 64)[:, None]
        signal += tl.sum(tl.load(squares + tile * M + m[None, :], mask=(m < M)[None, :] & (tile < n_tiles), other=0), 0)
    x_step, x_squares = tl.load(sizes + 2 * (N + m), mask=m < M), tl.load(sizes + 2 * (N + m) + 1, mask=m < M)
    noise = (x_step * x_step * w_squares + x_squares * variances) * (allowance / 12)
    # Written so that a row with NaN or infinity is listed too.
    noisy = ((m < M) & ~((noise <= signal * (LIMIT * LIMIT)) & (signal < float("inf")))).to(tl.int32)
    lists += tl.program_id(0) * (SEGMENT + 1)
    tl.store(lists, tl.sum(noisy))
    tl.store(lists + tl.cumsum(noisy, 0), m, mask=noisy != 0)


@triton.jit
def _redo_tiles(
    out: tl.tensor,
    lists: tl.tensor,
    counts: tl.tensor,
    x: tl.tensor,
    bias: tl.tensor,
    low: tl.tensor,
    up: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    rank: tl.tensor,
    stride_out: tl.tensor,
    raw: tl.tensor,
    table: tl.tensor,
    DECODE: tl.constexpr,
    PLAIN: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    ends, listed, n_tiles = tl.cumsum(counts, 0), tl.sum(counts), tl.cdiv(N, BLOCK_N)
    t, k = one_per_thread(raw, BLOCK_N * BLOCK_K // 16), tl.arange(0, BLOCK_K)[:, None]
    for tile in range(tl.program_id(0), tl.cdiv(listed, BLOCK_M) * n_tiles, tl.num_programs(0)):
        slot, first_n = tile // n_tiles * BLOCK_M + tl.arange(0, BLOCK_M), tile % n_tiles * BLOCK_N
        entry = tl.minimum(slot, listed - 1)
        # Each list that ends before an entry moves it on by the room left in that list.
        skipped = tl.sum(tl.where(ends[None, :] <= entry[:, None], -counts[None, :] + (SEGMENT + 1), 0), 1)
        m, n = tl.load(lists + 1 + entry + skipped).to(tl.int64), first_n + tl.arange(0, BLOCK_N)
        first = tl.minimum(first_n + t // (BLOCK_K // 16), N - 1) * (K // BLOCK)
        acc = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
        for start in range(0, K, BLOCK_K):
            j = tl.minimum(start // 16 + t % (BLOCK_K // 16), K // 16 - 1)
            weights = unit_weights(raw, first, j, table, DECODE, PLAIN, False)
            rows = tl.load(x + m[None, :] * K + start + k, mask=start + k < K, other=0)
            acc = add_product(acc, tl.reshape(weights.to(rows.dtype), (BLOCK_N, BLOCK_K)), rows)
        y = with_extras(tl.trans(acc), m, n, N, bias, low, up, rank)
        tl.store(out + m[:, None] * stride_out + n[None, :], y, mask=(slot < listed)[:, None] & (n < N)[None, :])


@triton.jit(do_not_specialize=["segments"])
def redo_kernel(
    out: tl.tensor,
    lists: tl.tensor,
    x: tl.tensor,
    bias: tl.tensor,
    low: tl.tensor,
    up: tl.tensor,
    segments: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    rank: tl.tensor,
    stride_out: tl.tensor,
    raw: tl.tensor,
    table: tl.tensor,
    DECODE: tl.constexpr,
    PLAIN: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """A fused GEMM on the listed rows. For a few of them it takes narrow, deep tiles, so that they fill the GPU."""
    raw += await_inputs(CHAINED)
    for start in range(0, segments, 32):
        these, segment = lists + start * (SEGMENT.value + 1), tl.arange(0, 32)
        counts = tl.load(these + segment * (SEGMENT + 1), mask=start + segment < segments, other=0)
        if tl.cdiv(tl.sum(counts), 16) * tl.cdiv(N, 16) > 2 * tl.num_programs(0):
            _redo_tiles(
                out, these, counts, x, bias, low, up, N, K, rank, stride_out, raw, table, DECODE, PLAIN, BLOCK,
                128, 64, 128,
            )  # fmt: skip
        else:
            _redo_tiles(
                out, these, counts, x, bias, low, up, N, K, rank, stride_out, raw, table, DECODE, PLAIN, BLOCK,
                16, 16, 1024,
            )  # fmt: skip


_judge = Launch(judge_kernel, LIMIT=int8_reference.NOISE_LIMIT, DEVIATIONS=int8_reference.DEVIATIONS, num_warps=8)


@functools.cache
def _redo(type_name: str) -> Launch:
    return Launch(redo_kernel, **reading(type_name), num_warps=4, num_stages=2)


def redo_noisy_rows(
    out: Tensor,
    squares: Tensor,
    sizes: Tensor,
    x: Tensor,
    raw: Tensor,
    type_name: str,
    bias: Tensor | None,
    low: Tensor | None,
    up: Tensor | None,
) -> Tensor:
    """Returns the lists, as int32 [segments, 1 + SEGMENT]."""
    (m, k), n = x.shape, raw.shape[0]
    segments, rank = -(-m // SEGMENT.value), 0 if up is None else up.shape[1]
    lists = x.new_empty((segments, 1 + SEGMENT.value), dtype=torch.int32)
    _judge((segments, 1), lists, squares, sizes, m, n, squares.shape[0])
    _redo(type_name)(
        (2 * multiprocessors(x.device), 1), out, lists, x, bias, low, up, segments, n, k, rank, out.stride(0),
        raw, table_for(raw, type_name),
    )  # fmt: skip
    return lists
