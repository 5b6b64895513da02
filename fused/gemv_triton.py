"""y = x W^T + bias for a few rows of x, decoding W in registers. The floor is W's packed bytes over the bandwidth.

A program is one warp. Its lanes take 32 consecutive units of each of ROWS weight rows, so one fetch of x serves them
all, and a unit's scale and minimum are applied once to its 16 products. Sums are float32, in a fixed order.
"""

import triton
import triton.language as tl
from torch import Tensor

from .decode_triton import reading
from .words_triton import code_values, join4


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
        values = tl.reshape(_sixteen(x + unit * 16), (TOKENS, 1, 32, 16))
        weights, offset = code_values(codes, zero, x.dtype.element_ty == tl.float32)
        products = tl.sum(tl.reshape(weights, (1, ROWS, 32, 16)) * values, 3)
        part = scale * products - (minimum + scale * offset) * tl.sum(values, 3)
        acc += tl.where((start + tl.arange(0, 32) < K // 16)[None, None, :], part, 0.0)

    y, m, n = tl.sum(acc, 2), first_m + tl.arange(0, TOKENS)[:, None], first_n + tl.arange(0, ROWS)[None, :]
    if bias is not None:
        y += tl.load(bias + n, mask=n < N).to(tl.float32)
    tl.store(out + m * stride_out + n, y, mask=(m < M) & (n < N))


def gemv(out: Tensor, x: Tensor, raw: Tensor, type_name: str, bias: Tensor | None) -> None:
    """x is contiguous [M, K], with K a multiple of 32."""
    (m, k), n = x.shape, raw.shape[0]
    tokens = min(1 << (m - 1).bit_length(), 4)
    rows = 2 if tokens <= 2 else 4  # on an H100, 17408x5120 in Q4_K at one token: 35, 28 and 29 us for 1, 2 and 4
    gemv_kernel[(-(-n // rows), -(-m // tokens))](
        out, x, bias, m, n, k, out.stride(0), TOKENS=tokens, ROWS=rows, num_warps=1, **reading(raw, type_name)
    )
