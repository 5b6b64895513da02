"""GGUF files that hold ComfyUI's own int8 and int4 layers ("Q8_CR", "Q4_CR"), for the host's quantised layers to run.

`comfy.gguf.quant.<weight>` is JSON that describes a layer, whose codes are I8 and whose scales are in `<weight>_scale`.
"""

import json
import mmap
import sys
from collections.abc import Mapping
from typing import Any

import comfy.quant_ops
import torch
from torch import Tensor

from ...gguf import GGUFFile, ModelFileError, TensorInfo
from ...gguf.errors import OTHER_CONVERSION, OTHER_QUANTISATION
from ...gguf.leftovers import DESCRIPTION, NATIVE_KEY
from ...gguf.mapped import MappedFile
from ..packed.tensor import expand, is_packed
from . import common, opening

_INT4_GROUP = 64  # the only one that the host's layout takes
# Windows charges such a mapping to the commit limit in full while any part of it is in use, so there each weight has
# its own, which goes when the weight moves to the GPU. Elsewhere each would take one of about 1024 file descriptors.
_MAP_EACH = sys.platform == "win32"


def is_native(file: GGUFFile) -> bool:
    return any(key.startswith(NATIVE_KEY) for key in file.metadata)


def convert(file: GGUFFile, names: Mapping[str, str], weights: dict[str, Any], dynamic: bool) -> None:
    """Make `weights` what the safetensors version of the file would give."""
    copies: dict[MappedFile, mmap.mmap] = {}
    decoded = []
    for name, key in names.items():
        info = file.tensors[name]
        if info.type.plain_dtype is None or name in file.scales:
            if is_packed(weights[key]):
                weights[key] = expand(weights[key], torch.bfloat16)
                decoded.append(weights[key])
        elif info.nbytes > common.SMALL_BYTES:
            raw = weights[key]._qdata if is_packed(weights[key]) else weights[key]
            if not dynamic:  # this patcher writes into its weights, which our read-only mapping would not survive
                raw = _writable(file.homes[name], info, copies)
            weights[key] = raw.view(info.type.plain_dtype).view(weights[key].shape)
    common.log_decoded(file.path, decoded)
    for name, key in names.items():
        if NATIVE_KEY + name in file.metadata:
            _describe_layer(file, name, key, weights)
        elif weights[key].dtype == torch.int8 and key.endswith(".weight"):
            raise ModelFileError(file.path, f"lacks the key '{NATIVE_KEY}{name}'", OTHER_CONVERSION)


def _writable(home: MappedFile, info: TensorInfo, copies: dict[MappedFile, mmap.mmap]) -> Tensor:
    """The tensor's bytes in a copy-on-write mapping. `copies` has those of whole files."""
    start = 0
    if _MAP_EACH:
        start = info.offset - info.offset % mmap.ALLOCATIONGRANULARITY
        mapping = home.map(mmap.ACCESS_COPY, start, info.offset + info.nbytes - start)
    else:
        mapping = copies[home] = copies.get(home) or home.map(mmap.ACCESS_COPY)
    return torch.frombuffer(mapping, dtype=torch.uint8, count=info.nbytes, offset=info.offset - start)


def _describe_layer(file: GGUFFile, name: str, key: str, weights: dict[str, Tensor]) -> None:
    common.refuse_missing(file.path, [] if f"{key}_scale" in weights else [f"{name}_scale"])
    codes, scale = weights[key], weights[f"{key}_scale"].float()
    try:
        stated = dict(json.loads(file.metadata[NATIVE_KEY + name]))
    except (TypeError, ValueError, RecursionError) as error:
        raise ModelFileError(file.path, f"has no JSON object in '{NATIVE_KEY}{name}'", OTHER_CONVERSION) from error
    layer: dict[str, Any] = {"format": stated.get("format")}
    group = stated.get("convrot_groupsize", 256)
    if codes.dtype != torch.int8 or codes.dim() != 2 or scale.numel() not in (1, len(codes)) or not _is_size(group):
        cause = f"has codes, scales and a key '{NATIVE_KEY}{name}' that do not fit each other"
        raise ModelFileError(file.path, cause, OTHER_CONVERSION)

    if layer["format"] == "int8_tensorwise":
        # Early files say convrot of weights that were not rotated, and no converter rotates a ragged width.
        if stated.get("convrot") and stated.get("weight_rotated") and codes.shape[1] % group == 0:
            layer |= {"convrot": True, "convrot_groupsize": group}
        scale = scale.reshape((-1, 1) if scale.numel() > 1 else ())
    elif (layer["format"], stated.get("backing"), stated.get("quant_group_size", _INT4_GROUP)) == (
        "int4_cr", "w4a4", _INT4_GROUP,
    ):  # fmt: skip
        layer = {"format": "convrot_w4a4", "convrot_groupsize": group}
        scale = scale.flatten().expand(len(codes)).contiguous()
    else:
        cause = f"stores '{name}' in the format {stated.get('format')!r}, in a form that ComfyUI cannot run"
        raise ModelFileError(file.path, cause, OTHER_QUANTISATION)
    if layer["format"] not in comfy.quant_ops.QUANT_ALGOS:
        cause = f"stores '{name}' in the format {layer['format']}, which this ComfyUI lacks"
        raise ModelFileError(file.path, cause, "update ComfyUI, or use another quantisation, such as Q4_K or Q8_0")
    weights[f"{key}_scale"] = scale
    weights[key.removesuffix("weight") + DESCRIPTION] = opening.description(layer)


def _is_size(value: Any) -> bool:
    return type(value) is int and value > 0
