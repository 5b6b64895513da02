"""y = x W^T + bias on tensor cores, decoding each tile of W on the way: no dense copy. One loop serves every type.

It computes W x^T, so that the tokens lie along the tensor cores' flexible axis. Weights are rounded to x's dtype as
the torch path rounds them. Where the output has too few tiles to fill the GPU, K is split between programs, and
a second kernel adds their float32 parts in a fixed order.
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from .decode_triton import reading
from .linear import GemmPlan
from .words_triton import unit_weights


@triton.jit(do_not_specialize=["M", "steps"])
def gemm_kernel(
    out: tl.tensor,
    x: tl.tensor,
    bias: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    stride_out: tl.tensor,
    steps: tl.tensor,
    raw: tl.tensor,
    table: tl.tensor,
    DECODE: tl.constexpr,
    PLAIN: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Program (i, s) sums steps s * steps onwards, into the s-th [M, N] of `out`. K is a multiple of BLOCK_K."""
    m_tiles = tl.cdiv(M, BLOCK_M)
    first_n, split = tl.program_id(0) // m_tiles * BLOCK_N, tl.program_id(1)
    m, n = tl.program_id(0) % m_tiles * BLOCK_M + tl.arange(0, BLOCK_M), first_n + tl.arange(0, BLOCK_N)
    t = tl.arange(0, BLOCK_N * BLOCK_K // 16)
    # Rows past the end repeat the last one and are dropped on the store.
    first = tl.minimum(first_n + t // (BLOCK_K // 16), N - 1) * (K // BLOCK)
    x += tl.minimum(m, M - 1)[None, :] * K + tl.arange(0, BLOCK_K)[:, None]

    acc = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for step in range(split * steps, tl.minimum(split * steps + steps, K // BLOCK_K)):
        weights = unit_weights(raw, first, step * (BLOCK_K // 16) + t % (BLOCK_K // 16), table, DECODE, PLAIN, False)
        acc = tl.dot(tl.reshape(weights.to(x.dtype.element_ty), (BLOCK_N, BLOCK_K)), tl.load(x + step * BLOCK_K), acc)

    if bias is not None:
        acc += tl.load(bias + n, mask=n < N).to(tl.float32)[:, None]
    at = (split * M + m[None, :]) * stride_out + n[:, None]
    tl.store(out + at, acc, mask=(m < M)[None, :] & (n < N)[:, None])


@triton.jit(do_not_specialize=["M", "splits"])
def add_parts_kernel(
    out: tl.tensor,
    parts: tl.tensor,
    bias: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    stride_out: tl.tensor,
    splits: tl.tensor,
    BLOCK_N: tl.constexpr,
) -> None:
    m, n = tl.program_id(1), tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    y = tl.zeros((BLOCK_N,), tl.float32)
    if bias is not None:
        y += tl.load(bias + n, mask=n < N).to(tl.float32)
    for start in range(0, splits, 4):
        for i in tl.static_range(4):  # four loads in flight
            y += tl.load(parts + ((start + i) * M + m) * N + n, mask=(n < N) & (start + i < splits), other=0)
    tl.store(out + m * stride_out + n, y, mask=n < N)


@functools.cache
def _multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 4


def gemm(plan: GemmPlan, out: Tensor, x: Tensor, raw: Tensor, type_name: str, bias: Tensor | None) -> None:
    """x is contiguous [M, K]."""
    (m, k), n = x.shape, raw.shape[0]
    tiles, all_steps = -(-m // plan.block_m) * -(-n // plan.block_n), k // plan.block_k
    steps = -(-all_steps // max(1, min(plan.per_sm * _multiprocessors(x.device) // tiles, k // 256)))
    splits = -(-all_steps // steps)
    parts = out if splits == 1 else torch.empty((splits * m, n), dtype=torch.float32, device=x.device)
    gemm_kernel[(tiles, splits)](
        parts, x, bias if splits == 1 else None, m, n, k, parts.stride(0), steps,
        BLOCK_M=plan.block_m, BLOCK_N=plan.block_n, BLOCK_K=plan.block_k, num_warps=plan.warps, num_stages=plan.stages,
        **reading(raw, type_name),
    )  # fmt: skip
    if splits > 1:
        add_parts_kernel[(-(-n // 512), m)](out, parts, bias, m, n, out.stride(0), splits, 512)
