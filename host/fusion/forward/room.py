"""The memory for a run's graphs. On a full card, they take turns at it with ordinary calls."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import comfy.model_management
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

    @property
    def _evicts(self) -> bool:
        """Whether weights leave the card for any allocation that needs their place, as under dynamic VRAM."""
        return bool(self._patcher.is_dynamic())

    def _free(self) -> float:
        return torch.cuda.mem_get_info(self._device)[0] - compat.reserved_bytes()

    def _wanted(self, latent: Sequence[int]) -> float:
        """With less, ComfyUI might batch the prompts in another way once a graph has its part."""
        return float(2 * self._patcher.model.memory_required(latent) + SPARE_BYTES)

    def is_ample(self, latent: Sequence[int]) -> bool:
        """For a graph's activations beside those of the other calls. Dynamic VRAM evicts nothing for a graph."""
        return self._free() >= self._wanted(latent) + ahead.SCRATCH_BYTES

    def may_be_shared(self, latent: Sequence[int]) -> bool:
        """Only cudaMallocAsync frees a graph's memory and keeps the graph."""
        if torch.cuda.get_allocator_backend() == "native":
            return False
        if not self._evicts:
            free = comfy.model_management.get_free_memory(self._device)
            return bool(free >= self._patcher.model.memory_required(latent) + MARGIN_BYTES)
        return bool(max(self._free(), 0) + self._patcher.loaded_size() >= self._wanted(latent))

    @contextlib.contextmanager
    def sharing(self) -> Iterator[None]:
        """Around a rehearsal. Dynamic VRAM then makes room for the recording too, in which it could not."""
        self._shared = True
        margin = torch.empty(MARGIN_BYTES, dtype=torch.uint8, device=self._device)
        yield
        del margin

    @contextlib.contextmanager
    def for_graph(self) -> Iterator[None]:
        """Around a replay. The graph keeps its memory only if weights can make way for what runs between calls."""
        if self._shared and not self._lent:
            self._lent = True
            torch.cuda.empty_cache()
        yield
        if self._lent and not self._evicts:
            self._take_back()

    def for_call(self) -> None:
        if self._lent:
            self.turns += 1
            self._take_back()

    def _take_back(self) -> None:
        self._lent = False
        graphs.give_back(self._device)
