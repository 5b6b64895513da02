"""One token through the experts of a mixture that its scores choose."""

import functools

import torch

from ..dispatch.entry import expose
from ..dispatch.op import Candidate, Needs, Op, Probe, Traits
from ..fused.runtime import launcher
from ..fused.token.experts import MOST_CHOSEN, Mixture, mix_, mixed, scratch_sizes
from ..gguf.types.blocks import BLOCK_TYPES
from .common import INT32_MAX, ROW_BOUND, aligned, contiguous, expect, holding
from .decode import row_weights, torch_temporaries
from .examples import Inputs
from .linear import QUANTISED

WHOLE_EXPERTS = "contiguous experts of a multiple of 16 bytes, and aligned buffers"


def _describe(call: Mixture) -> Traits:
    (_, width), (_, count), chosen = call.x.shape, call.scores.shape, call.chosen
    inner, raws = len(call.gate) // count, [raw for raw, _ in call.matrices]
    for name, tensor, size in (("out", call.out, width), ("x", call.x, width), ("the scores", call.scores, count)):
        expect(name, tensor, (1, size), torch.float32)
    expect("the scratch", call.scratch, (sum(scratch_sizes(chosen, width, inner)),), torch.float32)
    shapes = [(len(raw), row_weights(raw, type_name)) for raw, type_name in call.matrices]
    if shapes != [(count * inner, width)] * 2 + [(count * width, inner)] or not 0 < chosen <= count:
        raise ValueError(f"{chosen} of {count} experts that are {width} wide cannot be chosen from {shapes}")
    if not contiguous(call.out, call.x, call.scores, call.scratch):
        raise ValueError("a mixture needs a contiguous result, input, scores and scratch")
    types = [type_name for _, type_name in call.matrices]
    layout = {
        WHOLE_EXPERTS: contiguous(*raws)
        and aligned(*raws, call.scratch)
        and not any(len(r) // count * r.shape[1] % 16 for r in raws),
        QUANTISED: all(BLOCK_TYPES[type_name].plain_dtype is None for type_name in types),
    }
    return Traits(
        f"{chosen} of {count} experts, {inner}x{width} in {', '.join(types)}",
        torch.float32,
        {"K": width, "N": inner, "chosen": chosen, "offsets": 4 * inner * width},
        holding(layout),
        (),
        12 * chosen * inner * width + torch_temporaries(chosen * inner * width),
    )


def _probe(call: Mixture) -> Probe:
    before = call.out.double()  # with the stream in it, the error of a small update would pass any bound
    return Probe(mixed(call, torch.float64), lambda out: out - before)


def example(
    make: Inputs, types: tuple[str, str, str] = ("Q4_K", "Q4_K", "Q8_0"), count: int = 3, chosen: int = 2,
    width: int = 256, inner: int = 32,
) -> Mixture:  # fmt: skip
    gate, up = make.packed(types[0], count * inner, width), make.packed(types[1], count * inner + 1, width)[1:].clone()
    out, x, scores = (make.noise(1, size, seed=seed) for seed, size in enumerate((width, width, count)))
    down, scratch = (
        make.packed(types[2], count * width, inner),
        make.unwritten(sum(scratch_sizes(chosen, width, inner))),
    )
    return Mixture(out, x, scores, gate, up, down, *types, chosen, scratch)


def _variants(make: Inputs, size: int) -> dict[str, Mixture]:
    return {"Qwen3": example(make, ("Q4_K", "Q4_K", "Q6_K"), 16, 8, 512, 256)}


def _candidate(name: str, int8: bool) -> Candidate:
    needs = Needs(
        multiples={"K": 32, "N": 32},
        at_most={"K": 1 << 16, "N": 1 << 16, "chosen": MOST_CHOSEN, "offsets": INT32_MAX},
        layout=(WHOLE_EXPERTS, QUANTISED) if int8 else (WHOLE_EXPERTS,),
    )
    run = functools.partial(launcher("token.experts_triton", "mix_"), int8)
    return Candidate(name, run, needs, ROW_BOUND if int8 else None, allocates=False)


OP = Op(
    "experts",
    Mixture,
    Candidate("torch", mix_),
    (_candidate("triton.gemv_int8", True), _candidate("triton.gemv", False)),
    _describe,
    _probe,
    example=example,
    variants=_variants,
)
run = expose(OP)
