"""One token's packed linear layer with its norm or gate, into a given buffer. prism.py adds the rotation."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch

from ..dispatch.entry import expose
from ..dispatch.op import Candidate, Needs, Op, Probe, Traits
from ..fused.linear.reference import SCRATCH_BYTES
from ..fused.quant.decode import decode
from ..fused.runtime import launcher
from ..fused.token.feed import fed
from ..fused.token.gemv_tiles import STRIPS
from ..fused.token.project import PART_STEP, TERNARY_TYPES, Projection, TokenPlan, project_
from ..gguf.types.blocks import BLOCK_TYPES
from . import feed
from .common import (
    HOPPER,
    INT32_MAX,
    REFERENCE_CHUNK,
    ROW_BOUND,
    aligned,
    contiguous,
    expect,
    holding,
    present,
    sample_points,
)
from .decode import TRITON_NEEDS, packed_layout, row_weights, torch_temporaries
from .examples import Inputs
from .linear import QUANTISED

TERNARY = " or ".join(TERNARY_TYPES)
NOT_TERNARY = "a type without a kernel of its own"
IN_STRIPS = {name: f"{name} in whole strips of {weights}" for name, (weights, _) in STRIPS.items()}
PLAIN_AND_NORMED = "a plain type, with no feed but a norm over the whole row"
IN_ONE_PART = "a matrix in one part"
MOST_PLAIN_ROWS = 1024
# Among a token's layers on an H100, gemv.cu takes 5 to 7 us less than alone, and Triton's kernels 3.
FETCHED_AHEAD_US = 3.0
DENSE_BUFFERS = "contiguous, aligned buffers"
# Three digits hold 22 bits below each block's largest value, which meets strict even in float32.
PLANS = {
    "cuda.ternary_int8": TokenPlan(ternary=True, digits=2, cuda=True),
    "cuda.gemv_int8": TokenPlan(ternary=False, digits=2, cuda=True),
    "triton.ternary_int8": TokenPlan(ternary=True, digits=2),
    "triton.ternary": TokenPlan(ternary=True, digits=3),
    "triton.gemv_int8": TokenPlan(ternary=False, digits=2),
    "triton.gemv": TokenPlan(ternary=False, digits=0),
}
launch: Callable[..., Any] = launcher("token.project_triton", "project_")


def _needs(*types: str, **more: Any) -> Needs:
    return dataclasses.replace(
        feed.NEEDS,
        multiples=TRITON_NEEDS.multiples,
        at_most={**feed.NEEDS.at_most, "offsets": INT32_MAX},
        layout=(*types, *feed.NEEDS.layout, *TRITON_NEEDS.layout, DENSE_BUFFERS),
        **more,
    )


def _candidate(name: str, plan: TokenPlan) -> Candidate:
    if plan.cuda:
        needs = _needs(IN_STRIPS["PTQ1_0" if plan.ternary else "Q4_K"], **HOPPER, dtypes=(torch.float32,))
    else:
        needs = _needs(*((TERNARY,) if plan.ternary else (NOT_TERNARY, QUANTISED) if plan.digits else (NOT_TERNARY,)))
    bound, hidden = ROW_BOUND if plan.digits == 2 else None, FETCHED_AHEAD_US * plan.cuda
    return Candidate(name, functools.partial(launch, plan), needs, bound, allocates=False, hidden_us=hidden)


def describe(call: Projection) -> Traits:
    out, x, raw, type_name, staged, digits, bias, add, *_ = call
    parts, k = call.parts, row_weights(raw, type_name)
    n = sum(map(len, parts))
    for part in parts[1:]:
        expect("a further part", part, (len(part), raw.shape[1]), torch.uint8)
    if len(parts) > 1 and (bias is not None or any(len(part) % PART_STEP for part in parts[:-1])):
        raise ValueError(f"a matrix in parts has no bias, and is divided after multiples of {PART_STEP} rows")
    for name, tensor, width in (("out", out, n), ("x", x, k), ("staged", staged, k)):
        expect(name, tensor, (1, width), x.dtype)
    expect("digits", digits, (4 * k,), torch.uint8)
    expect("bias", bias, (n,), torch.float32)
    source, plain = feed.describe(call.feed), BLOCK_TYPES[type_name].plain_dtype is not None
    layout = {
        TERNARY: type_name in TERNARY_TYPES,
        NOT_TERNARY: type_name not in TERNARY_TYPES,
        QUANTISED: not plain,
        DENSE_BUFFERS: contiguous(out, digits, bias) and aligned(digits),
        PLAIN_AND_NORMED: plain and call.gate is call.signs is None and (call.weight is None or len(call.weight) == k),
        IN_ONE_PART: len(parts) == 1,
    }
    layout |= {text: name == type_name and k % STRIPS[name][0] == 0 for name, text in IN_STRIPS.items()}
    return Traits(
        ", ".join([f"{type_name} {'+'.join(str(len(part)) for part in parts)}x{k}", *feed.details(call.feed)]),
        x.dtype,
        {**source.sizes, "N": n, "offsets": n * k if plain else n * raw.shape[1]},
        source.layout + packed_layout(*parts) + holding(layout),
        source.epilogues + present(bias=bias, residual=out if add else None),
        min(n * k * x.element_size(), SCRATCH_BYTES) + torch_temporaries(n * k),
    )


def _probe(call: Projection) -> Probe:
    x, step = fed(call.feed, torch.float64), max(1, REFERENCE_CHUNK // call.x.shape[1])
    products, places, first = [], [], 0
    for part in call.parts:
        (rows,) = sample_points(part.shape[:1], 507, x.device)
        products += [x @ decode(part[chunk], call.type_name, torch.float64).T for chunk in rows.split(step)]
        places.append(first + rows)
        first += len(part)
    reference, columns = torch.cat(products, dim=1), torch.cat(places)
    if call.bias is not None:
        reference += call.bias[columns]
    # Measured with the residual in it, the error of a small update would pass any bound.
    before = call.out[:, columns].double() if call.add else 0.0
    return Probe(reference, lambda out: out[:, columns] - before)


def sized(
    make: Inputs, type_name: str, n: int, k: int, dtype: torch.dtype = torch.float32, bias: bool = False,
    add: bool = False, **steps: Any,
) -> Projection:  # fmt: skip
    """An example with just these steps of the feed."""
    source = feed.sized(make, 1, k, dtype, **steps)
    out = make.noise(1, n, dtype=dtype, seed=3) if add else make.unwritten(1, n, dtype=dtype)
    raw, digits = make.packed(type_name, n, k), make.unwritten(4 * k, dtype=torch.uint8)
    biases = make.noise(n, seed=4) if bias else None
    fields = source.weight, source.eps, source.gate, source.signs, source.block, source.grouped, source.gelu
    return Projection(out, source.x, raw, type_name, source.out, digits, biases, add, *fields)


def example(make: Inputs) -> Projection:
    return sized(make, "Q4_K", 8, 256, bias=True, add=True, run=256)


def _variants(make: Inputs, size: int) -> dict[str, Projection]:
    return {"dense": sized(make, "BF16", size, 256, run=256), "few rows": sized(make, "BF16", 96, 5120, run=5120)}


_ROWS = Candidate(
    "triton.rows",
    launcher("token.rows_triton", "project_"),
    _needs(PLAIN_AND_NORMED, IN_ONE_PART, worthwhile={"N": (1, MOST_PLAIN_ROWS)}),
    allocates=False,
)
OP = Op(
    "project",
    Projection,
    Candidate("torch", project_),
    (_ROWS, *(_candidate(name, plan) for name, plan in PLANS.items())),
    describe,
    _probe,
    example=example,
    variants=_variants,
)
run = expose(OP)
