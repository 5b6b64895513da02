"""How the fused GEMM's tiles reach the output: directly, or as float32 parts that a last kernel adds up.

A tile is [weight rows, tokens]. Parts keep the order of the tensor cores' registers, which saves a trip through shared
memory.
"""

import functools

import triton
import triton.language as tl

from ..runtime.launch_triton import Launch, await_inputs
from .reference import GemmPlan


@triton.jit
def corner(tile: tl.tensor, M: tl.tensor, TILE_M: tl.constexpr, BLOCK_N: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    m_tiles = tl.cdiv(M, TILE_M)
    return tile % m_tiles * TILE_M, tile // m_tiles * BLOCK_N


@triton.jit
def store(
    out: tl.tensor,
    y: tl.tensor,
    bias: tl.tensor,
    first_m: tl.tensor,
    first_n: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    stride_out: tl.tensor,
) -> None:
    n, m = first_n + tl.arange(0, y.shape[0])[:, None], first_m + tl.arange(0, y.shape[1])[None, :]
    if bias is not None:
        y += tl.load(bias + n, mask=n < N).to(tl.float32)
    tl.store(out + m * stride_out + n, y, mask=(m < M) & (n < N))


@triton.jit
def parts_in(scratch: tl.tensor, M: tl.tensor, K: tl.tensor) -> tl.tensor:
    """They follow the reordered x."""
    return (scratch + M * K).to(tl.pointer_type(tl.float32))


@triton.jit
def _first_token(at: tl.tensor, BLOCK_N: tl.constexpr) -> tl.tensor:
    """Four values in a row are two tokens of two weight rows."""
    return at // (8 * BLOCK_N) * 8 + at // 4 % 4 * 2


@triton.jit
def store_part(part: tl.tensor, y: tl.tensor, tokens: tl.tensor) -> None:
    at = tl.arange(0, y.numel)
    values = tl.permute(tl.reshape(y, (y.shape[0] // 16, 2, 8, y.shape[1] // 8, 4, 2)), (3, 0, 2, 4, 1, 5))
    tl.store(part + at, tl.reshape(values, (y.numel,)), mask=_first_token(at, y.shape[0]) < tokens)


@triton.jit(do_not_specialize=["M", "whole", "splits"])
def add_parts_kernel(
    out: tl.tensor,
    scratch: tl.tensor,
    bias: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    stride_out: tl.tensor,
    whole: tl.tensor,
    splits: tl.tensor,
    TILE_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Program (i, j) finishes the j-th 16 tokens of the i-th shared tile."""
    first_m, first_n = corner(whole + tl.program_id(0), M, TILE_M, BLOCK_N)
    at = tl.program_id(1) * (16 * BLOCK_N) + tl.arange(0, 16 * BLOCK_N)
    parts = parts_in(scratch, M, K) + tl.program_id(0) * splits * (TILE_M * BLOCK_N) + at
    present = first_m + _first_token(at, BLOCK_N) < M
    await_inputs(CHAINED)
    y = tl.zeros(at.shape, tl.float32)
    for start in range(0, splits, 8):
        for i in tl.static_range(8):  # eight loads in flight
            y += tl.load(parts + (start + i) * (TILE_M * BLOCK_N), mask=present & (start + i < splits), other=0)
    y = tl.permute(tl.reshape(y, (2, BLOCK_N // 16, 8, 4, 2, 2)), (1, 4, 2, 0, 3, 5))
    store(out, tl.reshape(y, (BLOCK_N, 16)), bias, first_m + tl.program_id(1) * 16, first_n, M, N, stride_out)


@functools.cache
def add_parts(plan: GemmPlan) -> Launch:
    return Launch(add_parts_kernel, TILE_M=plan.tokens, BLOCK_N=plan.block_n)
