"""3D convolution as an implicit GEMM, with bias and residual in the epilogue. See conv3d.py for the contract.

Rows are output voxels, columns are output channels, and K is taps x input channels. Operands are channels-last,
fp16 or bf16. Sums are float32 and rounded once; `Tiling.fp16_sum` keeps them in fp16 instead, which is lossy.
A tile lies within one frame, so each step reads from one of x, `older` and `newer`, and steps on zeros are left out.

- Without TMA, the kernel computes addresses and serves any stride and width. The KW taps of a kernel row are one
  contiguous run of KW x C values, so even a 3-channel input fills most of a K step.
- With TMA (sm_90 and later, spatial stride 1), it views a clip as [voxels, C], where each tap is a constant row offset
  that the copy engine can fetch. It computes every position of the padded frame and drops those outside the output.
- Given a `gain`, it makes the four convolutions of cells_triton.py, without TMA. The sizes are then those of one.
"""

import functools
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ..runtime.launch_triton import Launch, Tiles, await_inputs
from .cells_triton import cells
from .channels_last import channels_last, dense_frames
from .conv3d import Conv
from .conv3d_plans import Plan, Tiling


@triton.jit
def _next_step(
    inner: tl.tensor,
    middle: tl.tensor,
    outer: tl.tensor,
    inner_end: tl.tensor,
    middle_end: tl.tensor,
    STEP: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Advance three nested counters. The loop must stay flat to be pipelined, and division would slow it."""
    inner += STEP
    middle += (inner >= inner_end).to(tl.int32)
    outer += (middle == middle_end).to(tl.int32)
    return tl.where(inner >= inner_end, 0, inner), tl.where(middle == middle_end, 0, middle), outer


@triton.jit
def _filters(
    weight: tl.tensor,
    first_n: tl.tensor,
    at: tl.tensor,
    left: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    TMA: tl.constexpr,
    WHOLE_K: tl.constexpr,
) -> tl.tensor:
    """[DEPTH, WIDTH] of the weight. Columns past the end repeat the last one and are dropped on the store."""
    if TMA:
        tile = weight.load([first_n, at]).T
    else:
        k = tl.arange(0, DEPTH)[:, None]
        weight += tl.minimum(first_n + tl.arange(0, WIDTH), N - 1)[None, :] * K + k
        tile = tl.load(weight + at) if WHOLE_K else tl.load(weight + at, mask=k < left, other=0)
    return tile


@triton.jit
def _finish(
    total: tl.tensor,
    gain: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    has_residual: tl.tensor,
    out: tl.tensor,
    pixel: tl.tensor,
    keep: tl.tensor,
    first_n: tl.tensor,
    N: tl.tensor,
) -> None:
    n = first_n + tl.arange(0, total.shape[1])
    at = pixel[:, None] * N + n[None, :]
    valid = keep[:, None] & (n[None, :] < N)
    y = total.to(tl.float32)
    if gain is not None:
        y *= tl.load(gain + n, mask=n < N)[None, :]
    if bias is not None:
        y += tl.load(bias + n, mask=n < N).to(tl.float32)[None, :]
    # A run-time branch: a second variant of the kernel would cost a second compile.
    if has_residual:
        y += tl.load(residual + at, mask=valid).to(tl.float32)
    tl.store(out + at, y, mask=valid)


@triton.jit(
    do_not_specialize=[
        "has_residual", "x_rows", "older_rows", "newer_rows", "zeros", "front", "tiles", "T", "H", "W", "out_t",
        "out_h", "out_w", "KT", "KH", "KW", "step_t", "step_h", "step_w",
    ]
)  # fmt: skip
def conv_kernel(
    x: tl.tensor,
    older: tl.tensor,
    newer: tl.tensor,
    weight0: tl.tensor,
    weight1: tl.tensor,
    weight2: tl.tensor,
    gain: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    has_residual: tl.tensor,
    x_rows: tl.tensor,
    older_rows: tl.tensor,
    newer_rows: tl.tensor,
    zeros: tl.tensor,
    front: tl.tensor,
    tiles: tl.tensor,
    N: tl.tensor,
    C: tl.tensor,
    T: tl.tensor,
    H: tl.tensor,
    W: tl.tensor,
    out_t: tl.tensor,
    out_h: tl.tensor,
    out_w: tl.tensor,
    KT: tl.tensor,
    KH: tl.tensor,
    KW: tl.tensor,
    step_t: tl.tensor,
    step_h: tl.tensor,
    step_w: tl.tensor,
    ROWS: tl.constexpr,
    N0: tl.constexpr,
    N1: tl.constexpr,
    N2: tl.constexpr,
    DEPTH: tl.constexpr,
    TMA: tl.constexpr,
    WHOLE_K: tl.constexpr,
    SUM: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """`*_rows` are the voxels from one clip of a batch to the next, and `front` is the frames before x's first."""
    # Columns run fastest and then frames: a tile's input serves all of those, and stays in L2 meanwhile.
    n_tiles = tl.cdiv(N, N0 + N1 + N2)
    tile, first_n = tl.program_id(0) // n_tiles, tl.program_id(0) % n_tiles * (N0 + N1 + N2)
    if gain is not None:
        down, across, tile = tile >> 1 & 1, tile & 1, tile >> 2
        shift, part = (down * W + across) * C, (2 * down + across) * N * KT * KH * KW * C
        x += shift
        weight0 += part
        if N1:
            weight1 += part
        if N2:
            weight2 += part
    t, first, batch = tile % out_t, tile // out_t % tiles * ROWS, tile // (out_t * tiles)
    position, k = first + tl.arange(0, ROWS), tl.arange(0, DEPTH)[None, :]
    if not TMA:
        p = tl.minimum(position, out_h * out_w - 1)  # rows past the end repeat the last one
        corners = (p // out_w * step_h * W + p % out_w * step_w)[:, None] * C + k
    await_inputs(CHAINED)

    total0 = tl.zeros((ROWS, N0), SUM)
    if N1:
        total1 = tl.zeros((ROWS, N1), SUM)
    if N2:
        total2 = tl.zeros((ROWS, N2), SUM)
    run, K = KW * C, KT * KH * KW * C
    start, kh, kt = 0, 0, tl.maximum(zeros - t * step_t, 0)
    c, kw = 0, 0
    for _ in range((KT - kt) * KH * tl.cdiv(run, DEPTH)):
        frame = t * step_t + kt - front
        if frame >= 0:
            source, row = x, batch * x_rows + tl.minimum(frame, T - 1) * H * W
        elif frame == -1:
            source, row = newer, batch * newer_rows
        else:
            source, row = older, batch * older_rows
        along = tl.multiple_of(start, DEPTH)
        if TMA:
            a = source.load([row + first + kh * W + kw, c])
            c, kw, _unused = _next_step(c, kw, kh, C, KW, DEPTH)
        else:
            a_at = source + ((row + kh * W).to(tl.int64) * C + along) + corners
            a = tl.load(a_at) if WHOLE_K else tl.load(a_at, mask=k < run - along, other=0)
        at, left = (kt * KH + kh) * run + along, run - along
        total0 = tl.dot(a, _filters(weight0, first_n, at, left, N, K, N0, DEPTH, TMA, WHOLE_K), total0, out_dtype=SUM)
        if N1:
            b = _filters(weight1, first_n + N0, at, left, N, K, N1, DEPTH, TMA, WHOLE_K)
            total1 = tl.dot(a, b, total1, out_dtype=SUM)
        if N2:
            b2 = _filters(weight2, first_n + N0 + N1, at, left, N, K, N2, DEPTH, TMA, WHOLE_K)
            total2 = tl.dot(a, b2, total2, out_dtype=SUM)
        start, kh, kt = _next_step(start, kh, kt, run, KH, DEPTH)

    if TMA:
        h, w = position // W, position % W
        pixel, keep = h * out_w + w, (h < out_h) & (w < out_w)
    else:
        pixel, keep = position, position < out_h * out_w
    done = (batch * out_t + t).to(tl.int64) * (out_h * out_w) * N
    if gain is not None:
        pixel, done = 2 * (pixel + (pixel // out_w + down) * out_w) + across, 4 * done
    residual, out = residual + done, out + done
    _finish(total0, gain, bias, residual, has_residual, out, pixel, keep, first_n, N)
    if N1:
        _finish(total1, gain, bias, residual, has_residual, out, pixel, keep, first_n + N0, N)
    if N2:
        _finish(total2, gain, bias, residual, has_residual, out, pixel, keep, first_n + N0 + N1, N)


@triton.jit(do_not_specialize=["stride_c", "taps"])
def reorder_kernel(
    weight: tl.tensor,
    out: tl.tensor,
    C: tl.tensor,
    stride_c: tl.tensor,
    taps: tl.tensor,
    BLOCK_C: tl.constexpr,
    BLOCK_TAPS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    n, c, tap = tl.program_id(0), tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C), tl.arange(0, BLOCK_TAPS)
    await_inputs(CHAINED)
    valid = (c < C)[:, None] & (tap < taps)[None, :]
    values = tl.load(weight + (n * C + c)[:, None].to(tl.int64) * stride_c + tap[None, :], mask=valid)
    tl.store(out + (n * taps + tap)[None, :] * C + c[:, None], values, mask=valid)


@functools.cache
def _reorder(block_taps: int) -> Launch:
    return Launch(reorder_kernel, BLOCK_C=128, BLOCK_TAPS=block_taps)


def _taps_first(weight: Tensor) -> Tensor:
    """The weight channels-last and aligned. Keeping this would double the model's memory, and torch is slow."""
    n, c, kt, kh, kw = weight.shape
    taps, (stride_n, stride_c, *strides) = kt * kh * kw, weight.stride()
    if not 1 < taps <= 32 or stride_n != c * stride_c or strides != [kh * kw, kw, 1]:
        out = channels_last(weight)
        return out.clone() if out.data_ptr() % 16 else out
    out = weight.new_empty((n, taps, c))
    _reorder(16 if taps <= 16 else 32)((n, -(-c // 128)), weight, out, c, stride_c, taps)
    return out


@functools.cache
def _launch(tiling: Tiling, whole_k: bool) -> Launch:
    n0, n1, n2 = (*tiling.widths, 0, 0)[:3]
    return Launch(
        conv_kernel, ROWS=tiling.rows, N0=n0, N1=n1, N2=n2, DEPTH=tiling.depth, TMA=tiling.tma, WHOLE_K=whole_k,
        SUM=tl.float16 if tiling.fp16_sum else tl.float32, num_warps=tiling.warps,
        num_stages=tiling.stages,
    )  # fmt: skip


def conv3d(plan: Plan, call: Conv) -> Tensor:
    b, c, t, h, w = call.x.shape
    n, _, kt, kh, kw = call.weight.shape
    tiling, out = plan.tiling(c, n), call.empty_output()
    out_t, out_h, out_w = out.shape[2:]
    x, weight, carried = dense_frames(call.x), _taps_first(call.weight), [dense_frames(f) for f in call.carried]
    clips = [x, *([x, x, *carried])[-2:]]
    batch_rows = [clip.stride(0) // c if b > 1 else 0 for clip in clips]
    operands: list[Any] = [*clips, *[weight] * len(tiling.widths)]
    positions = out_h * out_w
    if tiling.tma:
        k, positions = kt * kh * kw * c, (out_h - 1) * w + out_w
        operands = [
            Tiles(clip, [(b - 1) * rows + clip.shape[2] * h * w, c], [c, 1], [tiling.rows, tiling.depth])
            for clip, rows in zip(clips, batch_rows, strict=True)
        ] + [Tiles(weight, [n, k], [k, 1], [width, tiling.depth]) for width in tiling.widths]
    tiles = -(-positions // tiling.rows)
    residual = out if call.residual is None else channels_last(call.residual)
    _launch(tiling, kw * c % tiling.depth == 0)(
        (b * out_t * tiles * tiling.across, 1), *[*operands, None, None][:6], None, call.bias, residual, out,
        int(call.residual is not None), *batch_rows, call.zeros, call.zeros + len(carried), tiles,
        n, c, t, h, w, out_t, out_h, out_w, kt, kh, kw, *call.stride,
    )  # fmt: skip
    return out


def doubled(plan: Plan, call: Conv) -> Tensor:
    (n, c, kt), out = call.weight.shape[:3], call.empty_output()
    (x, filters, gain), tiling = cells(call, c), plan.tiling(c, n)
    (b, _, t, h, w), out_t = x.shape, out.shape[2]
    tiles, weights = -(-(h - 2) * (w - 2) // tiling.rows), [*[filters] * len(tiling.widths), None, None][:3]
    _launch(tiling, 2 * c % tiling.depth == 0)(
        (4 * b * out_t * tiles * tiling.across, 1), x, x, x, *weights, gain, call.bias, out, out, 0, t * h * w, 0, 0,
        0, 0, tiles, n, c, t, h, w, out_t, h - 2, w - 2, kt, 2, 2, *call.stride,
    )  # fmt: skip
    return out
