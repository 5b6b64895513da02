"""spread_add.py with whole vectors of channels, where torch finds the place of each value by itself."""

import functools

import triton
import triton.language as tl

from ..runtime.launch_triton import Launch, await_inputs
from .spread_add import SpreadAdd

BLOCK = 512


@triton.jit(do_not_specialize=["T", "H", "W", "missing"])
def spread_add_kernel(
    out: tl.tensor,
    x: tl.tensor,
    T: tl.tensor,
    H: tl.tensor,
    W: tl.tensor,
    missing: tl.tensor,
    x_batch: tl.tensor,
    C: tl.tensor,
    STEP: tl.constexpr,
    TIME: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """A program takes one voxel of x, which has STEP channels for each of `out`."""
    voxel, c = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    b, t, h, w = (voxel // (T * H * W)).to(tl.int64), voxel // (H * W) % T, voxel // W % H, voxel % W
    cell, wide = tl.arange(0, 4 * TIME)[:, None], tl.program_id(1) * BLOCK * STEP + tl.arange(0, BLOCK * STEP)[None, :]
    frame = t * TIME + cell // 4 - missing
    row = (b * (T * TIME - missing) + frame) * 2 * H + 2 * h + cell // 2 % 2
    out, present = out + (row * 2 * W + 2 * w + cell % 2) * C + c, (frame >= 0) & (c < C)
    x += b * x_batch + (voxel % (T * H * W)).to(tl.int64) * C * STEP
    await_inputs(CHAINED)
    added = tl.load(x + wide, mask=wide < C * STEP).to(tl.float32)
    if STEP == 2:
        even, odd = tl.split(tl.reshape(added, (1, BLOCK, 2)))
        added = tl.where(cell < 2 * TIME, even, odd)
    tl.store(out, tl.load(out, mask=present).to(tl.float32) + added, mask=present)


@functools.cache
def _launch(step: int, in_time: int) -> Launch:
    return Launch(spread_add_kernel, STEP=step, TIME=in_time, BLOCK=BLOCK)


def spread_add_(call: SpreadAdd) -> None:
    """Both are channels-last, and x may be some frames of a longer clip."""
    (b, wide, t, h, w), c = call.x.shape, call.out.shape[1]
    launch = _launch(wide // c, call.in_time)
    launch((b * t * h * w, -(-c // BLOCK)), call.out, call.x, t, h, w, call.missing, call.x.stride(0), c)
