"""RMSNorm + RoPE, in place on q and k."""

import functools

import torch
from torch import Tensor

from ..dispatch.entry import expose
from ..dispatch.op import FLOATS, HALVES, Candidate, Needs, Op, Probe, Traits
from ..fused import kitchen
from ..fused.runtime import launcher
from ..fused.transformer.rms_rope import RmsRope, rms_rope_
from .common import (
    ALIGNED,
    DENSE_VECTORS,
    INT32_MAX,
    aligned,
    contiguous,
    expect,
    holding,
    present,
    sample_points,
    up_to,
)
from .examples import Inputs

WIDE_SCALE = "scale in float32"
TWINS = "q and k alike in strides and in having a scale, with contiguous heads"
PER_HEAD = "a norm for each head, of both q and k"
WHOLE_HEADS = "a table that covers the head"
SHARED_TABLE = "one table for all heads, which covers the head if it is interleaved"


def table_fits(table: Tensor, shape: tuple[int, ...]) -> bool:
    b, s, heads, d = shape
    if table.dim() != 6 or table.dtype not in FLOATS:
        return False
    table_b, table_s, table_heads, pairs = table.shape[:4]
    return (
        table_b in (1, b)
        and table_s == s
        and table_heads in (1, heads)
        and 0 < 2 * pairs <= d
        and table.shape[4:] == (2, 2)
    )


def _describe(call: RmsRope) -> Traits:
    q, k, table, q_scale, k_scale = call[:5]
    b, s, heads, d = q.shape
    width = heads * d if call.across_heads else d
    expect("k", k, q.shape, q.dtype)
    wide = q_scale is not None and q_scale.dtype == torch.float32 != q.dtype
    for scale in (q_scale, k_scale):
        expect("a norm's scale", scale, (width,), torch.float32 if wide else q.dtype)
    if table is not None and not table_fits(table, q.shape):
        raise ValueError(f"a rotation table of shape {list(table.shape)} does not fit q of shape {list(q.shape)}")
    rotated, per_head = (0, False) if table is None else (2 * table.shape[3], table.shape[2] > 1)
    kinds = {
        "across heads": call.across_heads,
        "interleaved": call.interleaved,
        "a table a head": per_head,
        "q alone": k is None,
    }
    twins = k is None or (q.stride() == k.stride() and (q_scale is None) == (k_scale is None))
    return Traits(
        ", ".join((f"{heads} heads of {d}, {rotated} rotated", *holding(kinds), up_to(b * s, "token"))),
        q.dtype,
        {"head size": d, "norm width": width, "heads in all": 2 * b * s * heads},
        holding(
            {
                TWINS: twins and q.stride(3) == 1,
                PER_HEAD: k is not None and not call.across_heads,
                SHARED_TABLE: not per_head and rotated >= (d if call.interleaved else 2),
                WHOLE_HEADS: rotated == d,
                ALIGNED: aligned(q, k, table),
                DENSE_VECTORS: contiguous(q_scale, k_scale),
            }
        ),
        present(scale=q_scale) + (WIDE_SCALE,) * wide,
        q.numel() * (q if table is None else max(q, table, key=Tensor.element_size)).element_size(),
    )


def _probe(call: RmsRope) -> Probe:
    b, s = sample_points(call.q.shape[:2], 32, call.q.device)

    def expected(tensor: Tensor, scale: Tensor | None) -> Tensor:
        x = tensor[b, s].double()
        x /= (x.square().mean((1, 2) if call.across_heads else 2, keepdim=True) + call.eps).sqrt()
        if scale is not None:
            x *= scale.view(-1, x.shape[2])
        if call.table is not None:
            matrices = call.table.expand(len(tensor), -1, x.shape[1], -1, -1, -1)[b, s].double()
            rotated = x[..., : 2 * matrices.shape[2]]
            vectors = rotated.unflatten(2, (-1, 2)) if call.interleaved else rotated.unflatten(2, (2, -1)).mT
            vectors.copy_(torch.einsum("thpij,thpj->thpi", matrices, vectors))
        return x.flatten(0, 1)

    reference = torch.cat([expected(*part) for part in call.parts()])
    return Probe(reference, lambda *results: torch.cat([x[b, s].flatten(0, 1) for x in results]))


def example(make: Inputs, dtype: torch.dtype = torch.float16) -> RmsRope:
    values = functools.partial(make.noise, dtype=dtype)
    q, k, _ = values(2, 25, 3, 3, 64).unbind(3)
    return RmsRope(q, k, values(1, 25, 1, 24, 2, 2, seed=1), values(64, seed=2) + 2, values(64, seed=3) + 2, 1e-5)


def _variants(make: Inputs, size: int) -> dict[str, RmsRope]:
    values = functools.partial(make.noise, dtype=torch.float16)
    qkv, (q, k), scale = values(1, size, 32, 3, 64).unbind(3), values(2, 1, size, 40, 128), values(5120)
    return {
        "H3": RmsRope(qkv[0], qkv[1], values(1, size, 1, 24, 2, 2)),
        "Wan": RmsRope(q, k, make.noise(1, size, 1, 64, 2, 2), scale, scale, 1e-6, True, True),
    }


OP = Op(
    "rms_rope",
    RmsRope,
    Candidate("torch", rms_rope_, workspace=3),
    (
        Candidate(
            "triton",
            launcher("transformer.rms_rope_triton", "rms_rope_"),
            Needs(
                at_most={"head size": 1024, "norm width": 16384, "heads in all": INT32_MAX},
                layout=(TWINS, DENSE_VECTORS),
                epilogues=("scale", WIDE_SCALE),
            ),
            allocates=False,
        ),
        Candidate(
            "kitchen",
            kitchen.rms_rope_,
            Needs(
                dtypes=HALVES,
                multiples={"head size": 32},
                layout=(PER_HEAD, SHARED_TABLE, TWINS, ALIGNED, DENSE_VECTORS),
                epilogues=("scale",),
                function="rms_rope_split_half_",
            ),
            workspace=0,
        ),
        Candidate(
            "kitchen.unfused",
            kitchen.norm_then_rope_,
            Needs(dtypes=HALVES, layout=(WHOLE_HEADS,), epilogues=("scale",), function="apply_rope1"),
            workspace=2,
        ),
    ),
    _describe,
    _probe,
    example=example,
    variants=_variants,
)
run = expose(OP)
