"""Rows of GGUF blocks to dense rows, in torch."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...gguf.types.blocks import BLOCK_TYPES, dequantize
from ..runtime.arguments import Written


class Decode(NamedTuple):
    """The op's arguments."""

    raw: Tensor  # uint8 [rows, row bytes]
    type_name: str
    dtype: torch.dtype

    def empty_output(self) -> Tensor:
        width = BLOCK_TYPES[self.type_name].weights(self.raw.shape[1])
        return self.raw.new_empty((self.raw.shape[0], width), dtype=self.dtype)


class LookUp(NamedTuple):
    """The op's arguments."""

    out: Written  # contiguous [M, K]
    ids: Tensor  # int32 [M]; one outside the table takes the nearest row
    raw: Tensor
    type_name: str


def decode(raw: Tensor, type_name: str, dtype: torch.dtype) -> Tensor:
    """uint8 [rows, row bytes] to a new [rows, K]."""
    return dequantize(raw, type_name, (raw.shape[0], BLOCK_TYPES[type_name].weights(raw.shape[1])), dtype)


def look_up_(call: LookUp) -> None:
    out, ids, raw, type_name = call
    out.copy_(decode(raw[ids.clamp(0, len(raw) - 1)], type_name, out.dtype))
