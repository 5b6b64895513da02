"""Group or RMS norm + SiLU + upsampling + padding."""

import functools
import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..dispatch.entry import expose
from ..dispatch.op import HALVES, Candidate, Needs, Op, Probe, Traits
from ..dispatch.policy import one_of
from ..fused import kitchen
from ..fused.conv.channels_last import channels_last
from ..fused.conv.norm_pad import BORDERS, GROUP_NORMS, NORMS, NormPad, norm_pad
from ..fused.runtime import launcher
from .common import (
    ALIGNED,
    DENSE_VECTORS,
    INT32_MAX,
    REFERENCE_CHUNK,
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

PER_FRAME = "a per-frame group norm with one scale, or padding alone"
SAME_SIZE = "no upsampling"
NOT_REPLICATED = "a border that is zero or reflected"


def _check(call: NormPad) -> None:
    (b, c, _, h, w), (in_time, in_space, dropped) = call.x.shape, call.upsample
    one_of("the norm", call.norm, NORMS)
    one_of("the border", call.border, BORDERS)
    if in_space not in (1, 2) or not 0 <= dropped < in_time or min(call.pad) < 0:
        raise ValueError(f"cannot upsample by {tuple(call.upsample)} and pad by {tuple(call.pad)}")
    if call.border == "reflect" and (max(call.pad[:2]) >= w * in_space or max(call.pad[2:]) >= h * in_space):
        raise ValueError(f"cannot reflect a border of {tuple(call.pad)} around a {h}x{w} frame; use a larger image")
    if call.norm in GROUP_NORMS and (call.groups < 1 or c % call.groups):
        raise ValueError(f"a group norm needs groups ({call.groups}) that divide its {c} channels")
    shape = (b, c) if call.per_clip else (c,)
    expect("scale", call.scale, shape, call.x.dtype)
    expect("shift", call.shift, shape, call.x.dtype)


def _describe(call: NormPad) -> Traits:
    _check(call)
    x, scale, shift, norm = call[:4]
    (b, c, t, h, w), size, resized = x.shape, call.output_size, max(call.upsample[:2]) > 1
    work = {
        f"{call.groups} groups a {norm}": norm in GROUP_NORMS,
        "RMS": norm == "rms",
        "SiLU": call.silu,
        f"upsampled {tuple(call.upsample)}": resized,
        f"{call.border} {tuple(call.pad)}": any(call.pad),
    }
    like_kitchens = norm == "frame" and scale is not None and scale.dim() == 1
    return Traits(
        ", ".join((f"{c} channels", *holding(work), up_to(b * t * h * w, "voxel"))),
        x.dtype,
        {"channels": c, "frames": b * t, "output voxels": b * math.prod(size), "elements of a row": size[2] * c},
        holding(
            {
                "channels-last input": x.stride(1) == 1,
                ALIGNED: aligned(x),
                DENSE_VECTORS: contiguous(scale, shift),
                PER_FRAME: like_kitchens or (norm == "none" and scale is None and shift is None),
                SAME_SIZE: not resized,
                NOT_REPLICATED: call.border != "replicate",
            }
        ),
        present(scale=scale, shift=shift),
        b * math.prod(size) * c * x.element_size(),
    )


def _statistics(frames: Tensor, groups: int, eps: float) -> Tensor:
    """[2, C]: each channel's group mean and deviation over all of [C, T, H, W], in two passes over row strips."""
    strips = frames.split(max(1, REFERENCE_CHUNK // frames[:, :, 0].numel()), dim=2)
    size = frames.numel() // groups
    mean = torch.stack([strip.double().reshape(groups, -1).sum(1) for strip in strips]).sum(0) / size
    squares = [(strip.double().reshape(groups, -1) - mean[:, None]).square_().sum(1) for strip in strips]
    deviation = (torch.stack(squares).sum(0) / size + eps).sqrt()
    return torch.stack([mean, deviation]).repeat_interleave(frames.shape[0] // groups, dim=1)


def _probe(call: NormPad) -> Probe:
    x, (in_time, in_space, dropped) = call.x, call.upsample

    def sources(size: int, border: Sequence[int]) -> Tensor:
        """Of each output position along an axis; -1 in a border of zeros."""
        inside = torch.arange(1, size + 1, device=x.device).repeat_interleave(in_space).double()[None]
        return F.pad(inside, tuple(border), "constant" if call.border == "zeros" else call.border)[0].long() - 1

    source_h, source_w = sources(x.shape[3], call.pad[2:]), sources(x.shape[4], call.pad[:2])
    h, w = sample_points((len(source_h), len(source_w)), 39, x.device)
    last = call.output_size[0] - 1
    frames = sorted({(0, t) for t in (0, min(1, last), last // 2, last)} | {(len(x) - 1, t) for t in (0, last)})
    clips = {b: _statistics(x[b], call.groups, call.eps) for b in {0, len(x) - 1} if call.norm == "clip"}

    def expected(b: int, t: int) -> Tensor:
        frame = x[b, :, (t + dropped) // in_time]
        y = frame[:, source_h[h], source_w[w]].T.double()
        if call.norm == "rms":
            y = y / (y.square().mean(1, keepdim=True) + call.eps).sqrt()
        elif call.norm != "none":
            mean, deviation = clips[b] if clips else _statistics(frame[:, None], call.groups, call.eps)
            y = (y - mean) / deviation
        if call.scale is not None:
            y = y * call.scale.expand(x.shape[:2])[b]
        if call.shift is not None:
            y = y + call.shift.expand(x.shape[:2])[b]
        return torch.where(torch.minimum(source_h[h], source_w[w])[:, None] < 0, 0, F.silu(y) if call.silu else y)

    reference = torch.cat([expected(b, t) for b, t in frames])
    return Probe(reference, lambda out: torch.cat([out[b, :, t][:, h, w].T for b, t in frames]))


def _part(share: float, call: NormPad) -> NormPad:
    return NormPad._make((strip(call.x, middle(call.x.shape[3], share, least=1 + max(call.pad))), *call[1:]))


def example(make: Inputs, dtype: torch.dtype = torch.float16) -> NormPad:
    values = functools.partial(make.noise, dtype=dtype)
    x, scale, shift = channels_last(values(2, 64, 3, 8, 17)), values(64, seed=1) + 1, 0.3 * values(64, seed=2)
    return NormPad(x, scale, shift, "frame", 32, 1e-6, True, (1, 1, 1, 1), "reflect")


def _variants(make: Inputs, size: int) -> dict[str, NormPad]:
    values = functools.partial(make.noise, dtype=torch.float16)
    x, vector, ring = channels_last(values(1, 128, size // 4, size, size + 2)), values(128), (1, 1, 1, 1)
    return {
        "groups": NormPad(x, vector, vector, "frame", 32, 1e-6, True, ring, "reflect"),
        "rms": NormPad(x[:, :96], vector[:96], None, "rms", 1, 1e-6, True, ring),
        "upsampled": NormPad(x, pad=(0, 1, 0, 1), upsample=(2, 2, 1)),
    }


OP = Op(
    "norm_pad",
    NormPad,
    Candidate("torch", norm_pad, workspace=3),
    (
        Candidate(
            "triton",
            launcher("conv.norm_pad_triton", "norm_pad"),
            Needs(
                at_most={"channels": 8192, "output voxels": INT32_MAX, "elements of a row": INT32_MAX // 2},
                layout=(DENSE_VECTORS,),
                epilogues=("scale", "shift"),
            ),
        ),
        Candidate(
            "kitchen",
            kitchen.norm_pad,
            # Outside these limits kitchen runs eager torch without a word.
            Needs(
                dtypes=HALVES,
                multiples={"channels": 8},
                at_most={"channels": 2048, "frames": 65535},
                layout=(PER_FRAME, SAME_SIZE, NOT_REPLICATED, ALIGNED),
                epilogues=("scale", "shift"),
                function="group_norm_silu_pad3d",
            ),
            workspace=2,
        ),
    ),
    _describe,
    _probe,
    part=_part,
    empty_result=NormPad.empty_output,
    example=example,
    variants=_variants,
)
run = expose(OP)
