"""A language model's RMS norm, gate and Hadamard rotation, on the way into a linear layer."""

import math

import torch
from torch import Tensor

from ..dispatch.entry import expose
from ..dispatch.gates import dtype_name
from ..dispatch.op import Candidate, Needs, Op, Probe, Traits
from ..dispatch.policy import Settings
from ..fused.runtime import launcher
from ..fused.token.feed import UNGROUPED, Feed, Grouped, fed, feed_
from .common import (
    UNIT_STEP,
    ceiling,
    contiguous,
    expect,
    holding,
    phase,
    present,
    sample_points,
    unit_step,
)
from .examples import Inputs

WHOLE_RUNS = "norms over the whole row, or over whole heads of a power of two"
NEEDS = Needs(
    at_most={"values in a program": 16384, "K": 1 << 16},
    layout=(UNIT_STEP, WHOLE_RUNS),
    epilogues=("norm", "gate", "bias", "residual"),
)


def details(call: Feed) -> tuple[str, ...]:
    """For a bucket's text."""
    run = call.x.shape[1] if call.weight is None else len(call.weight)
    return holding(
        {
            f"heads of {run}": run != call.x.shape[1],
            f"{'inverse ' * call.inverse}rotation of {call.block}": call.signs is not None,
            "grouped {}x{}x{}".format(*call.grouped): call.grouped != UNGROUPED,
            "GELU": call.gelu and call.gate is not None,
        }
    )


def describe(call: Feed) -> Traits:
    out, x, weight, _, gate, signs, block, grouped, *_ = call
    m, k = out.shape
    run = k if weight is None else len(weight)
    expect("x", x, out.shape, x.dtype)
    expect("the gate", gate, out.shape, x.dtype)
    expect("the norm's weight", weight, (run,), torch.float32)
    expect("the signs", signs, (k,), torch.float32)
    if not contiguous(out, weight, signs) or k % run:
        raise ValueError(f"a feed of {k} channels needs a contiguous result, signs and weight, and whole runs of {run}")
    if signs is not None and (block != ceiling(block) or k % block):
        raise ValueError(f"{k} channels cannot be rotated in blocks of {block}")
    if grouped != UNGROUPED and (signs is None or math.prod(grouped) != k):
        raise ValueError(f"{k} channels are not rotated heads of shape {list(grouped)}")
    whole = run == k or (run == ceiling(run) and grouped[2] % run == 0)
    return Traits(
        ", ".join([f"{k} wide from {dtype_name(x.dtype)}", *details(call), phase(m)]),
        out.dtype,
        {"K": k, "values in a program": max(block, 0 if run == k else run)},
        holding({UNIT_STEP: unit_step(x, gate), WHOLE_RUNS: whole}),
        present(norm=weight, gate=gate, residual=out if call.add else None),
        20 * m * k,
    )


def _probe(call: Feed) -> Probe:
    (rows,) = sample_points(call.out.shape[:1], 16, call.out.device)
    some = call._replace(x=call.x[rows], gate=None if call.gate is None else call.gate[rows])
    before = call.out[rows].double() if call.add else 0.0  # which would hide the error of a small update
    return Probe(fed(some, torch.float64), lambda out: out[rows] - before)


def sized(
    make: Inputs, m: int, k: int, dtype: torch.dtype = torch.float32, run: int = 0, gate: bool = False, block: int = 0,
    grouped: Grouped = UNGROUPED, inverse: bool = False, gelu: bool = False, add: bool = False,
) -> Feed:  # fmt: skip
    """An example with just these steps. x and the gate are slices of one wider tensor."""
    x, gates = make.noise(m, 2 * k, dtype=dtype, seed=k).chunk(2, 1)
    weight = 1 + 0.2 * make.noise(run, seed=1) if run else None
    out = make.noise(m, k, dtype=dtype, seed=3) if add else make.unwritten(m, k, dtype=dtype)
    signs = make.noise(k, seed=2).sign() if block else None
    return Feed(out, x, weight, 1e-6, gates if gate else None, signs, block, grouped, inverse, gelu, add)


def example(make: Inputs) -> Feed:
    return sized(make, 2, 128, run=128, gate=True, block=64)


def _variants(make: Inputs, size: int) -> dict[str, Feed]:
    return {
        "a prompt": sized(make, size, 1024, torch.bfloat16, run=1024, block=1024),
        "Gemma": sized(make, size, 1024, gate=True, gelu=True),
        "a norm after a branch": sized(make, size, 1024, run=1024, add=True),
    }


OP = Op(
    "feed",
    Feed,
    Candidate("torch", feed_),
    (Candidate("triton", launcher("token.feed_triton", "feed_"), NEEDS, allocates=False),),
    describe,
    _probe,
    example=example,
    variants=_variants,
)
run = expose(OP)


def rotate(settings: Settings, x: Tensor, signs: Tensor, block: int, inverse: bool = False) -> Tensor:
    """A new tensor like x [..., K]: H(signs * x), or signs * H(x) if `inverse`."""
    rows = x.reshape(-1, x.shape[-1])
    out = rows.new_empty(rows.shape)
    run(settings, *Feed(out, rows, signs=signs, block=block, inverse=inverse))
    return out.view(x.shape)
