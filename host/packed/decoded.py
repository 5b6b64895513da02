"""Keeps decoded weights from step to step of one sampling run, while VRAM is spare.

Only for a layer whose kernel would decode the same values anew and hand them to torch, so the bytes never depend on it.
"""

import contextlib
import functools
import math
from collections.abc import Hashable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...dispatch import DISPATCHER, environment
from ...fused.linear.reference import ALL
from .. import spare

# With fewer steps, getting the memory takes longer than decoding again.
LEAST_STEPS, LEAST_TOKENS = 8, 256
LARGEST_LATENT = 1 << 20  # values, as at 2048 x 2048. Beside a longer step, decoding takes next to no time


class Kept(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    version: Hashable


CURRENT: ContextVar["Decoded | None"] = ContextVar("sear_decoded", default=None)


class Decoded:
    def __init__(self, patcher: Any) -> None:
        self._spare = spare.join(patcher, self._give_back)
        self._kept: dict[tuple[Any, torch.dtype], Kept] = {}
        self._serves: dict[Hashable, bool] = {}  # whether a layer's kept weight is for such an input
        self._flags: Hashable = None
        self.changes = 0  # to what a CUDA graph would hold

    @contextlib.contextmanager
    def around(self, latent: Sequence[int], steps: int) -> Iterator[None]:
        """One call of the network."""
        worthwhile = steps >= LEAST_STEPS and math.prod(latent) <= LARGEST_LATENT
        if worthwhile and self._spare.owners[0] == self._give_back:  # or the int8 layers have just done it
            self._spare.review(latent)
        self._flags = environment.host_flags(), DISPATCHER.clearings
        token = CURRENT.set(self if worthwhile else None)
        try:
            yield
        finally:
            CURRENT.reset(token)

    def end(self) -> None:
        self._spare.leave(self._give_back)

    def _give_back(self) -> int:
        freed = sum(each.weight.nbytes for each in self._kept.values())
        self._kept, self.changes = {}, self.changes + bool(freed)
        return freed

    def find(self, layer: Any, x: Tensor) -> Kept | None:
        if not (x.numel() >= LEAST_TOKENS * x.shape[-1] and x.is_contiguous() and self._spare.may_be_read(x)):
            return None
        if (key := (layer, x.shape, x.dtype, self._flags)) not in self._serves:
            self._serves[key] = self._may_keep(layer, x) and layer.with_weight(x, functools.partial(self._keep, layer))
        kept = self._kept.get((layer, x.dtype)) if self._serves[key] else None
        if kept is not None and kept.version != spare.version(layer):
            del self._kept[layer, x.dtype]
            self.changes += 1
            return None
        return kept

    def _may_keep(self, layer: Any, x: Tensor) -> bool:
        fits = (layer, x.dtype) in self._kept or self._spare.has(layer.weight.numel() * x.itemsize)
        return fits and spare.version(layer) is not None

    def _keep(self, layer: Any, x: Tensor, weight: Any, bias: Tensor | None) -> bool:
        if (decode := layer.whole_weight(x, weight, bias)) is None:
            return False
        if (layer, x.dtype) not in self._kept and self._spare.take(weight.numel() * x.itemsize):
            with DISPATCHER.unrecorded(x.device):
                self._kept[layer, x.dtype] = Kept(
                    decode(ALL), None if bias is None else bias.clone(), spare.version(layer)
                )
        return True
