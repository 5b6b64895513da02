"""One token's attention over the cache."""

import torch

from ..dispatch.entry import expose
from ..dispatch.op import Candidate, Needs, Op, Probe, Traits
from ..fused.runtime import triton_launcher
from ..fused.token.attend import SPLITS, Attend, attend_, attended
from .common import INT32_MAX, UNIT_STEP, contiguous, expect, holding, present, spread, unit_step


def _describe(call: Attend) -> Traits:
    out, queries, keys, values, position, gate, partials = call
    heads, (kv_heads, capacity, size) = out.shape[1], keys.shape
    expect("out", out, (1, heads // kv_heads * kv_heads, size), out.dtype)
    expect("the queries", queries, out.shape, keys.dtype)
    expect("the cached values", values, keys.shape, keys.dtype)
    expect("the position", position, (1,), torch.int32)
    expect("the gate", gate, out.shape, out.dtype)
    expect("the scratch", partials, (heads, SPLITS, size + 2), torch.float32)
    if not contiguous(out, queries, keys, values, partials):
        raise ValueError("attention needs a contiguous result, queries, cache and scratch")
    return Traits(
        f"{heads} and {kv_heads} heads of {size}",
        keys.dtype,
        {"head size": size, "heads in a group": heads // kv_heads, "values of a head": capacity * size},
        holding({UNIT_STEP: unit_step(gate)}),
        present(gate=gate),
        12 * heads * capacity,
    )


def _probe(call: Attend) -> Probe:
    keys, values = (cache[:, : int(call.position) + 1] for cache in (call.keys, call.values))
    return Probe(attended(call._replace(keys=keys, values=values), torch.float64)[0], lambda out: out[0])


_NEEDS = Needs(
    shared_memory=64 << 10,
    at_most={"head size": 256, "heads in a group": 32, "values of a head": INT32_MAX},
    layout=(UNIT_STEP,),
    epilogues=("gate",),
)
OP = Op(
    "attend",
    Candidate("torch", spread(Attend, attend_)),
    (Candidate("triton", spread(Attend, triton_launcher("token.attend_triton", "attend_")), _NEEDS, workspace=0),),
    spread(Attend, _describe),
    spread(Attend, _probe),
    overwrites=(0,),
    scratch=(6,),
)
run = expose(
    OP,
    "Tensor(a!) out, Tensor queries, Tensor keys, Tensor values, Tensor position, Tensor? gate, Tensor(b!) partials",
    "()",
    lambda *_: None,
)
