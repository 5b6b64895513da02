"""SiLU or GELU, gated or not, into a slice of a wider tensor."""

import torch

from ..dispatch.entry import expose
from ..dispatch.op import Candidate, Needs, Op, Probe, Traits
from ..dispatch.policy import one_of
from ..fused.runtime import launcher
from ..fused.transformer.activate import FUNCTIONS, Activate, activate_
from .common import (
    INT32_MAX,
    UNIT_STEP,
    expect,
    holding,
    present,
    sample_points,
    unit_step,
    up_to,
)
from .examples import Inputs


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
    y = FUNCTIONS[call.function](x)
    return Probe(y if call.factor is None else y * call.factor[rows], lambda out: out[rows])


def example(make: Inputs, dtype: torch.dtype = torch.float16) -> Activate:
    out, x, factor = (make.noise(40, 96, dtype=dtype, seed=seed) for seed in range(3))
    return Activate(out, x, factor, "silu")


def _variants(make: Inputs, size: int) -> dict[str, Activate]:
    rows = make.noise(size, 5120, dtype=torch.float16)
    return {"in place": Activate(rows, None, rows, "silu"), "GEGLU": Activate(rows.clone(), rows, rows, "gelu")}


OP = Op(
    "activate",
    Activate,
    Candidate("torch", activate_),
    (
        Candidate(
            "triton",
            launcher("transformer.activate_triton", "activate_"),
            Needs(at_most={"kibi-elements": INT32_MAX}, layout=(UNIT_STEP,), epilogues=("factor",)),
            allocates=False,
        ),
    ),
    _describe,
    _probe,
    example=example,
    variants=_variants,
)
run = expose(OP)
