"""Decodes a 2:4 sparse weight straight into what the sparse tensor cores take: half of its values, and their places."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...gguf.types.blocks import BLOCK_TYPES
from ..quant.decode_triton import reading, table_for
from ..runtime.bytes_triton import one_per_thread, unit_weights
from ..runtime.launch_triton import Launch, await_inputs


@triton.jit(do_not_specialize=["N"])
def compress_kernel(
    values: tl.tensor,
    kept: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    raw: tl.tensor,
    table: tl.tensor,
    DECODE: tl.constexpr,
    PLAIN: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """A program takes 16 rows of 256 weights. Rows past the end repeat the last one."""
    t, across = one_per_thread(raw, 256), tl.cdiv(K, 256)
    raw += await_inputs(CHAINED)
    n, j = tl.program_id(0) // across * 16 + t // 16, tl.minimum(tl.program_id(0) % across * 16 + t % 16, K // 16 - 1)
    row = tl.minimum(n, N - 1)
    weights = unit_weights(raw, row * (K // BLOCK), j, table, DECODE, PLAIN, True)
    even, odd = tl.split(tl.reshape(weights, (256, 4, 2, 2)))
    a, c = tl.split(even)
    b, d = tl.split(odd)
    first = tl.where(a != 0, 0, tl.where(b != 0, 1, 2))
    second = tl.where((first == 0) & (b != 0), 1, tl.where((first < 2) & (c != 0), 2, 3))
    pairs = tl.join(
        tl.where(first == 0, a, tl.where(first == 1, b, c)), tl.where(second == 1, b, tl.where(second == 2, c, d))
    )
    tl.store(values + (row * (K // 16) + j)[:, None] * 8 + tl.arange(0, 8)[None, :], tl.reshape(pairs, (256, 8)))
    # Of each 64 x 64 weights, a thread of the GEMM holds the places of 16 columns, in two rows that are 8 apart.
    thread = (n // 64 * (K // 64) + j // 4) * 128 + n % 64 // 16 * 32 + n % 8 * 4 + j % 4
    places = tl.sum((first | second << 2) << 4 * tl.arange(0, 4)[None, :], 1)
    tl.store(kept.to(tl.pointer_type(tl.int16)) + 2 * thread + n % 16 // 8, places.to(tl.int16))


@functools.cache
def _launch(type_name: str) -> Launch:
    return Launch(compress_kernel, **reading(type_name), num_warps=8)


def compress(raw: Tensor, type_name: str, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """[N, K / 2], and int32 [N / 64, 2 K]. K is a multiple of 64."""
    n, k = len(raw), BLOCK_TYPES[type_name].weights(raw.shape[1])
    values, kept = raw.new_empty((n, k // 2), dtype=dtype), raw.new_empty((-(-n // 64), 2 * k), dtype=torch.int32)
    _launch(type_name)((4 * len(kept) * -(-k // 256), 1), values, kept, n, k, raw, table_for(raw, type_name))
    return values, kept
