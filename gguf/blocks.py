"""GGML block types, each with its plain torch decoder.

A decoder maps uint8 [blocks, block_bytes] to float32 [blocks, block_size]. These are the fallback and the
reference for the Triton decoders in fused/decode_triton.py, and equal gguf-py bit for bit.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

# Bounds the float32 temporaries of one decoder call to 32 MiB each.
CHUNK_WEIGHTS = 1 << 23


@dataclass(frozen=True)
class BlockType:
    name: str
    ggml_id: int
    block_size: int
    block_bytes: int
    decode: Callable[[Tensor], Tensor]
    scale_offsets: tuple[int, ...] = ()  # where a block keeps its fp16 fields: the scale, then any minimum
    plain_dtype: torch.dtype | None = None  # set where the bytes already are a torch dtype

    def nbytes(self, weights: int) -> int:
        return weights // self.block_size * self.block_bytes

    def weights(self, nbytes: int) -> int:
        return nbytes // self.block_bytes * self.block_size


def _floats(blocks: Tensor, offset: int, dtype: torch.dtype = torch.float16) -> Tensor:
    # The copy aligns the field, which the view needs.
    field = blocks[:, offset : offset + dtype.itemsize].flatten().clone()
    return field.view(dtype).float()[:, None]


def _fields(data: Tensor, bits: int) -> Tensor:
    """Split each byte of [..., n] into `bits`-wide fields, lowest first: [..., 8 // bits, n]."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=data.device)
    return (data.unsqueeze(-2) >> shifts[:, None]) & ((1 << bits) - 1)


def _codes4(qs: Tensor) -> Tensor:
    return _fields(qs, 4).flatten(1)


def _codes5(qh: Tensor, qs: Tensor) -> Tensor:
    return _codes4(qs) + 16 * _fields(qh, 1).transpose(1, 2).flatten(1)


def _q4_0(b: Tensor) -> Tensor:
    return _floats(b, 0) * (_codes4(b[:, 2:]).float() - 8)


def _q4_1(b: Tensor) -> Tensor:
    return _floats(b, 0) * _codes4(b[:, 4:]) + _floats(b, 2)


def _q5_0(b: Tensor) -> Tensor:
    return _floats(b, 0) * (_codes5(b[:, 2:6], b[:, 6:]).float() - 16)


def _q5_1(b: Tensor) -> Tensor:
    return _floats(b, 0) * _codes5(b[:, 4:8], b[:, 8:]) + _floats(b, 2)


def _q8_0(b: Tensor) -> Tensor:
    return _floats(b, 0) * b[:, 2:].view(torch.int8)


def _k_nibbles(qs: Tensor) -> Tensor:
    return _fields(qs.unflatten(1, (4, 32)), 4).flatten(1, 2)


def _k_affine(b: Tensor, codes: Tensor) -> Tensor:
    """Q4_K and Q5_K: eight groups of 32 codes, each with a 6-bit scale and minimum packed into bytes 4 to 15."""
    first, second, third = b[:, 4:8], b[:, 8:12], b[:, 12:16]
    scales = torch.cat([first % 64, third % 16 + first // 64 * 16], dim=1)
    minima = torch.cat([second % 64, third // 16 + second // 64 * 16], dim=1)
    return ((_floats(b, 0) * scales)[..., None] * codes - (_floats(b, 2) * minima)[..., None]).flatten(1)


def _q4_k(b: Tensor) -> Tensor:
    return _k_affine(b, _k_nibbles(b[:, 16:]))


def _q5_k(b: Tensor) -> Tensor:
    return _k_affine(b, _k_nibbles(b[:, 48:]) + 16 * _fields(b[:, 16:48], 1))


def _q6_k(b: Tensor) -> Tensor:
    low = _fields(b[:, :128].unflatten(1, (2, 64)), 4).reshape(-1, 16, 16)
    high = _fields(b[:, 128:192].unflatten(1, (2, 32)), 2).reshape(-1, 16, 16)
    scales = _floats(b, 208) * b[:, 192:208].view(torch.int8)
    return (scales[..., None] * ((low + 16 * high).float() - 32)).flatten(1)


def _plain(name: str, ggml_id: int, dtype: torch.dtype) -> BlockType:
    return BlockType(name, ggml_id, 1, dtype.itemsize, lambda b: _floats(b, 0, dtype), plain_dtype=dtype)


BLOCK_TYPES = {
    kind.name: kind
    for kind in (
        _plain("F32", 0, torch.float32),
        _plain("F16", 1, torch.float16),
        _plain("BF16", 30, torch.bfloat16),
        BlockType("Q4_0", 2, 32, 18, _q4_0, (0,)),
        BlockType("Q4_1", 3, 32, 20, _q4_1, (0, 2)),
        BlockType("Q5_0", 6, 32, 22, _q5_0, (0,)),
        BlockType("Q5_1", 7, 32, 24, _q5_1, (0, 2)),
        BlockType("Q8_0", 8, 32, 34, _q8_0, (0,)),
        BlockType("Q4_K", 12, 256, 144, _q4_k, (0, 2)),
        BlockType("Q5_K", 13, 256, 176, _q5_k, (0, 2)),
        BlockType("Q6_K", 14, 256, 210, _q6_k, (208,)),
    )
}


def dequantize(raw_uint8: Tensor, type_name: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Decode a tensor's bytes, as a GGUF file stores them, into a new tensor on the same device.

    Values are computed in float32 and then converted to `dtype`. `shape` is in PyTorch order.
    """
    if type_name not in BLOCK_TYPES:
        raise ValueError(f"unknown GGUF type {type_name!r}; known are {', '.join(BLOCK_TYPES)}")
    kind, weights = BLOCK_TYPES[type_name], math.prod(shape)
    if raw_uint8.dtype != torch.uint8:
        raise ValueError(f"packed data must be uint8, got {raw_uint8.dtype}")
    if weights % kind.block_size or raw_uint8.numel() != kind.nbytes(weights):
        raise ValueError(
            f"{raw_uint8.numel()} bytes do not hold shape {tuple(shape)} in {type_name}, "
            f"which stores {kind.block_size} weights in {kind.block_bytes} bytes"
        )
    blocks = raw_uint8.reshape(-1, kind.block_bytes)
    out = torch.empty((len(blocks), kind.block_size), dtype=dtype, device=blocks.device)
    step = CHUNK_WEIGHTS // kind.block_size
    for start in range(0, len(blocks), step):
        out[start : start + step] = kind.decode(blocks[start : start + step])
    return out.view(tuple(shape))
