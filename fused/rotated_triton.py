"""The lossy large-M path: rotate and quantise W and x to int8 with one scale a row, then a pure int8 GEMM.

int8.py has the maths in torch. One launch quantises both operands, a row per program, and W comes straight from
its packed form. Scales, bias and LoRAs are applied in the GEMM's epilogue, so a LoRA is never quantised.
"""

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from .decode_triton import reading
from .int8 import ROTATION
from .linear import GemmPlan
from .words_triton import INTERPRETED, unit_weights


@triton.jit
def _times_h16(values: tl.tensor) -> tl.tensor:
    """[C, 16] in bf16, times the 16x16 regular Hadamard matrix."""
    i, j = tl.arange(0, 16)[:, None], tl.arange(0, 16)[None, :]
    h = tl.where((i % 4 == j % 4) == (i // 4 == j // 4), 0.25, -0.25)
    if INTERPRETED:  # which has no bf16
        bits = values.to(tl.float32).to(tl.int32, bitcast=True)
        product = tl.dot(((bits + 0x7FFF + ((bits >> 16) & 1)) & ~0xFFFF).to(tl.float32, bitcast=True), h)
    else:
        product = tl.dot(values.to(tl.bfloat16), h.to(tl.bfloat16))
    return product


@triton.jit
def _store_rotated(
    values: tl.tensor, codes: tl.tensor, scale_at: tl.tensor, width: tl.tensor, UNITS: tl.constexpr
) -> tl.tensor:
    once = tl.reshape(_times_h16(values), (UNITS // 16, 16, 16))
    twice = _times_h16(tl.reshape(tl.permute(once, (0, 2, 1)), (UNITS, 16)))
    # Compared as integers, a NaN is the largest magnitude, and so reaches the scale.
    peak = tl.max(twice.to(tl.int32, bitcast=True) & 0x7FFFFFFF).to(tl.float32, bitcast=True)
    # Adding 1.5 * 2 ** 23 rounds to the nearest integer, and leaves it in the low bits.
    rounded = (twice * tl.where(peak < 1e-30, 0.0, 127.0 / peak) + 12582912.0).to(tl.int32, bitcast=True)
    at = tl.arange(0, UNITS)[:, None] * 16 + tl.arange(0, 16)[None, :]
    tl.store(codes + at, rounded.to(tl.int8), mask=at < width)
    tl.store(scale_at, peak / 127.0)


@triton.jit(do_not_specialize=["N"])
def rotate_kernel(
    codes: tl.tensor,
    scales: tl.tensor,
    x: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    width: tl.tensor,
    stride_x: tl.tensor,
    raw: tl.tensor,
    table: tl.tensor,
    DECODE: tl.constexpr,
    PLAIN: tl.constexpr,
    BLOCK: tl.constexpr,
    UNITS: tl.constexpr,
) -> None:
    """Rows 0 to N - 1 of the output come from W and the rest from x, each padded with zeros to `width`."""
    row, j = tl.program_id(0), tl.arange(0, UNITS)
    codes += row.to(tl.int64) * width
    if row < N:
        first = tl.zeros_like(j) + row * (K // BLOCK)
        weights = unit_weights(raw, first, tl.minimum(j, K // 16 - 1), table, DECODE, PLAIN, False)
        _store_rotated(tl.where((j < K // 16)[:, None], weights, 0.0), codes, scales + row, width, UNITS)
    else:
        at = j[:, None] * 16 + tl.arange(0, 16)[None, :]
        values = tl.load(x + (row - N).to(tl.int64) * stride_x + at, mask=at < K, other=0)
        _store_rotated(values, codes, scales + row, width, UNITS)


@triton.jit(do_not_specialize=["M"])
def int8_gemm_kernel(
    out: tl.tensor,
    codes: tl.tensor,
    x_tiles: tl.tensor,
    w_tiles: tl.tensor,
    scales: tl.tensor,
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
) -> None:
    # Programs walk bands of 2048 tokens, down each column of tiles, so that both operands stay in L2.
    band = (2048 // BLOCK_M) * tl.cdiv(N, BLOCK_N)
    band_start = tl.program_id(0) // band * (2048 // BLOCK_M)
    height = tl.minimum(tl.cdiv(M, BLOCK_M) - band_start, 2048 // BLOCK_M)
    first_m, first_n = (
        (band_start + tl.program_id(0) % band % height) * BLOCK_M,
        tl.program_id(0) % band // height * BLOCK_N,
    )
    m, n, k = first_m + tl.arange(0, BLOCK_M), first_n + tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_K)
    # Rows past the end repeat the last one and are dropped on the store.
    x_row, w_row = tl.minimum(m, M - 1).to(tl.int64), tl.minimum(n, N - 1).to(tl.int64)

    total = tl.zeros((BLOCK_M, BLOCK_N), tl.int32)
    for step in range(width // BLOCK_K):
        if x_tiles is None:
            a = tl.load(codes + (N + x_row)[:, None] * width + k[None, :] + step * BLOCK_K)
            b = tl.load(codes + w_row[None, :] * width + k[:, None] + step * BLOCK_K)
        else:
            a, b = x_tiles.load([N + first_m, step * BLOCK_K]), w_tiles.load([first_n, step * BLOCK_K]).T
        total = tl.dot(a, b, total, out_dtype=tl.int32)

    y = total.to(tl.float32) * tl.load(scales + n, mask=n < N, other=0)[None, :] * tl.load(scales + N + x_row)[:, None]
    if bias is not None:
        y += tl.load(bias + n, mask=n < N, other=0).to(tl.float32)[None, :]
    if low is not None:
        for start in range(0, rank, 32):
            r = start + tl.arange(0, 32)
            a_low = tl.load(low + x_row[:, None] * rank + r[None, :], mask=(r < rank)[None, :], other=0)
            b_low = tl.load(up + w_row[None, :] * rank + r[:, None], mask=(r < rank)[:, None], other=0)
            y = tl.dot(a_low, b_low, y)
    tl.store(out + m[:, None].to(tl.int64) * stride_out + n[None, :], y, mask=(m < M)[:, None] & (n < N)[None, :])


# On an H100, both operands of 4096 x 12288 x 3072 take 78, 67 and 62 us with 32, 64 and 128.
UNITS_PER_WARP = 128


def rotate(x: Tensor, raw: Tensor, type_name: str) -> tuple[Tensor, Tensor]:
    """int8 [N + M, K rounded up to the rotation's size] and float32 scales [N + M]: W's rows, then x's."""
    (m, k), n = x.shape, raw.shape[0]
    width = -(-k // ROTATION) * ROTATION
    codes = torch.empty((n + m, width), dtype=torch.int8, device=x.device)
    scales = torch.empty(n + m, dtype=torch.float32, device=x.device)
    units = 1 << (width // 16 - 1).bit_length()
    warps = max(1, min(units // UNITS_PER_WARP, 16))
    rotate_kernel[(n + m,)](
        codes, scales, x, n, k, width, x.stride(0), UNITS=units, num_warps=warps, **reading(raw, type_name)
    )
    return codes, scales


def rotated_gemm(
    plan: GemmPlan,
    out: Tensor,
    x: Tensor,
    raw: Tensor,
    type_name: str,
    bias: Tensor | None,
    down: Tensor | None = None,
    up: Tensor | None = None,
) -> None:
    m, n = x.shape[0], raw.shape[0]
    codes, scales = rotate(x, raw, type_name)
    width = codes.shape[1]
    tiles: list[Any] = [None, None]
    if plan.tma:
        from triton.tools.tensor_descriptor import TensorDescriptor

        tiles = [
            TensorDescriptor(codes, [n + m, width], [width, 1], [rows, plan.block_k])
            for rows in (plan.block_m, plan.block_n)
        ]
    low, rank = (None, 0) if down is None else (F.linear(x, down), down.shape[0])
    int8_gemm_kernel[(-(-m // plan.block_m) * -(-n // plan.block_n),)](
        out, codes, *tiles, scales, bias, low, up, m, n, width, rank, out.stride(0),
        plan.block_m, plan.block_n, plan.block_k, num_warps=plan.warps, num_stages=plan.stages,
    )  # fmt: skip
