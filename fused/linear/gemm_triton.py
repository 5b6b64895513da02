"""y = x W^T + bias on tensor cores, decoding each tile of W on the way: no dense copy. One loop serves every type.

It computes W x^T, so that the tokens lie along the tensor cores' flexible axis and W can come from registers.
Weights are rounded to x's dtype as the torch path rounds them.

A decoder leaves 16 consecutive weights in one thread, whereas the tensor cores want each thread to hold every fourth
pair. The order of a sum's terms is free, so a first kernel reorders x to suit. The tiles that do not fill a wave of
the GPU are split along K between programs, and a last kernel adds their float32 parts in a fixed order.
"""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...gguf.types.blocks import BLOCK_TYPES
from ..quant.decode_triton import reading, table_for
from ..runtime.bytes_triton import PTX, one_per_thread, unit_weights
from ..runtime.card import multiprocessors, shared_memory
from ..runtime.launch_triton import Launch, Tiles, await_inputs
from .gemm_split_k_triton import add_parts, corner, parts_in, store, store_part
from .gemm_staging_triton import SPAN, await_copy, start_copy
from .reference import GemmPlan, staging_pitch


@triton.jit(do_not_specialize=["runs"])
def reorder_kernel(
    out: tl.tensor, x: tl.tensor, runs: tl.tensor, TILE: tl.constexpr, EARLY: tl.constexpr, CHAINED: tl.constexpr
) -> None:
    """Each run of 64 values, seen as 4 x 8 pairs, becomes 8 x 4."""
    at = tl.program_id(0) * TILE + tl.arange(0, TILE)
    await_inputs(CHAINED, EARLY)
    values = tl.reshape(tl.load(x + at, mask=at < runs * 64), (TILE // 64, 4, 8, 2))
    tl.store(out + at, tl.reshape(tl.permute(values, (0, 2, 1, 3)), (TILE,)), mask=at < runs * 64)


@triton.jit
def add_product(acc: tl.tensor, weights: tl.tensor, x: tl.tensor) -> tl.tensor:
    """acc + weights @ x, finished before the loop goes on.

    Left to overlap steps on sm_90, Triton 3.6 decodes the next weights into registers that the tensor cores are still
    reading (triton-lang/triton#9433). An empty instruction that uses the result stops it from overlapping them.
    """
    acc = tl.dot(weights, x, acc)
    if PTX:
        acc = tl.inline_asm_elementwise("", "=f,0", [acc], tl.float32, True, 1)
    return acc


@triton.jit
def _handed_over(weights: tl.tensor) -> tl.tensor:
    """The safe way to overlap steps: a copy, made once the tensor cores have finished with the last one."""
    if PTX:
        tl.inline_asm_elementwise("wgmma.wait_group.sync.aligned 0; // $0", "=r", [], tl.int32, False, 1)
        weights = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [weights], weights.dtype, False, 2)
    return weights


@triton.jit
def _tokens(
    x: tl.tensor,
    tiles: tl.tensor,
    first_m: tl.tensor,
    step: tl.tensor,
    M: tl.tensor,
    K: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """[BLOCK_K, WIDTH] of x^T. Tokens past the end are dropped on the store."""
    if tiles is None:
        m = tl.minimum(first_m + tl.arange(0, WIDTH), M - 1)
        tokens = tl.load(x + m[None, :] * K + tl.arange(0, BLOCK_K)[:, None] + step * BLOCK_K)
    else:
        tokens = tiles.load([first_m, step * BLOCK_K]).T
    return tokens


@triton.jit(do_not_specialize=["M", "whole", "splits"])
def gemm_kernel(
    out: tl.tensor,
    x: tl.tensor,
    x_tiles: tl.tensor,
    more_tiles: tl.tensor,
    bias: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    stride_out: tl.tensor,
    whole: tl.tensor,
    splits: tl.tensor,
    raw: tl.tensor,
    table: tl.tensor,
    DECODE: tl.constexpr,
    PLAIN: tl.constexpr,
    BLOCK: tl.constexpr,
    SPAN_BYTES: tl.constexpr,
    ALIGNED: tl.constexpr,
    PITCH: tl.constexpr,
    BLOCK_M: tl.constexpr,
    MORE_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    OVERLAP: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """The first `whole` programs take a tile each. Each later tile is shared by `splits` programs.

    A tile has BLOCK_M + MORE_M tokens, and 16 weight rows for each warp. x is reordered, and has room for the parts
    behind it. K is a multiple of BLOCK_K.
    """
    STEPS: tl.constexpr = SPAN // BLOCK_K
    part, spans = tl.program_id(0) - whole, tl.cdiv(K, SPAN)
    tile = tl.where(part < 0, tl.program_id(0), whole + part // splits)
    first_m, first_n = corner(tile, M, BLOCK_M + MORE_M, BLOCK_N)
    first_span = tl.where(part < 0, 0, part % splits * spans // splits)
    stop_span = tl.where(part < 0, spans, (part % splits + 1) * spans // splits)
    start, stop = first_span * STEPS, tl.minimum(stop_span * STEPS, K // BLOCK_K)
    tl.assume(start < stop)  # with a path around the loop, ptxas waits for each wgmma before it issues the next
    row_bytes = K // BLOCK * (SPAN_BYTES * BLOCK // SPAN)
    stop_bytes = tl.minimum(stop_span * SPAN_BYTES, row_bytes)
    t = one_per_thread(raw, BLOCK_N * BLOCK_K // 16)

    # W can be read before the wait, because the kernel that reorders x has waited for everything before it.
    if PTX:
        start_copy(raw, first_n, first_span, N, row_bytes, stop_bytes, SPAN_BYTES, ALIGNED, PITCH, BLOCK_N)
    await_inputs(CHAINED)

    acc, buffer = tl.zeros((BLOCK_N, BLOCK_M), tl.float32), 0
    more = tl.zeros((BLOCK_N, MORE_M if MORE_M else 16), tl.float32)
    for step in range(start, stop):
        natural = tl.cast(step, tl.int32) & 0x7FFFFFFF  # known not to be negative, its divisions become shifts
        span, within = natural // STEPS, natural % STEPS
        # Each unit goes to the thread that the tensor cores will take it from.
        turn = t // (2 * BLOCK_N)
        row, unit = t // 32 % (BLOCK_N // 16) * 16 + turn % 2 * 8 + t // 4 % 8, turn // 2 * 4 + t % 4
        at = tl.minimum(first_n + row, N - 1) * row_bytes + span * SPAN_BYTES
        if PTX:
            if STEPS == 1 or within == 0:
                buffer = await_copy(span, PITCH, BLOCK_N)
                start_copy(raw, first_n, span + 1, N, row_bytes, stop_bytes, SPAN_BYTES, ALIGNED, PITCH, BLOCK_N)
            source, first = (buffer & ~15) + row * PITCH + (0 if ALIGNED else at & 15), tl.zeros_like(t)
        else:
            source, first = raw, at // (SPAN_BYTES * BLOCK // SPAN)
        units = unit_weights(source, first, within * (BLOCK_K // 16) + unit, table, DECODE, PLAIN, False)

        weights = tl.reshape(units.to(x.dtype.element_ty), (BLOCK_K // 64, 2, BLOCK_N // 16, 8, 4, 8, 2))
        weights = tl.reshape(tl.permute(weights, (2, 1, 3, 0, 5, 4, 6)), (BLOCK_N, BLOCK_K))
        if OVERLAP:
            weights = _handed_over(weights)
        tokens = _tokens(x, x_tiles, first_m, step, M, K, BLOCK_M, BLOCK_K)
        acc = tl.dot(weights, tokens, acc) if OVERLAP else add_product(acc, weights, tokens)
        if MORE_M:
            others = _tokens(x, more_tiles, first_m + BLOCK_M, step, M, K, MORE_M, BLOCK_K)
            more = tl.dot(weights, others, more) if OVERLAP else add_product(more, weights, others)

    if part < 0:
        store(out, acc, bias, first_m, first_n, M, N, stride_out)
        if MORE_M:
            store(out, more, bias, first_m + BLOCK_M, first_n, M, N, stride_out)
    else:
        own = parts_in(x, M, K) + part * ((BLOCK_M + MORE_M) * BLOCK_N)
        store_part(own, acc, M - first_m)
        if MORE_M:
            store_part(own + BLOCK_M * BLOCK_N, more, M - first_m - BLOCK_M)


# Programs that start early gain 3%, but are spread unevenly, at a cost of 20% on an H100, unless only one fits a
# multiprocessor. That is so for the plans that overlap, and a single wave of the others is padded to make it so.
_reorder = {early: Launch(reorder_kernel, TILE=2048, EARLY=early) for early in (False, True)}


@functools.cache
def _gemm(plan: GemmPlan, type_name: str, aligned: bool, least_shared: int) -> Launch:
    kind = BLOCK_TYPES[type_name]
    pitch = staging_pitch(kind, aligned)
    own_shared = max(2 * plan.block_n * pitch, least_shared - 2 * plan.stages * plan.tokens * plan.block_k)
    return Launch(
        gemm_kernel, own_shared, **reading(type_name),
        SPAN_BYTES=kind.nbytes(SPAN.value), ALIGNED=aligned, PITCH=pitch,
        BLOCK_M=plan.block_m, MORE_M=plan.more_m, BLOCK_N=plan.block_n, BLOCK_K=plan.block_k, OVERLAP=plan.overlap,
        num_warps=plan.block_n // 16, num_stages=plan.stages,
    )  # fmt: skip


class _Division(NamedTuple):
    launch: Launch
    whole: int  # tiles with a program of their own
    shared: int  # tiles with `splits` programs each
    splits: int
    early: bool


@functools.lru_cache(1024)
def _divide(plan: GemmPlan, type_name: str, m: int, n: int, k: int, device: torch.device) -> _Division:
    kind, spans, sms = BLOCK_TYPES[type_name], -(-k // SPAN.value), multiprocessors(device)
    tiles, room = -(-m // plan.tokens) * -(-n // plan.block_n), shared_memory(device)
    narrow = plan.tma and not plan.overlap
    # Two programs hide each other's waits, which pays where few tiles are split anyway and their parts stay long.
    paired = narrow and 2 * tiles <= sms and tiles * spans >= 8 * sms and 2 * plan.shared_memory <= room
    wave = sms * (2 if paired else plan.per_sm)

    def cost(splits: int) -> float:
        """In spans: starting and ending a program takes about one and a half, and adding the parts two."""
        return -(-(tiles % wave) * splits // wave) * (-(-spans // splits) + 1.5) + 2 * (splits > 1)

    splits = min(range(1, spans + 1), key=cost)
    shared = tiles % wave if splits > 1 else 0
    aligned = kind.nbytes(SPAN.value) % 16 == kind.nbytes(k) % 16 == 0
    alone = narrow and tiles + shared * (splits - 1) <= sms
    launch = _gemm(plan, type_name, aligned, (room // 2048 + 2) * 1024 if alone else 0)
    return _Division(launch, tiles - shared, shared, splits, alone or plan.overlap)


def gemm(plan: GemmPlan, out: Tensor, x: Tensor, raw: Tensor, type_name: str, bias: Tensor | None) -> None:
    """x is contiguous [M, K], in a 16-bit dtype."""
    (m, k), n, device, stride = x.shape, raw.shape[0], x.device, out.stride(0)
    launch, whole, shared, splits, early = _divide(plan, type_name, m, n, k, device)
    scratch = torch.empty(m * k + 2 * shared * splits * plan.tokens * plan.block_n, dtype=x.dtype, device=device)
    _reorder[early]((-(-m * k // 2048), 1), scratch, x, m * k // 64)
    x_tiles = Tiles(scratch, [m, k], [k, 1], [plan.block_m, plan.block_k]) if plan.tma else None
    more_tiles = Tiles(scratch, [m, k], [k, 1], [plan.more_m, plan.block_k]) if plan.tma and plan.more_m else None
    launch(
        (whole + shared * splits, 1), out, scratch, x_tiles, more_tiles, bias, m, n, k, stride, whole, splits,
        raw, table_for(raw, type_name),
    )  # fmt: skip
    if shared:
        add_parts(plan)((shared, -(-min(m, plan.tokens) // 16)), out, scratch, bias, m, n, k, stride, whole, splits)
