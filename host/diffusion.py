"""Loads a diffusion model. ComfyUI detects the family from the tensors, so the file's own label is ignored."""

from typing import Any

import comfy.sd

from ..dispatch import Settings
from ..gguf import ModelFileError
from ..gguf.header import LazyArray
from . import folders, loading
from .ops import Operations, PackedLayer


def _stop_needless_casts(model: Any) -> None:
    """`Operations` cast every weight on every call, which takes longer than a small norm runs.

    Where the weights already have the compute dtype, the host would have built layers that do not. Its patcher turns
    casting back on for whatever it offloads.
    """
    if model.manual_cast_dtype is None:
        for module in model.diffusion_model.modules():
            matching = all(weight.dtype == model.get_dtype() for weight in module.parameters(recurse=False))
            if matching and hasattr(module, "comfy_cast_weights") and not isinstance(module, PackedLayer):
                module.comfy_cast_weights = False


def load(path: str, settings: Settings, disable_dynamic: bool = False) -> Any:
    settings.check()
    if not folders.is_gguf(path):
        return comfy.sd.load_diffusion_model(path, disable_dynamic=disable_dynamic)

    file = loading.open_model(path)
    if "token_embd.weight" in file.tensors:
        remedy = "put it in models/text_encoders and use the Sear Load Text Encoder node"
        raise ModelFileError(path, "is a text encoder or language model, not a diffusion model", remedy)
    metadata = {key: value for key, value in file.metadata.items() if not isinstance(value, LazyArray)}
    weights = loading.read_weights(file, {name: name for name in file.tensors}, settings)
    with loading.building_from(path):
        patcher = comfy.sd.load_diffusion_model_state_dict(
            weights, {"custom_operations": Operations}, metadata=metadata, disable_dynamic=disable_dynamic
        )
    if patcher is None:
        cause = "holds no diffusion model that this ComfyUI recognises"
        raise ModelFileError(path, cause, "check that it is a diffusion model, and update ComfyUI")
    loading.refuse_missing_tensors(path, patcher.model)
    loading.settle(path, patcher, [file])
    _stop_needless_casts(patcher.model)
    # TorchCompileModel and hooks reload the model through this, without dynamic VRAM.
    patcher.cached_patcher_init = (load, (path, settings))
    return patcher
