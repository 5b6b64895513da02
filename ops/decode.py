"""Packed rows to dense rows: for embeddings, and for patches that need the whole weight."""

import torch
from torch import Tensor

from ..dispatch.entry import expose
from ..dispatch.op import Candidate, Needs, Op, Probe, Traits
from ..fused.quant.decode import Decode, decode
from ..fused.runtime import launcher
from ..gguf.types.blocks import BLOCK_TYPES, CHUNK_WEIGHTS
from .common import ALIGNED, aligned, contiguous, holding, sample_points, up_to
from .examples import Inputs

DENSE_ROWS = "contiguous packed rows"
TRITON_NEEDS = Needs(multiples={"K": 32}, layout=(DENSE_ROWS, ALIGNED))
triton_decode = launcher("quant.decode_triton", "decode")


def row_weights(raw: Tensor, type_name: str) -> int:
    kind = BLOCK_TYPES[type_name]
    if raw.dtype != torch.uint8 or raw.dim() != 2 or raw.shape[1] % kind.block_bytes:
        raise ValueError(f"packed {type_name} must be uint8 rows of whole blocks, got {raw.dtype} {list(raw.shape)}")
    return kind.weights(raw.shape[1])


def packed_layout(*raws: Tensor) -> tuple[str, ...]:
    return holding({DENSE_ROWS: contiguous(*raws), ALIGNED: aligned(*raws)})


def torch_temporaries(weights: int) -> int:
    """Bytes that the torch decoder allocates beside its result."""
    return 12 * min(weights, CHUNK_WEIGHTS)


def _describe(call: Decode) -> Traits:
    raw, type_name, dtype = call
    n, k = raw.shape[0], row_weights(raw, type_name)
    scratch = n * k * dtype.itemsize + torch_temporaries(n * k)
    return Traits(f"{type_name} {k} wide, {up_to(n, 'row')}", dtype, {"K": k}, packed_layout(raw), (), scratch)


def _probe(call: Decode) -> Probe:
    raw, type_name, _ = call
    (rows,) = sample_points(raw.shape[:1], 32, raw.device)
    return Probe(decode(raw[rows], type_name, torch.float64), lambda out: out[rows])


def example(make: Inputs, dtype: torch.dtype = torch.float16) -> Decode:
    return Decode(make.packed("Q5_K", 70, 256), "Q5_K", dtype)


def _variants(make: Inputs, size: int) -> dict[str, Decode]:
    return {name: Decode(make.packed(name, size, 512), name, torch.bfloat16) for name in BLOCK_TYPES}


OP = Op(
    "decode",
    Decode,
    Candidate("torch", lambda call: decode(*call)),
    (Candidate("triton", lambda call: triton_decode(*call), TRITON_NEEDS),),
    _describe,
    _probe,
    empty_result=Decode.empty_output,
    example=example,
    variants=_variants,
)
run = expose(OP)
