"""A model to be written, whose weights are read only when their turn comes, and a few rows at a time."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import gguf
import torch
from torch import Tensor

from ..types.blocks import STORED_TYPES, BlockType

Reader = Callable[[Tensor], Tensor]  # from row numbers to those rows, as [rows, width] in any dtype
Key = tuple[Any, int, int | None]  # a value, its GGUF type, and for an array that of its items
_TYPES = {kind.plain_dtype: name for name, kind in STORED_TYPES.items()}


@dataclass(frozen=True)
class Weight:
    name: str
    shape: tuple[int, ...]
    stored: str  # the GGUF type that it comes in, or that holds it well
    read: Reader
    packed: Callable[[], Tensor] | None = None  # its blocks, if it is quantised and they are its values
    unpatched: Reader | None = None  # if it is quantised, and patches have since moved its values

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def rows(self) -> int:
        return self.shape[0] if self.shape else 1

    @property
    def width(self) -> int:
        return math.prod(self.shape[1:])

    @property
    def kind(self) -> BlockType:
        return STORED_TYPES[self.stored]

    def nbytes(self, type_name: str) -> int:
        return STORED_TYPES[type_name].nbytes(self.count)

    def span(self, type_name: str) -> int:
        """How many rows make whole blocks."""
        block = STORED_TYPES[type_name].block_size
        return block // math.gcd(block, self.width)

    def is_copied(self, type_name: str) -> bool:
        return self.packed is not None and type_name == self.stored


@dataclass(frozen=True)
class Model:
    path: str  # for errors
    label: str
    weights: list[Weight]
    metadata: dict[str, Key] = field(default_factory=dict)
    check: Callable[[], None] = lambda: None  # raises if what was read cannot be trusted


def type_for(dtype: torch.dtype) -> str:
    """GGUF has no fp8, whose values bf16 holds exactly, and no unsigned bytes."""
    if dtype.is_floating_point:
        return {1: "BF16", 8: "F32"}.get(dtype.itemsize) or _TYPES[dtype]
    return f"I{8 * dtype.itemsize}"


def take(tensor: Tensor, rows: Tensor) -> Tensor:
    matrix = tensor.reshape(len(tensor) if tensor.dim() else 1, -1)
    if tensor.is_floating_point() and tensor.itemsize == 1:  # which not every torch can index
        return matrix.view(torch.uint8)[rows].view(tensor.dtype).float()
    first, last = (int(rows[at]) for at in (0, -1))
    return matrix[first : last + 1] if torch.equal(rows, torch.arange(first, max(first, last + 1))) else matrix[rows]


def of_tensor(name: str, tensor: Tensor) -> Weight:
    return Weight(name, tuple(tensor.shape), type_for(tensor.dtype), lambda rows: take(tensor, rows))


def text(value: str) -> Key:
    return value, gguf.GGUFValueType.STRING, None
