"""The input of an int8 layer, given as what it is made from, so that the quantiser makes it on the way."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..transformer.activate import FUNCTIONS
from ..transformer.add_norm import AddNorm, add_norm


class Activated(NamedTuple):
    """`before`, and then function(x) * factor. All are [B, S, columns], in one dtype."""

    x: Tensor
    factor: Tensor | None = None
    function: str = ""  # with none, the input is x itself
    before: Tensor | None = None


Input = Activated | AddNorm


class Onto(NamedTuple):
    """Where a layer's result y goes: stream + y * gate is put into `out`, which may be the stream, or a new tensor."""

    stream: Tensor  # [B, S, N]
    gate: Tensor
    out: Tensor | None = None

    def suits_a_gemm(self, x: Tensor, n: int) -> bool:
        """For an input like `x`."""
        alike = all(each is None or (each.dtype == x.dtype and each.is_contiguous()) for each in self)
        return alike and self.stream.shape == (*x.shape[:2], n) and self.gate.shape == (1, 1, n)

    def place(self) -> Tensor:
        return torch.empty_like(self.stream) if self.out is None else self.out

    def in_rows(self) -> tuple[Tensor, Tensor]:
        return self.stream.flatten(0, 1), self.gate.flatten()


def width(given: Input) -> int:
    before = given.before if isinstance(given, Activated) else None
    return given.x.shape[2] + (0 if before is None else before.shape[2])


def tokens(given: Input, at: slice) -> Input:
    """Of each item of the batch."""
    parts: list[Any] = [t[:, at] if isinstance(t, Tensor) and t.dim() == 3 and t.shape[1] > 1 else t for t in given]
    return type(given)(*parts)


def made(given: Input) -> list[Tensor]:
    """In torch: the input, and the sum that a norm's branch gives."""
    if isinstance(given, AddNorm):
        return add_norm(given)
    x = FUNCTIONS[given.function](given.x) if given.function else given.x
    x = x if given.factor is None else x * given.factor
    return [x if given.before is None else torch.cat([given.before, x], dim=2)]
