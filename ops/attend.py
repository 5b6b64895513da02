"""One token's attention over the cache."""

import torch

from ..dispatch.entry import expose
from ..dispatch.op import Candidate, Needs, Op, Probe, Traits
from ..fused.runtime import launcher
from ..fused.token.attend import SPLITS, Attend, attend_, attended
from .common import INT32_MAX, UNIT_STEP, contiguous, expect, holding, present, unit_step
from .examples import Inputs


def _describe(call: Attend) -> Traits:
    out, queries, keys, values, position, gate, partials, window = call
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
        f"{heads} and {kv_heads} heads of {size}" + f", a window of {window}" * bool(window),
        keys.dtype,
        {"head size": size, "heads in a group": heads // kv_heads, "values of a head": capacity * size},
        holding({UNIT_STEP: unit_step(gate)}),
        present(gate=gate),
        12 * heads * capacity,
    )


def _probe(call: Attend) -> Probe:
    keys, values = (cache[:, : int(call.position) + 1] for cache in (call.keys, call.values))
    return Probe(attended(call._replace(keys=keys, values=values), torch.float64)[0], lambda out: out[0])


def example(
    make: Inputs, heads: int = 2, kv_heads: int = 1, size: int = 32, length: int = 5,
    dtype: torch.dtype = torch.float32, gate: bool = True, spare: int = 5, window: int = 0,
) -> Attend:  # fmt: skip
    keys, values = (make.noise(kv_heads, length + spare, size, dtype=dtype, seed=seed) for seed in (1, 2))
    gates = make.noise(1, heads, 2 * size, seed=3)[..., size:] if gate else None
    out, partials = make.unwritten(1, heads, size), make.unwritten(heads, SPLITS, size + 2)
    queries = 2 * make.noise(1, heads, size, dtype=dtype)
    return Attend(out, queries, keys, values, make.integer(length - 1), gates, partials, window)


def _variants(make: Inputs, size: int) -> dict[str, Attend]:
    variants = {str(dtype): example(make, 24, 4, 256, size, dtype) for dtype in (torch.bfloat16, torch.float32)}
    return variants | {"Gemma": example(make, 16, 8, 256, size, torch.bfloat16, gate=False, window=1024)}


_NEEDS = Needs(
    shared_memory=64 << 10,
    at_most={"head size": 256, "heads in a group": 32, "values of a head": INT32_MAX},
    layout=(UNIT_STEP,),
    epilogues=("gate",),
)
OP = Op(
    "attend",
    Attend,
    Candidate("torch", attend_),
    (Candidate("triton", launcher("token.attend_triton", "attend_"), _NEEDS, allocates=False),),
    _describe,
    _probe,
    example=example,
    variants=_variants,
)
run = expose(OP)
