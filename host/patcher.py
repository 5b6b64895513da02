"""A mixin for ComfyUI's model patchers that keeps patches to packed weights out of the host's hands.

Both host patchers merge a patch into a resident weight and quantise the result. Here the host never sees those
keys while it loads or unloads; their layers get a `LayerPatches` instead, whose memory is counted with the model's.
Arguments are forwarded whole, since the host's signatures grow.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import comfy.model_patcher
import torch

from ..gguf import GGUFFile, ModelFileError
from .lora import LayerPatches
from .ops import Operations, PackedLayer


class PackedModel:
    """What all clones of a patcher share. It hangs on their model as `sear_packed`."""

    def __init__(self, path: str, layers: dict[str, PackedLayer], files: Sequence[GGUFFile] = ()) -> None:
        self.path = path
        self.files = tuple(files)  # those that the weights are mapped from
        self.layers = layers  # by the key of their packed weight
        self.attached_uuid: Any = None

    def attach(self, patches: dict[str, LayerPatches], uuid: Any) -> None:
        for key, layer in self.layers.items():
            layer.sear_patches = patches.get(key)
        self.attached_uuid = uuid

    def patched(self) -> Iterator[tuple[PackedLayer, LayerPatches]]:
        return ((layer, layer.sear_patches) for layer in self.layers.values() if layer.sear_patches is not None)

    def resident_bytes(self) -> int:
        return sum(patches.resident_bytes for _, patches in self.patched())


class PackedPatcher(comfy.model_patcher.ModelPatcher):
    patches: dict[str, Any]
    _factor_bytes: tuple[Any, int] = (None, 0)
    _hiding = False

    def clone(self, *args: Any, **kwargs: Any) -> Any:
        twin = adopt(super().clone(*args, **kwargs))  # disable_dynamic returns the host's bare class
        twin.size = self.size  # the host passed it model_size(), which includes our factors
        return twin

    def model_size(self) -> int:
        if self._hiding:
            return int(super().model_size())
        if self._factor_bytes[0] != self.patches_uuid:
            self._factor_bytes = (self.patches_uuid, sum(patches.nbytes for patches in self._layer_patches().values()))
        return int(super().model_size()) + self._factor_bytes[1]

    def loaded_size(self) -> int:
        return int(super().loaded_size() + self.model.sear_packed.resident_bytes())

    def load(self, device_to: Any = None, lowvram_model_memory: float = 0, *args: Any, **kwargs: Any) -> None:
        packed: PackedModel = self.model.sear_packed
        if packed.attached_uuid != self.patches_uuid:
            packed.attach(self._layer_patches(), self.patches_uuid)
        if lowvram_model_memory:
            # Factors follow their layers, so they take the same share of the budget as of the model.
            share = super().model_size() / self.model_size()
            lowvram_model_memory = (lowvram_model_memory + packed.resident_bytes()) * share
        with self._packed_keys_hidden():
            super().load(device_to, lowvram_model_memory, *args, **kwargs)
        for layer, patches in packed.patched():
            # Under dynamic VRAM a weight stays on the CPU and is paged in behind the layer's back.
            patches.keep_on(device_to if self.is_dynamic() or layer.weight.device == device_to else None)

    def partially_unload(self, device_to: Any, memory_to_free: float = 0, *args: Any, **kwargs: Any) -> float:
        packed: PackedModel = self.model.sear_packed
        before = packed.resident_bytes()
        with self._packed_keys_hidden():
            freed: float = super().partially_unload(device_to, memory_to_free, *args, **kwargs)
        for layer, patches in packed.patched():
            if (freed < memory_to_free) if self.is_dynamic() else (layer.weight.device != self.load_device):
                patches.keep_on(None)
        return freed + before - packed.resident_bytes()

    def unpatch_model(self, device_to: Any = None, unpatch_weights: bool = True, *args: Any, **kwargs: Any) -> None:
        super().unpatch_model(device_to, unpatch_weights, *args, **kwargs)
        if unpatch_weights:
            self.model.sear_packed.attach({}, None)

    def pin_weight_to_device(self, key: str) -> None:
        # An offloaded packed weight is a read-only view of its file, which CUDA refuses to pin.
        if key not in self.model.sear_packed.layers:
            super().pin_weight_to_device(key)

    def patch_hook_weight_to_device(
        self, hooks: Any, combined_patches: Any, key: str, *args: Any, **kwargs: Any
    ) -> None:
        if key in self.model.sear_packed.layers:
            cause = "is a GGUF model, on which Sear cannot apply hook LoRAs"
            raise ModelFileError(self.model.sear_packed.path, cause, "apply the LoRA with the Load LoRA node")
        super().patch_hook_weight_to_device(hooks, combined_patches, key, *args, **kwargs)

    def model_state_dict_for_saving(self, *args: Any, **kwargs: Any) -> Any:
        cause = "is a GGUF model, whose packed weights cannot be saved as safetensors"
        raise ModelFileError(self.model.sear_packed.path, cause, "save from the model's safetensors version")

    def _layer_patches(self) -> dict[str, LayerPatches]:
        layers = self.model.sear_packed.layers
        compute_dtype: torch.dtype | None = self.object_patches.get(
            "manual_cast_dtype", getattr(self.model, "manual_cast_dtype", None)
        )
        return {
            key: LayerPatches(
                key,
                patches,
                layer.weight.shape,
                compute_dtype or layer.weight.dtype,
                isinstance(layer, Operations.Linear),
            )
            for key, patches in self.patches.items()
            if patches and (layer := layers.get(key)) is not None
        }

    @contextlib.contextmanager
    def _packed_keys_hidden(self) -> Iterator[None]:
        before = self.patches, self._hiding
        layers = self.model.sear_packed.layers
        self.patches, self._hiding = {key: value for key, value in self.patches.items() if key not in layers}, True
        try:
            yield
        finally:
            self.patches, self._hiding = before


@functools.cache
def _with_mixin(host_class: type) -> type:
    return type(f"Sear{host_class.__name__}", (PackedPatcher, host_class), {})


def adopt(patcher: Any) -> Any:
    """Add the mixin to whichever patcher class the host chose."""
    if not isinstance(patcher, PackedPatcher):
        host_class: type = type(patcher)
        patcher.__class__ = _with_mixin(host_class)
    return patcher
