"""The basis in which a stored matrix reads its input and gives its output, where that is not the model's own."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from ...dispatch import DISPATCHER, Settings
from ...gguf.models.shuffle import Shuffle
from ...ops.feed import rotate


@dataclass(eq=False)
class Hadamard:
    """The signed rotation of one width, shared by all matrices of that width."""

    block: int
    signs: Tensor
    _copies: dict[torch.device, Tensor] = field(default_factory=dict, repr=False)

    def apply(self, settings: Settings, x: Tensor, inverse: bool) -> Tensor:
        if x.device not in self._copies:
            with DISPATCHER.unrecorded(x.device):
                self._copies[x.device] = self.signs.to(x.device)
        rotated: Tensor = rotate(settings, x, self._copies[x.device], self.block, inverse)
        return rotated


@dataclass(frozen=True)
class Basis:
    """An orthogonal map of the last axis: value heads go from grouped to tiled order, and then the rotation applies.

    So a stored matrix computes `W @ enter(x)`, and the rows of the plain matrix are `leave(W)`. Where the converter
    also moved whole rows, they stay as in the file, and results are put in order instead.
    """

    tiled: tuple[int, int, int] | None  # key heads, value heads to each, head size
    hadamard: Hadamard | None
    rows: Shuffle | None = None

    def plain_rows(self, x: Tensor, axis: int = 0) -> Tensor:
        """For the stored matrix, or along the last axis for its product."""
        return x if self.rows is None else self.rows.undo(x, axis)

    def stored_rows(self, x: Tensor | None) -> Tensor | None:
        """For what is added to that product: a bias, or a LoRA's [rows, rank] factor."""
        return x if x is None or self.rows is None else self.rows.redo(x)

    def enter(self, settings: Settings, x: Tensor) -> Tensor:
        if self.tiled is not None:
            x = x.unflatten(-1, self.tiled).transpose(-3, -2).flatten(-3)
        return x if self.hadamard is None else self.hadamard.apply(settings, x, False)

    def leave(self, settings: Settings, x: Tensor) -> Tensor:
        if self.hadamard is not None:
            x = self.hadamard.apply(settings, x, True)
        if self.tiled is not None:
            key_heads, each, size = self.tiled
            x = x.unflatten(-1, (each, key_heads, size)).transpose(-3, -2).flatten(-3)
        return x
