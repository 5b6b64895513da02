"""Rows of GGUF blocks to dense rows, in torch."""

import torch

from ...gguf import BLOCK_TYPES, dequantize


def decode(raw: torch.Tensor, type_name: str, dtype: torch.dtype) -> torch.Tensor:
    """uint8 [rows, row bytes] to a new [rows, K]."""
    return dequantize(raw, type_name, (raw.shape[0], BLOCK_TYPES[type_name].weights(raw.shape[1])), dtype)


def look_up_(out: torch.Tensor, ids: torch.Tensor, raw: torch.Tensor, type_name: str) -> None:
    """The rows at int32 `ids` [M], into a contiguous [M, K]. An id outside the table takes the nearest row."""
    out.copy_(decode(raw[ids.clamp(0, len(raw) - 1)], type_name, out.dtype))
