"""Loads text encoders: a GGUF T5 of any size or a GGUF language model, alone or beside safetensors encoders."""

from collections.abc import Sequence
from typing import Any

import comfy.sd
import comfy.text_encoders.t5
import comfy.utils
import folder_paths
import nodes
import torch

from ..dispatch import Settings
from ..gguf import GGUFFile, ModelFileError, language, t5
from . import folders, loading
from .language_encoder import LanguageEncoder, is_language_model
from .ops import Operations

# The names under which the host's encoders look for a config override.
_T5_NAMES = ("t5xxl", "umt5xxl", "t5base", "umt5base", "pile_t5xl")
# Types whose T5 is not the XXL one, and which the host tells by its size.
_OWN_T5_TYPES = ("stable_audio", "ace", "hunyuan_image", "hunyuan_video_15")
# The host knows T5-XXL by this tensor's height.
_XXL_KEY, _XXL_HEIGHT = "encoder.block.23.layer.1.DenseReluDense.wi_1.weight", 10240


def types() -> list[str]:
    loaders = (nodes.CLIPLoader, nodes.DualCLIPLoader)
    return list(dict.fromkeys(name for loader in loaders for name in loader.INPUT_TYPES()["required"]["type"][0]))


def load(
    paths: Sequence[str],
    type_name: str,
    mmproj: str | None,
    on_cpu: bool,
    settings: Settings,
    disable_dynamic: bool = False,
) -> Any:
    settings.check()
    if mmproj is not None:
        raise ModelFileError(mmproj, "is set as mmproj, but Sear's text encoders read no images", "set mmproj to none")
    cpu = torch.device("cpu")
    options: dict[str, Any] = {"load_device": cpu, "offload_device": cpu} if on_cpu else {}
    gguf_paths = [path for path in paths if folders.is_gguf(path)]
    if not gguf_paths:
        return comfy.sd.load_clip(list(paths), *_host_arguments(type_name), options, disable_dynamic=disable_dynamic)

    state_dicts, t5_paths, languages = [], [], []
    for path in paths:
        if path not in gguf_paths:
            state_dicts.append(_read_plain(path))
        elif is_language_model(file := loading.open_model(path, rotated=True)):
            languages.append(LanguageEncoder(file, type_name))
            options |= languages[-1].options()
            state_dicts.append(languages[-1].weights(settings))
        else:
            t5_paths.append(path)
            state_dicts.append(_read_t5(file, type_name, settings, options))
    clip = build(gguf_paths[0], state_dicts, type_name, options, disable_dynamic, languages)
    if t5_paths and not any(isinstance(part, comfy.text_encoders.t5.T5) for part in clip.cond_stage_model.modules()):
        cause = f"is a T5 encoder, which type {type_name} does not use with this set of files"
        raise ModelFileError(t5_paths[0], cause, "choose the type that matches your diffusion model")
    clip.patcher.cached_patcher_init = (_load_patcher, (paths, type_name, mmproj, on_cpu, settings))
    return clip


def build(
    path: str,
    state_dicts: list[dict[str, Any]],
    type_name: str,
    options: dict[str, Any],
    disable_dynamic: bool = False,
    languages: Sequence[LanguageEncoder] = (),
) -> Any:
    """A CLIP on our layers, from state dicts with the host's names."""
    # Encoders compute in float32 whatever this dtype is; it keeps the file's float32 norms from being rounded.
    ours = {"custom_operations": Operations, "dtype": torch.float32, "initial_device": torch.device("cpu")}
    with loading.building_from(path):
        clip = comfy.sd.load_text_encoder_state_dicts(
            state_dicts, *_host_arguments(type_name), options | ours, disable_dynamic=disable_dynamic
        )
    for encoder in languages:
        encoder.finish(clip.cond_stage_model)
    loading.settle(path, clip.patcher)
    return clip


def _host_arguments(type_name: str) -> tuple[list[str], Any]:
    clip_type = getattr(comfy.sd.CLIPType, type_name.upper(), comfy.sd.CLIPType.STABLE_DIFFUSION)
    return folder_paths.get_folder_paths("embeddings"), clip_type


def _load_patcher(*args: Any, **kwargs: Any) -> Any:
    return load(*args, **kwargs).patcher


def _read_plain(path: str) -> dict[str, torch.Tensor]:
    weights, metadata = comfy.utils.load_torch_file(path, safe_load=True, return_metadata=True)
    if "_quantization_metadata" in (metadata or {}) or any(
        key.endswith(("scaled_fp8", "comfy_quant")) for key in weights
    ):
        cause = "is a quantised safetensors file, which cannot be loaded together with a GGUF one"
        raise ModelFileError(path, cause, "use its fp16 or bf16 version")
    return dict(weights)


def _read_t5(file: GGUFFile, type_name: str, settings: Settings, options: dict[str, Any]) -> dict[str, torch.Tensor]:
    """The file's state dict. Its sizes go into `options`."""
    path, names = file.path, t5.encoder_names(list(file.tensors))
    if not names:
        known, stated = ", ".join(language.ARCHITECTURES), file.metadata.get("general.architecture", "not stated")
        cause = f"is not a T5 encoder, or one of {known} with llama.cpp's tensor names (its architecture is {stated})"
        remedy = "use a safetensors file for other text encoders, and Sear Load Diffusion Model for diffusion models"
        raise ModelFileError(path, cause, remedy)
    loading.refuse_rotated(file)
    config = t5.encoder_config(path, {key: file.tensors[name].shape for name, key in names.items()}, file.metadata)
    if config["model_type"] == "umt5" or type_name in ("wan", "ace"):
        cause = "needs UMT5's tokenizer, which Sear cannot rebuild from a GGUF file"
        raise ModelFileError(path, cause, "use the safetensors version of UMT5")
    options.update({f"{name}_model_config": config for name in _T5_NAMES})
    weights = loading.read_weights(file, names, settings)
    if type_name not in _OWN_T5_TYPES and comfy.sd.detect_te_model(weights) != comfy.sd.TEModel.T5_XXL_OLD:
        _pose_as_xxl(weights)
    return weights


def _pose_as_xxl(weights: dict[str, torch.Tensor]) -> None:
    """Have the host pick the encoder class and tokenizer for the chosen type, which it does only for T5-XXL."""
    marker: Any = torch.empty((_XXL_HEIGHT, 0))
    marker.sear_stands_for = weights.get(_XXL_KEY)  # what our Linear loads, if the model has that layer
    weights[_XXL_KEY] = marker
