"""Loads a VAE from a GGUF or safetensors file. Its weights are small and mostly convolutions, so they are decoded."""

import functools
import re
from collections.abc import Collection
from typing import Any, NoReturn

import comfy.sd
import torch
from torch import Tensor

from ...dispatch.policy import one_of
from ...gguf import GGUFFile, ModelFileError
from ...gguf.model_file import computing_from
from ...gguf.models import identity
from ...gguf.safetensors_file import SafetensorsFile
from .. import folders, guard
from . import common, opening, stored_shapes
from .checked_vae import LoadedVAE
from .shape_check import ShapeCheck

DTYPES = {"default": None, "float16": torch.float16, "bfloat16": torch.bfloat16, "float32": torch.float32}
PREFIXES = ("first_stage_model.", "vae.")  # in a whole checkpoint
PARTS = ("default", "audio")
PIXEL_SPACE = "pixel_space"  # the stock loader's name for the VAE of a model that needs none
_AUDIO = ("audio_vae.", "vocoder.")  # in an LTX 2 checkpoint. The host takes them with these prefixes
_HALF = re.compile("encoder|decoder|previewer")


def _own_names(path: str, stored: Collection[str], part: str) -> dict[str, str]:
    if part != "audio":
        return common.own_names(stored, PREFIXES)
    if not any(name.startswith(_AUDIO[0]) for name in stored):
        raise ModelFileError(path, "holds no audio VAE of LTX 2", "set part to default")
    return {name: name for name in stored if name.startswith(_AUDIO)}


def _read_gguf(file: GGUFFile, part: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    common.refuse_rotated(file)
    names = _own_names(file.path, file.tensors, part)
    # Decoding a large model of an unknown kind that was picked by mistake would take tens of GB.
    tops = {key.partition(".")[0] for name, key in names.items() if len(file.tensors[name].shape) > 2}
    if not identity.identify(file.tensors) and not any(top.endswith(("decoder", "encoder")) for top in tops):
        return {}, {}
    mended = stored_shapes.for_detection({key: file.tensors[name].shape for name, key in names.items()})
    weights = {key: common.decoded(file, name).view(mended[key]) for name, key in names.items()}
    return weights, common.scalar_metadata(file)


def _read_plain(file: SafetensorsFile, part: str) -> tuple[dict[str, Tensor], Any]:
    weights, metadata = opening.read_plain(file, runs_fp8=False)
    return {key: weights[name] for name, key in _own_names(file.path, weights, part).items()}, metadata


class _Watched(comfy.sd.VAE):
    """Shows the model to a `ShapeCheck` before the weights go in."""

    def __init__(self, check: ShapeCheck, **arguments: Any) -> None:
        self.check = check
        super().__init__(**arguments)
        del self.check

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "first_stage_model" and value is not None:
            self.check.watch(value)
        super().__setattr__(name, value)


def _do_without(path: str, model: torch.nn.Module, missing: list[str]) -> None:
    """A file may leave out a whole encoder or decoder, with the layers beside it. Any other part must be whole."""
    parts = {name: part for name, part in model.named_children() if next(part.parameters(), None) is not None}
    lacking = {key.partition(".")[0] for key in missing}
    present = {key.partition(".")[0] for key in dict(model.named_parameters()).keys() - missing}
    absent = (lacking & parts.keys()) - present
    halves = sorted(filter(_HALF.search, absent))
    common.refuse_missing(path, [key for key in missing if not halves or key.partition(".")[0] not in absent])
    for name in absent:
        for module in parts[name].modules():
            module.register_forward_pre_hook(functools.partial(_refuse, path, name if name in halves else halves[0]))


def _refuse(path: str, half: str, *_: Any) -> NoReturn:
    raise ModelFileError(path, f"is only a part of a VAE, without its {half}", "use a file that holds the whole VAE")


def pixel_space(dtype: str = "default") -> Any:
    one_of("dtype", dtype, DTYPES)
    return comfy.sd.VAE(sd={"pixel_space_vae": torch.tensor(1.0)}, dtype=DTYPES[dtype])


def load(path: str, dtype: str = "default", part: str = "default") -> Any:
    one_of("dtype", dtype, DTYPES)
    one_of("part", part, PARTS)
    file = opening.open_model(path) if folders.is_gguf(path) else opening.open_plain(path)
    identity.refuse_other_kind(path, file.tensors, identity.VAE)
    with computing_from([file]):  # at once, since some nodes call the model itself
        weights, metadata = _read_gguf(file, part) if isinstance(file, GGUFFile) else _read_plain(file, part)
        with ShapeCheck(path) as check, common.building_from(path):
            vae: Any = _Watched(check, sd=weights, dtype=DTYPES[dtype], metadata=metadata or None)
        if vae.first_stage_model is None:
            cause = "holds no VAE that this ComfyUI recognises"
            raise ModelFileError(path, cause, "check that it is a VAE, and update ComfyUI")
        _do_without(path, vae.first_stage_model, check.missing)
        check.refuse_unapplied()
    vae.__class__, vae.path = LoadedVAE, path
    guard.watch(vae.patcher, [] if isinstance(file, GGUFFile) else [file])
    # The host's Select VAE Device node reloads the model through this.
    vae.patcher.cached_patcher_init = (_reload, (path, dtype, part))
    return vae


def _reload(path: str, dtype: str, part: str, disable_dynamic: bool = False) -> Any:
    return load(path, dtype, part).patcher
