"""The lossy large-M path: rotate and quantise both operands, a pure int8 GEMM, then redo the rows that it spoiled.

Scales, bias and LoRAs are applied in the GEMM's epilogue, so a LoRA is never quantised.
"""

import functools
from typing import Any

import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.card import multiprocessors
from ..runtime.launch_triton import Launch, Tiles, await_inputs
from .int8_quantize_triton import rotate
from .int8_recompute_triton import redo_noisy_rows, with_extras
from .reference import Int8Plan

BAND = tl.constexpr(16)  # tiles go down each column of this many, so that both operands stay in L2


@triton.jit(do_not_specialize=["M"])
def int8_gemm_kernel(
    out: tl.tensor,
    squares: tl.tensor,
    x_codes: tl.tensor,
    w_codes: tl.tensor,
    sizes: tl.tensor,
    bias: tl.tensor,
    low: tl.tensor,
    up: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    width: tl.tensor,
    rank: tl.tensor,
    stride_out: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    TMA: tl.constexpr,
    TMA_STORE: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Also writes each row's sum of squares over each tile, as [tiles along N, M]."""
    m_tiles, n_tiles = tl.cdiv(M, BLOCK_M), tl.cdiv(N, BLOCK_N)
    await_inputs(CHAINED)
    tl.assume(width >= BLOCK_K)
    # Flattened, the next tile loads during the epilogue. A LoRA's tiles or a plain store need that shared memory.
    for tile in tl.range(tl.program_id(0), m_tiles * n_tiles, tl.num_programs(0), flatten=TMA_STORE and low is None):
        band, within = tile // (n_tiles * BAND) * BAND, tile % (n_tiles * BAND)
        height = tl.minimum(m_tiles - band, BAND)
        first_m, first_n = (band + within % height) * BLOCK_M, within // height * BLOCK_N
        m, n, k = first_m + tl.arange(0, BLOCK_M), first_n + tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_K)
        # Rows past the end repeat the last one and are dropped on the store.
        x_row, w_row = tl.minimum(m, M - 1).to(tl.int64), tl.minimum(n, N - 1)

        total = tl.zeros((BLOCK_M, BLOCK_N), tl.int32)
        for step in range(width // BLOCK_K):
            if TMA:
                a, b = x_codes.load([N + first_m, step * BLOCK_K]), w_codes.load([first_n, step * BLOCK_K]).T
            else:
                a = tl.load(x_codes + (N + x_row)[:, None] * width + k[None, :] + step * BLOCK_K)
                b = tl.load(w_codes + w_row[None, :] * width + k[:, None] + step * BLOCK_K)
            total = tl.dot(a, b, total, out_dtype=tl.int32)

        y = total.to(tl.float32) * tl.load(sizes + 2 * (N + x_row))[:, None]
        y *= tl.load(sizes + 2 * n, mask=n < N, other=0)[None, :]
        y = with_extras(y, x_row, n, N, bias, low, up, rank)
        tl.store(squares + first_n // BLOCK_N * M + m, tl.sum(y * y, 1), mask=m < M)
        if TMA_STORE:  # in halves, which leaves room for a fourth stage
            left, right = tl.split(tl.permute(tl.reshape(y.to(out.dtype), (BLOCK_M, 2, BLOCK_N // 2)), (0, 2, 1)))
            out.store([first_m, first_n], left)
            out.store([first_m, first_n + BLOCK_N // 2], right)
        else:
            at = m[:, None].to(tl.int64) * stride_out + n[None, :]
            tl.store(out + at, y, mask=(m < M)[:, None] & (n < N)[None, :])


@functools.cache
def _gemm(plan: Int8Plan, tma_store: bool) -> Launch:
    return Launch(
        int8_gemm_kernel, BLOCK_M=plan.block_m, BLOCK_N=plan.block_n, BLOCK_K=plan.block_k, TMA=plan.tma,
        TMA_STORE=tma_store, num_warps=plan.warps, num_stages=plan.stages,
    )  # fmt: skip


def multiply(
    plan: Int8Plan,
    out: Tensor,
    codes: Tensor,
    sizes: Tensor,
    bias: Tensor | None,
    low: Tensor | None,
    up: Tensor | None,
) -> Tensor:
    """The GEMM alone, on what `rotate` returned, plus low [M, R] @ up^T. Returns the sums of squares."""
    (m, n), stride, wide = out.shape, out.stride(0), out.element_size() > 2
    n_tiles, width = -(-n // plan.block_n), codes.shape[1]
    programs, squares = -(-m // plan.block_m) * n_tiles, sizes.new_empty((n_tiles, m))
    tma_store = plan.tma and not wide and n % 8 == stride % 8 == out.data_ptr() % 16 == 0
    target: Any = Tiles(out, [m, n], [stride, 1], [plan.block_m, plan.block_n // 2]) if tma_store else out
    operands: list[Any] = [codes, codes]
    if plan.tma:
        operands = [
            Tiles(codes, [n + m, width], [width, 1], [rows, plan.block_k]) for rows in (plan.block_m, plan.block_n)
        ]
        programs = min(programs, multiprocessors(out.device))
    rank = 0 if up is None else up.shape[1]
    _gemm(plan, tma_store)((programs, 1), target, squares, *operands, sizes, bias, low, up, m, n, width, rank, stride)
    return squares


def int8_linear(
    plan: Int8Plan,
    out: Tensor,
    x: Tensor,
    raw: Tensor,
    type_name: str,
    bias: Tensor | None,
    down: Tensor | None = None,
    up: Tensor | None = None,
) -> Tensor:
    """x is contiguous [M, K], with K a multiple of 64. Returns the lists of the rows that were redone."""
    codes, sizes = rotate(x, raw, type_name)
    low = None if down is None else F.linear(x, down).to(x.dtype)  # autocast may have changed it
    squares = multiply(plan, out, codes, sizes, bias, low, up)
    return redo_noisy_rows(out, squares, sizes, x, raw, type_name, bias, low, up)
