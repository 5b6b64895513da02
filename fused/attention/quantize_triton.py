"""Turns q, k and v into the operands of the 8-bit attention, in one launch that reads each of them once.

k and v are centred: the softmax does not see k's centre, and v's is added to the result. Any centre would be right, so
each is the mean of one tile's worth of tokens, evenly spread. q and k get one Hadamard rotation, which keeps their
products and spreads a few large channels over all. Scales come from the tile that they serve, so nothing is clipped.
"""

import functools
import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime import card
from ..runtime.bytes_triton import PTX
from ..runtime.launch_triton import Launch, await_inputs
from .arguments import Attention, Plan, padded

MOST_TILES = 16  # for one program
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


@triton.jit
def _sample(tokens: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    return tl.arange(0, ROWS).to(tl.int64) * tokens // ROWS


@triton.jit
def _parity(x: tl.tensor) -> tl.tensor:
    return 0x6996 >> ((x ^ x >> 4) & 15)


@triton.jit
def _hadamard(WIDE: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """Of ones and minus ones. Without its rows' irregular signs, channels that are all alike would end up in one."""
    i = tl.arange(0, WIDE)[None, None, :]
    high = _parity(i & 16 * tl.arange(0, WIDE // 16)[:, None, None]) ^ i * i * i * 37 >> 6
    low = _parity(i & tl.arange(0, 16)[None, :, None])
    ONE: tl.constexpr = 0x3C00 if dtype.is_fp16() else 0x3F80
    return tl.reshape((high << 15 ^ (low << 15 | ONE)).to(tl.int16).to(dtype, bitcast=True), (WIDE, WIDE)).T


@triton.jit
def _int8(x: tl.tensor, factor: tl.tensor) -> tl.tensor:
    """Rounds the product to nearest: the sum has no bits left for a fraction."""
    return (x * factor + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)


@triton.jit
def as_operand(x: tl.tensor) -> tl.tensor:
    """Reorders the keys so that each thread already holds the fp8 weights that it has to give to the tensor cores."""
    M: tl.constexpr = x.shape[0]
    N: tl.constexpr = x.shape[1]
    return tl.reshape(tl.permute(tl.reshape(x, (M, N // 16, 2, 4, 2)), (0, 1, 3, 2, 4)), (M, N))


@triton.jit
def operand_order(place: tl.tensor) -> tl.tensor:
    """The key that `as_operand` puts at each place."""
    return place + (place & 12) // 2 + (place & 2) * 4 - (place & 14)


@triton.jit
def _fp8(x: tl.tensor) -> tl.tensor:
    if PTX:
        rounded = x.to(tl.float8e4nv)
    else:  # the interpreter's own rounding loses a carry into the exponent
        bits = (tl.abs(x) * 2.0**-120).to(tl.int32, bitcast=True)
        byte = (bits + 0x7FFFF + (bits >> 20 & 1)) >> 20 | tl.where(x < 0, 128, 0)
        rounded = byte.to(tl.int8).to(tl.float8e4nv, bitcast=True)
    return rounded


@triton.jit
def _queries(
    out: tl.tensor,
    q: tl.tensor,
    factor: tl.tensor,
    queries: tl.tensor,
    group: tl.tensor,
    out_step: tl.tensor,
    q_step: tl.tensor,
    q_head: tl.tensor,
    D: tl.constexpr,
    WIDE: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """A query's codes, and then its scale, go where its result will. That has room for them, at 2 * D bytes."""
    matrix = _hadamard(WIDE, q.dtype.element_ty)
    for tile in range(tl.program_id(0) // 3, group * tl.cdiv(queries, ROWS), tl.num_programs(0) // 3):
        head, token = tl.cast(tile % group, tl.int64), tile // group * ROWS + tl.arange(0, ROWS)
        x = tl.dot(_rows(q + head * q_head * 8, tl.minimum(token, queries - 1), q_step, D, WIDE), matrix)
        scale, at = (
            tl.maximum(tl.max(tl.abs(x), 1), TINY) / 127,
            out + (head * (D // 8) + token.to(tl.int64) * out_step) * 8,
        )
        codes = at.to(tl.pointer_type(tl.int8))[:, None] + tl.arange(0, WIDE)[None, :]
        tl.store(codes, _int8(x, (tl.where(factor < 0, -1, 1) / scale)[:, None]), mask=(token < queries)[:, None])
        tl.store((at + WIDE // 2).to(tl.pointer_type(tl.float32)), scale * tl.abs(factor), mask=token < queries)


@triton.jit
def _keys(
    codes: tl.tensor,
    scales: tl.tensor,
    k: tl.tensor,
    keys: tl.tensor,
    step: tl.tensor,
    D: tl.constexpr,
    WIDE: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Past the end, the last key repeats, so that a tile's largest score is a real one."""
    matrix, row, d = _hadamard(WIDE, k.dtype.element_ty), tl.arange(0, ROWS), tl.arange(0, WIDE)
    centre = tl.sum(tl.dot(_rows(k, _sample(keys, ROWS), step, D, WIDE), matrix), 0) / ROWS
    for tile in range(tl.program_id(0) // 3, tl.cdiv(keys, ROWS), tl.num_programs(0) // 3):
        x = tl.dot(_rows(k, tl.minimum(tile * ROWS + row, keys - 1), step, D, WIDE), matrix) - centre[None, :]
        scale = tl.maximum(tl.max(tl.max(tl.abs(x), 1)), TINY) / 127
        tl.store(codes + tile * (ROWS * WIDE) + (row[:, None] * WIDE + d[None, :]), _int8(x, 1 / scale))
        tl.store(scales + 2 * tile, scale)


@triton.jit
def _by_channel(x: tl.tensor, identity: tl.tensor) -> tl.tensor:
    """The tensor cores transpose a tile into just the layout from which `as_operand` moves nothing."""
    return x.to(tl.float32).T if identity is None else tl.dot(identity, x.T)


@triton.jit
def _values(
    codes: tl.tensor,
    scales: tl.tensor,
    ranges: tl.tensor,
    v: tl.tensor,
    keys: tl.tensor,
    step: tl.tensor,
    D: tl.constexpr,
    WIDE: tl.constexpr,
    ROWS: tl.constexpr,
    LARGEST: tl.constexpr,
) -> None:
    """Each channel is taken against its range in the sample, and then each tile against its own. Zero past the end."""
    FP8: tl.constexpr = codes.dtype.element_ty.is_fp8()
    row, d = tl.arange(0, ROWS), tl.arange(0, WIDE)
    identity = tl.where(d[:, None] == d[None, :], 1.0, 0.0).to(v.dtype.element_ty) if FP8 else None
    sample = _by_channel(_rows(v, _sample(keys, ROWS), step, D, WIDE), identity)
    centre = tl.sum(sample, 1) / ROWS
    spread = tl.max(tl.abs(sample - centre[:, None]), 1)
    # A channel that is flat in the sample need not be so elsewhere, and must not then drown the others.
    spread = tl.maximum(spread, tl.maximum(tl.max(spread) / 64, 1e-12))
    if tl.program_id(0) < 3:
        tl.store(ranges + d, spread / LARGEST)
        tl.store(ranges + WIDE + d, centre)
    for tile in range(tl.program_id(0) // 3, tl.cdiv(keys, ROWS), tl.num_programs(0) // 3):
        token, at = tile * ROWS + row, codes + tile * (ROWS * WIDE)
        x = _by_channel(_rows(v, tl.minimum(token, keys - 1), step, D, WIDE), identity) - centre[:, None]
        scale = tl.maximum(tl.max(tl.max(tl.abs(x), 1) / spread), 1.0)
        x = tl.where((token < keys)[None, :], x * (LARGEST / scale / spread)[:, None], 0.0)
        if FP8:
            tl.store(at + (d[:, None] * ROWS + row[None, :]), as_operand(_fp8(x)))
        else:
            tl.store(at + (row[:, None] * WIDE + d[None, :]), x.T.to(tl.float16))
        tl.store(scales + 2 * tile + 1, scale)


@triton.jit(
    do_not_specialize=[
        *("queries", "keys", "heads", "group", "out_batch", "out_step"),
        *(f"{x}_{stride}" for x in "qkv" for stride in ("batch", "step", "head")),
    ]
)
def attention_operands_kernel(
    k_codes: tl.tensor,
    v_codes: tl.tensor,
    scales: tl.tensor,
    v_ranges: tl.tensor,
    out: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    factor: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    out_batch: tl.tensor,
    out_step: tl.tensor,
    q_batch: tl.tensor,
    q_step: tl.tensor,
    q_head: tl.tensor,
    k_batch: tl.tensor,
    k_step: tl.tensor,
    k_head: tl.tensor,
    v_batch: tl.tensor,
    v_step: tl.tensor,
    v_head: tl.tensor,
    D: tl.constexpr,
    WIDE: tl.constexpr,
    ROWS: tl.constexpr,
    LARGEST: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """A program takes some tiles of one of the `heads` of k or of v, or of the `group` of q that share that head."""
    pair, part = tl.program_id(1), tl.program_id(0) % 3
    first = pair.to(tl.int64) * tl.cdiv(keys, ROWS)
    await_inputs(CHAINED, EARLY=False)
    if part == 0:
        out = head_of(out, pair * group, heads * group, out_batch, D // 8)
        q = head_of(q, pair * group, heads * group, q_batch, q_head)
        _queries(out, q, factor, queries, group, out_step, q_step, q_head, D, WIDE, ROWS)
    elif part == 1:
        k = head_of(k, pair, heads, k_batch, k_head)
        _keys(k_codes + first * (ROWS * WIDE), scales + 2 * first, k, keys, k_step, D, WIDE, ROWS)
    else:
        v, ranges = head_of(v, pair, heads, v_batch, v_head), v_ranges + pair * 2 * WIDE
        _values(v_codes + first * (ROWS * WIDE), scales + 2 * first, ranges, v, keys, v_step, D, WIDE, ROWS, LARGEST)


class Operands(NamedTuple):
    k_codes: Tensor  # [B * heads * tiles * keys, wide]
    v_codes: Tensor  # like k_codes in fp16, and [B * heads * tiles * wide, keys] in fp8
    scales: Tensor  # [B * heads * tiles, 2]: k's and v's
    v_ranges: Tensor  # [B * heads, 2, wide]: each channel's scale, and its centre


@functools.cache
def _launch(plan: Plan, d: int) -> Launch:
    return Launch(
        attention_operands_kernel, D=d, WIDE=padded(d), ROWS=plan.keys, LARGEST=plan.largest_value, num_warps=8,
        num_stages=1, maxnreg=128 if plan.tma else None,
    )  # fmt: skip


def quantize(plan: Plan, out: Tensor, call: Attention) -> Operands:
    """The queries go into `out`, with scales such that a score is in units of log 2."""
    (q, k, v), (batch, keys, heads, d) = call[:3], call.k.shape
    queries, group, wide, pairs = q.shape[1], q.shape[2] // heads, padded(d), batch * heads
    tiles = -(-keys // plan.keys)
    k_codes = k.new_empty((pairs * tiles * plan.keys, wide), dtype=torch.int8)
    operands = Operands(
        k_codes,
        k.new_empty((pairs * tiles * wide, plan.keys), dtype=torch.float8_e4m3fn)
        if plan.fp8
        else torch.empty_like(k_codes, dtype=torch.float16),
        k.new_empty((pairs * tiles, 2), dtype=torch.float32),
        k.new_empty((pairs, 2, wide), dtype=torch.float32),
    )
    longest = max(tiles, group * -(-queries // plan.keys))
    programs = min(max(2 * card.multiprocessors(k.device) // (3 * pairs), -(-longest // MOST_TILES)), longest)
    _launch(plan, d)(
        (3 * programs, pairs), *operands, out, q, k, v, call.scale / math.log(2) / wide, queries, keys, heads, group,
        *strides(out)[:2], *strides(q), *strides(k), *strides(v),
    )  # fmt: skip
    return operands
