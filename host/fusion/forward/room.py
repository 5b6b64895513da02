"""The memory for a run's graphs. On a full card, they take turns at it with ordinary calls."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ....dispatch import graphs
from ....fused.linear import ahead
from ... import compat

SPARE_BYTES = 512 << 20
MARGIN_BYTES = 64 << 20  # what a recording takes beyond an ordinary call: mostly its stream's cuBLAS workspace


class Room:
    def __init__(self, patcher: Any) -> None:
        self._patcher, self._device = patcher, patcher.load_device
        self._shared = self._lent = False
        self.turns = 0  # how often an ordinary call has taken the memory back

    def _free(self) -> float:
        return torch.cuda.mem_get_info(self._device)[0] - compat.reserved_bytes()

    def _wanted(self, latent: Sequence[int]) -> float:
        """With less, ComfyUI might batch the prompts in another way once a graph has its part."""
        return float(2 * self._patcher.model.memory_required(latent) + SPARE_BYTES)

    def is_ample(self, latent: Sequence[int]) -> bool:
        """For a graph's activations beside those of the other calls. Dynamic VRAM evicts nothing for a graph."""
        return self._free() >= self._wanted(latent) + ahead.SCRATCH_BYTES

    def may_be_shared(self, latent: Sequence[int]) -> bool:
        """Only cudaMallocAsync frees a graph's memory and keeps the graph. Dynamic VRAM serves what runs in between."""
        if not self._patcher.is_dynamic() or torch.cuda.get_allocator_backend() == "native":
            return False
        return bool(max(self._free(), 0) + self._patcher.loaded_size() >= self._wanted(latent))

    @contextlib.contextmanager
    def sharing(self) -> Iterator[None]:
        """Around a rehearsal. Dynamic VRAM then makes room for the recording too, in which it could not."""
        self._shared = True
        margin = torch.empty(MARGIN_BYTES, dtype=torch.uint8, device=self._device)
        yield
        del margin

    def for_graph(self) -> None:
        if self._shared and not self._lent:
            self._lent = True
            torch.cuda.empty_cache()

    def for_call(self) -> None:
        if self._lent:
            self._lent, self.turns = False, self.turns + 1
            graphs.give_back(self._device)
