"""RMSNorm + RoPE in one read and one write of q and k. See rms_rope.py for the contract.

A program takes some heads of one token. If the norm spans all, it takes those in turn, and holds them until it has
their sum of squares. Split-half heads are loaded as three pieces (the two rotated halves and the rest), which keeps
loads contiguous for any rotary width. Arithmetic is float32, rounded once on the store.
"""

import functools

import triton
import triton.language as tl

from ..runtime.launch_triton import Launch, await_inputs
from .rms_rope import RmsRope

TILE = 4096  # the most elements in a tile of heads


@triton.jit
def _rotated(
    first: tl.tensor, second: tl.tensor, table: tl.tensor, present: tl.tensor, PAIRS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """`table` and `present` are [heads or 1, 1]. Columns from PAIRS on stay as they are."""
    entry = tl.arange(0, 4 * first.shape[1])[None, :]
    entries = tl.load(table + entry, mask=present & (entry < 4 * PAIRS), other=0).to(tl.float32)
    if first.shape[1] > PAIRS:
        entries = tl.where(entry < 4 * PAIRS, entries, (entry % 4 % 3 == 0).to(tl.float32))
    of_first, of_second = tl.split(tl.reshape(entries, (table.shape[0], first.shape[1], 2, 2)))
    m00, m10 = tl.split(of_first)
    m01, m11 = tl.split(of_second)
    return m00 * first + m01 * second, m10 * first + m11 * second


@triton.jit
def _piece(
    x: tl.tensor, scale: tl.tensor, i: tl.tensor, valid: tl.tensor, scale_at: tl.tensor, squares: tl.tensor
) -> tuple[tl.tensor, ...]:
    """Some columns times their learned scale, and `squares` plus each head's sum of their squares before that."""
    values = tl.load(x + i, mask=valid, other=0).to(tl.float32)
    squares += tl.sum(values * values, 1, keep_dims=True)
    if scale is not None:
        values *= tl.load(scale + scale_at + i, mask=valid, other=0).to(tl.float32)
    return values, squares


@triton.jit(do_not_specialize=["S", "heads", "table_tokens"])
def rms_rope_kernel(
    q: tl.tensor,
    k: tl.tensor,
    table: tl.tensor,
    q_scale: tl.tensor,
    k_scale: tl.tensor,
    eps: tl.tensor,
    S: tl.tensor,
    heads: tl.tensor,
    table_tokens: tl.tensor,
    stride_b: tl.tensor,
    stride_s: tl.tensor,
    stride_h: tl.tensor,
    D: tl.constexpr,
    PAIRS: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK: tl.constexpr,
    ACROSS: tl.constexpr,
    TURNS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    TABLE_PER_HEAD: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """TURNS is the number of tiles of heads that a program takes: all of them if the norm is ACROSS heads, or one."""
    # A token's programs are neighbours, so its row of the table is fetched from memory once.
    PARTS: tl.constexpr = 1 if k is None else 2
    h_tiles, tile = 1 if ACROSS else tl.cdiv(heads, BLOCK_H), tl.program_id(0) // PARTS
    token, h = tile // h_tiles, tile % h_tiles * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
    x, scale = q, q_scale
    if k is not None:  # noqa: SIM102 (the first is decided at compile time)
        if tl.program_id(0) % 2 == 1:
            x = k
            if k_scale is not None:
                scale = k_scale
    x += (token // S).to(tl.int64) * stride_b + (token % S).to(tl.int64) * stride_s + h.to(tl.int64) * stride_h
    i, row = tl.arange(0, BLOCK)[None, :], (token % table_tokens).to(tl.int64) + tl.zeros((1, 1), tl.int64)
    step = tl.cast(stride_h, tl.int64) * BLOCK_H
    await_inputs(CHAINED)

    held, squares = (), tl.zeros((BLOCK_H, 1), tl.float32)
    for turn in tl.static_range(TURNS):
        at, head = x + turn * step, h + turn * BLOCK_H
        present, scale_at = head < heads, head * D if ACROSS else 0
        if INTERLEAVED:
            whole, squares = _piece(at, scale, i, present & (i < D), scale_at, squares)
            first, second = tl.split(tl.reshape(whole, (BLOCK_H, BLOCK // 2, 2)))
        else:
            first, squares = _piece(at, scale, i, present & (i < PAIRS), scale_at, squares)
            second, squares = _piece(at, scale, PAIRS + i, present & (i < PAIRS), scale_at, squares)
        rest = second
        if not INTERLEAVED and D > 2 * PAIRS:
            rest, squares = _piece(at, scale, 2 * PAIRS + i, present & (i < D - 2 * PAIRS), scale_at, squares)
        if table is not None:
            if TABLE_PER_HEAD:
                first, second = _rotated(first, second, table + (row * heads + head) * (4 * PAIRS), present, PAIRS)
            else:
                first, second = _rotated(first, second, table + row * (4 * PAIRS), row >= 0, PAIRS)
        held += ((first, second, rest),)  # type: ignore[assignment]
    factor = tl.rsqrt((tl.sum(squares) / (heads * D) if ACROSS else squares / D) + eps)

    # Small tiles are replicated across warps; all must have read before any overwrites.
    tl.debug_barrier()
    for turn in tl.static_range(TURNS):
        at, present = x + turn * step, h + turn * BLOCK_H < heads
        first, second, rest = held[turn]
        if INTERLEAVED:
            tl.store(at + i, tl.reshape(tl.join(first, second), (BLOCK_H, BLOCK)) * factor, mask=present & (i < D))
        else:
            tl.store(at + i, first * factor, mask=present & (i < PAIRS))
            tl.store(at + PAIRS + i, second * factor, mask=present & (i < PAIRS))
            if D > 2 * PAIRS:
                tl.store(at + 2 * PAIRS + i, rest * factor, mask=present & (i < D - 2 * PAIRS))


@functools.cache
def _launch(heads: int, d: int, pairs: int, across: bool, interleaved: bool, per_head: bool) -> tuple[Launch, int]:
    """Also gives the number of programs for one token of q."""
    whole = triton.next_power_of_2(d)
    block = max(whole, 2) if interleaved else triton.next_power_of_2(max(pairs, d - 2 * pairs))
    # The largest power of two that divides the heads leaves no lane idle.
    block_h = min(max(heads & -heads, 8), max(1, TILE // whole))
    tiles, warps = -(-heads // block_h), max(block_h * whole // (256 if across else 1024), 1)
    launch = Launch(
        rms_rope_kernel, D=d, PAIRS=pairs, BLOCK_H=block_h, BLOCK=block, ACROSS=across,
        TURNS=tiles if across else 1, INTERLEAVED=interleaved, TABLE_PER_HEAD=per_head, num_warps=warps,
    )  # fmt: skip
    return launch, 1 if across else tiles


def rms_rope_(call: RmsRope) -> None:
    """q and k share their strides, of which the last is 1, and both have a scale or neither."""
    q, k, table = call[:3]
    b, s, heads, d = q.shape
    table_batch, _, table_heads, pairs = (1, s, 1, 0) if table is None else table.shape[:4]
    launch, programs = _launch(heads, d, pairs, call.across_heads, call.interleaved or not pairs, table_heads > 1)
    launch(
        (b * s * programs * (1 if k is None else 2), 1), q, k, None if table is None else table.contiguous(),
        call.q_scale, call.k_scale, call.eps, s, heads, table_batch * s, *q.stride()[:3],
    )  # fmt: skip
