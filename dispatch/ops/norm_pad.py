"""Per-frame group norm + SiLU + causal padding."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ...fused import kitchen
from ...fused.norm_pad import empty_output, norm_pad
from ..entry import expose
from ..op import HALVES, Candidate, Needs, Op, Probe, Traits
from .common import (
    ALIGNED,
    DENSE_VECTORS,
    INT32_MAX,
    REFERENCE_CHUNK,
    aligned,
    ceiling,
    contiguous,
    expect,
    holding,
    present,
    sample_points,
    triton_launcher,
)


def _describe(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, groups: int, eps: float, pad: Sequence[int]
) -> Traits:
    b, c, t, h, w = x.shape
    left, right, top, bottom, front = pad
    if min(pad) < 0 or max(left, right) >= w or max(top, bottom) >= h:
        raise ValueError(f"cannot reflect a border of {tuple(pad[:4])} around a {h}x{w} frame; use a larger image")
    if (weight is None and bias is not None) or (weight is not None and (groups < 1 or c % groups)):
        raise ValueError(f"a group norm needs a weight, and groups ({groups}) that divide its {c} channels")
    expect("weight", weight, (c,), x.dtype)
    expect("bias", bias, (c,), x.dtype)
    frames, pixels = b * (t + front), (h + top + bottom) * (w + left + right)
    work = "pad only" if weight is None else f"{groups} groups"
    return Traits(
        f"{c} channels, {work}, pad {tuple(pad)}, up to {ceiling(b * t)} frames of {ceiling(h * w)} pixels",
        x.dtype,
        {"channels": c, "frames": frames, "output voxels": frames * pixels},
        holding(
            {
                "channels-last input": x.stride(1) == 1,
                ALIGNED: aligned(x),
                DENSE_VECTORS: contiguous(weight, bias),
            }
        ),
        present(bias=bias),
        frames * pixels * c * x.element_size(),
    )


def _statistics(frame: Tensor, groups: int, eps: float) -> Tensor:
    """[2, C]: each channel's group mean and deviation over a whole [C, H, W] frame, in two passes over row strips."""
    strips = frame.split(max(1, REFERENCE_CHUNK // frame[:, 0].numel()), dim=1)
    size = frame.numel() // groups
    mean = torch.stack([strip.double().reshape(groups, -1).sum(1) for strip in strips]).sum(0) / size
    squares = [(strip.double().reshape(groups, -1) - mean[:, None]).square_().sum(1) for strip in strips]
    deviation = (torch.stack(squares).sum(0) / size + eps).sqrt()
    return torch.stack([mean, deviation]).repeat_interleave(frame.shape[0] // groups, dim=1)


def _probe(x: Tensor, weight: Tensor | None, bias: Tensor | None, groups: int, eps: float, pad: Sequence[int]) -> Probe:
    def mirrored(size: int, border: Sequence[int]) -> Tensor:
        return F.pad(torch.arange(size, device=x.device).double()[None], tuple(border), mode="reflect")[0].long()

    source_h, source_w, front = mirrored(x.shape[3], pad[2:4]), mirrored(x.shape[4], pad[:2]), pad[4]
    h, w = sample_points((len(source_h), len(source_w)), 39, x.device)
    last = x.shape[2] + front - 1
    times = {0, max(front - 1, 0), front, (front + last) // 2, last}
    frames = sorted({(0, t) for t in times} | {(x.shape[0] - 1, t) for t in (0, last)})

    def expected(b: int, t: int) -> Tensor:
        if t < front:
            return x.new_zeros((len(h), x.shape[1]), dtype=torch.float64)
        frame = x[b, :, t - front]
        y = frame[:, source_h[h], source_w[w]].T.double()
        if weight is None:
            return y
        mean, deviation = _statistics(frame, groups, eps)
        return F.silu((y - mean) / deviation * weight.double() + (0 if bias is None else bias.double()))

    reference = torch.cat([expected(b, t) for b, t in frames])
    return Probe(reference, lambda out: torch.cat([out[b, :, t][:, h, w].T for b, t in frames]))


OP = Op(
    "norm_pad",
    Candidate("torch", norm_pad, workspace=3),
    (
        Candidate(
            "triton",
            triton_launcher("norm_pad_triton", "norm_pad"),
            Needs(at_most={"output voxels": INT32_MAX}, layout=(DENSE_VECTORS,), epilogues=("bias",)),
        ),
        Candidate(
            "kitchen",
            kitchen.norm_pad,
            # Outside these limits kitchen runs eager torch without a word.
            Needs(
                dtypes=HALVES,
                multiples={"channels": 8},
                at_most={"channels": 2048, "frames": 65535},
                layout=(ALIGNED,),
                epilogues=("bias",),
                kitchen_op="group_norm_silu_pad3d",
            ),
            workspace=2,
        ),
    ),
    _describe,
    _probe,
)
run = expose(
    OP,
    "Tensor x, Tensor? weight, Tensor? bias, int groups, float eps, int[] pad",
    "Tensor",
    lambda x, weight, bias, groups, eps, pad: empty_output(x, pad),
)
