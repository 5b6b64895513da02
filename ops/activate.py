"""SiLU or GELU, gated or not, into a slice of a wider tensor."""

import torch.nn.functional as F

from ..dispatch.entry import expose
from ..dispatch.op import Candidate, Needs, Op, Probe, Traits
from ..dispatch.policy import one_of
from ..fused.runtime import triton_launcher
from ..fused.transformer.activate import FUNCTIONS, Activate, activate_
from .common import (
    INT32_MAX,
    UNIT_STEP,
    expect,
    holding,
    present,
    sample_points,
    spread,
    unit_step,
    up_to,
)


def _describe(call: Activate) -> Traits:
    out, x, factor, function = call
    rows, columns = out.shape
    one_of("the function", function, FUNCTIONS)
    expect("x", x, out.shape, out.dtype)
    expect("the factor", factor, out.shape, out.dtype)
    return Traits(
        f"{function} of {columns}{' in place' * (x is None)}, {up_to(rows, 'token')}",
        out.dtype,
        {"kibi-elements": rows * -(-columns // 1024)},
        holding({UNIT_STEP: unit_step(out, x, factor)}),
        present(factor=factor),
        out.numel() * out.element_size(),
    )


def _probe(call: Activate) -> Probe:
    (rows,) = sample_points(call.out.shape[:1], 16, call.out.device)
    x = (call.out if call.x is None else call.x)[rows].double()
    y = F.silu(x) if call.function == "silu" else F.gelu(x, approximate="tanh")
    return Probe(y if call.factor is None else y * call.factor[rows], lambda out: out[rows])


OP = Op(
    "activate",
    Candidate("torch", spread(Activate, activate_)),
    (
        Candidate(
            "triton",
            spread(Activate, triton_launcher("transformer.activate_triton", "activate_")),
            Needs(at_most={"kibi-elements": INT32_MAX}, layout=(UNIT_STEP,), epilogues=("factor",)),
            workspace=0,
        ),
    ),
    spread(Activate, _describe),
    spread(Activate, _probe),
    overwrites=(0,),
)
run = expose(OP, "Tensor(a!) out, Tensor? x, Tensor? factor, str function", "()", lambda *_: None)
