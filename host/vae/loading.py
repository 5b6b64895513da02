"""Loads a VAE from a GGUF or safetensors file. Its weights are small and mostly convolutions, so they are decoded."""

import logging
from typing import Any

import comfy.sd
import comfy.utils
import torch
from torch import Tensor

from ...dispatch.gates import dtype_name
from ...gguf import ModelFileError, dequantize
from ...gguf.errors import DOWNLOAD_AGAIN
from ...gguf.header import LazyArray
from .. import folders, loading

DTYPES = {"default": None, "float16": torch.float16, "bfloat16": torch.bfloat16, "float32": torch.float32}
PREFIXES = ("first_stage_model.", "vae.")  # in a whole checkpoint
log = logging.getLogger("sear")


def _own_names(names: Any) -> dict[str, str]:
    prefix = next((prefix for prefix in PREFIXES if any(name.startswith(prefix) for name in names)), "")
    return {name: name.removeprefix(prefix) for name in names if name.startswith(prefix)}


def _read_gguf(path: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    file, weights = loading.open_model(path), {}
    names = _own_names(file.tensors)
    # Decoding a diffusion model or text encoder that was picked by mistake would take tens of GB.
    parts = {key.partition(".")[0] for name, key in names.items() if len(file.tensors[name].shape) > 2}
    if not any(part.endswith(("decoder", "encoder")) for part in parts):
        return {}, {}
    for name, key in names.items():
        info = file.tensors[name]
        weights[key] = dequantize(
            file.raw(name), info.type.name, info.shape, info.type.plain_dtype or torch.float32
        ).clone()
    _split_merged_axes(weights)
    return weights, {key: value for key, value in file.metadata.items() if not isinstance(value, LazyArray)}


def _split_merged_axes(weights: dict[str, Tensor]) -> None:
    """ggml has four axes, so converters merge a 3D convolution's first two. The host's detection reads them."""
    for key, weight in weights.items():
        bias = weights.get(key.removesuffix("weight") + "bias")
        if key.endswith(".weight") and bias is not None and weight.dim() == 4:
            inputs, rest = divmod(len(weight), bias.numel())
            if inputs > 1 and not rest and weight.shape[1] <= 3:
                weights[key] = weight.unflatten(0, (bias.numel(), inputs))


def _read_other(path: str) -> tuple[dict[str, Tensor], Any]:
    try:
        weights, metadata = comfy.utils.load_torch_file(path, return_metadata=True)
    except Exception as error:
        detail = " ".join(str(error).split())[:120]
        raise ModelFileError(path, f"cannot be read ({type(error).__name__}: {detail})", DOWNLOAD_AGAIN) from error
    return {key: weights[name] for name, key in _own_names(weights).items()}, metadata


def _without_ones(shape: torch.Size) -> list[int]:
    return [size for size in shape if size != 1]


class _Watched(comfy.sd.VAE):
    """Sees the weights go into the model, under the names that the host has given them by then."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "first_stage_model" and value is not None:
            self.hooks = [
                value.register_load_state_dict_pre_hook(self._restore_unit_axes),
                value.register_load_state_dict_post_hook(self._note_missing),
            ]
        super().__setattr__(name, value)

    @staticmethod
    def _restore_unit_axes(model: torch.nn.Module, weights: dict[str, Tensor], *_: Any) -> None:
        for key, own in (*model.named_parameters(), *model.named_buffers()):
            if key in weights and _without_ones(weights[key].shape) == _without_ones(own.shape):
                weights[key] = weights[key].reshape(own.shape)

    def _note_missing(self, model: torch.nn.Module, keys: Any) -> None:
        """A file may leave out a whole encoder or decoder, and any buffer. Of a part that is there, it needs all."""
        learned, missing = [key for key, _ in model.named_parameters()], set(keys.missing_keys)
        parts = {key.partition(".")[0] for key in learned if key not in missing}
        self.missing = [key for key in learned if key in missing and key.partition(".")[0] in parts]


def load(path: str, dtype: str = "default") -> Any:
    """A stock VAE."""
    if dtype not in DTYPES:
        raise ValueError(f"dtype must be one of {', '.join(DTYPES)}, got {dtype!r}")
    weights, metadata = (_read_gguf if folders.is_gguf(path) else _read_other)(path)
    with loading.building_from(path):
        vae: Any = _Watched(sd=weights, dtype=DTYPES[dtype], metadata=metadata)
    if vae.first_stage_model is None:
        raise ModelFileError(
            path, "holds no VAE that this ComfyUI recognises", "check that it is a VAE, and update ComfyUI"
        )
    loading.refuse_missing(path, vars(vae).pop("missing"))
    for hook in vars(vae).pop("hooks"):
        hook.remove()
    vae.__class__ = comfy.sd.VAE
    if vae.vae_dtype not in vae.working_dtypes:
        message = "Sear: ComfyUI does not run %s in %s. If its pictures come out black, set dtype to default."
        log.warning(message, path, dtype_name(vae.vae_dtype))
    # The host's Select VAE Device node reloads the model through this.
    vae.patcher.cached_patcher_init = (_reload, (path, dtype))
    return vae


def _reload(path: str, dtype: str, disable_dynamic: bool = False) -> Any:
    return load(path, dtype).patcher
