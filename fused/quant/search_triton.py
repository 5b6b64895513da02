"""The search of gguf/types/search.py in one pass, which reads each weight once and tries every start in registers.

A tile is [blocks, groups, weights of a group]. Only a fit's error, scale and minimum are kept, since its levels
follow from those. Torch packs the result into the type's bytes.
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...gguf.types import search
from ...gguf.types.blocks import BLOCK_TYPES
from ...gguf.types.quantizers import QUANTIZERS, packed
from ..runtime.launch_triton import Launch, await_inputs

TILE_WEIGHTS = 1024
REFITS, FP16_MAX, FP16_STEP = (tl.constexpr(each) for each in (search.REFITS, search.FP16_MAX, search.FP16_STEP))


@triton.jit
def _over(top: tl.tensor, bottom: tl.tensor) -> tl.tensor:
    none = tl.abs(bottom) < 1e-36  # whose inverse would overflow
    return tl.where(none, 0.0, top / tl.where(none, 1.0, bottom))


@triton.jit
def _clamped(values: tl.tensor, least: tl.tensor, most: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(values, least), most)


@triton.jit
def _half(values: tl.tensor) -> tl.tensor:
    return _clamped(values, -FP16_MAX, FP16_MAX).to(tl.float16).to(tl.float32)


@triton.jit
def _sum(values: tl.tensor, WHOLE: tl.constexpr) -> tl.tensor:
    sums = tl.sum(values, 2, keep_dims=True)
    if WHOLE:
        sums = tl.sum(sums, 1, keep_dims=True)
    return sums


@triton.jit
def _extreme(values: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    low, high = tl.min(values, AXIS, keep_dims=True), tl.max(values, AXIS, keep_dims=True)
    return tl.where(high >= -low, high, low)


@triton.jit
def _levels(
    x: tl.tensor, scale: tl.tensor, minimum: tl.tensor, table: tl.tensor, LEAST: tl.constexpr, MOST: tl.constexpr
) -> tl.tensor:
    values = _clamped((x + minimum) * _over(1.0, scale), LEAST, MOST)
    if table is None:
        levels = tl.floor(values + 0.5)
    else:
        levels = tl.load(table + (tl.ceil(2 * values).to(tl.int32) - 2 * LEAST))
    return levels


@triton.jit
def _error(x: tl.tensor, w: tl.tensor, scale: tl.tensor, minimum: tl.tensor, levels: tl.tensor) -> tl.tensor:
    rest = x + minimum - scale * levels
    return _sum(w * rest * rest, False)


@triton.jit
def _least_squares(
    x: tl.tensor, w: tl.tensor, a: tl.tensor, b: tl.tensor, MINIMA: tl.constexpr, WHOLE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The p and q for which `p * a - q * b` is closest to x, and the p for a q of 0."""
    aa = _sum(w * a * a, WHOLE)
    alone = _over(_sum(w * a * x, WHOLE), aa)
    p, q = alone, tl.zeros_like(alone)
    if MINIMA:
        along = _over(_sum(w * a * b, WHOLE), aa)
        rest = b - a * along
        size = _sum(w * rest * rest, WHOLE)
        q = tl.where(size > 1e-6 * _sum(w * b * b, WHOLE), -_over(_sum(w * rest * x, WHOLE), size), 0.0)
        p = alone + q * along
    return p, q, alone


@triton.jit
def _refitted(
    x: tl.tensor, w: tl.tensor, levels: tl.tensor, MINIMA: tl.constexpr, GROUPS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    scale, minimum, alone = _least_squares(x, w, levels, 1.0, MINIMA, False)
    if MINIMA and GROUPS > 1:  # the integer minima are not negative
        scale, minimum = tl.maximum(tl.where(minimum < 0, alone, scale), 0.0), tl.maximum(minimum, 0.0)
    return scale, minimum


@triton.jit
def _better(
    error: tl.tensor, scale: tl.tensor, minimum: tl.tensor, new: tl.tensor, other: tl.tensor, its_minimum: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    wins = new < error
    return tl.where(wins, new, error), tl.where(wins, other, scale), tl.where(wins, its_minimum, minimum)


@triton.jit
def _free_fit(
    x: tl.tensor,
    w: tl.tensor,
    table: tl.tensor,
    LEAST: tl.constexpr,
    MOST: tl.constexpr,
    MINIMA: tl.constexpr,
    GROUPS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    extreme, low, high = _extreme(x, 2), tl.min(x, 2, keep_dims=True), tl.max(x, 2, keep_dims=True)
    if GROUPS > 1:
        low = tl.minimum(low, 0.0)
    zero = tl.zeros_like(low)
    error, best_scale, best_minimum = zero + float("inf"), zero, zero
    for start in range(16 if MINIMA else 12):
        if MINIMA:
            below, above = (start // 4 - 1) * 0.3, (start % 4 - 1) * 0.3
            scale = (high - low) / (MOST + below + above)
            minimum = -(low + below * scale)
            if GROUPS > 1:
                minimum = tl.maximum(minimum, 0.0)
        else:
            beyond = (start % 6 - 2) * (1 / 3 if table is None else 6.0)
            scale, minimum = extreme / tl.where(start < 6, LEAST - beyond, MOST + beyond), zero
        levels = _levels(x, scale, minimum, table, LEAST, MOST)
        new = _error(x, w, scale, minimum, levels)
        error, best_scale, best_minimum = _better(error, best_scale, best_minimum, new, scale, minimum)
        scale, minimum = _refitted(x, w, levels, MINIMA, GROUPS)
        new = _error(x, w, scale, minimum, _levels(x, scale, minimum, table, LEAST, MOST))
        error, best_scale, best_minimum = _better(error, best_scale, best_minimum, new, scale, minimum)
    for _ in range(REFITS):
        scale, minimum = _refitted(x, w, _levels(x, best_scale, best_minimum, table, LEAST, MOST), MINIMA, GROUPS)
        new = _error(x, w, scale, minimum, _levels(x, scale, minimum, table, LEAST, MOST))
        error, best_scale, best_minimum = _better(error, best_scale, best_minimum, new, scale, minimum)
    return best_scale, best_minimum


@triton.jit
def _integer(values: tl.tensor, unit: tl.tensor, step: tl.tensor, LEAST: tl.constexpr, MOST: tl.constexpr) -> tl.tensor:
    """Steps 0, 1 and 2 give the nearest, the one below it and the one above."""
    return _clamped(tl.floor(_over(values, unit) + 0.5) + tl.where(step == 2, 1, -step), LEAST, MOST)


@triton.jit(do_not_specialize=["blocks", "row_blocks"])
def search_kernel(
    units_out: tl.tensor,
    integers_out: tl.tensor,
    levels_out: tl.tensor,
    values: tl.tensor,
    columns: tl.tensor,
    table: tl.tensor,
    blocks: tl.tensor,
    row_blocks: tl.tensor,
    LEAST: tl.constexpr,
    MOST: tl.constexpr,
    LEAST_SCALE: tl.constexpr,
    MOST_SCALE: tl.constexpr,
    LEAST_MINIMUM: tl.constexpr,
    MOST_MINIMUM: tl.constexpr,
    BLOCKS: tl.constexpr,
    GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    MINIMA: tl.constexpr = MOST_MINIMUM > 0
    SCALES: tl.constexpr = 3 if MOST_SCALE > LEAST_SCALE else 1
    TRIES: tl.constexpr = SCALES * (3 if MOST_MINIMUM > LEAST_MINIMUM else 1)
    block = (tl.program_id(0).to(tl.int64) * BLOCKS + await_inputs(CHAINED) + tl.arange(0, BLOCKS))[:, None, None]
    present, block = block < blocks, tl.minimum(block, blocks - 1)
    group = tl.arange(0, GROUPS)[None, :, None]
    within = group * SIZE + tl.arange(0, SIZE)[None, None, :]
    x = tl.load(values + block * (GROUPS * SIZE) + within).to(tl.float32)
    w = tl.load(columns + block % row_blocks * (GROUPS * SIZE) + within)

    free_scale, free_minimum = _free_fit(x, w, table, LEAST, MOST, MINIMA, GROUPS)
    unit = _extreme(free_scale, 1) / (LEAST_SCALE if -LEAST_SCALE > MOST_SCALE else MOST_SCALE)
    unit_minimum = _extreme(free_minimum, 1) / (MOST_MINIMUM if MINIMA else 1)
    zero = tl.zeros_like(free_scale)
    d, dmin, total = unit, unit_minimum, tl.zeros_like(unit) + float("inf")
    scales, minima = zero, zero
    for attempt in range(2 + REFITS):
        if attempt == 1:  # among fp16's subnormals, the nearest may cut the largest weights off
            unit += tl.where(unit == 0, 0.0, tl.where(unit < 0, -FP16_STEP / 2, FP16_STEP / 2))
            unit_minimum += tl.where(unit_minimum == 0, 0.0, tl.where(unit_minimum < 0, -FP16_STEP / 2, FP16_STEP / 2))
        if attempt > 1:
            multiples = scales * _levels(x, d * scales, dmin * minima, table, LEAST, MOST)
            unit, unit_minimum, unused = _least_squares(x, w, multiples, minima, MINIMA, True)  # noqa: RUF059
        new_d, new_dmin = _half(unit), _half(unit_minimum)
        error, new_scales, new_minima = zero + float("inf"), zero, zero
        for at in range(TRIES):
            scale = _integer(free_scale, new_d, at % SCALES, LEAST_SCALE, MOST_SCALE)
            minimum = _integer(free_minimum, new_dmin, at // SCALES, LEAST_MINIMUM, MOST_MINIMUM)
            step, offset = new_d * scale, new_dmin * minimum
            new = _error(x, w, step, offset, _levels(x, step, offset, table, LEAST, MOST))
            error, new_scales, new_minima = _better(error, new_scales, new_minima, new, scale, minimum)
        new_total = tl.sum(error, 1, keep_dims=True)
        wins = new_total < total
        scales, minima = tl.where(wins, new_scales, scales), tl.where(wins, new_minima, minima)
        total, d, dmin = _better(total, d, dmin, new_total, new_d, new_dmin)

    tl.store(units_out + block * 2, d.to(tl.float16), mask=present)
    tl.store(units_out + block * 2 + 1, dmin.to(tl.float16), mask=present)
    tl.store(integers_out + block * (2 * GROUPS) + group, scales.to(tl.int8), mask=present)
    tl.store(integers_out + block * (2 * GROUPS) + GROUPS + group, minima.to(tl.int8), mask=present)
    levels = _levels(x, d * scales, dmin * minima, table, LEAST, MOST)
    tl.store(levels_out + block * (GROUPS * SIZE) + within, levels.to(tl.int8), mask=present)


@functools.cache
def _launch(type_name: str) -> Launch:
    grid, size = QUANTIZERS[type_name][0], BLOCK_TYPES[type_name].block_size
    names = ("LEAST", "MOST", "LEAST_SCALE", "MOST_SCALE", "LEAST_MINIMUM", "MOST_MINIMUM")
    limits = dict(zip(names, (*grid.levels, *grid.scales, *(grid.minima or (0, 0))), strict=True))
    return Launch(search_kernel, **limits, BLOCKS=TILE_WEIGHTS // size, GROUPS=grid.groups, SIZE=size // grid.groups)


def encode(values: Tensor, columns: Tensor, type_name: str) -> Tensor:
    """Contiguous [N, K] and float32 [K] to uint8 [N, row bytes]."""
    grid, size = QUANTIZERS[type_name][0], BLOCK_TYPES[type_name].block_size
    blocks = values.numel() // size
    units = values.new_empty((blocks, 2), dtype=torch.float16)
    integers, levels = (values.new_empty((blocks, width), dtype=torch.int8) for width in (2 * grid.groups, size))
    table = grid.nearest_by_half_step(values.device) if grid.codebook else None
    programs = -(-values.numel() // TILE_WEIGHTS)
    _launch(type_name)((programs, 1), units, integers, levels, values, columns, table, blocks, len(columns) // size)
    scales, minima = integers.long().chunk(2, 1)
    codes = grid.codes(levels.float()) if grid.codebook else levels.view(torch.uint8) + -grid.levels[0]  # which wraps
    found = search.Blocks(units[:, :1], units[:, 1:], scales, minima, codes)
    return packed(found, type_name).view(len(values), -1)
