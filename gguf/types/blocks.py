"""The table of GGML block types, and decoding a whole tensor in torch."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from . import codebooks, decoders

# Bounds the float32 temporaries of one decoder call to 32 MiB each.
CHUNK_WEIGHTS = 1 << 23
_EXACT_IN_FLOAT32 = (torch.float16, torch.bfloat16, torch.float32)


@dataclass(frozen=True)
class BlockType:
    name: str
    ggml_id: int
    block_size: int
    block_bytes: int
    decode: Callable[[Tensor], Tensor]
    scale_offsets: tuple[int, ...] = ()  # where a block keeps its fp16 fields: the scale, then any minimum
    codebook: str | None = None  # the table that its codes index
    plain_dtype: torch.dtype | None = None  # set where the bytes already are a torch dtype

    def nbytes(self, weights: int) -> int:
        return weights // self.block_size * self.block_bytes

    def weights(self, nbytes: int) -> int:
        return nbytes // self.block_bytes * self.block_size


def _plain(name: str, ggml_id: int, dtype: torch.dtype) -> BlockType:
    return BlockType(name, ggml_id, 1, dtype.itemsize, lambda b: decoders.floats(b, 0, dtype), plain_dtype=dtype)


BLOCK_TYPES = {
    kind.name: kind
    for kind in (
        _plain("F32", 0, torch.float32),
        _plain("F16", 1, torch.float16),
        _plain("BF16", 30, torch.bfloat16),
        BlockType("Q4_0", 2, 32, 18, decoders.q4_0, (0,)),
        BlockType("Q4_1", 3, 32, 20, decoders.q4_1, (0, 2)),
        BlockType("Q5_0", 6, 32, 22, decoders.q5_0, (0,)),
        BlockType("Q5_1", 7, 32, 24, decoders.q5_1, (0, 2)),
        BlockType("Q8_0", 8, 32, 34, decoders.q8_0, (0,)),
        BlockType("Q2_K", 10, 256, 84, decoders.q2_k, (80, 82)),
        BlockType("Q3_K", 11, 256, 110, decoders.q3_k, (108,)),
        BlockType("Q4_K", 12, 256, 144, decoders.q4_k, (0, 2)),
        BlockType("Q5_K", 13, 256, 176, decoders.q5_k, (0, 2)),
        BlockType("Q6_K", 14, 256, 210, decoders.q6_k, (208,)),
        BlockType("IQ1_S", 19, 256, 50, codebooks.iq1_s, (0,), "IQ1_S"),
        BlockType("IQ1_M", 29, 256, 56, codebooks.iq1_m, (), "IQ1_S"),
        BlockType("IQ2_XXS", 16, 256, 66, codebooks.iq2_xxs, (0,), "IQ2_XXS"),
        BlockType("IQ2_XS", 17, 256, 74, codebooks.iq2_xs, (0,), "IQ2_XS"),
        BlockType("IQ2_S", 22, 256, 82, codebooks.iq2_s, (0,), "IQ2_S"),
        BlockType("IQ3_XXS", 18, 256, 98, codebooks.iq3_xxs, (0,), "IQ3_XXS"),
        BlockType("IQ3_S", 21, 256, 110, codebooks.iq3_s, (0,), "IQ3_S"),
        BlockType("IQ4_NL", 20, 32, 18, codebooks.iq4_nl, (0,), "IQ4_NL"),
        BlockType("IQ4_XS", 23, 256, 136, codebooks.iq4_xs, (0,), "IQ4_NL"),
        BlockType("TQ1_0", 34, 256, 54, decoders.tq1_0, (52,)),
        BlockType("TQ2_0", 35, 256, 66, decoders.tq2_0, (64,)),
        BlockType("MXFP4", 39, 32, 17, decoders.mxfp4),
        BlockType("NVFP4", 40, 64, 36, decoders.nvfp4),
        BlockType("Q1_0", 41, 128, 18, decoders.q1_0, (0,)),
        BlockType("Q2_0", 42, 64, 18, decoders.q2_0, (0,)),
        BlockType("PQ2_0", 142, 128, 34, decoders.q2_0, (0,)),
        BlockType("PTQ1_0", 143, 128, 28, decoders.ptq1_0, (26,)),
    )
}
# Files also hold these, for indices and for other schemes' codes. No kernel takes them.
STORED_TYPES = BLOCK_TYPES | {
    kind.name: kind
    for kind in (
        _plain("I8", 24, torch.int8),
        _plain("I16", 25, torch.int16),
        _plain("I32", 26, torch.int32),
        _plain("I64", 27, torch.int64),
        _plain("F64", 28, torch.float64),
    )
}


def dequantize(raw_uint8: Tensor, type_name: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Decode a tensor's bytes, as a GGUF file stores them, into a new tensor on the same device.

    Values are computed in float32 and then converted to `dtype`. `shape` is in PyTorch order.
    """
    if type_name not in STORED_TYPES:
        raise ValueError(f"unknown GGUF type {type_name!r}; known are {', '.join(STORED_TYPES)}")
    kind, weights = STORED_TYPES[type_name], math.prod(shape)
    if raw_uint8.dtype != torch.uint8:
        raise ValueError(f"packed data must be uint8, got {raw_uint8.dtype}")
    if weights % kind.block_size or raw_uint8.numel() != kind.nbytes(weights):
        raise ValueError(
            f"{raw_uint8.numel()} bytes do not hold shape {tuple(shape)} in {type_name}, "
            f"which stores {kind.block_size} weights in {kind.block_bytes} bytes"
        )
    plain, size = kind.plain_dtype, kind.block_bytes
    if plain in _EXACT_IN_FLOAT32 and raw_uint8.is_contiguous() and raw_uint8.storage_offset() % size == 0:
        return raw_uint8.view(-1).view(plain).to(dtype, copy=True).view(tuple(shape))  # one pass in place of three
    blocks = raw_uint8.reshape(-1, kind.block_bytes)
    out = torch.empty((len(blocks), kind.block_size), dtype=dtype, device=blocks.device)
    step = CHUNK_WEIGHTS // kind.block_size
    for start in range(0, len(blocks), step):
        out[start : start + step] = kind.decode(blocks[start : start + step])
    return out.view(tuple(shape))
