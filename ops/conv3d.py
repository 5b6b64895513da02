"""3D convolution of a padded clip and the frames before it, with bias and residual."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from ..dispatch.entry import expose
from ..dispatch.op import HALVES, Candidate, Needs, Op, Probe, Traits
from ..fused import kitchen
from ..fused.conv.channels_last import channels_last
from ..fused.conv.conv3d import Conv, conv3d, conv3d_channels_last
from ..fused.conv.conv3d_plans import Plan
from ..fused.runtime import launcher
from .common import (
    ALIGNED,
    DENSE_VECTORS,
    HOPPER,
    INT32_MAX,
    REFERENCE_CHUNK,
    ROW_BOUND,
    TENSOR_CORES,
    aligned,
    contiguous,
    expect,
    holding,
    middle,
    present,
    sample_points,
    strip,
    up_to,
)
from .examples import Inputs

EPILOGUES = ("bias", "residual")
UNIT_STRIDE = "stride 1 in space"
DOUBLED = "a clip to upsample"

# Those of up to 99 KB fit GeForce cards.
PLANS = {
    "triton.tma_128x256": Plan(128, 256, 64, warps=8, shared_kb=200, tma=True),
    "triton.tma_256x192": Plan(256, 192, 64, warps=8, shared_kb=227, tma=True),
    "triton.tma_256x96": Plan(256, 96, 64, warps=4, shared_kb=113, tma=True),
    "triton.tma_128x192": Plan(128, 192, 64, warps=4, shared_kb=99, tma=True),
    "triton.gather_narrow": Plan(128, 192, 16, warps=4, shared_kb=48, most_stages=3),
    "triton.gather_k64": Plan(128, 128, 64, warps=4, shared_kb=99, most_stages=4),
    "triton.gather_k32": Plan(128, 192, 32, warps=4, shared_kb=99, most_stages=4),
    "triton.gather_256x96": Plan(256, 96, 32, warps=4, shared_kb=99, most_stages=4),
    "triton.gather_fp16_sum": Plan(128, 192, 32, warps=4, shared_kb=99, most_stages=4, fp16_sum=True),
}
DOUBLED_PLAN = Plan(128, 128, 64, warps=4, shared_kb=99, most_stages=4)
WORTHWHILE: dict[str, dict[str, tuple[float, float]]] = {
    "triton.tma_256x96": {"output channels": (1, 96)},
    "triton.gather_256x96": {"input channels": (32, math.inf), "output channels": (65, 96)},
    "triton.gather_narrow": {"input channels": (1, 16)},
}


def _triton(name: str, plan: Plan) -> Candidate:
    multiples = {"input channels": 32} if plan.tma else {}
    if plan.widest > 192:  # elsewhere it would be another plan with more warps
        multiples["output channels"] = plan.widest
    needs = Needs(
        capability=(9, 0) if plan.tma else TENSOR_CORES,
        shared_memory=plan.shared_kb << 10,
        dtypes=(torch.float16,) if plan.fp16_sum else HALVES,
        multiples=multiples,
        at_most={"input voxels": INT32_MAX // 2, "elements of a frame": INT32_MAX // 2, "weights": INT32_MAX},
        worthwhile=WORTHWHILE.get(name, {}),
        layout=(DENSE_VECTORS, UNIT_STRIDE, ALIGNED) if plan.tma else (DENSE_VECTORS,),
        epilogues=EPILOGUES,
    )
    kernel = functools.partial(launcher("conv.conv3d_triton", "conv3d"), plan)
    return Candidate(name, kernel, needs, ROW_BOUND if plan.fp16_sum else None)


def _doubled(name: str, kernel: Callable[[Conv], torch.Tensor], **needs: Any) -> Candidate:
    """See cells_triton.py. fp16 has no wider type to hold the sums of its weights."""
    limits = {"input voxels": INT32_MAX // 2, "elements of a frame": INT32_MAX // 2, "weights": INT32_MAX // 2}
    needs |= {"at_most": limits, "layout": (DENSE_VECTORS, DOUBLED), "epilogues": ("bias", "upsampling")}
    return Candidate(name, kernel, Needs(dtypes=(torch.bfloat16,), **needs), workspace=2)


def _describe(call: Conv) -> Traits:
    x, weight, bias, residual, stride = call[:5]
    (b, c, t, h, w), n, taps = x.shape, weight.shape[0], tuple(weight.shape[2:])
    expect("weight", weight, (n, c, *taps), x.dtype)
    for frame in call.carried:
        expect("a carried frame", frame, (b, c, 1, h, w), x.dtype)
    if min(*stride, t) < 1 or min(call.zeros, call.repeats) < 0 or min(size := call.output_size) < 1:
        raise ValueError(f"cannot convolve {list(x.shape)} with kernel {list(taps)} and stride {list(stride)}")
    if call.doubled and (residual is not None or max(stride[1:]) > 1 or taps[1:] != (3, 3)):
        raise ValueError("a doubled clip takes a 3x3 kernel with stride 1 in space, and no residual")
    expect("bias", bias, (n,), x.dtype)
    expect("residual", residual, (b, n, *size), x.dtype)
    voxels, (frames, height, width) = b * math.prod(size), call.input_size
    around = holding({"zeros": call.zeros > 0, "carried": bool(call.carried), "repeats": call.repeats > 0})
    reach = max(b * max(clip.stride(0) // c, frames * h * w) for clip in (x, *call.carried))
    largest = max(voxels * n, b * c * frames * height * width)
    return Traits(
        ", ".join((f"{c} to {n} channels, kernel {taps}, stride {tuple(stride)}", *around, up_to(voxels, "voxel"))),
        x.dtype,
        {
            "input channels": c,
            "output channels": n,
            "input voxels": reach,
            "elements of a frame": height * width * max(c, n),
            "weights": weight.numel(),
            "kernel side": max(taps[1:]),
        },
        holding(
            {
                "channels-last input": x.stride(1) == 1,
                UNIT_STRIDE: max(stride[1:]) == 1,
                DOUBLED: call.doubled,
                ALIGNED: aligned(x, bias, residual, *call.carried),
                DENSE_VECTORS: contiguous(bias),
            }
        ),
        present(bias=bias, residual=residual) + ("upsampling",) * call.doubled,
        (largest + x.numel() * (x.stride(1) != 1) + weight.numel()) * x.element_size(),
    )


def _probe(call: Conv) -> Probe:
    x, weight, bias, residual, stride = call[:5]
    b, t, h, w = points = sample_points((len(x), *call.output_size), 64, x.device)
    taps = torch.meshgrid(*(torch.arange(size, device=x.device) for size in weight.shape[2:]), indexing="ij")
    frame, *place = (at[:, None] * step + tap.flatten() for at, step, tap in zip(points[1:], stride, taps, strict=True))
    place = [(at + 1) // 2 for at in place] if call.doubled else place
    patches = x.new_zeros((*frame.shape, x.shape[1]), dtype=torch.float64)
    for piece in call.pieces():
        values = piece.movedim(1, -1)[b[:, None], frame.clamp(0, piece.shape[2] - 1), place[0], place[1]]
        patches = torch.where(frame[..., None] >= 0, values, patches)  # later pieces overwrite what lies past its end
        frame = frame - piece.shape[2]
    patches = patches.transpose(1, 2).flatten(1)
    filters = weight.split(max(1, REFERENCE_CHUNK // patches.shape[1]))
    reference = torch.cat([patches @ chunk.flatten(1).double().T for chunk in filters], dim=1)
    if bias is not None:
        reference += bias.double()
    if residual is not None:
        reference += residual[b, :, t, h, w].double()
    return Probe(reference, lambda y: y[b, :, t, h, w])


def _part(share: float, call: Conv) -> Conv:
    rows, step = middle(call.output_size[1], share), call.stride[1]
    sources = slice(rows.start * step, (rows.stop - 1) * step + call.weight.shape[3])
    if call.doubled:  # whole cells
        sources = slice(sources.start // 2, (sources.stop + 3) // 2)
    clips: dict[str, Any] = {name: strip(getattr(call, name), sources) for name in ("x", "older", "newer")}
    return call._replace(residual=strip(call.residual, rows), **clips)


def example(make: Inputs, dtype: torch.dtype = torch.float16) -> Conv:
    values = functools.partial(make.noise, dtype=dtype)
    x, residual = channels_last(values(2, 64, 4, 12, 13)), channels_last(values(2, 32, 2, 10, 11, seed=1))
    weight, bias = 0.03 * values(32, 64, 3, 3, 3, seed=2), 0.1 * values(32, seed=3)
    return Conv(x[:, :, 2:], weight, bias, residual, (1, 1, 1), x[:, :, 1:2], x[:, :, :1])


def _variants(make: Inputs, size: int) -> dict[str, Conv]:
    values = functools.partial(make.noise, dtype=torch.float16)
    x, weight, bias = channels_last(values(1, 128, size // 4, size, size + 2)), values(256, 128, 3, 3, 3), values(256)
    return {
        "fp16": Conv(x, weight, bias, older=x[:, :, :1], newer=x[:, :, :1]),
        "bf16": Conv(x[:, :96].bfloat16(), weight[:96, :96].bfloat16(), bias[:96].bfloat16(), zeros=2),
        "narrow": Conv(x[:, :16], weight[:192, :16], bias[:192], None, (1, 2, 2)),
        "doubled": Conv(x.bfloat16(), weight[:96].bfloat16(), bias[:96].bfloat16(), doubled=True),
    }


OP = Op(
    "conv3d",
    Conv,
    Candidate("torch", conv3d, workspace=4),
    (
        Candidate(
            "cuda.wgmma",
            launcher("conv.conv3d_cuda", "conv3d"),
            Needs(
                **HOPPER,
                dtypes=HALVES,
                multiples={"input channels": 8},
                at_most={"input voxels": INT32_MAX, "weights": INT32_MAX, "kernel side": 3},
                layout=(DENSE_VECTORS, UNIT_STRIDE, ALIGNED),
                epilogues=EPILOGUES,
            ),
        ),
        _doubled(
            "cuda.doubled",
            launcher("conv.conv3d_cuda", "doubled"),
            multiples={"input channels": 32, "output channels": 16},
            **HOPPER,
        ),
        _doubled(
            "triton.doubled",
            functools.partial(launcher("conv.conv3d_triton", "doubled"), DOUBLED_PLAN),
            capability=TENSOR_CORES,
            shared_memory=DOUBLED_PLAN.shared_kb << 10,
        ),
        *(_triton(name, plan) for name, plan in PLANS.items()),
        Candidate(
            "cudnn.channels_last",
            conv3d_channels_last,
            Needs(epilogues=(*EPILOGUES, "upsampling"), autograd=True),
            workspace=2,
        ),
        Candidate(
            "kitchen.fp16_sum",
            kitchen.conv3d,
            Needs(
                capability=(8, 0),
                dtypes=(torch.float16,),
                multiples={"input channels": 8, "output channels": 8},
                layout=(ALIGNED,),
                epilogues=EPILOGUES,
                function="fp16_conv3d",
            ),
            ROW_BOUND,
            workspace=2,
        ),
    ),
    _describe,
    _probe,
    part=_part,
    empty_result=Conv.empty_output,
    example=example,
    variants=_variants,
)
run = expose(OP)
