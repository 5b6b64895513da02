"""project.py in one launch, for a plain matrix of few rows, such as a router's. A whole program takes each row."""

import functools

import triton
import triton.language as tl

from ...gguf.types.blocks import BLOCK_TYPES
from ..runtime.launch_triton import Launch, await_inputs, release_next
from .project import Projection

WIDEST_TILE = 8192


@triton.jit
def rows_kernel(
    out: tl.tensor,
    x: tl.tensor,
    matrix: tl.tensor,
    bias: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    K: tl.constexpr,
    ADD: tl.constexpr,
    TILE: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    n = tl.program_id(0)
    matrix += n * K
    release_next(CHAINED)
    products, squares = tl.zeros((TILE,), tl.float32), tl.zeros((TILE,), tl.float32)
    for start in tl.static_range(0, K, TILE):
        k = start + tl.arange(0, TILE)
        row = tl.load(matrix + k, mask=k < K, other=0).to(tl.float32)
        if weight is not None:
            row *= tl.load(weight + k, mask=k < K, other=0)
        if start == 0:  # no chained kernel writes those two
            await_inputs(CHAINED)
        values = tl.load(x + k, mask=k < K, other=0).to(tl.float32)
        squares += values * values
        products += values * row
    y = tl.sum(products)
    if weight is not None:
        y *= tl.rsqrt(tl.sum(squares) / K + eps)
    if bias is not None:
        y += tl.load(bias + n)
    if ADD:
        y += tl.load(out + n).to(tl.float32)
    tl.store(out + n, y)


@functools.cache
def _rows(k: int, add: bool) -> Launch:
    tile = min(triton.next_power_of_2(k), WIDEST_TILE)
    return Launch(rows_kernel, K=k, ADD=add, TILE=tile, num_warps=8 if tile > 2048 else 4)


def project_(call: Projection) -> None:
    """Its feed is nothing, or a norm over the whole row."""
    dtype = BLOCK_TYPES[call.type_name].plain_dtype
    assert dtype is not None
    launch = _rows(call.x.shape[1], call.add)
    launch((len(call.raw), 1), call.out, call.x, call.raw.view(dtype), call.bias, call.weight, call.eps)
