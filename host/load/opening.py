"""Opens a model's file for a loader, and refuses the faults that need no model to show."""

import json
from typing import Any, TypeVar

import comfy.utils
import torch
from torch import Tensor

from ...gguf import GGUFFile, ModelFileError, leftovers
from ...gguf.model_file import ModelFile
from ...gguf.models import fused_qkv, identity
from ...gguf.safetensors_file import SUFFIXES, SafetensorsFile
from .. import compat
from .common import UPDATE_OR_OTHER, naming

File = TypeVar("File", bound=ModelFile[Any])
_FP8 = {torch.float8_e4m3fn: "float8_e4m3fn", torch.float8_e5m2: "float8_e5m2"}


def open_model(path: str) -> GGUFFile:
    """The caller must apply any rotation or call `refuse_rotated`: a skipped one gives gibberish and no error."""
    file = GGUFFile(path)
    fused_qkv.split(file)
    return _checked(file)


def open_plain(path: str) -> SafetensorsFile:
    """Check a file that is not GGUF before the host reads it. The host would unpickle one with any other suffix."""
    if not path.lower().endswith(SUFFIXES):
        cause = "is not a .gguf or .safetensors file, and Sear never unpickles a model"
        raise ModelFileError(path, cause, "use its safetensors version, or ComfyUI's own loader")
    return _checked(SafetensorsFile(path))


def _checked(file: File) -> File:
    if identity.LORA not in identity.identify(file.tensors):  # which every loader refuses as what it is
        file.check_tail()
        leftovers.take_out(file)
    return file


def read_plain(file: SafetensorsFile, runs_fp8: bool = True) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The weights as the host reads them, and the metadata. `runs_fp8` is for a model that can have its fp8 layers."""
    with naming(file.path, "cannot be read by ComfyUI", UPDATE_OR_OTHER):
        stored, metadata = comfy.utils.load_torch_file(file.path, return_metadata=True)
    weights = {name: tensor for name, tensor in stored.items() if name in file.tensors}
    for name, tensor in weights.items():
        storage = tensor.untyped_storage()
        file.homes[name].protect(storage, storage.data_ptr(), storage.nbytes())
        storage.sear_file = file
        if not compat.may_read_directly():
            vars(storage).pop("_comfy_tensor_file_slice", None)
    for name, scale in file.scales.items():  # the host would ignore them: nothing describes their layers
        if name not in weights:
            continue
        codes, layer = weights[name], name.removesuffix("weight")
        if runs_fp8 and codes.dtype in _FP8 and codes.dim() == 2 and len(scale) == 1:
            weights[f"{name}_scale"] = scale.view(())
            weights[layer + leftovers.DESCRIPTION] = description({"format": _FP8[codes.dtype]})
        else:
            weights[name] = codes.float() * scale.view(-1, *[1] * (codes.dim() - 1))
    return weights, metadata or {}


def description(layer: dict[str, Any]) -> Tensor:
    """How the host's state dicts give a quantised layer's format."""
    return torch.tensor(list(json.dumps(layer).encode()), dtype=torch.uint8)
