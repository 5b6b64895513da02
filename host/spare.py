"""How much VRAM a sampling run can spare for weights that it has decoded or quantised. Its bytes never depend on it."""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import comfy.model_management
import torch
from torch import Tensor

from . import compat

# In units of ComfyUI's estimate of the activations. A CUDA graph holds them a second time, and wants room beside.
NEEDED, WANTED = 1, 3
SPARE_BYTES = 3 << 29
MOST_TOKENS = 16384  # beside a product on more, making the weight again takes next to no time
GiveBack = Callable[[], int]  # frees all that its owner keeps, and says how many bytes that was
_RECORDING = ContextVar("sear_recording", default=False)


def version(layer: Any) -> Hashable | None:
    """Changes when its weights are replaced or patched. None if another pack's function may change them at any time."""
    patches, own = getattr(layer, "sear_patches", None), layer._parameters
    if layer.bias_function or any(function is not patches for function in layer.weight_function):
        return None
    return patches, id(own["weight"]), id(own["bias"])


@contextlib.contextmanager
def recording() -> Iterator[None]:
    """While Sear makes a CUDA graph, which ends with the run. It may read what is kept, and must keep nothing new."""
    token = _RECORDING.set(True)
    try:
        yield
    finally:
        _RECORDING.reset(token)


class Spare:
    def __init__(self, patcher: Any) -> None:
        self._patcher, self._patches = patcher, patcher.model.current_weight_patches_uuid
        self.owners: list[GiveBack] = []
        self._bytes: float = 0
        self._closed = False
        self._stream: Any = None
        # ComfyUI asks this of a model when it makes room for another.
        self._unload, self._replaced = patcher.partially_unload, vars(patcher).get("partially_unload")
        patcher.partially_unload = self._partially_unload

    def review(self, latent: Sequence[int]) -> None:
        """Before each call of the model."""
        patcher, device = self._patcher, self._patcher.load_device
        self._stream = torch._C._cuda_getCurrentRawStream(device.index) if device.type == "cuda" else None
        if self._closed:
            return
        activations = patcher.model.memory_required(latent)
        free = comfy.model_management.get_free_memory(device) - compat.reserved_bytes()
        free -= max(patcher.model_size() - patcher.loaded_size(), 0)  # dynamic VRAM loads a layer as it is called
        self._bytes = free - WANTED * activations - SPARE_BYTES
        hooked = patcher.hook_patches or self._patches != patcher.model.current_weight_patches_uuid
        if hooked or free < NEEDED * activations:
            self._close()

    def may_be_read(self, x: Tensor) -> bool:
        """By work on `x`. Another pack's CUDA graph, as torch.compile can make, would outlive the run."""
        if x.device != self._patcher.load_device:
            return False
        return not x.is_cuda or _RECORDING.get() or torch._C._cuda_getCurrentRawStream(x.device.index) == self._stream

    def has(self, nbytes: int) -> bool:
        return not (self._closed or _RECORDING.get()) and nbytes <= self._bytes

    def take(self, nbytes: int) -> bool:
        enough = self.has(nbytes)
        self._bytes -= nbytes * enough
        return enough

    def _close(self) -> int:
        self._closed = True
        return self._free(self.owners)

    def _free(self, owners: Sequence[GiveBack]) -> int:
        """Dynamic VRAM takes torch's cache for memory in use, and would evict the model as the next run refills it."""
        freed = sum(give_back() for give_back in owners)
        if freed and self._patcher.is_dynamic():
            torch.cuda.empty_cache()
        return freed

    def _partially_unload(self, device_to: Any, memory_to_free: float = 0, *args: Any, **kwargs: Any) -> Any:
        freed = self._close()
        if freed and freed >= memory_to_free:
            return freed
        return freed + self._unload(device_to, memory_to_free - freed, *args, **kwargs)

    def leave(self, give_back: GiveBack) -> None:
        self._free([give_back])
        self.owners.remove(give_back)
        if not self.owners and vars(self._patcher).get("partially_unload") == self._partially_unload:
            del self._patcher.partially_unload
            vars(self._patcher).update({"partially_unload": self._replaced} if self._replaced else {})


def join(patcher: Any, give_back: GiveBack) -> Spare:
    """All who keep something in one run share a budget."""
    running = getattr(vars(patcher).get("partially_unload"), "__self__", None)
    own = running if isinstance(running, Spare) else Spare(patcher)
    own.owners.append(give_back)
    return own
