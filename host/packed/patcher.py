"""A mixin for ComfyUI's model patchers that keeps patches to packed weights out of the host's hands.

Both host patchers merge a patch into a resident weight and quantise the result. Here the host never sees those
keys while it loads or unloads; their layers get a `LayerPatches` instead, whose memory is counted with the model's.
Arguments are forwarded as they came: the host's signatures grow, and other packs wrap its methods with older ones.
"""

import contextlib
import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import comfy.hooks
import comfy.lora
import comfy.model_management

from .. import compat
from ..guard import GuardedPatcher
from .lora import LayerPatches, effective
from .shared_state import OVERRIDE, PackedModel, Patches
from .tensor import Override, as_dense, repack

NO_ROOM = 0.1  # the host's budget for loading nothing; 0 means no limit


class _Plan(NamedTuple):
    """What one set of patches takes."""

    uuid: Any = None
    factor_bytes: int = 0
    workspace: int = 0
    resized: frozenset[str] = frozenset()  # keys left to the host, since models read such a weight's shape


class _LoadList(list[Any]):
    """The host's entries end in a name, a module and its parameters. It sorts them to say which stay on the card."""

    def __init__(self, entries: Sequence[Any], last: Collection[Any], best_first: bool) -> None:
        super().__init__(entries)
        self._last, self._best_first = set(map(id, last)), best_first

    def sort(self, *, key: Any = None, reverse: bool = False) -> None:
        super().sort(key=key, reverse=reverse)
        super().sort(key=lambda entry: (id(entry[-2]) in self._last) == (self._best_first != reverse))


class PackedPatcher(GuardedPatcher):
    patches: dict[str, Any]
    _known_plan = _Plan()
    _hiding = False

    @property
    def _packed(self) -> PackedModel:
        packed: PackedModel = self.model.sear_packed
        return packed

    def clone(self, *args: Any, **kwargs: Any) -> Any:
        twin = super().clone(*args, **kwargs)
        twin.size = self.size  # the host passed it model_size(), which includes our factors
        twin._known_plan = self._known_plan
        return twin

    def model_size(self) -> int:
        return int(super().model_size()) + (0 if self._hiding else self._plan().factor_bytes)

    def loaded_size(self) -> int:
        return int(super().loaded_size() + self._packed.resident_bytes())

    def _load_list(self, *args: Any, **kwargs: Any) -> list[Any]:
        """The classic patcher loads in descending order and unloads in ascending. The dynamic one ascends."""
        return _LoadList(super()._load_list(*args, **kwargs), self._packed.seldom_used, self.is_dynamic())

    def partially_load(self, device_to: Any, extra_memory: float = 0, *args: Any, **kwargs: Any) -> Any:
        if extra_memory > 0:
            extra_memory = max(extra_memory - self._plan().workspace, NO_ROOM)
        return super().partially_load(device_to, extra_memory, *args, **kwargs)

    def load(self, device_to: Any = None, lowvram_model_memory: float = 0, *args: Any, **kwargs: Any) -> None:
        packed = self._packed
        self._attach()
        # Factors come before weights: a weight streams in one overlapped copy, and factors in many small ones.
        room = lowvram_model_memory + packed.resident_bytes() if lowvram_model_memory else math.inf
        kept = _within(packed.base, room)
        room -= sum(packed.base[key].nbytes for key in kept)
        budget = (lowvram_model_memory and max(room, NO_ROOM),) if lowvram_model_memory or args else ()
        with self._packed_keys_hidden():
            super().load(device_to, *budget, *args, **kwargs)
        for key, patches in packed.base.items():
            patches.keep_on(device_to if key in kept else None)
        if self.model.model_lowvram:
            # The host pins a layer only as it offloads it, and unpins all of them whenever any clone is collected.
            for key, layer in packed.layers.items():
                if packed.holds(key) and not compat.is_resident(layer):
                    self.pin_weight_to_device(key)

    def partially_unload(self, device_to: Any, memory_to_free: float = 0, *args: Any, **kwargs: Any) -> float:
        self._packed.hook_cache.clear()
        with self._packed_keys_hidden():
            freed: float = super().partially_unload(device_to, memory_to_free, *args, **kwargs)
        for patches in self._packed.base.values():
            if freed < memory_to_free:
                freed += patches.resident_bytes
                patches.keep_on(None)
        return freed

    def unpatch_model(self, device_to: Any = None, unpatch_weights: bool = True, *args: Any, **kwargs: Any) -> None:
        super().unpatch_model(device_to, unpatch_weights, *args, **kwargs)
        if unpatch_weights:
            self._packed.attach({}, None)

    def pin_weight_to_device(self, key: str) -> None:
        if not self._packed.holds(key):
            super().pin_weight_to_device(key)
        elif self._packed.layers[key].pin():
            self.pinned.add(key)

    def unpin_weight(self, key: str) -> None:
        if key in self._packed.layers and self._packed.layers[key].unpin():
            self.pinned.discard(key)
        else:
            super().unpin_weight(key)

    def patch_weight_to_device(self, key: str, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(("device_to", "inplace_update", "return_weight"), args, strict=False)) | kwargs
        device_to, return_weight = given.get("device_to"), given.get("return_weight")
        layer = self._packed.layers.get(key)
        if layer is None or (key in self._plan().resized and not return_weight):
            return super().patch_weight_to_device(key, *args, **kwargs)
        if return_weight:
            patches = self.patches.get(key)
            return layer.decoded(device_to or layer.weight.device, self._on_layer(key, patches) if patches else None)
        self._attach()  # for packs that apply the patches themselves, key by key
        return layer.weight

    def patch_hooks(self, hooks: Any) -> None:
        super().patch_hooks(hooks)
        self._packed.hook({} if hooks is None else self._hooked(hooks))

    def patch_hook_weight_to_device(
        self, hooks: Any, combined_patches: Any, key: str, *args: Any, **kwargs: Any
    ) -> None:
        if not self._packed.holds(key):
            super().patch_hook_weight_to_device(hooks, combined_patches, key, *args, **kwargs)

    def unpatch_hooks(self, *args: Any, **kwargs: Any) -> None:
        super().unpatch_hooks(*args, **kwargs)
        self._packed.hook({})

    def clear_cached_hook_weights(self) -> None:
        self._packed.hook_cache.clear()
        super().clear_cached_hook_weights()

    def get_key_patches(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        found: dict[str, Any] = super().get_key_patches(*args, **kwargs)
        own = Override(self.object_patches.get(OVERRIDE))  # whichever clone is loaded when the merge runs
        for key, patches in found.items():
            # The layer's own weight may be on the GPU, where a merge would keep it, uncounted, after an unload.
            if key in self._packed.layers:
                weight = self._packed.layers[key].stored()
                patches[0] = repack(weight, weight._qdata, override=own), self.checked(as_dense)
        return found

    def model_state_dict_for_saving(self, *args: Any, **kwargs: Any) -> Any:
        prefix = args[1] if len(args) > 1 else kwargs.get("prefix", "")
        with self._packed.weights_removed() as keys:
            saved = super().model_state_dict_for_saving(*args, **kwargs)
        for key in keys:
            if key.startswith(prefix):
                comfy.model_management.throw_exception_if_processing_interrupted()
                weight = self.patch_weight_to_device(key, self.load_device, return_weight=True)
                saved[key.removeprefix(prefix)] = weight.cpu()
        return saved

    def _on_layer(self, key: str, patches: Sequence[Any]) -> LayerPatches:
        layer = self._packed.layers[key]
        dtype = compat.cast_dtype(self) or layer.weight.dtype
        return LayerPatches(key, patches, layer.declared_shapes["weight"], dtype, self._packed.logged)

    def _layer_patches(self, resized: frozenset[str]) -> Patches:
        return {
            key: self._on_layer(key, kept)
            for key, patches in self.patches.items()
            if key in self._packed.layers and key not in resized and (kept := effective(patches))
        }

    def _plan(self) -> _Plan:
        if self._known_plan.uuid != self.patches_uuid:
            stored = {key: layer.stored() for key, layer in self._packed.layers.items() if key in self.patches}
            resized = frozenset(
                key
                for key, weight in stored.items()
                if tuple(comfy.lora.calculate_shape(self.patches[key], weight, key)) != tuple(weight.shape)
            )
            patched = self._layer_patches(resized).values()
            workspace = max((patches.workspace for patches in patched), default=0)
            self._known_plan = _Plan(self.patches_uuid, sum(patches.nbytes for patches in patched), workspace, resized)
        return self._known_plan

    def _attach(self) -> None:
        if self._packed.attached_uuid != self.patches_uuid:
            self._packed.attach(self._layer_patches(self._plan().resized), self.patches_uuid)

    def _hooked(self, hooks: Any) -> Patches:
        """The layers that these hooks change, at their present keyframes."""
        packed = self._packed
        group, strengths = tuple(hook.hook_ref for hook in hooks.hooks), [hook.strength for hook in hooks.hooks]
        if group in packed.hook_cache and packed.hook_cache[group][0] == strengths:
            return packed.hook_cache[group][1]
        packed.hook_cache.pop(group, None)
        hooked = {
            key: self._on_layer(key, [*(packed.base[key].patches if key in packed.base else ()), *kept])
            for key, patches in self.get_combined_hook_patches(hooks).items()
            if packed.holds(key) and (kept := effective(patches))
        }
        room = self.get_free_memory(self.load_device) - comfy.model_management.minimum_inference_memory()
        for key in _within(hooked, room):
            hooked[key].keep_on(self.load_device)
        if self.hook_mode == comfy.hooks.EnumHookMode.MaxSpeed:  # prompts with different hooks alternate in each step
            packed.hook_cache[group] = strengths, hooked
        return hooked

    @contextlib.contextmanager
    def _packed_keys_hidden(self) -> Iterator[None]:
        before, ours = (self.patches, self._hiding), self._packed.layers.keys() - self._plan().resized
        self.patches, self._hiding = {key: value for key, value in self.patches.items() if key not in ours}, True
        try:
            yield
        finally:
            self.patches, self._hiding = before
            self._packed.refresh()


def _within(patches: Patches, room: float) -> set[str]:
    """The keys whose factors fit in so many bytes."""
    keys = set()
    for key, each in patches.items():
        if each.nbytes <= room:
            keys.add(key)
            room -= each.nbytes
    return keys
