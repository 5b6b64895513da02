"""y = x W^T + bias for a few rows of x, decoding W in registers. The floor is W's packed bytes over the bandwidth.

A program is one warp. Its lanes take the same units of each of ROWS weight rows, so one fetch of x serves them all,
and a unit's scale and minimum are applied once to its 16 products. Sums are float32, in a fixed order.

The int8 form is lossy. x is first quantised in groups of 32, and four products take one instruction. It keeps two int8
digits of each value: with one, a single outlier rounds the rest of its group away.
"""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...gguf.types.blocks import BLOCK_TYPES
from ..quant.decode_triton import reading, table_for
from ..runtime.bytes_triton import PTX, code_values, one_per_thread, quad, sixteen, split4, widened, word
from ..runtime.launch_triton import Launch, await_inputs


@triton.jit
def _dot4(codes: tl.tensor, digits: tl.tensor, total: tl.tensor) -> tl.tensor:
    """Add the four products of unsigned and signed bytes."""
    if PTX:
        total = tl.inline_asm_elementwise(
            "dp4a.u32.s32 $0, $1, $2, $3;", "=r,r,r,r", [codes, digits, total], tl.int32, True, 1
        )
    else:
        for i in tl.static_range(4):
            total += ((codes >> 8 * i) & 255) * (digits << 24 - 8 * i >> 24)
    return total


@triton.jit
def dot16(codes: tl.tensor, digits: tl.tensor, total: tl.tensor) -> tl.tensor:
    """[R * T, 4] with [M * T, 4], added to [M, R, T]."""
    a, b = split4(codes), split4(digits)
    M: tl.constexpr = total.shape[0]
    R: tl.constexpr = total.shape[1]
    T: tl.constexpr = total.shape[2]
    for i in tl.static_range(4):
        total = _dot4(tl.reshape(a[i], (1, R, T)), tl.reshape(b[i], (M, 1, T)), total)
    return total


@triton.jit
def _place(
    t: tl.tensor, step: tl.tensor, K: tl.tensor, BLOCK: tl.constexpr, UNITS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The block and the unit in it that element t reads, and whether they lie within the row.

    A lane's units are four apart, where they share the most bytes. Only the block moves from step to step, so a
    decoder's shifts and masks are worked out once.
    """
    u = t % 32 // 4 * (UNITS // 8) + t % UNITS // 32 * 4 + t % 4
    block = step * (16 * UNITS // BLOCK) + u // (BLOCK // 16)
    return tl.minimum(block, K // BLOCK - 1), u % (BLOCK // 16), block < K // BLOCK


@triton.jit(do_not_specialize=["M", "N", "stride_out"])
def gemv_kernel(
    out: tl.tensor,
    x: tl.tensor,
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
    UNITS: tl.constexpr,
    ADD: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """x is either values, or the bytes that `quantise_kernel` made of them. Each step takes UNITS of each row.

    A PLAIN type counts as blocks of 16.
    """
    first_n, first_m = tl.program_id(0) * ROWS, tl.program_id(1) * TOKENS
    t, s = one_per_thread(raw, ROWS * UNITS), one_per_thread(raw, TOKENS * UNITS)
    first = tl.minimum(first_n + t // UNITS, N - 1) * (K // BLOCK)
    x_row = tl.minimum(first_m + s // UNITS, M - 1) * (K // 16)
    ready = await_inputs(CHAINED)
    raw, x = raw + ready, x + ready

    acc = tl.zeros((TOKENS, ROWS, UNITS), tl.float32)
    for step in range(tl.cdiv(K, 16 * UNITS)):
        block, j, _ = _place(t, step, K, BLOCK, UNITS)
        if PLAIN is None:
            codes, zero, scale, minimum = DECODE(raw, first + block, j, table)
            scale, minimum = tl.reshape(scale, (1, ROWS, UNITS)), tl.reshape(minimum, (1, ROWS, UNITS))
        else:
            weights = widened(sixteen(raw.to(tl.pointer_type(PLAIN)) + (first + block) * 16))
        block, j, within = _place(s, step, K, BLOCK, UNITS)
        unit = x_row + block * (BLOCK // 16) + j
        if PLAIN is not None:
            values = tl.reshape(sixteen(x + unit * 16).to(tl.float32), (TOKENS, 1, UNITS, 16))
            products = tl.sum(tl.reshape(weights, (1, ROWS, UNITS, 16)) * values, 3)
        elif x.dtype.element_ty == tl.uint8:
            total = dot16(codes, quad(x, 16 * unit, 16), tl.zeros(acc.shape, tl.int32))
            total = dot16(codes, quad(x + M * K, 16 * unit, 16), total << 8)
            x_scale = word(x + 2 * M * K, 8 * unit).to(tl.float32, bitcast=True)
            sums = tl.reshape(word(x + 2 * M * K, 8 * unit + 4).to(tl.float32, bitcast=True), (TOKENS, 1, UNITS))
            products, offset = total.to(tl.float32) * tl.reshape(x_scale, (TOKENS, 1, UNITS)), zero
        else:
            values = tl.reshape(sixteen(x + unit * 16).to(tl.float32), (TOKENS, 1, UNITS, 16))
            weights, offset = code_values(codes, zero)
            # Taking the offset from the sum instead costs about 2e-6 of the products' size, or 256 times that
            # where the codes use all 8 bits.
            removed = offset if x.dtype.element_ty == tl.float32 else tl.where(zero == 128, offset, 0.0)
            products = tl.sum(tl.reshape(weights - removed, (1, ROWS, UNITS, 16)) * values, 3)
            sums, offset = tl.sum(values, 3), offset - removed
        part = scale * products - (minimum + scale * offset) * sums if PLAIN is None else products
        acc += tl.where(tl.reshape(within, (TOKENS, 1, UNITS)), part, 0.0)

    y, m, n = tl.sum(acc, 2), first_m + tl.arange(0, TOKENS)[:, None], first_n + tl.arange(0, ROWS)[None, :]
    if bias is not None:
        y += tl.load(bias + n, mask=n < N).to(tl.float32)
    if ADD:
        y += tl.load(out + m * stride_out + n, mask=(m < M) & (n < N)).to(tl.float32)
    tl.store(out + m * stride_out + n, y, mask=(m < M) & (n < N))


@triton.jit
def store_digits(out: tl.tensor, values: tl.tensor, first: tl.tensor, groups: tl.tensor) -> None:
    """Writes all the high digits, all the low digits, then for each 16 values a float32 scale and their sum."""
    GROUPS: tl.constexpr = values.shape[0]
    g = first + tl.arange(0, GROUPS)[:, None]
    at = g * 32 + tl.arange(0, 32)[None, :]
    scale = tl.div_rn(tl.maximum(tl.max(tl.abs(values), 1, keep_dims=True), 1e-30), 127.0 * 256)
    # Adding 1.5 * 2 ** 23 rounds to the nearest integer, and leaves it in the low bits.
    rounded = (tl.div_rn(values, scale) + 12582912.0).to(tl.int32, bitcast=True) - 0x4B400000
    tl.store(out + at, ((rounded + 128) >> 8).to(tl.uint8), mask=g < groups)
    tl.store(out + 32 * groups + at, rounded.to(tl.uint8), mask=g < groups)
    # The maximum ignores NaN. Multiplying by zero carries it, and any infinity, into the scale.
    scale += tl.sum(values * 0.0, 1, keep_dims=True)
    sums = tl.sum(tl.reshape(rounded, (GROUPS, 2, 16)), 2).to(tl.float32) * scale
    pairs = (out + 64 * groups).to(tl.pointer_type(tl.float32)) + 4 * g + 2 * tl.arange(0, 2)[None, :]
    tl.store(pairs, scale, mask=g < groups)
    tl.store(pairs + 1, sums, mask=g < groups)


@triton.jit(do_not_specialize=["groups"])
def quantise_kernel(
    out: tl.tensor, x: tl.tensor, groups: tl.tensor, GROUPS: tl.constexpr, CHAINED: tl.constexpr
) -> None:
    g = tl.program_id(0) * GROUPS + tl.arange(0, GROUPS)[:, None]
    await_inputs(CHAINED)
    values = tl.load(x + g * 32 + tl.arange(0, 32)[None, :], mask=g < groups, other=0).to(tl.float32)
    store_digits(out, values, tl.program_id(0) * GROUPS, groups)


_quantise = Launch(quantise_kernel, GROUPS=8, num_warps=1)


@functools.cache
def launch_for(type_name: str, tokens: int, rows: int, add: bool = False, kernel: Any = gemv_kernel) -> Launch:
    # On an H100, 17408x5120 in Q4_K at one token takes 29.4 us with 32 units, and 27.3 with 64.
    units = 64 if tokens == 1 else 32
    block = max(BLOCK_TYPES[type_name].block_size, 16)
    return Launch(
        kernel, **reading(type_name) | {"BLOCK": block}, TOKENS=tokens, ROWS=rows, UNITS=units, ADD=add,
        num_warps=1, num_stages=1,
    )  # fmt: skip


def quantise(digits: Tensor, x: Tensor) -> None:
    groups = x.numel() // 32
    _quantise((-(-groups // 8), 1), digits, x, groups)


def _multiply(out: Tensor, x: Tensor, k: int, raw: Tensor, type_name: str, bias: Tensor | None) -> None:
    m, n = out.shape
    tokens, rows = (m, 2) if m <= 2 else (4, 4)
    launch_for(type_name, tokens, rows)(
        (-(-n // rows), -(-m // tokens)), out, x, bias, m, n, k, out.stride(0), raw, table_for(raw, type_name)
    )


def multiply_token(
    out: Tensor, x: Tensor, k: int, raw: Tensor, type_name: str, bias: Tensor | None, add: bool, rows: int
) -> None:
    """x is one row of k values, or what `store_digits` made of them."""
    n = raw.shape[0]
    launch_for(type_name, 1, rows, add)((-(-n // rows), 1), out, x, bias, 1, n, k, n, raw, table_for(raw, type_name))


def gemv(out: Tensor, x: Tensor, raw: Tensor, type_name: str, bias: Tensor | None) -> None:
    """x is contiguous [M, K], with K a multiple of 32."""
    _multiply(out, x, x.shape[1], raw, type_name, bias)


def gemv_int8(out: Tensor, x: Tensor, raw: Tensor, type_name: str, bias: Tensor | None) -> None:
    digits = x.new_empty(x.numel() // 32 * 80, dtype=torch.uint8)
    quantise(digits, x)
    _multiply(out, digits, x.shape[1], raw, type_name, bias)
