"""A language model's RMS norm, gate and Hadamard rotation, on the way into a linear layer."""

import math

import torch
from torch import Tensor

from ..dispatch.entry import expose
from ..dispatch.gates import dtype_name
from ..dispatch.op import Candidate, Needs, Op, Probe, Traits
from ..dispatch.policy import Settings
from ..fused.runtime import triton_launcher
from ..fused.token.feed import UNGROUPED, Feed, fed, feed_
from .common import (
    UNIT_STEP,
    ceiling,
    contiguous,
    expect,
    holding,
    phase,
    present,
    sample_points,
    spread,
    unit_step,
)

WHOLE_RUNS = "norms over the whole row, or over whole heads of a power of two"
NEEDS = Needs(
    at_most={"values in a program": 16384, "K": 1 << 16},
    layout=(UNIT_STEP, WHOLE_RUNS),
    epilogues=("norm", "gate", "bias", "residual"),
)
PARAMETERS = "Tensor? weight, float eps, Tensor? gate, Tensor? signs, int block, int[] grouped"


def details(call: Feed) -> tuple[str, ...]:
    """For a bucket's text."""
    run = call.x.shape[1] if call.weight is None else len(call.weight)
    return holding(
        {
            f"heads of {run}": run != call.x.shape[1],
            f"{'inverse ' * call.inverse}rotation of {call.block}": call.signs is not None,
            "grouped {}x{}x{}".format(*call.grouped): call.grouped != UNGROUPED,
        }
    )


def describe(call: Feed) -> Traits:
    out, x, weight, _, gate, signs, block, grouped, _ = call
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
        present(norm=weight, gate=gate),
        20 * m * k,
    )


def _probe(call: Feed) -> Probe:
    (rows,) = sample_points(call.out.shape[:1], 16, call.out.device)
    some = call._replace(x=call.x[rows], gate=None if call.gate is None else call.gate[rows])
    return Probe(fed(some, torch.float64), lambda out: out[rows])


OP = Op(
    "feed",
    Candidate("torch", spread(Feed, feed_)),
    (Candidate("triton", spread(Feed, triton_launcher("token.feed_triton", "feed_")), NEEDS, workspace=0),),
    spread(Feed, describe),
    spread(Feed, _probe),
    overwrites=(0,),
)
run = expose(OP, f"Tensor(a!) out, Tensor x, {PARAMETERS}, bool inverse", "()", lambda *_: None)


def rotate(settings: Settings, x: Tensor, signs: Tensor, block: int, inverse: bool = False) -> Tensor:
    """A new tensor like x [..., K]: H(signs * x), or signs * H(x) if `inverse`."""
    rows = x.reshape(-1, x.shape[-1])
    out = rows.new_empty(rows.shape)
    run(settings, *Feed(out, rows, signs=signs, block=block, inverse=inverse))
    return out.view(x.shape)
