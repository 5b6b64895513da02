"""Token embeddings from a packed table, by ids that stay on the device."""

import dataclasses

import torch

from ..dispatch.entry import expose
from ..dispatch.op import Candidate, Op, Probe, Traits
from ..fused.quant.decode import LookUp, look_up_
from ..fused.runtime import launcher
from .common import contiguous, expect, phase, sample_points
from .decode import TRITON_NEEDS, packed_layout, row_weights, torch_temporaries
from .examples import Inputs


def _describe(call: LookUp) -> Traits:
    out, ids, raw, type_name = call
    m, k = len(ids), row_weights(raw, type_name)
    expect("the ids", ids, (m,), torch.int32)
    expect("out", out, (m, k), out.dtype)
    if not contiguous(out, ids):
        raise ValueError("a look-up needs contiguous ids and a contiguous result")
    bucket = f"{type_name} {k} wide, {phase(m)}"
    return Traits(bucket, out.dtype, {"K": k}, packed_layout(raw), (), 2 * out.nbytes + torch_temporaries(m * k))


def _probe(call: LookUp) -> Probe:
    out, ids = call.out, call.ids
    (rows,) = sample_points(ids.shape, 16, ids.device)
    reference = out.new_empty((len(rows), out.shape[1]), dtype=torch.float64)
    look_up_(call._replace(out=reference, ids=ids[rows]))
    return Probe(reference, lambda out: out[rows])


def example(make: Inputs) -> LookUp:
    return LookUp(make.unwritten(1, 256), make.integer(3), make.packed("Q4_K", 5, 256), "Q4_K")


def _variants(make: Inputs, size: int) -> dict[str, LookUp]:
    return {"Bonsai": LookUp(make.unwritten(1, 1024), make.integer(0), make.packed("PTQ1_0", size, 1024), "PTQ1_0")}


_NEEDS = dataclasses.replace(TRITON_NEEDS, at_most={"K": 1 << 20})
OP = Op(
    "look_up",
    LookUp,
    Candidate("torch", look_up_),
    (Candidate("triton", launcher("quant.decode_triton", "look_up_"), _NEEDS, allocates=False),),
    _describe,
    _probe,
    example=example,
    variants=_variants,
)
run = expose(OP)
