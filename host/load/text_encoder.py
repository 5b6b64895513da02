"""Loads text encoders from any mix of GGUF and safetensors files."""

import os
from collections.abc import Sequence
from typing import Any

import comfy.sd
import comfy.utils
import folder_paths
import nodes
import torch

from ...dispatch import Settings
from ...gguf import BLOCK_TYPES, GGUFFile, ModelFileError
from ...gguf.errors import OTHER_QUANTISATION
from ...gguf.model_file import reading
from ...gguf.models import identity
from ...gguf.models.encoder_names import LTX_PROJECTION, bare_names, encoders_in
from ...gguf.models.text_encoder import read_layout
from ...gguf.safetensors_file import SafetensorsFile
from .. import compat, folders, guard
from ..packed.layers import Operations
from . import common, opening
from .encoders import Assembly, LanguagePart, Part, T5Part, media, towers
from .encoders.part import markers
from .encoders.t5 import t5_names
from .encoders.tokenizers import built_from_tekken

File = GGUFFile | SafetensorsFile
# Files that the host takes and does not detect: OpenCLIP, Hunyuan DiT's BERT, LTX 2's projection, and any CLIP.
_UNDETECTED = ("transformer.resblocks.", "bert.encoder.", LTX_PROJECTION, "text_model.encoder.layers.")
# They hold a Qwen3, for which they would pass, and parts that only their own classes have a place for.
_NOT_FROM_GGUF = ("MiniMax Music 3", "YuE2")
# Encoders compute in float32 whatever this dtype is; it keeps the file's float32 norms from being rounded.
_OUR_LAYERS = {"custom_operations": Operations, "dtype": torch.float32, "initial_device": torch.device("cpu")}


def _types_of(loader: Any) -> list[str]:
    return list(loader.INPUT_TYPES()["required"]["type"][0])


def types() -> list[str]:
    return list(dict.fromkeys(_types_of(nodes.CLIPLoader) + _types_of(nodes.DualCLIPLoader)))


def load(
    paths: Sequence[str],
    type_name: str,
    mmproj: str | None,
    on_cpu: bool,
    settings: Settings,
    disable_dynamic: bool = False,
) -> Any:
    settings.check()
    cpu = torch.device("cpu")
    options: dict[str, Any] = {"load_device": cpu, "offload_device": cpu} if on_cpu else {}
    files = _encoders([_open(path) for path in paths], type_name)
    with reading(files):
        parts = [_part(file, type_name, settings) if isinstance(file, GGUFFile) else file for file in files]
        ours = [part for part in parts if isinstance(part, Part)]
        if type_name == "ltxv" and len(parts) > 1 and not compat.has_ltx_2_5():
            _refuse_gemma_4(ours)
        if mmproj is not None:
            _give_sidecar(mmproj, ours)
        with Assembly(type_name, bool(ours)) as assembly:
            shown = [
                assembly.tagged(part.file.path, part.shown(), part)
                if isinstance(part, Part)
                else assembly.tagged(part.path, _read_plain(part))
                for part in parts
            ]
            # The host looks for LTX 2's tokenizer in the first file only.
            shown.sort(key=lambda weights: "spiece_model" not in weights)
            options |= _OUR_LAYERS if ours else {}
            clip = _built(ours[0].file.path if ours else paths[0], shown, type_name, options, disable_dynamic)
        assembly.check(clip.cond_stage_model)
    files = [file for part in parts for file in (part.files if isinstance(part, Part) else [part])]
    (common.settle if ours else guard.watch)(clip.patcher, files)
    guard.watch_encoding(paths[0], clip.cond_stage_model)
    media.refuse_dropped(clip, paths[0])
    clip.patcher.cached_patcher_init = (_load_patcher, (paths, type_name, mmproj, on_cpu, settings))
    return clip


def build(path: str, state_dicts: list[dict[str, Any]], type_name: str, options: dict[str, Any]) -> Any:
    """A CLIP on our layers, from state dicts with the host's names and sizes."""
    clip = _built(path, state_dicts, type_name, options | _OUR_LAYERS, False)
    common.settle(clip.patcher)
    return clip


def _built(path: str, weights: list[dict[str, Any]], type_name: str, options: dict[str, Any], static: bool) -> Any:
    with common.building_from(path), compat.mistral_mended(built_from_tekken):
        return comfy.sd.load_text_encoder_state_dicts(
            weights,
            embedding_directory=folder_paths.get_folder_paths("embeddings"),
            clip_type=compat.clip_type(type_name),
            model_options=options,
            disable_dynamic=static,
        )


def _load_patcher(*args: Any, **kwargs: Any) -> Any:
    return load(*args, **kwargs).patcher


def _open(path: str) -> File:
    file = opening.open_model(path) if folders.is_gguf(path) else opening.open_plain(path)
    if not any(name.startswith(LTX_PROJECTION) for name in file.tensors):  # which comes in whole checkpoints too
        identity.refuse_other_kind(path, file.tensors, identity.TEXT_ENCODER, identity.LANGUAGE_MODEL)
    return file


def _encoders(files: Sequence[File], type_name: str) -> list[File]:
    """A checkpoint gives all its encoders, but for those that come alone or in an earlier checkpoint."""

    def family(file: File) -> str | None:
        return identity.identify(file.tensors).get(identity.TEXT_ENCODER)

    held: list[Sequence[File]] = [encoders_in(file) for file in files]
    if len(files) == 1 and type_name not in (*_types_of(nodes.DualCLIPLoader), "stable_diffusion"):
        return [held[0][0]]  # this type takes one encoder, and has no use for a CLIP model beside it
    taken, chosen = {family(views[0]) for views in held if len(views) == 1}, []
    for views in held:
        chosen += [view for view in views if len(views) == 1 or family(view) is None or family(view) not in taken]
        taken.update(map(family, views))
    return chosen


def _part(file: GGUFFile, type_name: str, settings: Settings) -> Part:
    path, keys = file.path, bare_names(file.tensors)
    if (family := identity.identify(file.tensors).get(identity.TEXT_ENCODER)) in _NOT_FROM_GGUF:
        cause = f"is the encoder of {family}, which Sear does not run from a GGUF file"
        raise ModelFileError(path, cause, "use its safetensors version")
    for name, info in file.tensors.items():
        if name.endswith(".weight") and info.type.name not in BLOCK_TYPES:
            cause = f"stores '{name}' as {info.type.name}, which Sear does not run in a text encoder"
            raise ModelFileError(path, cause, OTHER_QUANTISATION)
    if (layout := read_layout(file)) is not None:
        return LanguagePart(file, type_name, settings, layout)
    common.refuse_rotated(file)
    if t5_names(file):
        return T5Part(file, type_name, settings)
    detected = comfy.sd.detect_te_model(markers({key: file.tensors[name].shape or [1] for name, key in keys.items()}))
    if detected is None and not any(key.startswith(_UNDETECTED) for key in keys.values()):
        cause = "holds no text encoder that this ComfyUI recognises"
        raise ModelFileError(path, cause, "check that it is a text encoder, and update ComfyUI")
    return Part(file, type_name, settings)


def _refuse_gemma_4(parts: Sequence[Part]) -> None:
    for part in parts:
        if isinstance(part, LanguagePart) and part.family == "gemma4":
            cause = "is a Gemma 4 model, which with a projection needs a ComfyUI that has LTX 2.5"
            raise ModelFileError(part.file.path, cause, "update ComfyUI")


def _give_sidecar(path: str, parts: Sequence[Part]) -> None:
    readers = [part for part in parts if isinstance(part, LanguagePart)]
    if not readers:
        cause = "is set as mmproj, but none of the encoders is a GGUF file of a model that reads images"
        raise ModelFileError(path, cause, "set mmproj to none")
    if not folders.is_gguf(path):
        raise ModelFileError(path, "is set as mmproj, but is not a GGUF file", "choose the model's mmproj file")
    sidecar = towers.open_sidecar(path)
    if not any(part.take(sidecar) for part in readers):
        own = f"'{os.path.basename(readers[0].file.path)}' is {readers[0].noun} of width {readers[0].width}"
        cause = f"is the sidecar of a {sidecar.family} model of width {sidecar.width}, and {own}"
        raise ModelFileError(path, cause, "choose the mmproj file that was published with the text encoder")


def _read_plain(file: SafetensorsFile) -> dict[str, torch.Tensor]:
    weights, metadata = opening.read_plain(file)
    with common.building_from(file.path):
        bare = {key: weights[name] for name, key in bare_names(weights).items()}
        return dict(comfy.utils.convert_old_quants(bare, model_prefix="", metadata=metadata)[0])
