"""The values of a file's tensors, with any scale and rotation applied that ComfyUI's own formats keep beside them."""

import copy
import functools
import json
from typing import Any

import torch
from torch import Tensor

from .. import leftovers
from ..errors import ModelFileError
from ..model_file import ModelFile
from ..reader import GGUFFile
from ..types.blocks import STORED_TYPES, dequantize
from .model import Reader, Weight, take, type_for

ALL_DESCRIPTIONS = "_quantization_metadata"
_SCALES = ("weight_scale", "scale_weight")
_FORMATS = {"float8_e4m3fn": torch.float8_e4m3fn, "float8_e5m2": torch.float8_e5m2, "int8_tensorwise": torch.int8}
_DTYPES = {name: kind.plain_dtype for name, kind in STORED_TYPES.items() if kind.plain_dtype}
_DTYPES.update(U8=torch.uint8, BOOL=torch.bool, F8_E4M3=torch.float8_e4m3fn, F8_E5M2=torch.float8_e5m2)
_REMEDY = "quantise the model's bf16 or fp16 weights"


def weights_of(file: ModelFile[Any]) -> list[Weight]:
    """Under their stored names. It takes the scales and descriptions out of `file.tensors`."""
    leftovers.take_out(file)
    described = [_described(file, layer, description) for layer, description in _descriptions(file).items()]
    if _listed(file):  # with which nothing was taken out
        file = copy.copy(file)
        file.metadata = {}
        leftovers.take_out(file)
    return [*described, *(_plain(file, name) for name in file.tensors if name.rpartition(".")[2] != "scaled_fp8")]


def _listed(file: ModelFile[Any]) -> Any:
    """JSON that describes all the layers. In a GGUF file it describes the file that this one was made from."""
    return None if isinstance(file, GGUFFile) else file.metadata.get(ALL_DESCRIPTIONS)


def _tensor(file: ModelFile[Any], name: str) -> Tensor:
    info, raw = file.tensors[name], file.raw(name)
    if info.type_name not in _DTYPES:
        raise ModelFileError(file.path, f"stores '{name}' as {info.type_name}, which Sear cannot read", _REMEDY)
    dtype = _DTYPES[info.type_name]
    return raw.view(dtype).view(info.shape) if info.nbytes else torch.empty(info.shape, dtype=dtype)


def _plain(file: ModelFile[Any], name: str) -> Weight:
    info, scale = file.tensors[name], file.scales.get(name)
    if info.type_name in STORED_TYPES and info.type_name not in _DTYPES:
        packed = functools.partial(file.raw, name)
        weight = Weight(name, info.shape, info.type_name, block_reader(packed(), info.type_name, info.shape), packed)
    else:
        tensor = _tensor(file, name)
        if name.endswith(".weight") and not tensor.is_floating_point():
            cause = f"stores '{name}' as integers, with nothing that says what they stand for"
            raise ModelFileError(file.path, cause, _REMEDY)
        weight = Weight(name, info.shape, type_for(tensor.dtype), functools.partial(take, tensor))
    return weight if scale is None else Weight(name, info.shape, "BF16", _scaled(weight.read, scale, weight.rows))


def block_reader(raw: Tensor, type_name: str, shape: tuple[int, ...]) -> Reader:
    def read(rows: Tensor) -> Tensor:
        width = STORED_TYPES[type_name].weights(raw.numel()) // shape[0]
        if width % STORED_TYPES[type_name].block_size:  # blocks span its rows
            return take(dequantize(raw, type_name, shape, torch.float32), rows)
        return dequantize(raw.view(shape[0], -1)[rows], type_name, (len(rows), width), torch.float32)

    return read


def _scaled(read: Reader, scale: Tensor, height: int) -> Reader:
    return lambda rows: read(rows).float() * scale.float().reshape(-1, 1).expand(height, 1)[rows]


def _descriptions(file: ModelFile[Any]) -> dict[str, Any]:
    """By layer, for those that ComfyUI runs in a format of its own. Old fp8 files have only the scale."""
    found = {}
    try:
        listed = json.loads(_listed(file))["layers"] if _listed(file) else {}
        for layer in (name.removesuffix(".weight") for name in file.tensors if name.endswith(".weight")):
            own = f"{layer}.{leftovers.DESCRIPTION}"
            ends = [end for count in range(4) if (end := layer.split(".", count)[-1]) in listed]
            if key := file.metadata.get(f"{leftovers.NATIVE_KEY}{layer}.weight"):
                stated = dict(json.loads(key))  # early files say convrot of weights that were not rotated
                found[layer] = stated | {"convrot": stated.get("convrot") and stated.get("weight_rotated")}
            elif own in file.tensors:
                found[layer] = dict(json.loads(file.raw(own).numpy().tobytes()))
            elif ends:
                found[layer] = dict(listed[ends[0]])
            elif f"{layer}.scale_weight" in file.tensors:
                found[layer] = {"format": "float8_e4m3fn"}
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise ModelFileError(file.path, f"has a damaged description of a layer's format ({error})", _REMEDY) from error
    return found


def _described(file: ModelFile[Any], layer: str, description: dict[str, Any]) -> Weight:
    name, form = f"{layer}.weight", str(description.get("format"))
    if form not in _FORMATS:
        raise ModelFileError(file.path, f"stores '{name}' in the format {form}, and not in fp8 or int8", _REMEDY)
    parts = {key: key[len(layer) + 1 :] for key in file.tensors if key.startswith(f"{layer}.")}
    for key, part in parts.items():
        if part not in ("weight", "bias", leftovers.DESCRIPTION, *_SCALES, *leftovers.HARMLESS):
            leftovers.refuse(file.path, key)
    if not (scales := [key for key, part in parts.items() if part in _SCALES]):
        cause = f"lacks the tensor '{name}_scale', without which that layer holds bare codes"
        raise ModelFileError(file.path, cause, _REMEDY)
    codes, scale = _tensor(file, name), _tensor(file, scales[0])
    if codes.dim() < 2 or scale.numel() not in (1, len(codes)):
        leftovers.refuse(file.path, scales[0])
    for key in (key for key, part in parts.items() if part != "bias"):
        del file.tensors[key]
    codes = codes.view(_FORMATS[form]) if codes.dtype == torch.uint8 else codes
    read, inner = _scaled(functools.partial(take, codes), scale, len(codes)), description.get("params")
    settings = (inner if isinstance(inner, dict) else {}) | description
    if settings.get("convrot"):
        read = _unrotated(file.path, name, codes, scale, settings.get("convrot_groupsize", 256))
    return Weight(name, tuple(codes.shape), "BF16", read)


def _unrotated(path: str, name: str, codes: Tensor, scale: Tensor, group: Any) -> Reader:
    from comfy_kitchen.tensor import TensorWiseINT8Layout as layout

    if codes.dtype != torch.int8 or group not in [4**power for power in range(1, 8)] or codes.shape[1] % group:
        raise ModelFileError(path, f"rotates '{name}' in groups of {group}, which do not fit it", _REMEDY)
    factors = scale.float().reshape(-1, 1).expand(len(codes), 1)

    def read(rows: Tensor) -> Tensor:
        shape = (len(rows), codes.shape[1])
        params = layout.Params(factors[rows], torch.float32, shape, convrot=True, convrot_groupsize=group)
        values: Tensor = layout.dequantize(codes[rows], params)
        return values

    return read
