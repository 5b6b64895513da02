"""Token embeddings from a packed table, by ids that stay on the device."""

import dataclasses

import torch
from torch import Tensor

from ..dispatch.entry import expose
from ..dispatch.op import Candidate, Op, Probe, Traits
from ..fused.quant.decode import look_up_
from ..fused.runtime import triton_launcher
from .common import contiguous, expect, phase, sample_points
from .decode import TRITON_NEEDS, packed_layout, row_weights, torch_temporaries


def _describe(out: Tensor, ids: Tensor, raw: Tensor, type_name: str) -> Traits:
    m, k = len(ids), row_weights(raw, type_name)
    expect("the ids", ids, (m,), torch.int32)
    expect("out", out, (m, k), out.dtype)
    if not contiguous(out, ids):
        raise ValueError("a look-up needs contiguous ids and a contiguous result")
    bucket = f"{type_name} {k} wide, {phase(m)}"
    return Traits(bucket, out.dtype, {"K": k}, packed_layout(raw), (), 2 * out.nbytes + torch_temporaries(m * k))


def _probe(out: Tensor, ids: Tensor, raw: Tensor, type_name: str) -> Probe:
    (rows,) = sample_points(ids.shape, 16, ids.device)
    reference = out.new_empty((len(rows), out.shape[1]), dtype=torch.float64)
    look_up_(reference, ids[rows], raw, type_name)
    return Probe(reference, lambda out: out[rows])


_NEEDS = dataclasses.replace(TRITON_NEEDS, at_most={"K": 1 << 20})
OP = Op(
    "look_up",
    Candidate("torch", look_up_),
    (Candidate("triton", triton_launcher("quant.decode_triton", "look_up_"), _NEEDS, workspace=0),),
    _describe,
    _probe,
    overwrites=(0,),
)
run = expose(OP, "Tensor(a!) out, Tensor ids, Tensor raw, str type_name", "()", lambda *_: None)
