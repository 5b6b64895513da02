"""Gated residual + LayerNorm or RMSNorm + modulation."""

import functools

import torch
from torch import Tensor

from ..dispatch.entry import expose
from ..dispatch.op import Candidate, Needs, Op, Probe, Traits
from ..fused import kitchen
from ..fused.runtime import launcher
from ..fused.transformer.add_norm import AddNorm, add_norm
from .common import (
    ALIGNED,
    INT32_MAX,
    UNIT_STEP,
    aligned,
    expect,
    holding,
    present,
    sample_points,
    unit_step,
    up_to,
)
from .examples import Inputs

EPILOGUES = ("branch", "gate", "scale", "shift")
LAYER_NORM, RMS_NORM = "a LayerNorm", "an RMSNorm"
MODULATED = "a norm without weights"  # kitchen adds 1 to its scale, and a weight less 1 would be rounded


def broadcasts(vector: Tensor, x: Tensor) -> bool:
    """Whether it can be x's gate, scale or shift."""
    if vector.dim() != 3 or vector.dtype != x.dtype:
        return False
    return vector.shape[0] in (1, x.shape[0]) and vector.shape[1] in (1, x.shape[1]) and vector.shape[2] == x.shape[2]


def _describe(call: AddNorm) -> Traits:
    (b, s, c), extras = call.x.shape, dict(zip(EPILOGUES, call[1:5], strict=True))
    expect("the branch", call.branch, call.x.shape, call.x.dtype)
    for name, tensor in extras.items():
        if tensor is not None and not broadcasts(tensor, call.x):
            raise ValueError(f"a {name} of {tensor.dtype} {list(tensor.shape)} does not fit {call.x.dtype} {[b, s, c]}")
    if call.weight is not None and (call.centred or call.weight.shape != (c,)):
        raise ValueError(f"a weight of {list(call.weight.shape)} is not that of an RMSNorm of {c}")
    weighted = call.weight is not None or (call.scale is not None and not call.plus_one)
    layout = {
        UNIT_STEP: unit_step(*call[:5], call.weight),
        LAYER_NORM if call.centred else RMS_NORM: True,
        MODULATED: not weighted,
        ALIGNED: aligned(call.x, call.scale, call.shift),
    }
    return Traits(
        f"{'LayerNorm' if call.centred else 'RMSNorm'} of {c}{' with weights' * weighted}, {up_to(b * s, 'token')}",
        call.x.dtype,
        {"width": c, "tokens": b * s, "elements": b * s * c},
        holding(layout),
        present(**extras, weight=call.weight),
        call.x.numel() * (call.x if call.weight is None else call.weight).element_size(),
    )


def _probe(call: AddNorm) -> Probe:
    b, s = sample_points(call.x.shape[:2], 32, call.x.device)

    def rows(tensor: Tensor | None, absent: float) -> Tensor | float:
        return absent if tensor is None else tensor.expand_as(call.x)[b, s].double()

    total = call.x[b, s].double() + rows(call.branch, 0) * rows(call.gate, 1)
    y = total - total.mean(1, keepdim=True) if call.centred else total
    y = y / (y.square().mean(1, keepdim=True) + call.eps).sqrt()
    y = y if call.weight is None else y * call.weight
    y = y * (rows(call.scale, 1 - call.plus_one) + call.plus_one) + rows(call.shift, 0)
    if call.branch is None:
        return Probe(y, lambda normed: normed[b, s])
    # A stream can be thousands of times the size of its norm, and would then hide any error in that.
    balance = y.norm() / total.norm()
    return Probe(
        torch.cat([y, total * balance]), lambda *out: torch.cat([out[0][b, s], out[1][b, s].double() * balance])
    )


def _kitchen(function: str, norm: str) -> Candidate:
    # Its offsets are 32 bits wide, and it loads 16 bytes at a time without looking at the address.
    needs = Needs(
        at_most={"elements": INT32_MAX}, layout=(norm, MODULATED, ALIGNED), epilogues=EPILOGUES, function=function
    )
    return Candidate(f"kitchen.{function}", kitchen.add_norm, needs, workspace=3)


def example(make: Inputs, dtype: torch.dtype = torch.float16) -> AddNorm:
    values = functools.partial(make.noise, dtype=dtype)
    gate, scale, shift = values(2, 1, 3 * 96).chunk(3, 2)
    return AddNorm(values(2, 20, 96, seed=1) + 1, values(2, 20, 96, seed=2), gate, scale, shift, plus_one=True)


def _variants(make: Inputs, size: int) -> dict[str, AddNorm]:
    stream, row = (make.noise(1, tokens, 5120, dtype=torch.float16) for tokens in (size, 1))
    wan = AddNorm(stream, stream, row, row, row, plus_one=True)
    return {"Wan": wan, "Krea 2": wan._replace(centred=False, weight=make.noise(5120))}


OP = Op(
    "add_norm",
    AddNorm,
    Candidate("torch", add_norm, workspace=3),
    (
        Candidate(
            "triton",
            launcher("transformer.add_norm_triton", "add_norm"),
            Needs(at_most={"width": 16384, "tokens": INT32_MAX}, layout=(UNIT_STEP,), epilogues=(*EPILOGUES, "weight")),
            workspace=2,
        ),
        _kitchen("adaln", LAYER_NORM),
        _kitchen("rms_adaln", RMS_NORM),
    ),
    _describe,
    _probe,
    empty_result=AddNorm.empty_outputs,
    example=example,
    variants=_variants,
)
run = expose(OP)
