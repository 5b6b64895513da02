"""Turns a 3x3 convolution of a doubled clip into four 2x2 ones of the clip as it is, which take 4/9 of the products.

Each of the four gives one pixel of every 2x2 cell, and its weights are sums of the taps that meet the same pixel.
Rounded to bf16, those sums would add as much error as the result's own rounding. So both operands become fp16, each
scaled by a power of two into its range. That leaves the clip exact, and the sums an eighth of that error.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.launch_triton import Launch, await_inputs
from .conv3d import Conv

BLOCK, BLOCK_C = 4096, 128


class Cells(NamedTuple):
    x: Tensor  # all the frames, channels-last
    filters: Tensor  # [2 x 2 x N, KT x chunks x 2 x 2 x chunk]
    gain: Tensor  # float32 [N], which undoes both scales


@triton.jit
def _scales(peak: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The power of two that brings `peak` just below 2 ** 15, and its reciprocal. 1 if it is not finite."""
    exponent = peak.to(tl.float32).to(tl.int32, bitcast=True) >> 23 & 255
    exponent = tl.where(exponent == 255, 141, tl.maximum(exponent, 16))
    return (268 - exponent << 23).to(tl.float32, bitcast=True), (exponent - 14 << 23).to(tl.float32, bitcast=True)


@triton.jit
def to_half_kernel(
    x: tl.tensor, peak: tl.tensor, out: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr, CHAINED: tl.constexpr
) -> None:
    # Backwards: x's end was read last and is still in L2.
    at = (tl.num_programs(0) - 1 - tl.program_id(0)).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    await_inputs(CHAINED)
    scale, _ = _scales(tl.load(peak))
    tl.store(out + at, tl.load(x + at, mask=at < size).to(tl.float32) * scale, mask=at < size)


@triton.jit
def _meets(tap: tl.tensor, pixel: tl.tensor, source: tl.tensor) -> tl.tensor:
    """Along one axis: whether this of three taps, for this pixel of a cell, falls on this of its two sources."""
    return (tap + 1 - pixel) >> 1 == source


@triton.jit(do_not_specialize=["N", "KT"])
def cell_filters_kernel(
    weight: tl.tensor,
    peak: tl.tensor,
    out: tl.tensor,
    gain: tl.tensor,
    N: tl.tensor,
    C: tl.tensor,
    KT: tl.tensor,
    chunk: tl.tensor,
    BLOCK: tl.constexpr,
    BLOCK_C: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """A program takes one output channel of a contiguous weight, and gives it a scale of its own."""
    n, size, which = tl.program_id(0), C * KT * 9, tl.arange(0, 16)[:, None]  # a pixel of the cell, and then a source
    weight += n * size
    await_inputs(CHAINED)

    largest = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, size, BLOCK):
        at = start + tl.arange(0, BLOCK)
        largest = tl.maximum(largest, tl.abs(tl.load(weight + at, mask=at < size, other=0).to(tl.float32)))
    scale, back = _scales(4 * tl.max(largest, 0))
    _, clip_back = _scales(tl.load(peak))
    tl.store(gain + n, back * clip_back)

    for step in range(KT * tl.cdiv(C, BLOCK_C)):
        kt, c = step % KT, step // KT * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
        total = tl.zeros((16, BLOCK_C), tl.float32)
        for tap in tl.static_range(9):
            values = tl.load(weight + (c * KT + kt) * 9 + tap, mask=c < C, other=0).to(tl.float32)
            meets = _meets(tap // 3, which >> 3, which >> 1 & 1) & _meets(tap % 3, which >> 2 & 1, which & 1)
            total += tl.where(meets, values, 0.0)
        row = ((which >> 2) * N + n) * KT + kt
        tl.store(out + row * 4 * C + (c // chunk * 4 + which % 4) * chunk + c % chunk, total * scale, mask=c < C)


_to_half, _filters = Launch(to_half_kernel, BLOCK=BLOCK), Launch(cell_filters_kernel, BLOCK=1024, BLOCK_C=BLOCK_C)


def cells(call: Conv, chunk: int) -> Cells:
    """`chunk` divides the input channels."""
    x, (n, c, kt) = call._replace(doubled=False).joined(last=True), call.weight.shape[:3]
    peak, half = torch.linalg.vector_norm(x, torch.inf), torch.empty_like(x, dtype=torch.float16)
    filters, gain = half.new_empty((4 * n, 4 * kt * c)), x.new_empty(n, dtype=torch.float32)
    _to_half((-(-x.numel() // BLOCK), 1), x, peak, half, x.numel())
    _filters((n, 1), call.weight.contiguous(), peak, filters, gain, n, c, kt, chunk)
    return Cells(half, filters, gain)
