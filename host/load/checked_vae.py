"""The class of the VAEs that Sear loads: ComfyUI's own, with a check on each result."""

import functools
from collections.abc import Callable
from typing import Any

import comfy.sd
import torch

from ...dispatch.gates import dtype_name
from ...gguf import ModelFileError
from ...gguf.model_file import reading


def _checked(name: str, stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def method(vae: "LoadedVAE", *args: Any, **kwargs: Any) -> Any:
        with reading(vae.first_stage_model.sear_files):
            result = getattr(super(LoadedVAE, vae), name)(*args, **kwargs)
        if vae.vae_dtype not in vae.working_dtypes and isinstance(result, torch.Tensor) and not result.isfinite().all():
            cause = f"overflows in {dtype_name(vae.vae_dtype)}, which would give a black picture"
            raise ModelFileError(vae.path, cause, "set dtype to default, and start ComfyUI without --fp16-vae")
        return result

    return method


class LoadedVAE(comfy.sd.VAE):
    path: str
    encode = _checked("encode", comfy.sd.VAE.encode)
    encode_tiled = _checked("encode_tiled", comfy.sd.VAE.encode_tiled)
    decode = _checked("decode", comfy.sd.VAE.decode)
    decode_tiled = _checked("decode_tiled", comfy.sd.VAE.decode_tiled)
