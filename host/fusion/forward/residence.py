"""Where a network's weights are. Under dynamic VRAM, keeps those that are on the card there for one call."""

import contextlib
import math
from collections.abc import Collection, Iterator
from typing import Any

import torch

from ... import compat
from ...packed import at_hand
from ...packed.layers import PackedLayer
from ...packed.lora import LayerPatches
from ...packed.tensor import is_packed


class Residence:
    """Of one sampling run, or one text."""

    def __init__(self, model: Any, network: torch.nn.Module, device: torch.device) -> None:
        self._model, self.device = model, device
        self.modules: list[Any] = list(network.modules())
        self._tables = [table for m in self.modules for table in (m._parameters, m._buffers) if table]
        self._casting = [module for module in self.modules if compat.casts_weights(module)]
        self.packed = [m for m in self.modules if isinstance(m, PackedLayer) and is_packed(m.weight)]
        self._paged = compat.paged(self._casting)
        self._pages: Any = None
        self._at_hand: at_hand.Weights = {}

    @contextlib.contextmanager
    def held(self, most_bytes: float = math.inf) -> Iterator[bool]:
        """Gives whether it could be done. A layer then asks the host for its weight once, until a page is replaced."""
        loaded = [module for module in compat.paged_within(self._paged, most_bytes) if compat.was_paged_in(module)]
        with compat.pages_pinned(loaded) as pages:
            if (state := (pages, self._model.current_weight_patches_uuid)) != self._pages:
                self._pages, self._at_hand = state, dict.fromkeys(loaded if pages is not None else ())
            with at_hand.using(self._at_hand):
                yield pages is not None

    def extent(self, unused: Collection[Any]) -> int | None:
        """How many bytes `held` must take to cover all other layers than these. None if one of them is streamed."""
        if not self._paged:
            weights = (each for m in self._casting if m not in unused for each in m._parameters.values())
            return 0 if all(each is None or each.device == self.device for each in weights) else None
        last = next((module for module in reversed(self._paged) if module not in unused), None)
        return compat.paged_bytes(self._paged, last) if last is not None and compat.was_paged_in(last) else None

    def settled(self) -> set[int]:
        """While held, the addresses of the packed weights that are complete on the card."""
        weights = (getattr(self._at_hand.get(layer), "weight", None) for layer in self.packed)
        both: tuple[Any, ...] = (*weights, *(layer._parameters["weight"] for layer in self.packed))
        return {each._qdata.data_ptr() for each in both if is_packed(each) and each._qdata.device == self.device}

    def _functions(self) -> list[Any]:
        return [each for module in self._casting for each in (*module.weight_function, *module.bias_function)]

    def patches_are_on_the_card(self) -> bool:
        return all(isinstance(each, LayerPatches) and each.on_card for each in self._functions())

    def addresses(self) -> Any:
        """While held."""
        tensors = [tensor.data_ptr() for table in self._tables for tensor in table.values() if tensor is not None]
        return self._pages, tensors, [(each, getattr(each, "placement", None)) for each in self._functions()]
