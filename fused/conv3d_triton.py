"""3D convolution as an implicit GEMM, with bias and residual in the epilogue. See conv3d.py for the contract.

Rows are output voxels, columns are output channels, and K is taps x input channels. Operands are channels-last,
fp16 or bf16. Sums are float32 and rounded once; `Plan.fp16_sum` keeps them in fp16 instead, which is lossy.

- `gather_kernel` computes addresses and serves any stride and width. The KW taps of a kernel row are one
  contiguous run of KW x C values, so even a 3-channel input fills most of a K step.
- `tma_kernel` (sm_90 and later, stride 1) views x as [voxels, C], where each tap is a constant row offset that
  the copy engine can fetch. It computes every position of the padded frame and drops those outside the output.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from .conv3d import Plan, channels_last, empty_output


@triton.jit
def _finish(
    acc: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    has_residual: tl.tensor,
    out: tl.tensor,
    voxel: tl.tensor,
    keep: tl.tensor,
    n: tl.tensor,
    N: tl.tensor,
) -> None:
    at = voxel[:, None].to(tl.int64) * N + n[None, :]
    valid = keep[:, None] & (n[None, :] < N)
    y = acc.to(tl.float32)
    if bias is not None:
        y += tl.load(bias + n, mask=n < N).to(tl.float32)[None, :]
    # A run-time branch: a second variant of the kernel would cost a second compile.
    if has_residual:
        y += tl.load(residual + at, mask=valid).to(tl.float32)
    tl.store(out + at, y, mask=valid)


@triton.jit(
    do_not_specialize=[
        "has_residual", "voxels", "T", "H", "W", "out_t", "out_h", "out_w", "KT", "KH", "step_t", "step_h", "step_w"
    ]
)  # fmt: skip
def gather_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    has_residual: tl.tensor,
    out: tl.tensor,
    voxels: tl.tensor,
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
    run: tl.tensor,
    step_t: tl.tensor,
    step_h: tl.tensor,
    step_w: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    WHOLE_K: tl.constexpr,
    SUM: tl.constexpr,
) -> None:
    # Neighbouring programs share their input tile, which keeps it in L2.
    n_tiles = tl.cdiv(N, BLOCK_N)
    voxel = tl.program_id(0) // n_tiles * BLOCK_M + tl.arange(0, BLOCK_M)
    n = tl.program_id(0) % n_tiles * BLOCK_N + tl.arange(0, BLOCK_N)
    k = tl.arange(0, BLOCK_K)

    # Rows and columns past the end repeat the last one and are dropped on the store.
    v = tl.minimum(voxel, voxels - 1)
    row, frame = v // out_w, v // (out_w * out_h)
    corner = ((frame // out_t * T + frame % out_t * step_t) * H + row % out_h * step_h) * W + v % out_w * step_w
    x += corner[:, None].to(tl.int64) * C + k[None, :]
    weight += tl.minimum(n, N - 1)[None, :] * (KT * KH * run) + k[:, None]

    acc = tl.zeros((BLOCK_M, BLOCK_N), SUM)
    start, kh, kt = 0, 0, 0
    for _ in range(KT * KH * tl.cdiv(run, BLOCK_K)):
        along = tl.multiple_of(start, BLOCK_K)
        a_at = x + (((kt * H + kh) * W).to(tl.int64) * C + along)
        b_at = weight + ((kt * KH + kh) * run + along)
        if WHOLE_K:
            a, b = tl.load(a_at), tl.load(b_at)
        else:
            a = tl.load(a_at, mask=k[None, :] < run - along, other=0)
            b = tl.load(b_at, mask=k[:, None] < run - along, other=0)
        acc = tl.dot(a, b, acc, out_dtype=SUM)
        start, kh, kt = _next_step(start, kh, kt, run, KH, BLOCK_K)
    _finish(acc, bias, residual, has_residual, out, voxel, voxel < voxels, n, N)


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


@triton.jit(do_not_specialize=["has_residual", "tiles", "T", "H", "W", "out_t", "out_h", "out_w", "KT", "KH"])
def tma_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    has_residual: tl.tensor,
    out: tl.tensor,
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
    KW: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SUM: tl.constexpr,
) -> None:
    n_tiles = tl.cdiv(N, BLOCK_N)
    tile, first_n = tl.program_id(0) // n_tiles, tl.program_id(0) % n_tiles * BLOCK_N
    # Frames run fastest: a tile's input rows serve KT frames, and are still in L2 for the next.
    t, first, batch = tile % out_t, tile // out_t % tiles * BLOCK_M, tile // (out_t * tiles)
    corner = (batch * T + t) * H * W + first

    acc = tl.zeros((BLOCK_M, BLOCK_N), SUM)
    c, kw, row = 0, 0, 0
    kh, kt = 0, 0
    for step in range(KT * KH * KW * (C // BLOCK_K)):
        a = x.load([corner + (kt * H + kh) * W + kw, c])
        b = weight.load([first_n, step * BLOCK_K])
        acc = tl.dot(a, b.T, acc, out_dtype=SUM)
        c, kw, row = _next_step(c, kw, kh, C, KW, BLOCK_K)
        kt += (row == KH).to(tl.int32)
        kh = tl.where(row == KH, 0, row)

    position = first + tl.arange(0, BLOCK_M)
    h, w = position // W, position % W
    voxel = ((batch * out_t + t) * out_h + h) * out_w + w
    n = first_n + tl.arange(0, BLOCK_N)
    _finish(acc, bias, residual, has_residual, out, voxel, (h < out_h) & (w < out_w), n, N)


def conv3d(
    plan: Plan, x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, stride: Sequence[int]
) -> Tensor:
    b, c, t, h, w = x.shape
    n, _, kt, kh, kw = weight.shape
    out = empty_output(x, weight, stride)
    out_t, out_h, out_w = out.shape[2:]
    x, weight = channels_last(x), channels_last(weight)
    epilogue = (bias, out if residual is None else channels_last(residual), int(residual is not None), out)
    sizes = (n, c, t, h, w, out_t, out_h, out_w, kt, kh)
    n_tiles = -(-n // plan.block_n)
    options = {
        "BLOCK_M": plan.block_m,
        "BLOCK_N": plan.block_n,
        "BLOCK_K": plan.block_k,
        "SUM": tl.float16 if plan.fp16_sum else tl.float32,
        "num_warps": plan.warps,
        "num_stages": plan.stages,
    }
    if plan.tma:
        from triton.tools.tensor_descriptor import TensorDescriptor

        k = kt * kh * kw * c
        rows = TensorDescriptor(x, [b * t * h * w, c], [c, 1], [plan.block_m, plan.block_k])
        taps = TensorDescriptor(weight, [n, k], [k, 1], [plan.block_n, plan.block_k])
        tiles = -(-((out_h - 1) * w + out_w) // plan.block_m)
        tma_kernel[(b * out_t * tiles * n_tiles,)](rows, taps, *epilogue, tiles, *sizes, kw, **options)
    else:
        voxels, run = b * out_t * out_h * out_w, kw * c
        gather_kernel[(-(-voxels // plan.block_m) * n_tiles,)](
            x, weight, *epilogue, voxels, *sizes, run, *stride, WHOLE_K=run % plan.block_k == 0, **options
        )
    return out
