"""3D convolution of a padded input, with bias and residual."""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ...fused import kitchen
from ...fused.conv3d import Plan, conv3d, conv3d_channels_last, empty_output, output_size
from ..entry import expose
from ..op import HALVES, Candidate, Needs, Op, Probe, Traits
from .common import (
    ALIGNED,
    DENSE_VECTORS,
    INT32_MAX,
    REFERENCE_CHUNK,
    TENSOR_CORES,
    aligned,
    ceiling,
    contiguous,
    expect,
    holding,
    present,
    sample_points,
    triton_launcher,
)

EPILOGUES = ("bias", "residual")
UNIT_STRIDE = "stride 1"

# On an H100 in fp16, channels-last cuDNN with its adds takes 1605 us for 256 channels of 17x128x128, 2019 us for
# 128 of 17x256x256 and 1721 us for the 3-channel input; tma_128x256, tma_256x128 and gather_narrow take 1358,
# 1574 and 415. All but the first two fit the 99 KB of shared memory that GeForce cards have.
PLANS = {
    "triton.tma_128x256": Plan(128, 256, 64, warps=8, stages=4, tma=True),
    "triton.tma_256x128": Plan(256, 128, 64, warps=8, stages=4, tma=True),
    "triton.tma_128x128": Plan(128, 128, 64, warps=4, stages=3, tma=True),
    "triton.gather_narrow": Plan(128, 128, 16, warps=4, stages=2),
    "triton.gather_k64": Plan(128, 128, 64, warps=4, stages=3),
    "triton.gather_k32": Plan(128, 128, 32, warps=4, stages=4),
    "triton.gather_fp16_sum": Plan(128, 128, 64, warps=4, stages=3, fp16_sum=True),
}


def _triton(name: str, plan: Plan) -> Candidate:
    multiples = {"input channels": plan.block_k} if plan.tma else {}
    at_most = {"input voxels": INT32_MAX // 2, "weights": INT32_MAX}
    # These two would be correct on other widths too, but two to three times slower than the rest.
    if plan.block_n > 128:
        multiples["output channels"] = plan.block_n
    if plan.block_k < 32:
        at_most["input channels"] = plan.block_k
    needs = Needs(
        capability=(9, 0) if plan.tma else TENSOR_CORES,
        shared_memory=plan.shared_memory,
        dtypes=(torch.float16,) if plan.fp16_sum else HALVES,
        multiples=multiples,
        at_most=at_most,
        layout=(DENSE_VECTORS, UNIT_STRIDE, ALIGNED) if plan.tma else (DENSE_VECTORS,),
        epilogues=EPILOGUES,
        lossy=plan.fp16_sum,
    )
    return Candidate(name, functools.partial(triton_launcher("conv3d_triton", "conv3d"), plan), needs)


def _describe(x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, stride: Sequence[int]) -> Traits:
    (b, c), n, taps = x.shape[:2], weight.shape[0], weight.shape[2:]
    expect("weight", weight, (n, c, *taps), x.dtype)
    if min(stride) < 1 or min(size := output_size(x, weight, stride)) < 1:
        raise ValueError(f"cannot convolve {list(x.shape)} with kernel {list(taps)} and stride {list(stride)}")
    expect("bias", bias, (n,), x.dtype)
    expect("residual", residual, (b, n, *size), x.dtype)
    voxels, last = b * math.prod(size), x.is_contiguous(memory_format=torch.channels_last_3d)
    return Traits(
        f"{c} to {n} channels, kernel {tuple(taps)}, stride {tuple(stride)}, up to {ceiling(voxels)} voxels",
        x.dtype,
        {"input channels": c, "output channels": n, "input voxels": x.numel() // c, "weights": weight.numel()},
        holding(
            {
                "channels-last input": last,
                UNIT_STRIDE: max(stride) == 1,
                ALIGNED: aligned(x, weight, bias, residual),
                DENSE_VECTORS: contiguous(bias),
            }
        ),
        present(bias=bias, residual=residual),
        (max(voxels * n, x.numel()) + (0 if last else x.numel()) + weight.numel()) * x.element_size(),
    )


def _probe(x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, stride: Sequence[int]) -> Probe:
    b, t, h, w = points = sample_points((x.shape[0], *output_size(x, weight, stride)), 64, x.device)
    taps = torch.meshgrid(*(torch.arange(size, device=x.device) for size in weight.shape[2:]), indexing="ij")
    reach = [at[:, None] * step + tap.flatten() for at, step, tap in zip(points[1:], stride, taps, strict=True)]
    patches = x.permute(0, 2, 3, 4, 1)[b[:, None], reach[0], reach[1], reach[2]].transpose(1, 2).flatten(1).double()
    filters = weight.split(max(1, REFERENCE_CHUNK // patches.shape[1]))
    reference = torch.cat([patches @ chunk.flatten(1).double().T for chunk in filters], dim=1)
    if bias is not None:
        reference += bias.double()
    if residual is not None:
        reference += residual[b, :, t, h, w].double()
    return Probe(reference, lambda y: y[b, :, t, h, w])


OP = Op(
    "conv3d",
    Candidate("torch", conv3d, workspace=4),
    (
        *(_triton(name, plan) for name, plan in PLANS.items()),
        Candidate("cudnn.channels_last", conv3d_channels_last, Needs(epilogues=EPILOGUES, autograd=True), workspace=2),
        Candidate(
            "kitchen.fp16_sum",
            kitchen.conv3d,
            Needs(
                capability=(8, 0),
                dtypes=(torch.float16,),
                multiples={"input channels": 8, "output channels": 8},
                layout=(ALIGNED,),
                epilogues=EPILOGUES,
                lossy=True,
                kitchen_op="fp16_conv3d",
            ),
        ),
    ),
    _describe,
    _probe,
)
run = expose(
    OP,
    "Tensor x, Tensor weight, Tensor? bias, Tensor? residual, int[] stride",
    "Tensor",
    lambda x, weight, bias, residual, stride: empty_output(x, weight, stride),
)
