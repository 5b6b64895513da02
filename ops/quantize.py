"""Dense rows to packed rows, for making GGUF files.

No two searches find the same bytes, so a candidate is held to the weights themselves: it may lose no more than the
baseline does.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from ..dispatch.entry import expose
from ..dispatch.op import Candidate, Needs, Op, Probe, Traits
from ..dispatch.policy import Settings
from ..fused.runtime import launcher
from ..gguf.types.blocks import BLOCK_TYPES, dequantize
from ..gguf.types.quantizers import CHUNK_WEIGHTS, QUANTIZERS, encode, quantize_with
from .common import holding, sample_points
from .examples import Inputs

DENSE = "contiguous rows"
triton_encode = launcher("quant.search_triton", "encode")


class Quantize(NamedTuple):
    values: Tensor  # [N, K], all within the type's range
    columns: Tensor  # float32 [K], by which each column's squared error counts
    type_name: str

    def empty_output(self) -> Tensor:
        rows, width = self.values.shape
        return self.values.new_empty((rows, BLOCK_TYPES[self.type_name].nbytes(width)), dtype=torch.uint8)


def _describe(call: Quantize) -> Traits:
    values, columns, type_name = call
    if values.dim() != 2 or columns.shape != values.shape[1:] or columns.dtype != torch.float32:
        raise ValueError(
            f"rows of {list(values.shape)} need a float32 number for each column, got {list(columns.shape)}"
        )
    layout = holding({DENSE: values.is_contiguous() and columns.is_contiguous()})
    # The packers hold a few int64 copies of a codebook's codes, and the torch search some twenty floats a weight.
    scratch = 32 * values.numel() + 80 * min(values.numel(), CHUNK_WEIGHTS["gpu"])
    return Traits(type_name, values.dtype, {"weights": values.numel()}, layout, (), scratch)


def _probe(call: Quantize) -> Probe:
    values, columns, type_name = call
    (rows,) = sample_points(values.shape[:1], 32, values.device)
    shape, weights = (len(rows), values.shape[1]), columns.double().sqrt()
    return Probe(values[rows] * weights, lambda out: dequantize(out[rows], type_name, shape, torch.float64) * weights)


def example(make: Inputs, type_name: str = "Q4_K", rows: int = 3) -> Quantize:
    return Quantize(make.noise(rows, 512), make.noise(512, seed=1).exp(), type_name)


def _variants(make: Inputs, size: int) -> dict[str, Quantize]:
    return {name: example(make, name, size) for name in QUANTIZERS}


OP = Op(
    "quantize",
    Quantize,
    Candidate("torch", lambda call: encode(*call)),
    (Candidate("triton", lambda call: triton_encode(*call), Needs(at_least={"weights": 1}, layout=(DENSE,))),),
    _describe,
    _probe,
    empty_result=Quantize.empty_output,
    example=example,
    variants=_variants,
)
run = expose(OP)
quantize = functools.partial(quantize_with, functools.partial(run, Settings()))
