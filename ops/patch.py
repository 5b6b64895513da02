"""Packed rows to dense rows with a LoKr, LoHa or DoRA merged."""

import dataclasses
import functools

import torch
from torch import Tensor

from ..dispatch.entry import expose
from ..dispatch.gates import dtype_name
from ..dispatch.op import Candidate, Op, Probe, Traits
from ..fused.quant.patch import Patch, patch_, patched_rows
from ..fused.runtime import launcher
from .common import INT32_MAX, TENSOR_CORES, ceiling, contiguous, expect, holding, present, sample_points
from .decode import TRITON_NEEDS, packed_layout, row_weights, torch_temporaries
from .examples import Inputs

DENSE_FACTORS = "contiguous factors"


def _pair(name: str, first: Tensor | None, second: Tensor | None) -> tuple[Tensor, Tensor] | None:
    if first is None and second is None:
        return None
    if first is None or second is None or first.dim() != 2 or second.dim() != 2:
        raise ValueError(f"{name} needs two matrices")
    return first, second


def _describe(call: Patch) -> Traits:
    out, raw, ratio = call.out, call.raw, call.ratio
    n, k = raw.shape[0], row_weights(raw, call.type_name)
    expect("out", out, (n, k), out.dtype)
    if not out.is_contiguous():
        raise ValueError("a patched weight needs a contiguous result")
    parts = [f"{call.type_name} {n}x{k}"]
    if ratio is not None:
        expect("the ratio", ratio, (n, 1) if ratio.shape[-1] == 1 else (1, k), torch.float32)
        parts.append("by row" if ratio.shape[1] == 1 else "by column")
    products = {"rank": call[6:8], "times rank": call[8:10], "plus rank": (call.up, call.down)}
    for name, factors in products.items():
        if pair := _pair("a product", *factors):
            left, right = pair
            expect("a left factor", left, (n, len(right)), right.dtype)
            expect("a right factor", right, (len(right), k), right.dtype)
            parts.append(f"{name} up to {ceiling(len(right))} in {dtype_name(right.dtype)}")
    if pair := _pair("a Kronecker product", call.outer, call.inner):
        (a, b), (c, d) = (each.shape for each in pair)
        if (a * c, b * d) != (n, k) or call.left is not None:
            raise ValueError(f"a Kronecker product must be the only change and {n}x{k}, got {a * c}x{b * d}")
        parts.append(f"{a}x{b} blocks in {dtype_name(pair[1].dtype)}")
    if call.second_left is not None and call.left is None:
        raise ValueError("a second product needs a first")
    tensors = call[5:]
    sizes = {"K": k, "elements": max(each.numel() for each in (raw, *tensors) if each is not None)}
    layout = packed_layout(raw) + holding({DENSE_FACTORS: contiguous(*tensors)})
    epilogues = present(dora=ratio, loha=call.second_left, lokr=call.outer, lora=call.down)
    return Traits(", ".join(parts), out.dtype, sizes, layout, epilogues, 2 * torch_temporaries(n * k))


def _probe(call: Patch) -> Probe:
    (rows,) = sample_points(call.raw.shape[:1], 32, call.raw.device)
    return Probe(patched_rows(call, rows, torch.float64), lambda out: out[rows])


def example(make: Inputs, dtype: torch.dtype = torch.float16, kind: str = "LoHa", n: int = 70, k: int = 256) -> Patch:
    values = functools.partial(make.noise, dtype=dtype)
    call = Patch(make.unwritten(n, k, dtype=dtype), make.packed("Q4_K", n, k), "Q4_K", 0.75, 0.01)
    call = call._replace(ratio=1 + 0.1 * make.noise(n, 1), down=0.01 * make.noise(16, k), up=make.noise(n, 16))
    if kind == "LoKr":
        return call._replace(outer=values(2, 4), inner=values(n // 2, k // 4))
    call = call._replace(left=values(n, 48), right=values(48, k))
    if kind == "DoRA":
        return call._replace(ratio=1 + 0.1 * make.noise(1, k))
    return call._replace(second_left=0.2 * values(n, 4), second_right=values(4, k))


def _variants(make: Inputs, size: int) -> dict[str, Patch]:
    dtypes = {"LoKr": torch.bfloat16, "DoRA": torch.float16, "LoHa": torch.float32}
    return {kind: example(make, dtype, kind, 2 * size, 3072) for kind, dtype in dtypes.items()}


_NEEDS = dataclasses.replace(
    TRITON_NEEDS,
    capability=TENSOR_CORES,
    shared_memory=96 << 10,
    multiples={"K": 128},
    at_most={"elements": INT32_MAX},
    layout=(*TRITON_NEEDS.layout, DENSE_FACTORS),
    epilogues=("dora", "loha", "lokr", "lora"),
)
OP = Op(
    "patch",
    Patch,
    Candidate("torch", patch_),
    (Candidate("triton", launcher("quant.patch_triton", "patch_"), _NEEDS, allocates=False),),
    _describe,
    _probe,
    example=example,
    variants=_variants,
)
run = expose(OP)
