"""feed.py in one pass, into values or straight into the int8 digits that a one-token kernel multiplies.

A program takes one tile of one row. Nothing is contracted into an FMA, and values are rounded to their dtype before
they are quantised, so one launch gives the same digits as feeding first and quantising afterwards.
"""

import functools

import triton
import triton.language as tl
from torch import Tensor

from ..linear.gemv_triton import store_digits
from ..runtime.launch_triton import Launch, await_inputs, release_next
from .feed import Feed
from .ternary_triton import store_block_digits

LEAST_TILE = 512


@triton.jit
def _hadamard(values: tl.tensor, LEVELS: tl.constexpr) -> tl.tensor:
    COUNT: tl.constexpr = values.shape[0]
    k = tl.arange(0, COUNT)
    for level in tl.static_range(LEVELS):
        if level < 7:
            # As integers, a pair's sum less one value is exactly the other. That takes a shuffle at most.
            bits = tl.reshape(values, (COUNT >> level + 1, 2, 1 << level)).to(tl.int32, bitcast=True)
            other = tl.reshape(tl.sum(bits, 1, keep_dims=True) - bits, (COUNT,)).to(tl.float32, bitcast=True)
        else:  # in another warp, where a sum would go through shared memory twice
            other = tl.gather(values, k ^ 1 << level, 0)
        values = other + tl.where(k >> level & 1 == 1, -values, values)
    return values


@triton.jit
def _normalised(values: tl.tensor, x: tl.tensor, eps: tl.tensor, K: tl.constexpr, RUN: tl.constexpr) -> tl.tensor:
    TILE: tl.constexpr = values.shape[0]
    if RUN == K:
        squares = tl.zeros((TILE,), tl.float32)
        for start in tl.static_range(0, K, TILE):
            k = start + tl.arange(0, TILE)
            part = tl.load(x + k, mask=k < K, other=0).to(tl.float32)
            squares += part * part
        values *= tl.rsqrt(tl.sum(squares) / K + eps)
    else:
        heads = tl.reshape(values, (TILE // RUN, RUN))
        values = tl.reshape(heads * tl.rsqrt(tl.sum(heads * heads, 1, keep_dims=True) / RUN + eps), (TILE,))
    return values


@triton.jit
def feed_kernel(
    out: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    gate: tl.tensor,
    signs: tl.tensor,
    stride_x: tl.tensor,
    stride_gate: tl.tensor,
    K: tl.constexpr,
    RUN: tl.constexpr,
    LEVELS: tl.constexpr,
    SCALE: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    REPEATS: tl.constexpr,
    HEAD: tl.constexpr,
    INVERSE: tl.constexpr,
    GELU: tl.constexpr,
    ADD: tl.constexpr,
    DIGITS: tl.constexpr,
    BLOCK_ORDER: tl.constexpr,
    TILE: tl.constexpr,
    RELEASE: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """With DIGITS there is one row, and `out` is bytes: for ternary_triton.py given a BLOCK_ORDER, else for gemv."""
    row, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE
    k = first + tl.arange(0, TILE)
    at = (k // HEAD % REPEATS * KEY_HEADS + k // HEAD // REPEATS) * HEAD + k % HEAD if REPEATS else k
    # Not ahead of Triton's products, with which a Bonsai 27B layer then takes 93 us on an H100 in place of 74.
    release_next(CHAINED and RELEASE)
    # No chained kernel writes these two, so they need not wait.
    if weight is not None:
        scales = tl.load(weight + at % RUN)
    if signs is not None:
        flips = tl.load(signs + k, mask=k < K, other=0)
    await_inputs(CHAINED)

    # Every load comes before the first barrier, so that their latencies overlap.
    x += row * stride_x
    values = tl.load(x + at, mask=k < K, other=0).to(tl.float32)
    if gate is not None:
        gates = tl.load(gate + row * stride_gate + at, mask=k < K, other=0).to(tl.float32)
    if ADD:
        before = tl.load(out + row * K + k, mask=k < K).to(tl.float32)
    if weight is not None:
        values = _normalised(values, x, eps, K, RUN) * scales
    if gate is not None:
        values *= gates * tl.sigmoid(gates * (1.5957691216 + 0.0713548163 * gates * gates) if GELU else gates)
    if signs is not None:
        values = _hadamard(values * SCALE, LEVELS) * flips if INVERSE else _hadamard(values * flips * SCALE, LEVELS)

    if DIGITS:
        values = values.to(x.dtype.element_ty).to(tl.float32)
        if BLOCK_ORDER:
            store_block_digits(out, tl.reshape(values, (TILE // 128, 128)), first // 128, K, DIGITS, BLOCK_ORDER)
        else:
            store_digits(out, tl.reshape(values, (TILE // 32, 32)), first // 32, K // 32)
    else:
        tl.store(out + row * K + k, values + before if ADD else values, mask=k < K)


@functools.cache
def _feed(
    k: int,
    run: int,
    block: int,
    grouped: tuple[int, int, int],
    inverse: bool,
    gelu: bool,
    add: bool,
    digits: int,
    block_order: int,
    release: bool,
) -> tuple[Launch, int]:
    tile = max(block, LEAST_TILE, 0 if run == k else run)
    return Launch(
        feed_kernel, K=k, RUN=run, LEVELS=block.bit_length() - 1, SCALE=block**-0.5,
        KEY_HEADS=grouped[0], REPEATS=grouped[1], HEAD=grouped[2], INVERSE=inverse, GELU=gelu, ADD=add,
        DIGITS=digits, BLOCK_ORDER=block_order, TILE=tile, RELEASE=release,
        num_warps=min(tile // 128, 16), enable_fp_fusion=False,
    ), -(-k // tile)  # fmt: skip


def feed_into(target: Tensor, call: Feed, digits: int = 0, block_order: int = 0, release: bool = False) -> None:
    _, x, weight, eps, gate, signs, block, grouped, inverse, gelu, add = call
    m, k = x.shape
    run = k if weight is None else len(weight)
    block = 1 if signs is None else block
    launch, tiles = _feed(k, run, block, grouped, inverse, gelu, add, digits, block_order, release)
    launch((m, tiles), target, x, weight, eps, gate, signs, x.stride(0), 0 if gate is None else gate.stride(0))


def feed_(call: Feed) -> None:
    feed_into(call.out, call)
