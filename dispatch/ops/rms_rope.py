"""Per-head RMSNorm + split-half RoPE, in place on q and k."""

import torch
from torch import Tensor

from ...fused import kitchen
from ...fused.rms_rope import rms_rope_
from ..entry import expose
from ..op import HALVES, Candidate, Needs, Op, Probe, Traits
from .common import ALIGNED, INT32_MAX, aligned, ceiling, expect, holding, sample_points, triton_launcher

TWINS = "q and k with equal strides and contiguous heads"


def _describe(q: Tensor, k: Tensor, table: Tensor, eps: float) -> Traits:
    b, s, heads, d = q.shape
    expect("k", k, q.shape, q.dtype)
    if table.dim() != 6 or table.shape[0] not in (1, b) or 2 * table.shape[3] > d:
        raise ValueError(f"a rotation table of shape {list(table.shape)} does not fit q of shape {list(q.shape)}")
    expect("the rotation table", table, (table.shape[0], s, 1, table.shape[3], 2, 2), q.dtype)
    return Traits(
        f"{heads} heads of {d}, {2 * table.shape[3]} rotated, up to {ceiling(b * s)} tokens",
        q.dtype,
        {"head size": d, "tokens": b * s},
        holding({TWINS: q.stride() == k.stride() and q.stride(3) == 1, ALIGNED: aligned(q, k, table)}),
        (),
        q.numel() * q.element_size(),
    )


def _probe(q: Tensor, k: Tensor, table: Tensor, eps: float) -> Probe:
    b, s = sample_points(q.shape[:2], 32, q.device)
    pairs = table.shape[3]
    x = torch.stack([q[b, s], k[b, s]]).double()
    x /= (x.square().mean(-1, keepdim=True) + eps).sqrt()
    matrices = table.expand(q.shape[0], *table.shape[1:])[b, s, 0].double()
    vectors = x[..., : 2 * pairs].unflatten(-1, (2, pairs))
    x[..., : 2 * pairs] = torch.einsum("tpij,cthjp->cthip", matrices, vectors).flatten(-2)
    return Probe(x.flatten(0, 2), lambda q, k: torch.stack([q[b, s], k[b, s]]).flatten(0, 2))


OP = Op(
    "rms_rope",
    Candidate("torch", rms_rope_, workspace=4),
    (
        Candidate(
            "triton",
            triton_launcher("rms_rope_triton", "rms_rope_"),
            Needs(at_most={"head size": 1024, "tokens": INT32_MAX}, layout=(TWINS,)),
            workspace=0,
        ),
        Candidate(
            "kitchen",
            kitchen.rms_rope_,
            Needs(
                dtypes=HALVES, multiples={"head size": 32}, layout=(TWINS, ALIGNED), kitchen_op="rms_rope_split_half_"
            ),
            workspace=0,
        ),
    ),
    _describe,
    _probe,
    overwrites=(0, 1),
)
run = expose(OP, "Tensor(a!) q, Tensor(b!) k, Tensor table, float eps", "()", lambda *_: None)
