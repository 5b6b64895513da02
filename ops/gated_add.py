"""A block's last residual, which no norm follows."""

import torch

from ..dispatch.entry import expose
from ..dispatch.op import Candidate, Needs, Op, Probe, Traits
from ..fused.runtime import launcher
from ..fused.transformer.gated_add import GatedAdd, gated_add_
from .add_norm import broadcasts
from .common import INT32_MAX, UNIT_STEP, expect, holding, sample_points, unit_step, up_to
from .examples import Inputs


def _describe(call: GatedAdd) -> Traits:
    out, x, branch, gate = call
    b, s, c = out.shape
    expect("x", x, out.shape, out.dtype)
    expect("the branch", branch, out.shape, out.dtype)
    if not broadcasts(gate, out):
        raise ValueError(f"a gate of {gate.dtype} {list(gate.shape)} does not fit {out.dtype} {[b, s, c]}")
    return Traits(
        f"{c} wide{' in place' * (x is None)}, {up_to(b * s, 'token')}",
        out.dtype,
        {"kibi-elements": b * s * -(-c // 1024)},
        holding({UNIT_STEP: unit_step(*call)}),
    )


def _probe(call: GatedAdd) -> Probe:
    b, s = sample_points(call.out.shape[:2], 32, call.out.device)
    x, gate = call.out if call.x is None else call.x, call.gate.expand_as(call.out)
    return Probe(x[b, s].double() + call.branch[b, s].double() * gate[b, s], lambda out: out[b, s])


def example(make: Inputs, dtype: torch.dtype = torch.float16) -> GatedAdd:
    out, x, branch = (make.noise(2, 20, 96, dtype=dtype, seed=seed) for seed in range(3))
    return GatedAdd(out, x, branch, make.noise(2, 1, 96, dtype=dtype))


def _variants(make: Inputs, size: int) -> dict[str, GatedAdd]:
    stream, row = (make.noise(1, tokens, 5120, dtype=torch.float16) for tokens in (size, 1))
    return {"in place": GatedAdd(stream.clone(), None, stream, row)}


OP = Op(
    "gated_add",
    GatedAdd,
    Candidate("torch", gated_add_),
    (
        Candidate(
            "triton",
            launcher("transformer.gated_add_triton", "gated_add_"),
            Needs(at_most={"kibi-elements": INT32_MAX}, layout=(UNIT_STEP,)),
            allocates=False,
        ),
    ),
    _describe,
    _probe,
    example=example,
    variants=_variants,
)
run = expose(OP)
