"""Tensors that another quantisation scheme left beside a weight, and that change what the weight means.

Converters keep a scaled fp8 checkpoint's codes as the weights, and copy the scales without applying them.
"""

import contextlib
import json
import math
import re
from collections import defaultdict
from typing import Any, NoReturn

import torch
from torch import Tensor

from .errors import ModelFileError
from .model_file import ModelFile
from .reader import GGUFFile
from .types.blocks import STORED_TYPES, dequantize

DESCRIPTION = "comfy_quant"  # JSON, by which ComfyUI knows a layer's format
NATIVE_KEY = "comfy.gguf.quant."  # the same in a GGUF file's metadata, before the weight's name
ATTENTION_CHOICE = "comfy_attention.config"  # JSON too, which names a block's attention kernel
# Ranges for quantising a layer's input, which Sear does not do, and what training keeps.
HARMLESS = ("scale_input", "input_scale", "k_scale", "v_scale", "_extra_state", "num_batches_tracked")

_SCALES = ("scale_weight", "weight_scale")
_MARKER, _ALL_DESCRIPTIONS = "scaled_fp8", "_quantization_metadata"
_SCALED_FORMATS = ("float8_e4m3fn", "float8_e5m2", "int8_tensorwise")
_SUSPECT = re.compile(
    r"(.+?)\.(weight[._](?![0-9gv]$).+|SCB|g_idx|\w*(?:scale|zero|quant|smooth|offset)\w*|(?:lora|svd)_\w+(?:\.weight)?)"
)
_TABLE = re.compile(r"emb|shared|attention_bias|attn_rel_b")  # the only trained matrices with values as large as codes
# llama.cpp's converter applies these scales itself, and goes on to move rows and join tensors.
_REORDERED = ("blk.", "token_embd.", "output.", "v.", "mm.", "a.")
_BYTE_TYPES = {"U8": torch.uint8, "F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2}
_LARGEST_CODES = (127, 416, 448, 57344)  # to which quantisers scale a weight's largest value
_LEAST_CODE_RMS = 4
_SAMPLE = 4096
_REMEDY = "use a file made from the model's bf16 or fp16 weights"


def refuse(path: str, name: str) -> NoReturn:
    cause = f"has the tensor '{name}', which changes what a weight means in a way that Sear cannot apply"
    raise ModelFileError(path, cause, _REMEDY)


def take_out(file: ModelFile[Any]) -> None:
    """Move the scales from `file.tensors` to `file.scales`, drop what means nothing more, and refuse the rest.

    The layers that ComfyUI runs in a format of its own are left as they are.
    """
    tensors, is_gguf = file.tensors, isinstance(file, GGUFFile)
    if not is_gguf and _ALL_DESCRIPTIONS in file.metadata:
        return
    markers = [name for name in tensors if name.rpartition(".")[2] == _MARKER]
    hosts = () if is_gguf else tuple(name.removesuffix(_MARKER) for name in markers)
    descriptions, scales, scaled = _descriptions(file), {}, set()
    spent = list(markers) if is_gguf else []
    for layer, parts in _by_layer(file).items():
        weight = f"{layer}.weight"
        if any(part in _SCALES or part.startswith("weight_") for part in parts):
            scaled.add(weight)
        elif DESCRIPTION in parts:
            _refuse_unscaled(file, layer)
        if NATIVE_KEY + weight in file.metadata or (not is_gguf and (DESCRIPTION in parts or layer.startswith(hosts))):
            continue
        spent += [f"{layer}.{part}" for part in parts]
        if unknown := [part for part in parts if part not in (*_SCALES, *HARMLESS, DESCRIPTION)]:
            refuse(file.path, f"{layer}.{unknown[0]}")
        if weight in scaled:
            scales[weight] = _scale(file, layer, parts, descriptions)
    if scaled or markers:
        _find_lost_scales(file, scaled)
    if scales and not _already_applied(file, scales):
        file.scales = scales
    for name in spent:
        del tensors[name]


def _by_layer(file: ModelFile[Any]) -> dict[str, list[str]]:
    found = defaultdict(list)
    for name in file.tensors:
        ordinary = name.endswith((".weight", ".bias")) and "lora_" not in name and "svd_" not in name
        match = None if ordinary else _SUSPECT.fullmatch(name)
        weight = match and file.tensors.get(f"{match[1]}.weight")
        if match and weight and (len(weight.shape) > 1 or match[2] in _SCALES):
            found[match[1]].append(match[2])
    return found


def _descriptions(file: ModelFile[Any]) -> dict[str, Any]:
    """By layer, from a key that the converter copied. They lack any prefix that the tensors have."""
    with contextlib.suppress(ValueError, TypeError, KeyError, RecursionError):
        return dict(json.loads(file.metadata[_ALL_DESCRIPTIONS])["layers"])
    return {}


def _scale(file: ModelFile[Any], layer: str, parts: list[str], descriptions: dict[str, Any]) -> Tensor:
    """Float32: one value, or one for each row."""
    names = [f"{layer}.{part}" for part in parts if part in _SCALES]
    weight, shape = file.tensors[f"{layer}.weight"], file.tensors[names[0]].shape
    per_row = len(weight.shape) == 2 and shape in ((weight.shape[0],), (weight.shape[0], 1))
    known = len(names) == 1 and (per_row or math.prod(shape) == 1)
    if not known or f"{layer}.".startswith(_REORDERED) or _is_integer(weight):  # integers may be codes of any width
        refuse(file.path, names[0])
    ends = (layer.split(".", count)[-1] for count in range(4))
    description = next((descriptions[end] for end in ends if end in descriptions), None)
    if DESCRIPTION in parts:
        description = {}
        with contextlib.suppress(ValueError, OverflowError, RecursionError):
            description = json.loads(bytes(map(int, _values(file, f"{layer}.{DESCRIPTION}").tolist())))
    if description is not None and not _only_scaled(description):
        refuse(file.path, f"{layer}.{DESCRIPTION}" if DESCRIPTION in parts else names[0])
    scale = _values(file, names[0])
    if not scale.isfinite().all():
        refuse(file.path, names[0])
    # ComfyUI's int8 has a scale for each row, and only its description says whether it was rotated too.
    if description is None and len(scale) > 1 and _is_near(_values(file, weight.name, _SAMPLE).abs().max(), 127):
        refuse(file.path, names[0])
    return scale


def _only_scaled(description: Any) -> bool:
    if not isinstance(description, dict) or description.get("format") not in _SCALED_FORMATS:
        return False
    inner = description.get("params")
    return not description.get("convrot", isinstance(inner, dict) and inner.get("convrot"))


def _already_applied(file: ModelFile[Any], scales: dict[str, Tensor]) -> bool:
    """Some tools decode the weights and still keep the scales. Such a weight fills the codes' range once divided."""

    def applied(name: str) -> bool:
        largest = _values(file, name).abs().max()
        return _is_near(largest / scales[name].abs().max(), *_LARGEST_CODES) and not _is_near(largest, *_LARGEST_CODES)

    return all(map(applied, sorted(scales, key=lambda name: file.tensors[name].nbytes)[:3]))


def _find_lost_scales(file: ModelFile[Any], scaled: set[str]) -> None:
    for name, info in file.tensors.items():
        plain = name.endswith(".weight") and len(info.shape) == 2 and name not in scaled and not _TABLE.search(name)
        if plain and info.nbytes and _values(file, name, _SAMPLE).square().mean() > _LEAST_CODE_RMS**2:
            _refuse_unscaled(file, name.removesuffix(".weight"))


def _refuse_unscaled(file: ModelFile[Any], layer: str) -> NoReturn:
    old = any(name.endswith((_SCALES[0], _MARKER)) for name in file.tensors)
    cause = f"lacks the tensor '{layer}.{_SCALES[0] if old else _SCALES[1]}', without which that layer holds bare codes"
    raise ModelFileError(file.path, cause, _REMEDY)


def _is_near(value: Tensor, *targets: float) -> bool:
    return any(abs(float(value) / target - 1) < 0.06 for target in targets)


def _is_integer(info: Any) -> bool:
    return re.fullmatch(r"[IU]\d+", info.type_name) is not None


def _values(file: ModelFile[Any], name: str, least: int | None = None) -> Tensor:
    """Flat and in float32: all of a tensor, or its first rows with at least so many values."""
    info, raw = file.tensors[name], file.raw(name)
    count = math.prod(info.shape)
    if least is not None and count:
        step = math.lcm(info.shape[-1], 256)
        count = min(count, -(-least // step) * step)
    if info.type_name in _BYTE_TYPES:
        return raw[:count].view(_BYTE_TYPES[info.type_name]).float()
    if info.type_name not in STORED_TYPES:
        refuse(file.path, name)
    return dequantize(raw[: STORED_TYPES[info.type_name].nbytes(count)], info.type_name, (count,), torch.float32)
