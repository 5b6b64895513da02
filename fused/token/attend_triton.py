"""attend.py's two ops. One token's attention reads only the keys present, split among programs and then combined.

The split depends on the position alone, so a larger cache gives the same bits.
"""

import functools

import triton
import triton.language as tl

from ..runtime.launch_triton import Launch, await_inputs, prefetch, release_next
from .attend import SPLITS, Append, Attend


@triton.jit
def _turned(
    x: tl.tensor,
    scale: tl.tensor,
    angles: tl.tensor,
    eps: tl.tensor,
    d: tl.tensor,
    D: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> tl.tensor:
    rotated = d < 2 * PAIRS
    if INTERLEAVED:
        pair, second, partner = d // 2, d % 2 == 1, d ^ 1
    else:
        pair, second, partner = d % PAIRS, d >= PAIRS, (d + PAIRS) % (2 * PAIRS)
    own = tl.load(x + d, mask=d < D, other=0).to(tl.float32)
    other = tl.load(x + partner, mask=rotated, other=0).to(tl.float32)
    cos, sin = tl.load(angles + 2 * pair, mask=rotated, other=1), tl.load(angles + 2 * pair + 1, mask=rotated, other=0)
    if scale is not None:
        size = tl.rsqrt(tl.sum(own * own) / D + eps)
        own *= size * tl.load(scale + d, mask=d < D, other=0)
        other *= size * tl.load(scale + partner, mask=rotated, other=0)
    return own * cos + tl.where(second, other, -other) * sin


@triton.jit(do_not_specialize=["capacity"])
def append_kernel(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    position: tl.tensor,
    table: tl.tensor,
    q_scale: tl.tensor,
    k_scale: tl.tensor,
    eps: tl.tensor,
    capacity: tl.tensor,
    stride_q: tl.tensor,
    stride_q_head: tl.tensor,
    stride_k: tl.tensor,
    stride_v: tl.tensor,
    HEADS: tl.constexpr,
    D: tl.constexpr,
    WIDTH: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """A program takes one token's query head, or its key and value head."""
    token, head, d = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, WIDTH)
    release_next(CHAINED)
    await_inputs(CHAINED)
    place = tl.load(position) + token
    within = place < capacity
    angles = table + tl.minimum(place, capacity - 1) * (2 * PAIRS)
    if head < HEADS:
        query = _turned(q + token * stride_q + head * stride_q_head, q_scale, angles, eps, d, D, PAIRS, INTERLEAVED)
        tl.store(queries + (token * HEADS + head) * D + d, query, mask=d < D)
    elif keys is not None:
        at = ((head - HEADS).to(tl.int64) * capacity + place) * D + d
        value = tl.load(v + token * stride_v + (head - HEADS) * D + d, mask=d < D)
        key = _turned(k + token * stride_k + (head - HEADS) * D, k_scale, angles, eps, d, D, PAIRS, INTERLEAVED)
        tl.store(keys + at, key, mask=within & (d < D))
        tl.store(values + at, value, mask=within & (d < D))


@triton.jit
def _share(
    position: tl.tensor,
    capacity: tl.tensor,
    WINDOW: tl.constexpr,
    SPLITS: tl.constexpr,
    TILE: tl.constexpr,
    EARLY: tl.constexpr = False,
) -> tuple[tl.tensor, ...]:
    """How many keys are out of sight, how many in sight, and how many each program takes.

    An EARLY reading, ahead of `await_inputs`, is neither cached nor taken for a later one.
    """
    present = tl.minimum(tl.load(position, volatile=EARLY) + 1, capacity)
    length = tl.minimum(present, WINDOW) if WINDOW else present
    return present - length, length, tl.cdiv(length, SPLITS * TILE) * TILE


@triton.jit(do_not_specialize=["capacity"])
def attend_kernel(
    partials: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    position: tl.tensor,
    capacity: tl.tensor,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    D: tl.constexpr,
    WIDTH: tl.constexpr,
    WINDOW: tl.constexpr,
    SPLITS: tl.constexpr,
    TILE: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Program (h, s) takes the query heads of KV head h over its share, and leaves their sums, peaks and totals."""
    kv_head, split = tl.program_id(0), tl.program_id(1)
    row, d = tl.arange(0, ROWS), tl.arange(0, WIDTH)[None, :]
    head, wanted = kv_head * GROUP + row, (row < GROUP)[:, None] & (d < D)
    if CHAINED:  # a position that is out of date only fetches the wrong keys
        BYTES: tl.constexpr = D * keys.dtype.element_ty.primitive_bitwidth // 8
        skipped, seen, each = _share(position, capacity, WINDOW, SPLITS, TILE, True)
        begin = kv_head.to(tl.int64) * capacity + skipped
        prefetch(keys, (begin + split * each) * BYTES, each * BYTES, (begin + seen) * BYTES, CHAINED)
        prefetch(values, (begin + split * each) * BYTES, each * BYTES, (begin + seen) * BYTES, CHAINED)
    await_inputs(CHAINED)
    q = tl.load(queries + head[:, None] * D + d, mask=wanted, other=0)
    past, length, share = _share(position, capacity, WINDOW, SPLITS, TILE)
    if split * share < length:
        first = (kv_head.to(tl.int64) * capacity + past) * D
        peak, total = tl.full((ROWS,), -1e30, tl.float32), tl.zeros((ROWS,), tl.float32)
        acc = tl.zeros((ROWS, WIDTH), tl.float32)
        for start in range(split * share, tl.minimum((split + 1) * share, length), TILE):
            place = start + tl.arange(0, TILE)
            at, present = place[:, None] * D + d, (place < length)[:, None] & (d < D)
            k, v = tl.load(keys + first + at, present, 0), tl.load(values + first + at, present, 0)
            scores = tl.dot(q, k.T, input_precision="ieee") * D**-0.5
            scores = tl.where((place < length)[None, :], scores, -1e30)
            higher = tl.maximum(peak, tl.max(scores, 1))
            weights, fade = tl.exp(scores - higher[:, None]).to(v.dtype), tl.exp(peak - higher)
            peak, total = higher, total * fade + tl.sum(weights.to(tl.float32), 1)
            acc = tl.dot(weights, v, acc * fade[:, None], input_precision="ieee")
        own = partials + (head * SPLITS + split) * (D + 2)
        tl.store(own[:, None] + d, acc, mask=wanted)
        tl.store(own + D, peak, mask=row < GROUP)
        tl.store(own + D + 1, total, mask=row < GROUP)


@triton.jit(do_not_specialize=["capacity"])
def combine_kernel(
    out: tl.tensor,
    partials: tl.tensor,
    position: tl.tensor,
    gate: tl.tensor,
    capacity: tl.tensor,
    stride_gate: tl.tensor,
    D: tl.constexpr,
    WINDOW: tl.constexpr,
    SPLITS: tl.constexpr,
    TILE: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    head, d, split = tl.program_id(0), tl.program_id(1) * 32 + tl.arange(0, 32), tl.arange(0, SPLITS)
    release_next(CHAINED)
    await_inputs(CHAINED)
    own = partials + (head * SPLITS + split) * (D + 2)
    # Loaded before it is known which are stale, which saves a trip to memory.
    sums, peaks, totals = tl.load(own[:, None] + d[None, :], (d < D)[None, :]), tl.load(own + D), tl.load(own + D + 1)
    _, length, share = _share(position, capacity, WINDOW, SPLITS, TILE)
    fresh = split * share < length
    weights = tl.exp(peaks - tl.max(tl.where(fresh, peaks, -1e30)))
    y = tl.sum(tl.where(fresh[:, None], sums * weights[:, None], 0.0), 0) / tl.sum(
        tl.where(fresh, totals * weights, 0.0)
    )
    if gate is not None:
        y *= tl.sigmoid(tl.load(gate + head * stride_gate + d, mask=d < D).to(tl.float32))
    tl.store(out + head * D + d, y, mask=d < D)


@functools.cache
def _append(heads: int, size: int, pairs: int, interleaved: bool) -> Launch:
    width = triton.next_power_of_2(size)
    return Launch(append_kernel, HEADS=heads, D=size, WIDTH=width, PAIRS=pairs, INTERLEAVED=interleaved, num_warps=1)


@functools.cache
def _attend(group: int, size: int, element_size: int, window: int) -> tuple[Launch, Launch]:
    rows, width = (max(16, triton.next_power_of_2(n)) for n in (group, size))
    shared = {"D": size, "WINDOW": window, "SPLITS": SPLITS, "TILE": 32 if element_size == 2 else 16}
    return (
        Launch(attend_kernel, GROUP=group, ROWS=rows, WIDTH=width, **shared, num_warps=4, num_stages=2),
        Launch(combine_kernel, **shared, num_warps=4),
    )


def append_(call: Append) -> None:
    (m, heads, size), capacity, kv_heads = call.q.shape, len(call.table), 0 if call.keys is None else len(call.keys)
    strides = *call.q.stride()[:2], *(0 if x is None else x.stride(0) for x in (call.k, call.v))
    _append(heads, size, call.table.shape[1], call.interleaved)((m, heads + kv_heads), *call[:-1], capacity, *strides)


def attend_(call: Attend) -> None:
    out, queries, keys, values, position, gate, partials, window = call
    heads, (kv_heads, capacity, size) = out.shape[1], keys.shape
    split, combine = _attend(heads // kv_heads, size, keys.element_size(), window)
    split((kv_heads, SPLITS), partials, queries, keys, values, position, capacity)
    combine((heads, -(-size // 32)), out, partials, position, gate, capacity, 0 if gate is None else gate.stride(1))
