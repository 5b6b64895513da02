"""Turns q, k and v into the operands of the 8-bit attention.

k and v are centred on their means over the tokens: the softmax does not see k's, and v's is added to the result. Any
centre would be right, so k's is the mean of a sample, which saves a pass over it.
q and k then get one Hadamard rotation, which keeps their products and spreads a few large channels over all.
"""

import functools
import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.bytes_triton import PTX
from ..runtime.launch_triton import Launch, await_inputs
from .arguments import Plan, padded

PARTS = 16  # of the tokens, each of which one program sums up
TINY = tl.constexpr(1e-30)


def strides(x: Tensor) -> tuple[int, int, int]:
    """In eights, so that Triton knows every row to be aligned, and compiles nothing anew for other strides."""
    batch, token, head, _ = x.stride()
    return batch // 8, token // 8, head // 8


@triton.jit
def head_of(x: tl.tensor, pair: tl.tensor, heads: tl.tensor, batch: tl.tensor, head: tl.tensor) -> tl.tensor:
    return x + ((pair // heads).to(tl.int64) * batch + (pair % heads).to(tl.int64) * head) * 8


@triton.jit
def _rows(x: tl.tensor, token: tl.tensor, step: tl.tensor, D: tl.constexpr, WIDE: tl.constexpr) -> tl.tensor:
    d = tl.arange(0, WIDE)[None, :]
    return tl.load(x + token.to(tl.int64)[:, None] * step * 8 + d, mask=d < D, other=0)


@triton.jit(do_not_specialize=["keys", "heads", "k_batch", "k_step", "k_head", "v_batch", "v_step", "v_head"])
def attention_statistics_kernel(
    statistics: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    keys: tl.tensor,
    heads: tl.tensor,
    k_batch: tl.tensor,
    k_step: tl.tensor,
    k_head: tl.tensor,
    v_batch: tl.tensor,
    v_step: tl.tensor,
    v_head: tl.tensor,
    D: tl.constexpr,
    WIDE: tl.constexpr,
    ROWS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Writes [B * heads, parts, 4, WIDE]: each part's share of k's mean and of v's, and v's least and most."""
    part, pair = tl.program_id(0), tl.program_id(1).to(tl.int64)
    k, v = head_of(k, pair, heads, k_batch, k_head), head_of(v, pair, heads, v_batch, v_head)
    await_inputs(CHAINED)
    samples, v_sum = tl.num_programs(0) * ROWS, tl.zeros((ROWS, WIDE), tl.float32)
    sampled = _rows(k, (part * ROWS + tl.arange(0, ROWS)).to(tl.int64) * keys // samples, k_step, D, WIDE)
    k_mean = tl.sum(sampled.to(tl.float32) * (1 / samples), 0)
    least, most = v_sum + float("inf"), v_sum - float("inf")
    for first in tl.range(part * ROWS, keys, samples, num_stages=4):
        token = first + tl.arange(0, ROWS)
        share = tl.where(token < keys, 1 / keys, 0.0)[:, None]
        values = _rows(v, tl.minimum(token, keys - 1), v_step, D, WIDE).to(tl.float32)
        v_sum, least, most = v_sum + share * values, tl.minimum(least, values), tl.maximum(most, values)
    at = statistics + (pair * tl.num_programs(0) + part) * 4 * WIDE + tl.arange(0, WIDE)
    tl.store(at, k_mean)
    tl.store(at + WIDE, tl.sum(v_sum, 0))
    tl.store(at + 2 * WIDE, tl.min(least, 0))
    tl.store(at + 3 * WIDE, tl.max(most, 0))


@triton.jit
def _rotated(x: tl.tensor) -> tl.tensor:
    """By a Hadamard matrix of ones and minus ones, up to 128 channels at a time.

    Its rows have irregular signs, without which channels that are all alike would be gathered into one.
    """
    SPAN: tl.constexpr = min(x.shape[1], 128)
    i = tl.arange(0, SPAN)
    both = i[:, None] & i[None, :]
    odd = (0x6996 >> ((both ^ both >> 4) & 15) ^ (i * i * i * 37 >> 6)[:, None]) & 1
    matrix = tl.where(odd == 1, -1.0, 1.0).to(x.dtype)
    return tl.reshape(tl.dot(tl.reshape(x, (x.numel // SPAN, SPAN)), matrix), x.shape)


@triton.jit
def _int8(x: tl.tensor) -> tl.tensor:
    """Rounds to nearest: the sum has no bits left for a fraction."""
    return (x + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)


@triton.jit
def operand_order(place: tl.tensor) -> tl.tensor:
    """The key that stands at each place of an fp8 tile of v: the order in which a thread holds its weights."""
    return place + (place & 12) // 2 + (place & 2) * 4 - (place & 14)


@triton.jit
def to_fp8(x: tl.tensor) -> tl.tensor:
    if PTX:
        rounded = x.to(tl.float8e4nv)
    else:  # the interpreter's own rounding loses a carry into the exponent
        bits = (tl.abs(x) * 2.0**-120).to(tl.int32, bitcast=True)
        byte = (bits + 0x7FFFF + (bits >> 20 & 1)) >> 20 | tl.where(x < 0, 128, 0)
        rounded = byte.to(tl.int8).to(tl.float8e4nv, bitcast=True)
    return rounded


@triton.jit(do_not_specialize=["queries", "heads", "out_batch", "out_step", "q_batch", "q_step", "q_head"])
def attention_queries_kernel(
    out: tl.tensor,
    q: tl.tensor,
    factor: tl.tensor,
    queries: tl.tensor,
    heads: tl.tensor,
    out_batch: tl.tensor,
    out_step: tl.tensor,
    q_batch: tl.tensor,
    q_step: tl.tensor,
    q_head: tl.tensor,
    D: tl.constexpr,
    WIDE: tl.constexpr,
    ROWS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """A query's codes, and then its scale, go where its result will. That has room for them, at 2 * D bytes."""
    pair, token = tl.program_id(1).to(tl.int64), tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    q = head_of(q, pair, heads, q_batch, q_head)
    out = head_of(out, pair, heads, out_batch, D // 8) + token.to(tl.int64) * out_step * 8
    await_inputs(CHAINED)
    x = _rotated(_rows(q, tl.minimum(token, queries - 1), q_step, D, WIDE)) * factor
    scale = tl.maximum(tl.max(tl.abs(x), 1), TINY) / 127
    codes = out.to(tl.pointer_type(tl.int8))[:, None] + tl.arange(0, WIDE)[None, :]
    tl.store(codes, _int8(x * (1 / scale)[:, None]), mask=(token < queries)[:, None])
    tl.store((out + WIDE // 2).to(tl.pointer_type(tl.float32)), scale, mask=token < queries)


@triton.jit(do_not_specialize=["keys", "heads", "k_batch", "k_step", "k_head", "v_batch", "v_step", "v_head"])
def attention_keys_kernel(
    k_codes: tl.tensor,
    k_scales: tl.tensor,
    v_codes: tl.tensor,
    v_ranges: tl.tensor,
    statistics: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    keys: tl.tensor,
    heads: tl.tensor,
    k_batch: tl.tensor,
    k_step: tl.tensor,
    k_head: tl.tensor,
    v_batch: tl.tensor,
    v_step: tl.tensor,
    v_head: tl.tensor,
    D: tl.constexpr,
    WIDE: tl.constexpr,
    ROWS: tl.constexpr,
    PARTS: tl.constexpr,
    LARGEST: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """A tile of k, or of v. Past the end, k repeats the last key, so that a tile's maximum is real, and v is zero."""
    pair, place, row, d = tl.program_id(1).to(tl.int64), tl.program_id(0) // 2, tl.arange(0, ROWS), tl.arange(0, WIDE)
    tile, token = pair * (tl.num_programs(0) // 2) + place, place * ROWS + row
    k, v = head_of(k, pair, heads, k_batch, k_head), head_of(v, pair, heads, v_batch, v_head)
    parts = statistics + (pair * PARTS + tl.arange(0, PARTS)[:, None]) * 4 * WIDE + d[None, :]
    FP8: tl.constexpr = v_codes.dtype.element_ty.is_fp8()
    await_inputs(CHAINED)
    if tl.program_id(0) % 2:
        x = _rows(k, tl.minimum(token, keys - 1), k_step, D, WIDE).to(tl.float32) - tl.sum(tl.load(parts), 0)[None, :]
        x = _rotated((x / 2).to(k.dtype.element_ty))  # a whole difference could overflow fp16
        scale = tl.maximum(tl.max(tl.abs(x)), TINY) / 127
        tl.store(k_codes + (tile * ROWS + row[:, None]) * WIDE + d[None, :], _int8(x * (1 / scale)))
        tl.store(k_scales + tile, 2 * scale)
    else:
        if FP8:
            token = operand_order(token)
        values = _rows(v, tl.minimum(token, keys - 1), v_step, D, WIDE)
        mean = tl.sum(tl.load(parts + WIDE), 0)
        least, most = tl.min(tl.load(parts + 2 * WIDE), 0), tl.max(tl.load(parts + 3 * WIDE), 0)
        scales = tl.maximum(tl.maximum(mean - least, most - mean), TINY) / LARGEST
        y = tl.where((token < keys)[:, None], (values.to(tl.float32) - mean[None, :]) * (1 / scales)[None, :], 0.0)
        at = v_codes + (tile * WIDE + d[None, :]) * ROWS + row[:, None]
        tl.store(at, to_fp8(y) if FP8 else y.to(tl.float16))
        if place == 0:
            tl.store(v_ranges + pair * 2 * WIDE + d, scales)
            tl.store(v_ranges + (pair * 2 + 1) * WIDE + d, mean)


class Operands(NamedTuple):
    k_codes: Tensor  # [B * heads, tiles, keys, wide]
    k_scales: Tensor  # [B * heads, tiles]
    v_codes: Tensor  # [B * heads, tiles, wide, keys]
    v_ranges: Tensor  # [B * heads, 2, wide]: scales and means


def _query_rows(d: int) -> int:
    return 128 if d <= 128 else 64


@functools.cache
def _launches(plan: Plan, d: int) -> tuple[Launch, Launch, Launch]:
    wide = padded(d)
    sizes = {"D": d, "WIDE": wide}
    return (
        Launch(attention_statistics_kernel, **sizes, ROWS=4096 // wide, num_warps=8),
        Launch(attention_queries_kernel, **sizes, ROWS=_query_rows(d), num_warps=8),
        Launch(
            attention_keys_kernel, **sizes, ROWS=plan.keys, PARTS=PARTS, LARGEST=plan.largest_value,
            num_warps=8, maxnreg=128,
        ),
    )  # fmt: skip


def quantize_queries(plan: Plan, out: Tensor, q: Tensor, scale: float) -> None:
    """The scales are such that a score is in units of log 2."""
    (batch, queries, heads, d), span = q.shape, min(padded(q.shape[3]), 128)
    grid = -(-queries // _query_rows(d)), batch * heads
    _launches(plan, d)[1](grid, out, q, scale / math.log(2) / span, queries, heads, *strides(out)[:2], *strides(q))


def quantize_keys(plan: Plan, k: Tensor, v: Tensor) -> Operands:
    (batch, keys, heads, d), wide = k.shape, padded(k.shape[3])
    pairs, tiles, launches = batch * heads, -(-keys // plan.keys), _launches(plan, d)
    statistics = k.new_empty((pairs, PARTS, 4, wide), dtype=torch.float32)
    operands = Operands(
        k.new_empty((pairs, tiles, plan.keys, wide), dtype=torch.int8),
        statistics.new_empty((pairs, tiles)),
        k.new_empty((pairs, tiles, wide, plan.keys), dtype=torch.float8_e4m3fn if plan.fp8 else torch.float16),
        statistics.new_empty((pairs, 2, wide)),
    )
    sizes = (keys, heads, *strides(k), *strides(v))
    launches[0]((PARTS, pairs), statistics, k, v, *sizes)
    launches[2]((2 * tiles, pairs), *operands, statistics, k, v, *sizes)
    return operands
