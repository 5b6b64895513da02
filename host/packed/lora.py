"""ComfyUI's weight patches on one packed layer, applied without ever quantising again.

Quantising a merged weight back to 4 bits keeps only a few percent of a typical LoRA. So plain LoRAs become one
stacked pair of factors for the linear op, a LoKr, LoHa or DoRA is merged in the pass that decodes the weight, and the
host merges anything else into a decoded copy on each call.
"""

import contextlib
import logging
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import comfy.lora
import comfy.model_management
import torch
from comfy.weight_adapter import LoRAAdapter, WeightAdapterBase
from torch import Tensor

from ...dispatch import DISPATCHER
from . import adapters
from .passes import Passes
from .tensor import expand

# Keeps the factors' rows 16-byte aligned, which cuBLAS needs for its tensor-core kernels.
RANK_STEP = 8
# Float32 copies of a weight that the host's merging holds at once: the weight, a change, and that change scaled.
MERGE_COPIES = 3


class _Term(NamedTuple):
    up: Tensor
    down: Tensor
    scale: float
    rows: slice
    columns: slice


def _as_term(patch: Sequence[Any], shape: Sequence[int]) -> _Term | None:
    """The patch as `scale * up @ down` on a slice of the weight, if it is no more than that."""
    strength, adapter, weight_strength, offset, function = patch[:5]
    if type(adapter) is not LoRAAdapter or weight_strength != 1 or function is not None or len(shape) != 2:
        return None
    up, down, alpha, *extras = adapter.weights  # the extras are Tucker cores, DoRA scales and resizes
    if any(extra is not None for extra in extras) or up.dim() != 2 or down.dim() != 2:
        return None
    window = [slice(None), slice(None)]
    if offset is not None:
        axis, start, length = offset
        window[axis] = slice(start, start + length)
    height, width = (len(range(size)[part]) for size, part in zip(shape, window, strict=True))
    rank = down.shape[0]
    if rank == 0 or up.shape != (height, rank) or down.shape != (rank, width):
        return None
    return _Term(up, down, strength * (1 if alpha is None else alpha / rank), *window)


def _split(patches: Sequence[Any], shape: Sequence[int]) -> tuple[list[_Term], Passes | None]:
    """The LoRAs that can be stacked, and the passes for all other patches. Neither, if only the host can merge one."""
    terms: list[_Term] = []
    changes: list[adapters.Change] = []
    for patch in reversed(patches):
        rescaled = any(change.magnitudes is not None for change in changes)  # by a DoRA that follows
        if not rescaled and (term := _as_term(patch, shape)):
            terms.insert(0, term)
        elif change := adapters.read(patch, shape):
            changes.insert(0, change)
        else:
            return [], None
    passes = Passes.of(changes, shape[0]) if changes else None
    return (terms, passes) if passes or not changes else ([], None)


def effective(patches: Sequence[Any]) -> list[Any]:
    """Without those that change nothing, as a merge has on the blocks that it keeps, and a hook at strength 0."""
    return [
        patch
        for patch in patches
        if not (patch[0] == 0 and patch[2] == 1 and isinstance(patch[1], list | WeightAdapterBase))
    ]


class LayerPatches:
    """Also one of the layer's weight functions, so code that fetches the weight through the host gets it patched."""

    def __init__(
        self, key: str, patches: Sequence[Any], shape: Sequence[int], dtype: torch.dtype, logged: set[str]
    ) -> None:
        self._logged = logged
        self._key, self.patches, self._shape = key, list(patches), tuple(shape)
        self._terms, self._passes = _split(patches, shape)
        self._dtype = dtype = dtype if self._passes is None else torch.float32  # a pass rounds nothing but its result
        self.low_rank = bool(self._terms) and self._passes is None
        self._rank = -(-sum(len(term.down) for term in self._terms) // RANK_STEP) * RANK_STEP
        self._resident: tuple[Tensor, Tensor] | None = None
        self._kept = False
        self.placement = 0  # changes whenever the factors move
        self.nbytes = self._rank * sum(shape) * dtype.itemsize + (self._passes.nbytes if self._passes else 0)
        self.workspace = 0 if self.low_rank else MERGE_COPIES * 4 * math.prod(shape)

    @property
    def resident_bytes(self) -> int:
        return self.nbytes if self._kept else 0

    @property
    def on_card(self) -> bool:
        """Whether a call copies nothing to the card for them."""
        return self._kept and bool(self._terms or self._passes)

    def keep_on(self, device: torch.device | None) -> None:
        """Hold the factors on `device`. With None, every call fetches them from the LoRA's own tensors."""
        self._kept, self.placement = device is not None, self.placement + 1
        with DISPATCHER.unrecorded(device) if device is not None and self.nbytes else contextlib.nullcontext():
            self._resident = self.factors(device, self._dtype) if self._terms and device is not None else None
            if self._passes is not None:
                self._passes.keep_on(device)

    def factors(self, device: torch.device, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """down [R, K] and up [N, R], with strengths folded in."""
        if self._resident is not None and self._resident[0].device == device and self._resident[0].dtype == dtype:
            return self._resident
        down = torch.zeros((self._rank, self._shape[1]), dtype=dtype, device=device)
        up = torch.zeros((self._shape[0], self._rank), dtype=dtype, device=device)
        at, fetch = 0, comfy.model_management.cast_to_device
        for term in self._terms:
            ranks = slice(at, at := at + len(term.down))
            down[ranks, term.columns] = fetch(term.down, device, None)
            up[term.rows, ranks] = fetch(term.up, device, None).float() * term.scale
        return down, up

    def decode(self, weight: Any, dtype: torch.dtype) -> Tensor:
        """A packed weight as a dense one, with every patch applied."""
        if self._passes is None or not adapters.may_merge():
            return self.merge(expand(weight, torch.float32)).to(dtype)
        return self._passes.decode(weight, dtype, self.factors(weight.device, self._dtype) if self._terms else None)

    def merge(self, weight: Tensor) -> Tensor:
        """Apply every patch to a decoded float32 weight, which may be overwritten."""
        # A model used as a LoRA stands for its difference from the unpatched weight.
        kinds = {patch[1][0] for patch in self.patches if isinstance(patch[1], tuple) and len(patch[1]) == 2}
        # Other packs wrap this function, some with only the arguments that the host passes for ordinary patches.
        extra = {"original_weights": {self._key: [(weight.clone(), None)]}} if "model_as_lora" in kinds else {}
        logging.root.addFilter(self._is_news)
        try:
            merged: Tensor = comfy.lora.calculate_weight(self.patches, weight, self._key, **extra)
        finally:
            logging.root.removeFilter(self._is_news)
        return merged

    def _is_news(self, record: logging.LogRecord) -> bool:
        """The host logs each patch that it cannot apply. It merges once, and this layer on every call."""
        message = record.getMessage()
        news = self._key not in message or message not in self._logged
        self._logged.add(message)
        return news

    def __call__(self, weight: Tensor) -> Tensor:
        return self.merge(weight.to(torch.float32, copy=True)).to(weight.dtype)
