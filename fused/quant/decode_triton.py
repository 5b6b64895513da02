"""One-pass decode of GGUF blocks, read in the file's own layout, with any LoRAs added on the way.

The pass is bound by memory: for Q4_K to bf16 it reads 0.56 bytes per weight and writes 2.
"""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...gguf.types.blocks import BLOCK_TYPES
from ...gguf.types.codebooks import codebook
from ..runtime.bytes_triton import one_per_thread, unit_weights
from ..runtime.launch_triton import Launch, await_inputs
from . import codebooks_triton, formats_triton
from .decode import LookUp

# On an H100, 12288x3072 in Q4_K takes 35 us; with LoRAs of rank 32 or 128 in all, 52 or 61.
TILE_UNITS = 128
MERGE_TILE = {"BLOCK_N": 64, "BLOCK_K": 128, "BLOCK_R": 64, "num_warps": 4, "num_stages": 2}
_PLAIN = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.uint16}
DECODERS = {
    name: getattr(codebooks_triton if kind.codebook else formats_triton, name.lower())
    for name, kind in BLOCK_TYPES.items()
    if kind.plain_dtype is None
}


def reading(type_name: str) -> dict[str, Any]:
    """The constants with which a kernel reads a packed weight. Offsets into it are 32 bits wide."""
    kind = BLOCK_TYPES[type_name]
    return {
        "DECODE": DECODERS.get(type_name),
        "PLAIN": _PLAIN[kind.plain_dtype] if kind.plain_dtype else None,
        "BLOCK": kind.block_size,
    }


def table_for(raw: Tensor, type_name: str) -> Tensor | None:
    name = BLOCK_TYPES[type_name].codebook
    return codebook(name, raw.device) if name else None


@triton.jit(do_not_specialize=["units"])
def decode_kernel(
    out: tl.tensor,
    units: tl.tensor,
    raw: tl.tensor,
    table: tl.tensor,
    DECODE: tl.constexpr,
    PLAIN: tl.constexpr,
    BLOCK: tl.constexpr,
    TILE: tl.constexpr,
    TILE_BYTES: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    raw += await_inputs(CHAINED)
    tile = tl.program_id(0).to(tl.int64)
    j = one_per_thread(raw, TILE)
    present = tl.minimum(units - tile * TILE, TILE).to(tl.int32)
    # Units past the end decode the last one again, so no decoder needs a mask.
    weights = unit_weights(
        raw + tile * TILE_BYTES, tl.zeros_like(j), tl.minimum(j, present - 1), table, DECODE, PLAIN, True
    )
    at = tl.arange(0, TILE * 16)
    tl.store(
        out + tile * (TILE * 16) + at,
        tl.reshape(weights.to(out.dtype.element_ty), (TILE * 16,)),
        mask=at < present * 16,
    )


@triton.jit(do_not_specialize=["N"])
def look_up_kernel(
    out: tl.tensor,
    ids: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    row_bytes: tl.tensor,
    raw: tl.tensor,
    table: tl.tensor,
    DECODE: tl.constexpr,
    PLAIN: tl.constexpr,
    BLOCK: tl.constexpr,
    TILE: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    j = tl.minimum(tl.program_id(1) * TILE + one_per_thread(raw, TILE), K // 16 - 1)
    raw += await_inputs(CHAINED)
    row = tl.minimum(tl.maximum(tl.load(ids + tl.program_id(0)), 0), N - 1)
    # Every 16th row starts as aligned as the first, and from there offsets are small.
    raw += (row // 16).to(tl.int64) * row_bytes * 16
    weights = unit_weights(raw, tl.zeros_like(j) + row % 16 * (K // BLOCK), j, table, DECODE, PLAIN, True)
    k = tl.program_id(1) * (TILE * 16) + tl.arange(0, TILE * 16)
    tl.store(out + tl.program_id(0).to(tl.int64) * K + k, tl.reshape(weights, (TILE * 16,)), mask=k < K)


@triton.jit
def add_low_rank(
    acc: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    rank: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    K: tl.tensor,
    BLOCK_R: tl.constexpr,
) -> tl.tensor:
    for start in range(0, rank, BLOCK_R):
        r = start + tl.arange(0, BLOCK_R)
        a = tl.load(left + n[:, None] * rank + r[None, :], mask=(r < rank)[None, :], other=0)
        b = tl.load(right + r[:, None] * K + k[None, :], mask=(r < rank)[:, None], other=0)
        acc = tl.dot(a, b, acc, input_precision="tf32x3")  # which only float32 factors heed
    return acc


@triton.jit
def merge_kernel(
    out: tl.tensor,
    down: tl.tensor,
    up: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    rank: tl.tensor,
    raw: tl.tensor,
    table: tl.tensor,
    DECODE: tl.constexpr,
    PLAIN: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_R: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """W + up @ down, summed in float32 and rounded once. K is a multiple of BLOCK_K."""
    first_n, first_k = tl.program_id(0) // (K // BLOCK_K) * BLOCK_N, tl.program_id(0) % (K // BLOCK_K) * BLOCK_K
    n, k = first_n + tl.arange(0, BLOCK_N), first_k + tl.arange(0, BLOCK_K)
    t = one_per_thread(raw, BLOCK_N * BLOCK_K // 16)
    raw += await_inputs(CHAINED)
    rows = tl.minimum(first_n + t // (BLOCK_K // 16), N - 1)
    weights = unit_weights(raw, rows * (K // BLOCK), first_k // 16 + t % (BLOCK_K // 16), table, DECODE, PLAIN, True)
    acc = tl.reshape(weights, (BLOCK_N, BLOCK_K))
    acc = add_low_rank(acc, up, down, rank, tl.minimum(n, N - 1), k, K, BLOCK_R)
    tl.store(out + n[:, None].to(tl.int64) * K + k[None, :], acc, mask=(n < N)[:, None])


@functools.cache
def _decode(type_name: str) -> Launch:
    tile_bytes = BLOCK_TYPES[type_name].nbytes(TILE_UNITS * 16)
    return Launch(decode_kernel, **reading(type_name), TILE=TILE_UNITS, TILE_BYTES=tile_bytes)


@functools.cache
def _look_up(type_name: str) -> Launch:
    return Launch(look_up_kernel, **reading(type_name), TILE=TILE_UNITS)


@functools.cache
def _merge(type_name: str) -> Launch:
    return Launch(merge_kernel, **reading(type_name), **MERGE_TILE)


def decode(raw: Tensor, type_name: str, dtype: torch.dtype, out: Tensor | None = None) -> Tensor:
    """Contiguous uint8 [N, row bytes] to [N, K], with K a multiple of 16."""
    n, row_bytes = raw.shape
    k = BLOCK_TYPES[type_name].weights(row_bytes)
    out, units = torch.empty(n, k, dtype=dtype, device=raw.device) if out is None else out, n * k // 16
    _decode(type_name)((-(-units // TILE_UNITS), 1), out, units, raw, table_for(raw, type_name))
    return out


def look_up_(call: LookUp) -> None:
    out, ids, raw, type_name = call
    (m, k), (n, row_bytes) = out.shape, raw.shape
    _look_up(type_name)((m, -(-k // (16 * TILE_UNITS))), out, ids, n, k, row_bytes, raw, table_for(raw, type_name))


def decode_merged(raw: Tensor, type_name: str, down: Tensor, up: Tensor) -> Tensor:
    """The decoded weight plus up @ down, in the factors' dtype."""
    n, (rank, k) = raw.shape[0], down.shape
    out = down.new_empty((n, k))
    programs = -(-n // MERGE_TILE["BLOCK_N"]) * (k // MERGE_TILE["BLOCK_K"])
    _merge(type_name)((programs, 1), out, down, up, n, k, rank, raw, table_for(raw, type_name))
    return out
