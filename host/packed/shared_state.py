"""What all clones of a GGUF model's patcher share: its packed layers, and the patches now on them."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from .layers import PackedLayer
from .lora import LayerPatches
from .tensor import Override, is_packed

Patches = dict[str, LayerPatches]  # by the key of the weight
OVERRIDE = "sear_packed.override.settings"  # the key of the object patch that gives one clone its settings


class PackedModel:
    """It hangs on the model as `sear_packed`."""

    def __init__(self, layers: dict[str, PackedLayer]) -> None:
        self.layers = layers  # by the key of their packed weight
        self.override = Override()
        for layer in layers.values():
            layer.follow(self.override)
        self.seldom_used: set[PackedLayer] = set()  # once in a run, so they are the first to leave the card
        self.attached_uuid: Any = None
        self.logged: set[str] = set()  # what the host has said of the patches
        self.base: Patches = {}
        self.hooked: Patches = {}  # these include the base patches of their keys
        self.hook_cache: dict[tuple[Any, ...], tuple[list[float], Patches]] = {}  # by hooks, with their strengths

    def holds(self, key: str) -> bool:
        """Whether this weight is packed now. The host makes one dense while a patch resizes it."""
        return key in self.layers and is_packed(self.layers[key].weight)

    def attach(self, base: Patches, uuid: Any) -> None:
        self.base, self.hooked, self.hook_cache, self.attached_uuid = base, {}, {}, uuid
        self.logged.clear()
        self.refresh()

    def hook(self, hooked: Patches) -> None:
        before, self.hooked = self.hooked, hooked
        self.refresh({*before, *hooked})

    def refresh(self, keys: Iterable[str] | None = None) -> None:
        """Needed after the host has loaded or unloaded layers, which resets their weight functions."""
        for key in self.layers if keys is None else keys:
            self.layers[key].attach(self.hooked.get(key, self.base.get(key)))

    def resident_bytes(self) -> int:
        return sum(patches.resident_bytes for patches in self.base.values())

    @contextlib.contextmanager
    def weights_removed(self) -> Iterator[list[str]]:
        """Takes the packed weights out of the model's state dict meanwhile, and gives their keys."""
        weights = {key: layer.weight for key, layer in self.layers.items() if self.holds(key)}
        try:
            for key in weights:
                self.layers[key].weight = None
            yield list(weights)
        finally:
            for key, weight in weights.items():
                self.layers[key].weight = weight
