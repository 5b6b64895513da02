"""Norm + SiLU + upsampling + padding in one write. See norm_pad.py for the contract.

`apply_kernel` walks the padded output and fetches each pixel from its source, which is all that an RMS norm needs.
A group norm reads x once before that. Its domain is a frame or a clip:
1. `moments_kernel` reduces each chunk of a domain's pixels to a mean and a sum of squared deviations per channel.
   It sums offsets from the chunk's first pixel, so a mean that dwarfs the spread does not cancel.
2. `statistics_kernel` merges a group's chunks and channels, in a fixed order.

Arithmetic is float32, rounded once on the store. Sizes are not specialised: a new resolution compiles nothing.
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.card import multiprocessors
from ..runtime.launch_triton import Launch, await_inputs
from ..transformer.activate_triton import sigmoid
from .channels_last import channels_last
from .norm_pad import BORDERS, GROUP_NORMS, NormPad

# The elements that a program holds at once, and how many such tiles it takes in turn. An RMS norm waits for each
# tile's sums, and so does better with more and smaller programs.
RMS_TILE, RMS_TURNS, TILE, TURNS = 1024, 8, 4096, 2
GROUP_BLOCK = 128  # channels
# Ending a program costs more with each channel, so there are few, and they are narrow. On an H100, all of a norm on
# 256 channels of 9x128x128 takes 89 us, and 97 with three programs of 128 channels for each multiprocessor.
MOMENTS_BLOCK, MOMENTS_TILE, MOMENTS_WARPS, MOMENTS_LOADS, MOMENTS_PER_SM = 64, 4096, 16, 4, 2


@triton.jit(do_not_specialize=["pixels", "chunk", "chunks"])
def moments_kernel(
    x: tl.tensor,
    moments: tl.tensor,
    C: tl.tensor,
    pixels: tl.tensor,
    chunk: tl.tensor,
    chunks: tl.tensor,
    BLOCK_P: tl.constexpr,
    BLOCK_C: tl.constexpr,
    LOADS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    # Backwards: x's end was written last and is still in L2, and its start is then there for the next pass.
    program, c_tiles = tl.num_programs(0) - 1 - tl.program_id(0), tl.cdiv(C, BLOCK_C)
    slot, c = program // c_tiles, program % c_tiles * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
    first = slot % chunks * chunk
    count, valid = tl.minimum(pixels - first, chunk), c < C
    x += ((slot // chunks).to(tl.int64) * pixels + first) * C + c
    await_inputs(CHAINED)

    pivot = tl.load(x, mask=valid, other=0).to(tl.float32)
    total = tl.zeros((BLOCK_P, BLOCK_C), tl.float32)
    squares = tl.zeros((BLOCK_P, BLOCK_C), tl.float32)
    for start in range(0, count, LOADS * BLOCK_P):
        for load in tl.static_range(LOADS):  # all in flight at once
            i = start + load * BLOCK_P + tl.arange(0, BLOCK_P)[:, None]
            # Rows past the end read the pivot, and so add nothing.
            offset = tl.load(x + tl.where(i < count, i, 0) * C, mask=valid, other=0).to(tl.float32) - pivot
            total += offset
            squares += offset * offset

    shift = tl.sum(total, 0, keep_dims=True) / count
    moments += slot.to(tl.int64) * 2 * C + c
    tl.store(moments, pivot + shift, mask=valid)
    tl.store(moments + C, tl.sum(squares, 0, keep_dims=True) - shift * shift * count, mask=valid)


@triton.jit(do_not_specialize=["C", "groups", "pixels", "chunk", "chunks"])
def statistics_kernel(
    moments: tl.tensor,
    statistics: tl.tensor,
    C: tl.tensor,
    groups: tl.tensor,
    pixels: tl.tensor,
    chunk: tl.tensor,
    chunks: tl.tensor,
    eps: tl.tensor,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    domain, width = (tl.program_id(0) // groups).to(tl.int64), C // groups
    first = tl.program_id(0) % groups * width
    moments += domain * chunks * 2 * C + first
    lanes = tl.arange(0, BLOCK)
    await_inputs(CHAINED)

    pivot = tl.load(moments)
    total = tl.zeros((BLOCK,), tl.float32)
    squares = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, chunks * width, BLOCK):
        slot, c = (start + lanes) // width, (start + lanes) % width
        valid = slot < chunks
        count = tl.where(valid, tl.minimum(pixels - slot * chunk, chunk), 0).to(tl.float32)
        at = moments + slot * 2 * C + c
        offset = tl.load(at, mask=valid, other=0) - pivot
        total += count * offset
        squares += count * offset * offset + tl.load(at + C, mask=valid, other=0)

    size = pixels.to(tl.float32) * width
    shift = tl.sum(total, 0) / size
    variance = tl.maximum(tl.sum(squares, 0) / size - shift * shift, 0.0)
    statistics += domain * 2 * C + first
    for start in range(0, width, BLOCK):
        tl.store(statistics + start + lanes, pivot + shift, mask=start + lanes < width)
        tl.store(statistics + C + start + lanes, 1.0 / tl.sqrt(variance + eps), mask=start + lanes < width)


@triton.jit
def _source(i: tl.tensor, size: tl.tensor, border: tl.tensor, doubled: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Where position `i` along an upsampled axis comes from, and whether it is anything but a border of zeros."""
    last = (size << doubled) - 1
    clamped = tl.minimum(tl.maximum(i, 0), last)
    # `border` indexes BORDERS.
    return tl.where(border == 1, 2 * clamped - i, clamped) >> doubled, (border != 0) | (clamped == i)


@triton.jit(
    do_not_specialize=[
        "T", "H", "W", "left", "top", "border", "in_time", "doubled", "dropped", "out_t", "out_h", "out_w", "span",
        "per_frame", "per_clip",
    ]
)  # fmt: skip
def apply_kernel(
    x: tl.tensor,
    statistics: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    C: tl.tensor,
    T: tl.tensor,
    H: tl.tensor,
    W: tl.tensor,
    left: tl.tensor,
    top: tl.tensor,
    border: tl.tensor,
    in_time: tl.tensor,
    doubled: tl.tensor,
    dropped: tl.tensor,
    out_t: tl.tensor,
    out_h: tl.tensor,
    out_w: tl.tensor,
    span: tl.tensor,
    per_frame: tl.tensor,
    per_clip: tl.tensor,
    stride_b: tl.tensor,
    stride_c: tl.tensor,
    stride_t: tl.tensor,
    stride_h: tl.tensor,
    stride_w: tl.tensor,
    BLOCK_P: tl.constexpr,
    BLOCK_C: tl.constexpr,
    RMS: tl.constexpr,
    SILU: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """A program writes up to `span` pixels of one row. The `per_*` flags are the statistics' and the vectors'."""
    c_tiles, spans = tl.cdiv(C, BLOCK_C), tl.cdiv(out_w, span)
    piece, c = tl.program_id(0) // c_tiles, tl.program_id(0) % c_tiles * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
    row, first = piece // spans, piece % spans * span
    b, t = row // (out_h * out_t), (row // out_h % out_t + dropped) // in_time
    h, real_row = _source(row % out_h - top, H, border, doubled)
    x += b.to(tl.int64) * stride_b + t.to(tl.int64) * stride_t + h.to(tl.int64) * stride_h + c.to(tl.int64) * stride_c
    out += row.to(tl.int64) * out_w * C + c
    valid = c < C
    await_inputs(CHAINED)

    gain = 1.0
    if scale is not None:
        gain = tl.load(scale + b * per_clip * C + c, mask=valid, other=0).to(tl.float32)
    if shift is not None:
        offset = tl.load(shift + b * per_clip * C + c, mask=valid, other=0).to(tl.float32)
    if statistics is not None:
        statistics += tl.where(per_frame != 0, b * T + t, b) * 2 * C + c
        mean = tl.load(statistics, mask=valid, other=0)
        gain *= tl.load(statistics + C, mask=valid, other=0)

    end = tl.minimum(first + span, out_w)
    for start in range(first, end, BLOCK_P):
        p = start + tl.arange(0, BLOCK_P)[:, None]
        w, real = _source(p - left, W, border, doubled)
        y = tl.load(x + w.to(tl.int64) * stride_w, mask=(p < end) & valid, other=0)
        z = y.to(tl.float32)
        if RMS:
            z *= tl.rsqrt(tl.sum(z * z, 1, keep_dims=True) / C + eps)
        if statistics is not None:
            z -= mean
        z *= gain
        if shift is not None:
            z += offset
        if SILU:
            z *= sigmoid(z)
        tl.store(out + p * C, tl.where(real & real_row, z, 0.0).to(y.dtype), mask=(p < end) & valid)


_FEW_MOMENTS, _MANY_MOMENTS = Launch(statistics_kernel, BLOCK=256), Launch(statistics_kernel, BLOCK=2048, num_warps=8)


@functools.cache
def _moments(block_p: int, block_c: int) -> Launch:
    return Launch(moments_kernel, BLOCK_P=block_p, BLOCK_C=block_c, LOADS=MOMENTS_LOADS, num_warps=MOMENTS_WARPS)


@functools.cache
def _apply(block_p: int, block_c: int, rms: bool, silu: bool) -> Launch:
    return Launch(
        apply_kernel, BLOCK_P=block_p, BLOCK_C=block_c, RMS=rms, SILU=silu, num_warps=min(max(block_c // 1024, 4), 16)
    )


def _group_statistics(x: Tensor, domains: int, groups: int, eps: float) -> Tensor:
    """float32 [domains, 2, C]: for each channel, its group's mean and reciprocal deviation."""
    c = x.shape[1]
    block_c = min(1 << (c - 1).bit_length(), MOMENTS_BLOCK)
    block_p = min(MOMENTS_TILE // block_c, 256)
    pixels, c_tiles = x.numel() // (domains * c), -(-c // block_c)
    wanted = max(1, MOMENTS_PER_SM * multiprocessors(x.device) // (domains * c_tiles))
    step = block_p * MOMENTS_LOADS
    chunk = step * min(-(-pixels // (wanted * step)), 128)  # longer float32 sums would lose digits
    chunks = -(-pixels // chunk)
    moments = x.new_empty((domains, chunks, 2, c), dtype=torch.float32)
    statistics = x.new_empty((domains, 2, c), dtype=torch.float32)
    _moments(block_p, block_c)((domains * chunks * c_tiles, 1), x, moments, c, pixels, chunk, chunks)
    merge = _FEW_MOMENTS if chunks * c <= 512 * groups else _MANY_MOMENTS
    merge((domains * groups, 1), moments, statistics, c, groups, pixels, chunk, chunks, eps)
    return statistics


def norm_pad(call: NormPad) -> Tensor:
    """The factor in space is 1 or 2, and the scale and shift have one shape."""
    x, (b, c, t, h, w), rms = call.x, call.x.shape, call.norm == "rms"
    (left, _, top, _), (in_time, in_space, dropped) = call.pad, call.upsample
    block_c = 1 << (c - 1).bit_length()
    block_c = block_c if rms else min(block_c, GROUP_BLOCK)
    tile, turns = (RMS_TILE, RMS_TURNS) if rms else (TILE, TURNS)
    block_p, statistics, per_frame = min(max(tile // block_c, 1), 256), None, int(call.norm == "frame")
    if call.norm in GROUP_NORMS:
        x = channels_last(x)
        statistics = _group_statistics(x, b * t if per_frame else b, call.groups, call.eps)
    out = call.empty_output()
    out_t, out_h, out_w = out.shape[2:]
    spans = max(1, round(out_w / (block_p * turns)))
    span = -(-out_w // (spans * block_p)) * block_p
    _apply(block_p, block_c, rms, call.silu)(
        (b * out_t * out_h * -(-out_w // span) * -(-c // block_c), 1), x, statistics, call.scale, call.shift, out,
        call.eps, c, t, h, w, left, top, BORDERS.index(call.border), in_time, in_space - 1, dropped, out_t, out_h,
        out_w, span, per_frame, int(call.per_clip), *x.stride(),
    )  # fmt: skip
    return out
