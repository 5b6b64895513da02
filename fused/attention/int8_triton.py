"""Attention with int8 scores, and fp8 or fp16 weights and values.

Each tile's weights are taken against that tile's own largest score, so that fp8's short range drops nothing from a long
sequence. The running sums are float32, and are kept in the units of the latest tile.
"""

import functools
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ..runtime.bytes_triton import PTX
from ..runtime.launch_triton import Launch, await_inputs, tiles_of
from .arguments import Attention, Plan, in_rounds, padded
from .quantize_triton import as_operand, head_of, operand_order, quantize, strides

NEGLIGIBLE = tl.constexpr(40)  # a tile further below the best than this power of two counts as only so far


@triton.jit
def _fp8_weights(scores: tl.tensor, best: tl.tensor, scale: tl.tensor, TOP: tl.constexpr) -> tl.tensor:
    """The byte of an fp8 number is nearly 8 times its logarithm, so it is a linear function of the score.

    That takes no exponential, and no conversion either: up to 2 ** 24, a float32's bits count its smallest steps. The
    error is 3.1% a weight, where rounding an exact one to fp8 has 2.6%.
    """
    slope = (tl.minimum(8 * scale, 2.0) * 8388608.0 + 0.5).to(tl.int32)
    start = tl.full(slope.shape, TOP, tl.int32).to(tl.float32, bitcast=True) - slope.to(tl.float32, bitcast=True)
    x = (scores + (8388608 - best)[:, None]).to(tl.float32, bitcast=True)
    if PTX:
        codes = tl.fma(x, (slope.to(tl.float32) / 8388608.0)[:, None], start[:, None]).to(tl.int32, bitcast=True)
        codes = tl.inline_asm_elementwise(
            "{ .reg .b32 t; cvt.pack.sat.u8.s32.b32 t, $4, $3, 0; cvt.pack.sat.u8.s32.b32 $0, $2, $1, t; }",
            "=r,r,r,r,r",
            [codes],
            tl.int8,
            True,
            4,
        )
    else:
        below = (best[:, None] - scores).to(tl.float32) * (slope.to(tl.float32) / 8388608.0)[:, None]
        codes = tl.maximum(TOP + 0.5 - below, 0).to(tl.int8)
    return codes.to(tl.float8e4nv, bitcast=True)


@triton.jit
def _ones(wanted: tl.tensor) -> tl.tensor:
    """fp8 [keys, 16], with which the tensor cores sum the weights just as they were rounded."""
    return tl.where(wanted[None, :], tl.full((16, 1), 0x38, tl.int8), 0).to(tl.float8e4nv, bitcast=True).T


@triton.jit
def _tile(codes: tl.tensor, tile: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr, TMA: tl.constexpr) -> tl.tensor:
    if TMA:
        values = codes.load([tile * ROWS, 0])
    else:
        within = tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        values = tl.load(codes + tl.cast(tile, tl.int64) * (ROWS * COLUMNS) + within)
    return values


@triton.jit
def _add_tile(
    total: tl.tensor,
    mass: tl.tensor,
    unit: tl.tensor,
    peak: tl.tensor,
    q: tl.tensor,
    scale: tl.tensor,
    v_change: tl.tensor,
    k_codes: tl.tensor,
    v_codes: tl.tensor,
    tile: tl.tensor,
    real: tl.tensor,
    KEYS: tl.constexpr,
    FP8: tl.constexpr,
    HALF_SUMS: tl.constexpr,
    TMA: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """`real` marks the keys before the end: as `_ones` for fp8, and otherwise as a mask or None."""
    WIDE: tl.constexpr = q.shape[1]
    scores = tl.dot(q, _tile(k_codes, tile, KEYS, WIDE, TMA).T, out_dtype=tl.int32)
    best = tl.max(scores, 1)
    top = best.to(tl.float32) * scale
    peak = tl.maximum(peak, top)
    before, unit = unit, tl.maximum(top, peak - NEGLIGIBLE)
    change = tl.exp2(before - unit)
    if FP8:
        p = as_operand(_fp8_weights(scores, best, scale, 102 if HALF_SUMS else 126))
        v = _tile(v_codes, tile, WIDE, KEYS, TMA).T
        mass = tl.fma(mass, change[:, None], tl.dot(p, real))
    else:
        p = tl.exp2(tl.fma(scores.to(tl.float32), scale[:, None], -top[:, None]))
        mass = mass * change + tl.sum(p if real is None else tl.where(real[None, :], p, 0.0), 1)
        p, v = p.to(tl.float16), _tile(v_codes, tile, KEYS, WIDE, TMA)
    # Each tile is summed apart: neither fp16 nor Hopper's fp8 sums keep enough bits to go on from one to the next.
    part = tl.dot(p, v, out_dtype=tl.float16 if HALF_SUMS else tl.float32).to(tl.float32)
    return tl.fma(total, (change * v_change)[:, None], part), mass, unit, peak


@triton.jit(do_not_specialize=["queries", "keys", "heads", "group", "out_batch", "out_step"])
def attention_int8_kernel(
    out: tl.tensor,
    k_codes: tl.tensor,
    v_codes: tl.tensor,
    scales: tl.tensor,
    v_ranges: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    out_batch: tl.tensor,
    out_step: tl.tensor,
    D: tl.constexpr,
    WIDE: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    FP8: tl.constexpr,
    HALF_SUMS: tl.constexpr,
    TMA: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """`out` holds the quantised queries, and gets their results."""
    pair, token, d = tl.program_id(1), tl.program_id(0) * QUERIES + tl.arange(0, QUERIES), tl.arange(0, WIDE)
    out = head_of(out, pair, heads, out_batch, D // 8) + token.to(tl.int64) * out_step * 8
    tiles, wanted = tl.cdiv(keys, KEYS), token < queries
    await_inputs(CHAINED, EARLY=False)
    q = tl.load(out.to(tl.pointer_type(tl.int8))[:, None] + d[None, :], mask=wanted[:, None], other=0)
    q_scale = tl.load((out + WIDE // 2).to(tl.pointer_type(tl.float32)), mask=wanted, other=0)

    total, unit = tl.zeros((QUERIES, WIDE), tl.float32), tl.full((QUERIES,), float("-inf"), tl.float32)
    mass, peak, first = tl.zeros((QUERIES, 16) if FP8 else (QUERIES,), tl.float32), unit, pair // group * tiles
    n = operand_order(tl.arange(0, KEYS)) if FP8 else tl.arange(0, KEYS)
    every = _ones(n < keys) if FP8 else None
    k_scale, v_scale, v_change = tl.load(scales + 2 * first), tl.load(scales + 2 * first + 1), 1.0
    for tile in range(first, first + tiles - 1):
        scale, k_scale, following = q_scale * k_scale, tl.load(scales + 2 * tile + 2), tl.load(scales + 2 * tile + 3)
        total, mass, unit, peak = _add_tile(
            total, mass, unit, peak, q, scale, v_change, k_codes, v_codes, tile, every, KEYS, FP8, HALF_SUMS, TMA
        )
        v_change, v_scale = v_scale / following, following
    real = n < keys - (tiles - 1) * KEYS
    total, mass, unit, peak = _add_tile(
        total, mass, unit, peak, q, q_scale * k_scale, v_change, k_codes, v_codes, first + tiles - 1,
        _ones(real) if FP8 else real, KEYS, FP8, HALF_SUMS, TMA,
    )  # fmt: skip

    if FP8:
        mass = tl.max(mass, 1)
    v_ranges += pair // group * 2 * WIDE + d[None, :]
    result = total * (v_scale / mass)[:, None] * tl.load(v_ranges) + tl.load(v_ranges + WIDE)
    tl.store(out[:, None] + d[None, :], result, mask=wanted[:, None] & (d < D)[None, :])


@functools.cache
def _launch(plan: Plan, d: int) -> Launch:
    # A program waits for each product in turn, so Hopper is only kept busy by three or four of them side by side.
    stages, registers = ((2, 168) if d > 64 else (3, 128)) if plan.tma else (2, None)
    return Launch(
        attention_int8_kernel, D=d, WIDE=padded(d), QUERIES=plan.queries, KEYS=plan.keys, FP8=plan.fp8,
        HALF_SUMS=plan.half_sums, TMA=plan.tma, num_warps=plan.queries // 16, num_stages=stages, maxnreg=registers,
    )  # fmt: skip


def _attend(plan: Plan, out: Tensor, call: Attention) -> None:
    (batch, queries, heads, d), (_, keys, k_heads, _) = out.shape, call.k.shape
    operands: list[Any] = list(quantize(plan, out, call))
    if plan.tma:
        k, v = operands[:2]
        operands[:2] = tiles_of(k, plan.keys, k.shape[1]), tiles_of(v, padded(d), v.shape[1])
    grid = -(-queries // plan.queries), batch * heads
    _launch(plan, d)(grid, out, *operands, queries, keys, heads, heads // k_heads, *strides(out)[:2])


def attention(plan: Plan, call: Attention) -> Tensor:
    return in_rounds(functools.partial(_attend, plan), call, 2)
