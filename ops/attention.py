"""Attention over whole sequences, as diffusion models have it.

`run` is for `strict`. A lossy candidate's error depends on the layer, so those run through dispatch/each_layer.py.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from ..dispatch.entry import expose
from ..dispatch.op import HALVES, Candidate, Needs, Op, Probe, Traits
from ..dispatch.policy import Bound
from ..fused.attention import libraries
from ..fused.attention.arguments import SCORES_SHARE, Attention, Plan
from ..fused.attention.made_up import trained_like
from ..fused.runtime import launcher
from .common import (
    ALIGNED,
    INT32_MAX,
    REFERENCE_CHUNK,
    TENSOR_CORES,
    UNIT_STEP,
    aligned,
    ceiling,
    expect,
    holding,
    present,
    sample_points,
    unit_step,
    up_to,
)
from .examples import Inputs

BOUND = Bound(row=6e-2, overall=3e-2)
NEAR = "inputs that span less than 2³¹ elements"
POSITIVE = "a positive scale, and no input that is only repeated"
MASK_UNGROUPED = "no mask, if heads are grouped"
ACCEPTED = {
    SDPBackend.CUDNN_ATTENTION: "a call that torch lets cuDNN take",
    SDPBackend.FLASH_ATTENTION: "a call that torch's flash kernel takes",
    SDPBackend.EFFICIENT_ATTENTION: "a call that torch's efficient kernel takes",
}
# A rehearsal takes no more than this: 2 ms on an H100, and 40 on an RTX 3060.
REHEARSED_OPERATIONS, REHEARSED_BYTES = 1 << 40, 64 << 20
SAMPLED_QUERIES = 64

PLANS = {
    "triton.fp8_tma": Plan(True, tma=True),
    "triton.fp8": Plan(True),
    "triton.fp8_half_sums": Plan(True, queries=128, half_sums=True),
    "triton.fp16": Plan(False, queries=128, keys=64, half_sums=True),
}


def _describe(call: Attention) -> Traits:
    q, k, v, mask = call[:4]
    (batch, queries, heads, d), (keys, k_heads) = q.shape, k.shape[1:3]
    for name, tensor in (("k", k), ("v", v)):
        expect(name, tensor, (batch, keys, k_heads, d), q.dtype)
    if not k_heads or heads % k_heads:
        raise ValueError(f"{heads} heads of q cannot share {k_heads} of k")
    if mask is not None and not mask_fits(mask, q, k):
        raise ValueError(f"a mask of {mask.dtype} {list(mask.shape)} does not fit {[batch, heads, queries, keys]}")
    parts = [
        f"{heads}{f'/{k_heads}' * call.grouped} heads of {d}",
        f"up to {ceiling(queries)} queries",
        up_to(keys, "key"),
        *([f"a batch of up to {ceiling(batch)}"] * (batch > 1)),
        *([f"against {call.baseline}"] * (call.baseline != "torch")),
    ]
    accepted = {ACCEPTED[backend]: yes for backend, yes in libraries.torch_accepts(call).items()}
    properties = {
        UNIT_STEP: unit_step(q, k, v),
        ALIGNED: aligned(q, k, v) and all(step % 8 == 0 for x in (q, k, v) for step in x.stride()[:3]),
        POSITIVE: call.scale > 0 and all(min(x.stride()) > 0 for x in (q, k, v)),
        MASK_UNGROUPED: mask is None or not call.grouped,
        # Other people's kernels may count in 32 bits, so such calls are tried apart.
        NEAR: all(size * step <= INT32_MAX for x in (q, k, v) for size, step in zip(x.shape, x.stride(), strict=True)),
    }
    sizes = {"head size": d, "queries": queries, "keys": keys, "heads in all": batch * heads, "q's size": q.numel()}
    return Traits(
        ", ".join(parts),
        q.dtype,
        {**sizes, "millions of operations": call.operations // 10**6},
        holding(properties | accepted),
        present(mask=mask),
        q.nbytes + k.nbytes,
    )


def mask_fits(mask: Tensor, q: Tensor, k: Tensor) -> bool:
    whole = q.shape[0], q.shape[2], q.shape[1]
    shaped = mask.dim() == 4 and all(size in (1, most) for size, most in zip(mask.shape, whole, strict=False))
    return shaped and mask.shape[3] == k.shape[1] and mask.dtype in (torch.bool, q.dtype)


def _probe(call: Attention) -> Probe:
    """A row is a token with all of its heads."""
    (batch, queries, heads, d), keys = call.q.shape, call.k.shape[1]
    entries, (tokens,) = sorted({0, batch - 1}), sample_points([queries], 27, call.q.device)
    step = max(REFERENCE_CHUNK // max(call.k[0, 0].numel(), len(tokens) * heads), 1)
    spans = [slice(first, first + step) for first in range(0, keys, step)]

    def expected(entry: int) -> Tensor:
        q = call.q[entry, tokens].double().unflatten(1, (call.k.shape[2], -1)) * call.scale
        mask = None if call.mask is None else call.mask.expand(batch, heads, queries, keys)[entry]

        def scores(span: slice) -> Tensor:
            plain = torch.einsum("thgd,nhd->hgtn", q, call.k[entry, span].double())
            if mask is None:
                return plain
            part = mask[:, tokens, span].view(plain.shape)
            return plain.masked_fill(~part, -math.inf) if part.dtype == torch.bool else plain + part

        totals = torch.stack([scores(span).logsumexp(3, keepdim=True) for span in spans]).logsumexp(0)
        parts = (
            torch.einsum("hgtn,nhd->thgd", (scores(span) - totals).exp(), call.v[entry, span].double())
            for span in spans
        )
        return functools.reduce(torch.add, parts).reshape(-1, heads * d)

    reference = torch.cat([expected(entry) for entry in entries])
    return Probe(reference, lambda out: torch.cat([out[entry, tokens].flatten(1) for entry in entries]))


def _rehearsal(lossy: bool, call: Attention) -> tuple[Attention, float]:
    """All the keys, for fewer entries, heads or queries. With lossy candidates, one hard layer must not decide."""

    def excess(part: Attention) -> float:
        return max(part.operations / REHEARSED_OPERATIONS, (part.q.nbytes + part.k.nbytes) / REHEARSED_BYTES)

    def fewer(size: int, part: Attention) -> slice:
        return slice(max(int(size / max(excess(part), 1)), 1))

    part = call.cut(batch=fewer(len(call.q), call))
    part = part.cut(heads=fewer(call.k.shape[2], part))
    part = part.cut(queries=slice(None, None, math.ceil(part.operations / REHEARSED_OPERATIONS)))
    if lossy:
        made = trained_like(part.q.shape, part.k.shape, part.q.dtype, part.q.device)
        part = Attention(*made, part.mask, part.q.shape[3] ** -0.5, part.baseline)
    return part, part.operations / call.operations


def sampled_errors(call: Attention, out: Tensor, turn: int) -> tuple[float, float]:
    """Relative L2 of some tokens' results against an exact kernel's: over all of them, and of the worst one.

    Each `turn` takes other tokens. A result that is not finite, in any token, gives NaN.
    """
    step = call.q.shape[1] // SAMPLED_QUERIES | 1  # odd, so that they are not one column of a picture
    some = slice(turn * 7 % step, None, step)
    # cuDNN would first compile a kernel for this shape.
    exact = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    expected = libraries.by_torch_with(exact, call.cut(queries=some))
    norms = [torch.linalg.vector_norm(x, dim=(2, 3), dtype=torch.float32) for x in (out[:, some] - expected, expected)]
    errors, sizes = torch.stack(norms).add_(out.sum(dtype=torch.float32), alpha=2**-149).cpu().double()
    return float(errors.norm() / sizes.norm()), float((errors / sizes).max())


def example(make: Inputs, dtype: torch.dtype = torch.float16) -> Attention:
    q, k, v = trained_like((2, 70, 2, 40), (2, 150, 1, 40), dtype, make.noise(1).device)
    return Attention(q, k, v, None, 40**-0.5)


def _variants(make: Inputs, size: int) -> dict[str, Attention]:
    def sized(heads: int, d: int) -> Attention:
        q, k, v = make.noise(1, 2048 + size, 3, heads, d, dtype=torch.bfloat16).unbind(2)
        return Attention(q, k, v, None, d**-0.5)

    return {"Flux": sized(24, 128), "SD 1.5": sized(32, 40), "SDXL": sized(10, 64), "a VAE": sized(1, 384)}


def _empty_result(call: Attention) -> Tensor:
    return call.q.new_empty(call.q.shape)


# Smaller calls are over before the CPU has made the next.
_EXACT = Needs(at_most={"q's size": INT32_MAX}, worthwhile={"millions of operations": (2000, math.inf)})
# Below these, quantising takes what the product saves.
_LOSSY = Needs(
    capability=TENSOR_CORES,
    dtypes=HALVES,
    at_most={"head size": 256, "q's size": INT32_MAX, "heads in all": 65535},
    worthwhile={"queries": (512, math.inf), "keys": (1024, math.inf), "millions of operations": (10000, math.inf)},
    layout=(UNIT_STEP, ALIGNED),
)


def _by_torch(name: str, backend: SDPBackend, *epilogues: str) -> Candidate:
    needs = replace(_EXACT, layout=(ACCEPTED[backend],), epilogues=epilogues)
    return Candidate(name, functools.partial(libraries.by_torch_with, [backend]), needs)


def _ours(name: str, plan: Plan) -> Candidate:
    launch: Callable[..., Any] = launcher("attention.int8_triton", "attention")
    needs = replace(
        _LOSSY,
        capability=(9, 0) if plan.tma else (8, 9) if plan.fp8 else TENSOR_CORES,
        only_that_generation=plan.tma,
        shared_memory=(112 if plan.tma else 99) << 10,
        multiples={"head size": 8},
        at_least={"head size": 40},  # so that a query's result has room for its codes
        at_most={"head size": 128, "heads in all": 65535, "keys": INT32_MAX // 256},
    )
    return Candidate(
        name, functools.partial(launch, plan), needs, BOUND, workspace=1.25, rounding="fp8" if plan.fp8 else "fp16"
    )


OP = Op(
    "attention",
    Attention,
    Candidate("torch", libraries.baseline),
    (
        *(_ours(name, plan) for name, plan in PLANS.items()),
        Candidate(
            "sage",
            libraries.sage_attention,
            replace(_LOSSY, multiples={"head size": 64}, at_most={**_LOSSY.at_most, "head size": 128}),
            BOUND,
            workspace=2.5,
        ),
        Candidate(
            "kitchen.int8",
            libraries.kitchen_int8,
            replace(
                _LOSSY,
                capability=(7, 5),
                layout=(*_LOSSY.layout, MASK_UNGROUPED),  # for which torch has no lean kernel to check it by
                epilogues=("mask",),
                function="int8_attention",
            ),
            BOUND,
            workspace=2,
        ),
        Candidate(
            "triton.softmax+cublas",
            launcher("attention.wide_triton", "attention"),
            replace(_EXACT, capability=TENSOR_CORES, dtypes=HALVES, at_least={"head size": 320}, layout=(UNIT_STEP,)),
            workspace=2 + 1.5 * SCORES_SHARE,
        ),
        Candidate(
            "triton.flash",
            launcher("attention.flash_triton", "attention"),
            replace(
                _EXACT,
                capability=(9, 0),
                only_that_generation=True,
                shared_memory=112 << 10,
                dtypes=HALVES,
                at_least={"head size": 64},
                at_most={**_EXACT.at_most, "head size": 64, "heads in all": 65535},
                layout=(UNIT_STEP, ALIGNED, POSITIVE),
            ),
        ),
        _by_torch("sdpa.flash", SDPBackend.FLASH_ATTENTION),
        # No mask: a query that has all of its keys masked would be NaN, and a made-up call might not show that.
        _by_torch("cudnn", SDPBackend.CUDNN_ATTENTION),
        _by_torch("sdpa.efficient", SDPBackend.EFFICIENT_ATTENTION, "mask"),
        Candidate(
            "flash",
            libraries.flash_attention,
            replace(
                _EXACT,
                capability=TENSOR_CORES,
                dtypes=HALVES,
                at_most={**_EXACT.at_most, "head size": 256},
                layout=(UNIT_STEP,),
            ),
        ),
    ),
    _describe,
    _probe,
    _empty_result,
    rehearsal=_rehearsal,
    example=example,
    variants=_variants,
)
run = expose(OP)
