"""The way in which llama.cpp's converter reorders the rows of some tensors."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Shuffle:
    """From row `first` on, the file has grids of `outer` by `inner` runs of `size` rows. The model's are transposed."""

    first: int
    outer: int
    inner: int
    size: int

    def undo(self, x: Tensor, axis: int = 0) -> Tensor:
        return self._transposed(x, axis % x.dim(), self.outer, self.inner)

    def redo(self, x: Tensor) -> Tensor:
        return self._transposed(x, 0, self.inner, self.outer)

    def _transposed(self, x: Tensor, axis: int, outer: int, inner: int) -> Tensor:
        kept, moved = x.split([self.first, x.shape[axis] - self.first], axis)
        grids = moved.unflatten(axis, (moved.shape[axis] // (outer * inner * self.size), outer, inner, self.size))
        moved = grids.transpose(axis + 1, axis + 2).flatten(axis, axis + 3)
        return torch.cat([kept, moved], axis) if self.first else moved.contiguous()
