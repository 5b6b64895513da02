"""The shortcut around a VAE's upsampling level, which spreads its input's channels over the larger clip."""

import torch

from ..dispatch.entry import expose
from ..dispatch.op import Candidate, Needs, Op, Probe, Traits
from ..fused.conv.channels_last import channels_last
from ..fused.conv.spread_add import SpreadAdd, spread_add_
from ..fused.runtime import launcher
from .common import INT32_MAX, expect, holding, sample_points, up_to
from .examples import Inputs

CHANNELS_LAST = "channels-last clips"
DOUBLING = "twice the height and width, at most twice the frames, and as many channels or half"


def _describe(call: SpreadAdd) -> Traits:
    (out, x, in_time), side = call, call.in_space
    (b, wide, t, h, w), c = x.shape, out.shape[1]
    expect("out", out, (b, c, t * in_time - (in_time - 1) * bool(call.missing), h * side, w * side), x.dtype)
    if call.repeats * wide != c * in_time * side**2:
        raise ValueError(f"{wide} channels cannot be spread evenly over {c} in cells of {in_time}x{side}x{side}")
    properties = {
        CHANNELS_LAST: all(each.movedim(1, -1).is_contiguous() for each in (out, x[:1])),
        DOUBLING: side == 2 and in_time <= 2 and wide in (c, 2 * c),
    }
    bucket = f"{wide} to {c} channels, cells of {in_time}x{side}x{side}, {up_to(b * t * h * w, 'voxel')}"
    return Traits(bucket, x.dtype, {"voxels": b * t * h * w}, holding(properties))


def _probe(call: SpreadAdd) -> Probe:
    out, x, in_time = call
    (b, t, h, w), side = sample_points((len(out), *out.shape[2:]), 32, out.device), call.in_space
    cells = call.cells(x[b, :, (t + call.missing) // in_time, h // side, w // side].double())
    added = cells[torch.arange(len(b), device=out.device), :, (t + call.missing) % in_time, h % side, w % side]
    return Probe(out[b, :, t, h, w] + added, lambda result: result[b, :, t, h, w])


def sized(make: Inputs, shape: tuple[int, ...], c: int, in_time: int, first: bool, dtype: torch.dtype) -> SpreadAdd:
    """`shape` is x's."""
    b, _, t, h, w = shape
    out = make.noise(b, c, t * in_time - first * (in_time - 1), 2 * h, 2 * w, dtype=dtype, seed=1)
    return SpreadAdd(channels_last(out), channels_last(make.noise(*shape, dtype=dtype)), in_time)


def example(make: Inputs, dtype: torch.dtype = torch.float16) -> SpreadAdd:
    return sized(make, (2, 48, 2, 3, 2), 24, 2, True, dtype)


def _variants(make: Inputs, size: int) -> dict[str, SpreadAdd]:
    shape = 1, 1024, 2, size, 3
    return {f"to {c}": sized(make, shape, c, c // 512, True, torch.bfloat16) for c in (1024, 512)}


OP = Op(
    "spread_add",
    SpreadAdd,
    Candidate("torch", spread_add_),
    (
        Candidate(
            "triton",
            launcher("conv.spread_add_triton", "spread_add_"),
            Needs(at_most={"voxels": INT32_MAX}, layout=(CHANNELS_LAST, DOUBLING)),
            allocates=False,
        ),
    ),
    _describe,
    _probe,
    example=example,
    variants=_variants,
)
run = expose(OP)
