"""RMSNorm + split-half RoPE in one read and one write of q and k. See rms_rope.py for the contract.

A program takes some heads of one token, so they share one row of the table. Each head is loaded as three
pieces (the two rotated halves and the rest), which keeps loads contiguous for any rotary width.
Arithmetic is float32, rounded once on the store.
"""

import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _transform(
    x: tl.tensor,
    present: tl.tensor,
    table: tl.tensor,
    eps: tl.tensor,
    D: tl.constexpr,
    PAIRS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    i = tl.arange(0, BLOCK)[None, :]
    paired, unpaired = present & (i < PAIRS), present & (i < D - 2 * PAIRS)
    first = tl.load(x + i, mask=paired, other=0).to(tl.float32)
    second = tl.load(x + PAIRS + i, mask=paired, other=0).to(tl.float32)
    rest = tl.load(x + 2 * PAIRS + i, mask=unpaired, other=0).to(tl.float32)
    scale = 1.0 / tl.sqrt(tl.sum(first * first + second * second + rest * rest, 1, keep_dims=True) / D + eps)

    pair = tl.arange(0, BLOCK)[None, :, None]
    entries = tl.load(table + 4 * pair + tl.arange(0, 4), mask=pair < PAIRS, other=0).to(tl.float32)
    of_first, of_second = tl.split(tl.reshape(entries, (1, BLOCK, 2, 2)))
    m00, m10 = tl.split(of_first)
    m01, m11 = tl.split(of_second)
    # Small tiles are replicated across warps; all must have read before any overwrites.
    tl.debug_barrier()
    tl.store(x + i, (m00 * first + m01 * second) * scale, mask=paired)
    tl.store(x + PAIRS + i, (m10 * first + m11 * second) * scale, mask=paired)
    tl.store(x + 2 * PAIRS + i, rest * scale, mask=unpaired)


@triton.jit(do_not_specialize=["S", "heads", "table_rows"])
def rms_rope_kernel(
    q: tl.tensor,
    k: tl.tensor,
    table: tl.tensor,
    eps: tl.tensor,
    S: tl.tensor,
    heads: tl.tensor,
    stride_b: tl.tensor,
    stride_s: tl.tensor,
    stride_h: tl.tensor,
    table_rows: tl.tensor,
    D: tl.constexpr,
    PAIRS: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    b, s = (tl.program_id(0) // S).to(tl.int64), (tl.program_id(0) % S).to(tl.int64)
    h = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
    at = b * stride_b + s * stride_s + h.to(tl.int64) * stride_h
    table += (tl.program_id(0) % table_rows).to(tl.int64) * (4 * PAIRS)
    _transform(q + at, h < heads, table, eps, D, PAIRS, BLOCK)
    _transform(k + at, h < heads, table, eps, D, PAIRS, BLOCK)


def rms_rope_(q: Tensor, k: Tensor, table: Tensor, eps: float) -> None:
    """q and k share their shape and strides, and the last of those is 1."""
    b, s, heads, d = q.shape
    pairs = table.shape[3]
    block = 1 << (max(pairs, d - 2 * pairs) - 1).bit_length()
    block_h = max(1, 1024 // block)
    rms_rope_kernel[(b * s, -(-heads // block_h))](
        q, k, table.contiguous(), eps, s, heads, *q.stride()[:3], len(table) * s, d, pairs, block_h, block
    )
