"""Normalises and rotates a tile of q or k as it is loaded for quantising."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.launch_triton import Launch, await_inputs
from .norm_rope import NormRope

TOKENS = 8  # of a program


@triton.jit(do_not_specialize=["rows", "tokens", "split"])
def rope_factors_kernel(
    out: tl.tensor,
    table: tl.tensor,
    q_first: tl.tensor,
    k_first: tl.tensor,
    q_second: tl.tensor,
    k_second: tl.tensor,
    rows: tl.tensor,
    tokens: tl.tensor,
    split: tl.tensor,
    WIDE: tl.constexpr,
    TOKENS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    row, d = (
        tl.minimum(tl.program_id(0) * TOKENS + tl.arange(0, TOKENS), rows - 1)[:, None],
        tl.arange(0, WIDE)[None, :],
    )
    await_inputs(CHAINED)
    for partner in tl.static_range(2):
        source = d ^ partner
        entry = tl.load(table + row * (2 * WIDE) + 2 * d + source % 2).to(tl.float32)
        for part in tl.static_range(2):
            first, second = (
                tl.load((k_first if part else q_first) + source),
                tl.load((k_second if part else q_second) + source),
            )
            scale = tl.where(row % tokens < split, first, second).to(tl.float32)
            tl.store(out + ((part * rows + row) * 2 + partner) * WIDE + d, entry * scale)


@functools.cache
def _launch(wide: int) -> Launch:
    return Launch(rope_factors_kernel, WIDE=wide, TOKENS=TOKENS)


def factors(pending: NormRope) -> Tensor:
    """fp16 [2, B or 1, tokens, 2, D]: for q and for k, what multiplies each normalised value, and its partner."""
    (batch, tokens, _, pairs), first, second = pending.table.shape[:4], pending.streams[0], pending.streams[-1]
    out = pending.table.new_empty((2, batch, tokens, 2, 2 * pairs), dtype=torch.float16)
    grid = -(-batch * tokens // TOKENS), 1
    _launch(2 * pairs)(
        grid, out, pending.table.contiguous(), *first[1:], *second[1:], batch * tokens, tokens, first.length
    )
    return out


@triton.jit
def normed_and_rotated(x: tl.tensor, factors: tl.tensor, token: tl.tensor, eps: tl.tensor) -> tl.tensor:
    ROWS: tl.constexpr = x.shape[0]
    WIDE: tl.constexpr = x.shape[1]
    at, values = factors + token.to(tl.int32)[:, None] * (2 * WIDE) + tl.arange(0, WIDE)[None, :], x.to(tl.float32)
    even, odd = tl.split(tl.reshape(values, (ROWS, WIDE // 2, 2)))
    rotated = values * tl.load(at) + tl.reshape(tl.join(odd, even), (ROWS, WIDE)) * tl.load(at + WIDE)
    return (rotated * tl.rsqrt(tl.sum(values * values, 1) / WIDE + eps)[:, None]).to(x.dtype)
