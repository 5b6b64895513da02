"""Loads a diffusion model. ComfyUI detects the family from the tensors, so the file's own label is ignored."""

import contextlib
import itertools
import json
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

import comfy.memory_management
import comfy.model_detection
import comfy.sd
import torch
from torch import Tensor

from ...dispatch import Settings
from ...dispatch.policy import one_of
from ...gguf import GGUFFile, ModelFileError
from ...gguf.errors import OTHER_CONVERSION
from ...gguf.model_file import reading
from ...gguf.models import identity
from ...gguf.safetensors_file import SafetensorsFile
from .. import compat, folders, guard, int8
from ..packed.layers import Operations, PackedLayer
from . import comfy_quant, common, diffusers_names, ltx2, opening, stacks, stored_shapes
from .shape_check import ShapeCheck, lone_biases

CHECKPOINT_PREFIX = "model.diffusion_model."
# The stock loader's choices, and the options that it gives the host for each.
WEIGHT_DTYPES: dict[str, dict[str, Any]] = {
    "default": {},
    "fp8_e4m3fn": {"dtype": torch.float8_e4m3fn},
    "fp8_e4m3fn_fast": {"dtype": torch.float8_e4m3fn, "fp8_optimizations": True},
    "fp8_e5m2": {"dtype": torch.float8_e5m2},
}
_MOST_GUESSES = 32


def load(path: str, settings: Settings, weight_dtype: str = "default", disable_dynamic: bool = False) -> Any:
    """A GGUF file's weights stay in their own types, whatever `weight_dtype` is."""
    settings.check()
    one_of("weight_dtype", weight_dtype, WEIGHT_DTYPES)
    file = opening.open_model(path) if folders.is_gguf(path) else opening.open_plain(path)
    with reading([file]), ShapeCheck(path) as check:
        if isinstance(file, GGUFFile):
            patcher = _load_gguf(file, check, settings, disable_dynamic)
        else:
            patcher = _load_plain(file, check, dict(WEIGHT_DTYPES[weight_dtype]), disable_dynamic)
    patcher.model.sear_settings = settings
    guard.watch(patcher, [file])
    guard.watch_sampling(patcher)
    if hasattr(patcher.model, "sear_packed"):
        int8.install(patcher, settings)
    # TorchCompileModel and hooks reload the model through this, without dynamic VRAM.
    patcher.cached_patcher_init = (load, (path, settings, weight_dtype))
    return patcher


def _own_names(file: GGUFFile | SafetensorsFile) -> dict[str, str]:
    prefixes = (CHECKPOINT_PREFIX, "diffusion_model.", comfy.model_detection.unet_prefix_from_state_dict(file.tensors))
    return common.own_names(file.tensors, prefixes)


def _load_plain(file: SafetensorsFile, check: ShapeCheck, options: dict[str, Any], disable_dynamic: bool) -> Any:
    path, (weights, metadata) = file.path, opening.read_plain(file)
    own = stacks.first_of_each_block_first({key: weights[name] for name, key in _own_names(file).items()})
    with _building(path):
        _mend_ltx2(check, {key: tuple(value.shape) for key, value in own.items()}, metadata)
        if comfy.model_detection.detect_unet_config(own, "", metadata=metadata) is None:
            identity.refuse_other_kind(path, file.tensors, identity.DIFFUSION_MODEL)
            common.refuse_missing(path, _needed_for_detection(own))
            diffusers_names.layout_of(path, own)
        return _built(check, weights, options, metadata, disable_dynamic)


def _load_gguf(file: GGUFFile, check: ShapeCheck, settings: Settings, disable_dynamic: bool) -> Any:
    path = file.path
    identity.refuse_other_kind(path, file.tensors, identity.DIFFUSION_MODEL)
    common.refuse_rotated(file)
    names, metadata = _own_names(file), common.scalar_metadata(file)
    metadata.pop("_quantization_metadata", None)  # describes the file that this one was made from
    mended = stored_shapes.for_detection({key: file.tensors[name].shape for name, key in names.items()})
    weights = stacks.first_of_each_block_first(common.read_weights(file, names, settings, mended))
    on_our_layers = not comfy_quant.is_native(file)
    options = {"custom_operations": Operations} if on_our_layers else {}

    with _building(path):
        if not on_our_layers:
            comfy_quant.convert(file, names, weights, comfy.memory_management.aimdo_enabled and not disable_dynamic)
        _stack_halves(weights)
        _mend_ltx2(check, mended, metadata)
        if comfy.model_detection.detect_unet_config(weights, "", metadata=metadata) is None:
            common.refuse_missing(path, _needed_for_detection(weights))
            weights = diffusers_names.convert(path, weights) or weights
        # The host takes off one prefix, whatever is left beneath it.
        weights = {CHECKPOINT_PREFIX + key: value for key, value in weights.items()}
        patcher = _built(check, weights, options, metadata, disable_dynamic)
    if on_our_layers:
        common.settle(patcher, [file])
        _stop_needless_casts(patcher.model)
    return patcher


def _mend_ltx2(check: ShapeCheck, stored: Mapping[str, stored_shapes.Shape], metadata: dict[str, Any]) -> None:
    ltx2.supply_config(check.path, stored, metadata)
    check.absent = ltx2.absent_connectors(check.path, stored)


def _built(check: ShapeCheck, weights: dict[str, Tensor], options: dict[str, Any], metadata: Any, static: bool) -> Any:
    check.watch_for("diffusion_model", len(weights))
    patcher = comfy.sd.load_diffusion_model_state_dict(
        stacks.first_of_each_block_first(weights), model_options=options, metadata=metadata, disable_dynamic=static
    )
    if patcher is None:
        _refuse_unknown(check.path)
    common.refuse_missing(check.path, check.missing or check.lost)
    check.refuse_unapplied()
    return patcher


def _stack_halves(weights: dict[str, Tensor]) -> None:
    """llama.cpp's way with a kernel of two frames: one 2D kernel for each."""
    for key in [key for key, value in weights.items() if value.dim() == 4 and f"{key}.1" in weights]:
        weights[key] = torch.stack([half[:].float() for half in (weights[key], weights.pop(f"{key}.1"))], dim=2)


def _needed_for_detection(weights: Mapping[str, Tensor]) -> list[str]:
    """Of the tensors that the file's others imply, those with which the host would recognise it."""
    first_block = (key.replace(".1.", ".0.", 1) for key in weights)
    implied = (key for key in (*lone_biases(weights).values(), *first_block) if key not in weights)
    stand_in, needed = torch.empty(128, 128, device="meta"), []
    for key in itertools.islice(implied, _MOST_GUESSES):
        with contextlib.suppress(KeyError, IndexError, ValueError):
            if comfy.model_detection.detect_unet_config({**weights, key: stand_in}, "") is not None:
                needed.append(key)
    return needed


@contextlib.contextmanager
def _building(path: str) -> Iterator[None]:
    """One of the host's errors says more than that the file does not fit."""
    with common.building_from(path):
        try:
            yield
        except json.JSONDecodeError as error:
            cause = f"has damaged settings in 'config' or another key (JSONDecodeError: {error})"
            raise ModelFileError(path, cause, OTHER_CONVERSION) from error


def _refuse_unknown(path: str) -> NoReturn:
    cause = "holds no diffusion model that this ComfyUI recognises"
    raise ModelFileError(path, cause, "check that it is a diffusion model, and update ComfyUI")


def _stop_needless_casts(model: Any) -> None:
    """`Operations` cast every weight on every call, which takes longer than a small norm runs.

    Where the weights already have the compute dtype, the host would have built layers that do not. Its patcher turns
    casting back on for whatever it offloads.
    """
    if model.manual_cast_dtype is None:
        for module in model.diffusion_model.modules():
            matching = all(weight.dtype == model.get_dtype() for weight in module.parameters(recurse=False))
            if matching and compat.casts_weights(module) and not isinstance(module, PackedLayer):
                module.comfy_cast_weights = False
