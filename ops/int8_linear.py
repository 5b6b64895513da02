"""A linear layer in int8, against the `linear` op's choice for it.

Its error depends on the layer, so nothing calls it directly: host/int8/ asks it which GEMM works and what that gains,
and runs the stages itself.
"""

import dataclasses
import functools
import math

import torch

from ..dispatch.entry import expose
from ..dispatch.op import HALVES, Candidate, Needs, Op, Probe, Traits
from ..dispatch.policy import Bound, Settings
from ..fused.linear.reference import SCRATCH_BYTES, Int8Linear, Int8Plan, Linear
from ..fused.runtime import launcher
from ..fused.transformer.activate import FUNCTIONS
from ..gguf.types.blocks import BLOCK_TYPES
from . import activate, linear
from .common import HOPPER, TENSOR_CORES
from .decode import TRITON_NEEDS
from .examples import Inputs

# For weights of 6 bits or more, and for narrower ones, which are themselves 4 to 7% off.
WIDE_BOUND, NARROW_BOUND = Bound(row=6e-2, overall=2e-2), Bound(row=8e-2, overall=3e-2)
# With less, quantising the weight takes longer than the product saves on any card.
LEAST_TOKENS, LEAST_PRODUCTS = 256, 1 << 30
MOST_WIDTH, MOST_WEIGHTS = 32768, SCRATCH_BYTES  # a program holds a whole row, and the scratch all of W
REHEARSED_TOKENS = 8192
EXACT = Settings("fast")  # as a layer that misses runs
PLANS = {
    "cuda.wgmma": Int8Plan(128, 256, 128, warps=8, stages=4, tma=True, cuda=True),
    "triton.tma": Int8Plan(128, 256, 128, warps=8, stages=4, tma=True),
    "triton.gather": Int8Plan(128, 128, 128, warps=4, stages=3),
}


def bound_for(type_name: str) -> Bound:
    kind = BLOCK_TYPES[type_name]
    return WIDE_BOUND if 8 * kind.block_bytes >= 6 * kind.block_size else NARROW_BOUND


def takes(n: int, k: int) -> bool:
    return k % 64 == 0 and k <= MOST_WIDTH and n * k <= MOST_WEIGHTS


def _candidate(name: str, plan: Int8Plan) -> Candidate:
    needs = Needs(
        capability=(9, 0) if plan.tma else TENSOR_CORES,
        shared_memory=(227 if plan.tma else 99) << 10,
        multiples={"K": 64},
        at_most={"K": MOST_WIDTH, "weights": MOST_WEIGHTS, **linear.SMALL_OFFSETS},
        layout=(*TRITON_NEEDS.layout, linear.DENSE_EXTRAS),
        epilogues=("bias", "lora"),
    )
    if plan.cuda:
        needs = dataclasses.replace(needs, **HOPPER, dtypes=HALVES, multiples={"K": 64, "N": 8})
    kernel = functools.partial(launcher("linear.int8_triton", "int8_linear"), plan)
    return Candidate(name, kernel, needs, NARROW_BOUND)


def _without_function(call: Int8Linear) -> Linear:
    if not call.function:
        return Linear(*call[:6])
    x = call.x.new_empty(call.x.shape)
    activate.run(EXACT, x.flatten(0, -2), call.x.flatten(0, -2), None, call.function)
    return Linear(x, *call[1:6])


def _describe(call: Int8Linear) -> Traits:
    traits = linear.OP.describe(Linear(*call[:6]))
    bucket = traits.bucket + ", after an activation or a norm" * bool(call.function)
    return dataclasses.replace(traits, bucket=bucket, scratch=traits.scratch + traits.sizes["weights"])


def _probe(call: Int8Linear) -> Probe:
    assert linear.OP.probe is not None
    return linear.OP.probe(Linear(FUNCTIONS[call.function](call.x) if call.function else call.x, *call[1:6]))


def _rehearsal(_: bool, call: Int8Linear) -> tuple[Int8Linear, float]:
    """On noise, so that one hard layer does not decide for all."""
    x, tokens = call.x, math.prod(call.x.shape[:-1])
    rows, generator = min(tokens, REHEARSED_TOKENS), torch.Generator(x.device).manual_seed(0)
    noise = torch.randn((rows, x.shape[-1]), generator=generator, dtype=x.dtype, device=x.device)
    return call._replace(x=noise), rows / tokens


def example(make: Inputs, dtype: torch.dtype = torch.float16) -> Int8Linear:
    x, raw, type_name, bias, down, up = linear.example(make, dtype)[:6]
    assert bias is not None and up is not None
    return Int8Linear(x[:, :5], raw[:40], type_name, bias[:40], down, up[:40], "gelu_tanh")


def _variants(make: Inputs, size: int) -> dict[str, Int8Linear]:
    values = functools.partial(make.noise, dtype=torch.float16)
    layer = Int8Linear(values(size + 2000, 4096), make.packed("Q4_K", 256, 4096), "Q4_K", values(256))
    return {"Q4_K": layer, "with LoRAs": layer._replace(down=values(32, 4096), up=values(256, 32))}


OP = Op(
    "int8_linear",
    Int8Linear,
    Candidate("torch", lambda call: linear.run(EXACT, *_without_function(call))),
    tuple(_candidate(name, plan) for name, plan in PLANS.items()),
    _describe,
    _probe,
    empty_result=Int8Linear.empty_output,
    rehearsal=_rehearsal,
    example=example,
    variants=_variants,
)
run = expose(OP)
