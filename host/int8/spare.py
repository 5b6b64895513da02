"""How much VRAM a sampling run can spare for weights in int8. The results' bytes never depend on it."""

from collections.abc import Callable, Sequence
from typing import Any

import comfy.model_management

from .. import compat

# In units of ComfyUI's estimate of the activations. A CUDA graph holds them a second time, and wants room beside.
NEEDED, WANTED = 1, 3
SPARE_BYTES = 3 << 29


class Spare:
    def __init__(self, patcher: Any, give_back: Callable[[], int]) -> None:
        """`give_back` frees all that is kept, and says how many bytes that was."""
        self._patcher, self._give_back = patcher, give_back
        self._patches = patcher.model.current_weight_patches_uuid
        self._bytes: float = 0
        self._closed = False
        # ComfyUI asks this of a model when it makes room for another.
        self._unload, self._replaced = patcher.partially_unload, vars(patcher).get("partially_unload")
        patcher.partially_unload = self._partially_unload

    def review(self, latent: Sequence[int]) -> None:
        """Before each call of the model."""
        if self._closed:
            return
        patcher, activations = self._patcher, self._patcher.model.memory_required(latent)
        free = comfy.model_management.get_free_memory(patcher.load_device) - compat.reserved_bytes()
        free -= max(patcher.model_size() - patcher.loaded_size(), 0)  # dynamic VRAM loads a layer as it is called
        self._bytes = free - WANTED * activations - SPARE_BYTES
        hooked = patcher.hook_patches or self._patches != patcher.model.current_weight_patches_uuid
        if hooked or free < NEEDED * activations:
            self._close()

    def take(self, nbytes: int) -> bool:
        enough = not self._closed and nbytes <= self._bytes
        self._bytes -= nbytes * enough
        return enough

    def _close(self) -> int:
        self._closed = True
        return self._give_back()

    def _partially_unload(self, device_to: Any, memory_to_free: float = 0, *args: Any, **kwargs: Any) -> Any:
        freed = self._close()
        if freed and freed >= memory_to_free:
            return freed
        return freed + self._unload(device_to, memory_to_free - freed, *args, **kwargs)

    def end(self) -> None:
        self._close()
        if vars(self._patcher).get("partially_unload") == self._partially_unload:
            del self._patcher.partially_unload
            vars(self._patcher).update({"partially_unload": self._replaced} if self._replaced else {})
