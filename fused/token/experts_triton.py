"""experts.py on gemv_triton.py's kernel, with a row of the input and of the result for each chosen expert."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..linear import gemv_triton
from ..linear.gemv_triton import gemv_kernel
from ..quant.decode_triton import table_for
from ..runtime.launch_triton import Launch, await_inputs
from .experts import Mixture, scratch_sizes
from .feed import Feed
from .feed_triton import feed_

ROWS, TILE = 2, 256


@triton.jit
def route_kernel(
    experts: tl.tensor,
    shares: tl.tensor,
    scores: tl.tensor,
    COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
    CHOSEN: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Whatever the scores are, every number that it stores is an expert's."""
    e, slot = tl.arange(0, WIDTH), tl.arange(0, 32)
    await_inputs(CHAINED)
    left = tl.load(scores + e, mask=e < COUNT, other=float("-inf"))
    taken, best = tl.zeros((32,), tl.int32), tl.full((32,), float("-inf"), tl.float32)
    for i in tl.static_range(CHOSEN):
        peak = tl.max(left)
        expert = tl.minimum(tl.min(tl.where(left == peak, e, WIDTH)), COUNT - 1)
        taken, best = tl.where(slot == i, expert, taken), tl.where(slot == i, peak, best)
        left = tl.where(e == expert, float("-inf"), left)
    weights = tl.exp(best - tl.max(best))
    tl.store(experts + slot, taken)
    tl.store(shares + slot, weights / tl.sum(weights))


@triton.jit(do_not_specialize=["M", "N"])
def expert_kernel(
    out: tl.tensor,
    x: tl.tensor,
    experts: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    raw: tl.tensor,
    stride_expert: tl.tensor,
    table: tl.tensor,
    DECODE: tl.constexpr,
    PLAIN: tl.constexpr,
    BLOCK: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    UNITS: tl.constexpr,
    ADD: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    ready = await_inputs(CHAINED)
    own = raw + tl.load(experts + ready + tl.program_id(1)).to(tl.int64) * stride_expert
    gemv_kernel(out, x + ready, None, M, N, K, N, own, table, DECODE, PLAIN, BLOCK, TOKENS, ROWS, UNITS, ADD, False)


@triton.jit
def mix_kernel(
    out: tl.tensor,
    results: tl.tensor,
    shares: tl.tensor,
    K: tl.constexpr,
    CHOSEN: tl.constexpr,
    TILE: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    k = tl.program_id(0) * TILE + tl.arange(0, TILE)
    await_inputs(CHAINED)
    total = tl.zeros((TILE,), tl.float32)
    for i in tl.static_range(CHOSEN):
        total += tl.load(shares + i) * tl.load(results + i * K + k, mask=k < K, other=0)
    tl.store(out + k, tl.load(out + k, mask=k < K, other=0) + total, mask=k < K)


@functools.cache
def _ends(count: int, chosen: int, width: int) -> tuple[Launch, Launch]:
    return (
        Launch(route_kernel, COUNT=count, WIDTH=triton.next_power_of_2(count), CHOSEN=chosen, num_warps=1),
        Launch(mix_kernel, K=width, CHOSEN=chosen, TILE=TILE, num_warps=2),
    )


def mix_(int8: bool, call: Mixture) -> None:
    count, chosen, width = call.scores.shape[1], call.chosen, call.x.shape[1]
    numbers, shares, *rows, room = call.scratch.split(scratch_sizes(chosen, width, len(call.gate) // count))
    experts, digits = numbers.view(torch.int32), room.view(torch.uint8)
    ends, gates, values, products = (part.view(chosen, -1) for part in rows)  # `ends` has inputs, and then results

    def multiply(x: Tensor, *layers: tuple[Tensor, tuple[Tensor, str]]) -> None:
        if int8:
            gemv_triton.quantise(digits, x)
        for out, (raw, type_name) in layers:
            launch, n = gemv_triton.launch_for(type_name, 1, ROWS, kernel=expert_kernel), out.shape[1]
            weights = raw, raw.numel() // count, table_for(raw, type_name)
            launch((-(-n // ROWS), chosen), out, digits if int8 else x, experts, chosen, n, x.shape[1], *weights)

    (route, mix), (gate, up, down) = _ends(count, chosen, width), call.matrices
    route((1, 1), experts, shares, call.scores)
    feed_(Feed(ends, call.x.expand(chosen, -1)))
    multiply(ends, (gates, gate), (values, up))
    feed_(Feed(products, values, gate=gates))
    multiply(products, (ends, down))
    mix((-(-width // TILE), 1), call.out, ends, shares)
