"""Per-frame group norm + SiLU + causal padding: two reads of x and one write. See norm_pad.py for the contract.

1. `moments_kernel` reduces each chunk of a frame's pixels to a mean and a sum of squared deviations per channel.
   It sums offsets from the chunk's first pixel, so a mean that dwarfs the spread does not cancel.
2. `statistics_kernel` merges a group's chunks and channels, in a fixed order.
3. `apply_kernel` walks the padded output and fetches each pixel from its mirror image.

Arithmetic is float32, rounded once on the store. Sizes are not specialised: a new resolution compiles nothing.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from .norm_pad import empty_output

# Elements that a program holds at once. On an H100, 128 channels of 17x256x256 take 337 us, and 383 with half this.
TILE = 4096
CHUNK_PIXELS = 512
TILES_PER_PROGRAM = 4


@triton.jit(do_not_specialize=["T", "W", "pixels", "chunks"])
def moments_kernel(
    x: tl.tensor,
    moments: tl.tensor,
    C: tl.tensor,
    T: tl.tensor,
    W: tl.tensor,
    pixels: tl.tensor,
    chunks: tl.tensor,
    stride_b: tl.tensor,
    stride_c: tl.tensor,
    stride_t: tl.tensor,
    stride_h: tl.tensor,
    stride_w: tl.tensor,
    CHUNK: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    slot = tl.program_id(0)
    frame, first = (slot // chunks).to(tl.int64), slot % chunks * CHUNK
    count = tl.minimum(pixels - first, CHUNK)
    c = tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C)
    x += frame // T * stride_b + frame % T * stride_t + c[None, :].to(tl.int64) * stride_c
    valid = c[None, :] < C

    origin = (first // W).to(tl.int64) * stride_h + (first % W).to(tl.int64) * stride_w
    pivot = tl.load(x + origin, mask=valid, other=0).to(tl.float32)
    total = tl.zeros((BLOCK_P, BLOCK_C), tl.float32)
    squares = tl.zeros((BLOCK_P, BLOCK_C), tl.float32)
    for start in range(0, count, BLOCK_P):
        i = start + tl.arange(0, BLOCK_P)[:, None]
        # Rows past the end read the pivot, and so add nothing.
        p = first + tl.where(i < count, i, 0)
        at = (p // W).to(tl.int64) * stride_h + (p % W).to(tl.int64) * stride_w
        offset = tl.load(x + at, mask=valid, other=0).to(tl.float32) - pivot
        total += offset
        squares += offset * offset

    shift = tl.sum(total, 0, keep_dims=True) / count
    moments += slot.to(tl.int64) * 2 * C + c[None, :]
    tl.store(moments, pivot + shift, mask=valid)
    tl.store(moments + C, tl.sum(squares, 0, keep_dims=True) - shift * shift * count, mask=valid)


@triton.jit(do_not_specialize=["C", "groups", "pixels", "chunks"])
def statistics_kernel(
    moments: tl.tensor,
    statistics: tl.tensor,
    C: tl.tensor,
    groups: tl.tensor,
    pixels: tl.tensor,
    chunks: tl.tensor,
    eps: tl.tensor,
    CHUNK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    frame, width = (tl.program_id(0) // groups).to(tl.int64), C // groups
    first = tl.program_id(0) % groups * width
    moments += frame * chunks * 2 * C + first
    lanes = tl.arange(0, BLOCK)

    pivot = tl.load(moments)
    total = tl.zeros((BLOCK,), tl.float32)
    squares = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, chunks * width, BLOCK):
        chunk, c = (start + lanes) // width, (start + lanes) % width
        valid = chunk < chunks
        count = tl.where(valid, tl.minimum(pixels - chunk * CHUNK, CHUNK), 0).to(tl.float32)
        at = moments + chunk.to(tl.int64) * 2 * C + c
        offset = tl.load(at, mask=valid, other=0) - pivot
        total += count * offset
        squares += count * offset * offset + tl.load(at + C, mask=valid, other=0)

    size = pixels.to(tl.float32) * width
    shift = tl.sum(total, 0) / size
    variance = tl.maximum(tl.sum(squares, 0) / size - shift * shift, 0.0)
    statistics += frame * 2 * C + first
    for start in range(0, width, BLOCK):
        tl.store(statistics + start + lanes, pivot + shift, mask=start + lanes < width)
        tl.store(statistics + C + start + lanes, 1.0 / tl.sqrt(variance + eps), mask=start + lanes < width)


@triton.jit
def _mirror(i: tl.tensor, size: tl.tensor) -> tl.tensor:
    return (size - 1 - tl.abs(size - 1 - tl.abs(i))).to(tl.int64)


@triton.jit(do_not_specialize=["T", "H", "W", "left", "top", "front", "out_w", "out_pixels", "tiles"])
def apply_kernel(
    x: tl.tensor,
    statistics: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    C: tl.tensor,
    T: tl.tensor,
    H: tl.tensor,
    W: tl.tensor,
    left: tl.tensor,
    top: tl.tensor,
    front: tl.tensor,
    out_w: tl.tensor,
    out_pixels: tl.tensor,
    tiles: tl.tensor,
    stride_b: tl.tensor,
    stride_c: tl.tensor,
    stride_t: tl.tensor,
    stride_h: tl.tensor,
    stride_w: tl.tensor,
    SPAN: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    out_frame = tl.program_id(0) // tiles
    b, t = (out_frame // (T + front)).to(tl.int64), (out_frame % (T + front) - front).to(tl.int64)
    c = tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
    # The zero frames in front read nothing, and their statistics are masked to zero.
    real = (c < C) & (t >= 0)
    x += b * stride_b + t * stride_t + c.to(tl.int64) * stride_c
    out += out_frame.to(tl.int64) * out_pixels * C + c
    if weight is not None:
        statistics += (b * T + t) * 2 * C + c
        mean = tl.load(statistics, mask=real, other=0)
        gain = tl.load(statistics + C, mask=real, other=0) * tl.load(weight + c, mask=real, other=0).to(tl.float32)
        if bias is not None:
            shift = tl.load(bias + c, mask=real, other=0).to(tl.float32)

    first = tl.program_id(0) % tiles * SPAN
    for start in range(first, tl.minimum(first + SPAN, out_pixels), BLOCK_P):
        p = start + tl.arange(0, BLOCK_P)[:, None]
        at = _mirror(p // out_w - top, H) * stride_h + _mirror(p % out_w - left, W) * stride_w
        y = tl.load(x + at, mask=(p < out_pixels) & real, other=0)
        if weight is not None:
            z = (y.to(tl.float32) - mean) * gain
            if bias is not None:
                z += shift
            y = (z / (1.0 + tl.exp(-z))).to(y.dtype)
        tl.store(out + p.to(tl.int64) * C, y, mask=(p < out_pixels) & (c < C))


def _statistics(x: Tensor, groups: int, eps: float, block_c: int) -> Tensor:
    """float32 [frames, 2, C]: for each channel, its group's mean and reciprocal deviation."""
    b, c, t, h, w = x.shape
    chunks = -(-h * w // CHUNK_PIXELS)
    moments = torch.empty((b * t, chunks, 2, c), dtype=torch.float32, device=x.device)
    statistics = torch.empty((b * t, 2, c), dtype=torch.float32, device=x.device)
    moments_kernel[(b * t * chunks, -(-c // block_c))](
        x, moments, c, t, w, h * w, chunks, *x.stride(), CHUNK_PIXELS, TILE // block_c, block_c
    )
    statistics_kernel[(b * t * groups,)](moments, statistics, c, groups, h * w, chunks, eps, CHUNK_PIXELS, 512)
    return statistics


def norm_pad(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, groups: int, eps: float, pad: Sequence[int]
) -> Tensor:
    b, c, t, h, w = x.shape
    left, _, top, _, front = pad
    block_c = min(128, 1 << (c - 1).bit_length())
    block_p = min(TILE // block_c, 256)
    statistics = None if weight is None else _statistics(x, groups, eps, block_c)
    out = empty_output(x, pad)
    out_h, out_w = out.shape[3:]
    span = block_p * TILES_PER_PROGRAM
    tiles = -(-out_h * out_w // span)
    apply_kernel[(b * (t + front) * tiles, -(-c // block_c))](
        x, statistics, weight, bias, out, c, t, h, w, left, top, front, out_w, out_h * out_w, tiles,
        *x.stride(), span, block_p, block_c,
    )  # fmt: skip
    return out
