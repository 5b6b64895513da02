"""The weights of a MODEL in the graph, with its LoRAs and merges applied, each computed when its turn comes."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import comfy.lora
import comfy.model_management
import torch
from comfy_kitchen.tensor import QuantizedTensor
from torch import Tensor
from torch.nn import Module, Parameter

from ...gguf import BLOCK_TYPES, ModelFileError
from ...gguf.leftovers import DESCRIPTION, HARMLESS
from ...gguf.making.model import Weight, take, type_for
from ...gguf.making.stored import block_reader
from ..packed.lora import effective
from ..packed.tensor import is_packed

PREFIX = "diffusion_model."


def refuse_unsaved_changes(patcher: Any, path: str) -> None:
    """A file that lacked them would look right, and be another model."""
    if any(patcher.injections.values()) or patcher.weight_wrapper_patches or patcher.forced_hooks:
        cause = "has a bypass LoRA or another change that is applied only while it samples"
        raise ModelFileError(path, cause, "use the ordinary LoRA loader, or save the model from before that node")
    for key, value in patcher.object_patches.items():
        if f"{key}.".startswith(PREFIX) and isinstance(value, Module) and list(value.parameters()):
            cause = f"has had its part '{key}' replaced by a node"
            raise ModelFileError(path, cause, "save the model from before that node")


def unpatched(patcher: Any, path: str) -> Iterator[tuple[str, Tensor]]:
    """A layer in one of ComfyUI's own formats gives one tensor, which holds its scales."""
    packed = getattr(getattr(patcher.model, "sear_packed", None), "layers", {})
    for key, listed in patcher.model_state_dict(PREFIX).items():
        owner, _, leaf = key.rpartition(".")
        layer = patcher.model.get_submodule(owner)
        if key in packed:
            yield key, packed[key].stored()
        elif isinstance(weight := getattr(layer, "weight", None), QuantizedTensor) and leaf not in ("weight", "bias"):
            if leaf not in (*weight.state_dict("weight"), DESCRIPTION, *HARMLESS):
                cause = f"has the tensor '{key.removeprefix(PREFIX)}', which a GGUF file cannot apply"
                raise ModelFileError(path, cause, "load the model's bf16 or fp16 file")
        else:
            tensor = patcher.backup[key].weight if key in patcher.backup else getattr(layer, leaf, listed)
            if not isinstance(tensor, QuantizedTensor) and type(tensor) not in (Tensor, Parameter):
                cause = f"is held in another pack's own format ({type(tensor).__name__})"
                raise ModelFileError(path, cause, "load it with Sear Load Diffusion Model")
            yield key, tensor


def weights_of(patcher: Any, tensors: dict[str, Tensor], device: torch.device) -> dict[str, Weight]:
    @functools.lru_cache(1)
    def whole(key: str, patched: bool) -> Tensor:
        values = comfy.model_management.cast_to_device(tensors[key], device, torch.float32, copy=True)
        values = values.dequantize() if isinstance(values, QuantizedTensor) else values
        return comfy.lora.calculate_weight(patcher.patches[key], values, key) if patched else values

    def weight(key: str, tensor: Any) -> Weight:
        blocks: Callable[[], Tensor] | None = None
        if is_packed(tensor) and tensor._params.scale is None:
            stored, raw = tensor._params.type_name, tensor._qdata
            read = block_reader(raw, stored, tuple(tensor.shape))
            blocks = None if BLOCK_TYPES[stored].plain_dtype else lambda: raw
        elif isinstance(tensor, QuantizedTensor):
            stored, read = "BF16", lambda rows: take(whole(key, False), rows)
        else:
            stored, read = type_for(tensor.dtype), functools.partial(take, tensor.detach())
        if not effective(patches := patcher.patches.get(key, [])):
            return Weight(key, tuple(tensor.shape), stored, read, blocks)
        shape = tuple(comfy.lora.calculate_shape(patches, tensor, key))
        before = read if blocks and shape == tensor.shape else None
        return Weight(key, shape, stored, lambda rows: take(whole(key, True), rows), unpatched=before)

    return {key: weight(key, tensor) for key, tensor in tensors.items()}
