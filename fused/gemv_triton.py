"""y = x W^T + bias for a few rows of x, decoding W in registers. The floor is W's packed bytes over the bandwidth.

A program is one warp. Its lanes take 32 consecutive units of each of ROWS weight rows, so one fetch of x serves them
all, and a unit's scale and minimum are applied once to its 16 products. Sums are float32, in a fixed order.

The int8 form is lossy: x is first quantised in groups of 32, and four products take one instruction.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .decode_triton import reading
from .words_triton import PTX, TOP_BITS, code_values, join4, quad


@triton.jit
def _dot4(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """The sum of four products of signed bytes."""
    if PTX:
        total = tl.inline_asm_elementwise("dp4a.s32.s32 $0, $1, $2, 0;", "=r,r,r", [a, b], tl.int32, True, 1)
    else:
        total = (a >> 24) * (b >> 24)
        for i in tl.static_range(1, 4):
            total += (a << 8 * i >> 24) * (b << 8 * i >> 24)
    return total


@triton.jit
def _sixteen(at: tl.tensor) -> tl.tensor:
    """16 values from each address, as float32 [T, 16] with each row in one thread."""
    at = at[:, None] + tl.arange(0, 4)[None, :]
    values = join4(tl.load(at), tl.load(at + 4), tl.load(at + 8), tl.load(at + 12))
    return tl.reshape(tl.permute(values, (0, 2, 1)), (at.shape[0], 16)).to(tl.float32)


@triton.jit(do_not_specialize=["M", "N", "stride_out"])
def gemv_kernel(
    out: tl.tensor,
    x: tl.tensor,
    x_scales: tl.tensor,
    bias: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    stride_out: tl.tensor,
    raw: tl.tensor,
    table: tl.tensor,
    DECODE: tl.constexpr,
    PLAIN: tl.constexpr,
    BLOCK: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    first_n, first_m = tl.program_id(0) * ROWS, tl.program_id(1) * TOKENS
    t, s = tl.arange(0, ROWS * 32), tl.arange(0, TOKENS * 32)
    first = tl.minimum(first_n + t // 32, N - 1) * (K // BLOCK)
    j = tl.minimum(t % 32, K // 16 - 1) & 31
    x_row = tl.minimum(first_m + s // 32, M - 1) * (K // 16)
    acc = tl.zeros((TOKENS, ROWS, 32), tl.float32)
    for step in range(tl.cdiv(K, 512)):
        # Only the block number moves, so a decoder's shifts and masks are worked out once. Lanes past the
        # end of the row read its start again, and are left out of the sum.
        start = step * 32
        codes, zero, scale, minimum = DECODE(
            raw, first + tl.where(start + j < K // 16, step * (512 // BLOCK), 0), j, table
        )
        unit = x_row + tl.minimum(start + s % 32, K // 16 - 1)
        scale, minimum = tl.reshape(scale, (1, ROWS, 32)), tl.reshape(minimum, (1, ROWS, 32))
        if x_scales is None:
            values = tl.reshape(_sixteen(x + unit * 16), (TOKENS, 1, 32, 16))
            weights, offset = code_values(codes, zero, x.dtype.element_ty == tl.float32)
            products = tl.sum(tl.reshape(weights, (1, ROWS, 32, 16)) * values, 3)
            part = scale * products - (minimum + scale * offset) * tl.sum(values, 3)
        else:
            signed = (codes + (128 - zero) * 0x01010101) ^ TOP_BITS
            values = tl.reshape(quad(x, unit * 16, 16), (TOKENS, 1, 32, 4))
            products = tl.sum(_dot4(tl.reshape(signed, (1, ROWS, 32, 4)), values), 3).to(tl.float32)
            sums = tl.sum(_dot4(tl.full(values.shape, 0x01010101, tl.int32), values), 3).to(tl.float32)
            part = (scale * products - minimum * sums) * tl.reshape(tl.load(x_scales + unit // 2), (TOKENS, 1, 32))
        acc += tl.where((start + tl.arange(0, 32) < K // 16)[None, None, :], part, 0.0)

    y, m, n = tl.sum(acc, 2), first_m + tl.arange(0, TOKENS)[:, None], first_n + tl.arange(0, ROWS)[None, :]
    if bias is not None:
        y += tl.load(bias + n, mask=n < N).to(tl.float32)
    tl.store(out + m * stride_out + n, y, mask=(m < M) & (n < N))


@triton.jit(do_not_specialize=["groups"])
def quantise_kernel(x: tl.tensor, codes: tl.tensor, scales: tl.tensor, groups: tl.tensor, GROUPS: tl.constexpr) -> None:
    g = tl.program_id(0) * GROUPS + tl.arange(0, GROUPS)[:, None]
    at = g * 32 + tl.arange(0, 32)[None, :]
    values = tl.load(x + at, mask=g < groups, other=0).to(tl.float32)
    scale = tl.div_rn(tl.max(tl.abs(values), 1, keep_dims=True), 127.0)
    # Adding 1.5 * 2 ** 23 rounds to the nearest integer, and leaves it in the low bits.
    rounded = (tl.div_rn(values, tl.where(scale == 0, 1.0, scale)) + 12582912.0).to(tl.int32, bitcast=True)
    tl.store(codes + at, rounded.to(tl.int8), mask=g < groups)
    # The maximum ignores NaN. Multiplying by zero carries it, and any infinity, into the scale.
    tl.store(scales + g, scale + tl.sum(values * 0.0, 1, keep_dims=True), mask=g < groups)


def quantise(x: Tensor) -> tuple[Tensor, Tensor]:
    """Contiguous [M, K] to int8 [M, K] and float32 scales [M, K / 32]."""
    codes = torch.empty_like(x, dtype=torch.int8)
    scales = torch.empty((x.shape[0], x.shape[1] // 32), dtype=torch.float32, device=x.device)
    quantise_kernel[(-(-scales.numel() // 8),)](x, codes, scales, scales.numel(), 8, num_warps=1)
    return codes, scales


def gemv(int8: bool, out: Tensor, x: Tensor, raw: Tensor, type_name: str, bias: Tensor | None) -> None:
    """x is contiguous [M, K], with K a multiple of 32."""
    (m, k), n = x.shape, raw.shape[0]
    x, x_scales = quantise(x) if int8 else (x, None)
    tokens = min(1 << (m - 1).bit_length(), 8 if int8 else 4)
    rows = 2 if tokens <= 2 else 4  # on an H100, 17408x5120 in Q4_K at one token: 35, 28 and 29 us for 1, 2 and 4
    gemv_kernel[(-(-n // rows), -(-m // tokens))](
        out, x, x_scales, bias, m, n, k, out.stride(0), TOKENS=tokens, ROWS=rows, num_warps=1, **reading(raw, type_name)
    )
