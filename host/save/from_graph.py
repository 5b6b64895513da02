"""A MODEL in the graph as a model to write, with the names and keys by which ComfyUI will build the same one again."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

import comfy.model_detection
import torch
from comfy.supported_models_base import BASE
from torch import Tensor

from ...gguf import ModelFileError
from ...gguf.making.labels import label_for
from ...gguf.making.model import Model, Weight, of_tensor, text
from ...gguf.making.source import diffusion_names
from ...gguf.model_file import computing_from
from .weights import PREFIX, refuse_unsaved_changes, unpatched, weights_of

FROM_ITS_FILE = "make the file from the model's own, with `comfy-sear quantize`"


def model_of(patcher: Any, path: str, device: torch.device) -> Model:
    """No clone of it may be loaded. `path` is for errors."""
    refuse_unsaved_changes(patcher, path)
    tensors = dict(unpatched(patcher, path))
    weights, markers = weights_of(patcher, tensors, device), _markers(patcher.model)
    blanks = {key: torch.empty(tensor.shape, device="meta") for key, tensor in tensors.items()}
    keys = {id(blank): key for key, blank in blanks.items()}
    # The host adds what it keeps outside the network, and may rename the rest.
    saved = patcher.model.state_dict_for_saving({key.removeprefix(PREFIX): blank for key, blank in blanks.items()})
    named: list[Weight] = []
    as_loaded: dict[str, Tensor] = {}
    for stored, name in diffusion_names(saved := saved | markers).items():
        if (key := keys.get(id(saved[stored]))) is not None:
            named.append(dataclasses.replace(weights[key], name=name))
            as_loaded[name] = _for_detection(tensors[key])
        elif saved[stored].is_meta:
            raise ModelFileError(
                path, f"is of a family for which ComfyUI rearranges '{name}' to save it", FROM_ITS_FILE
            )
        else:
            named.append(of_tensor(name, saved[stored].cpu()))
            as_loaded[name] = saved[stored].cpu()
    config = _config(patcher.model, as_loaded, path)

    def check() -> None:
        with computing_from(getattr(patcher.model, "sear_files", ())):
            pass

    return Model(path, label_for(as_loaded), named, {"config": text(config)} if config else {}, check)


def _markers(model: Any) -> dict[str, Tensor]:
    """By these tensors, an SDXL checkpoint says how it is to be sampled."""
    settings, kind = model.model_config.sampling_settings, model.model_type.name
    found = {"ztsnr": torch.zeros(0)} if settings.get("zsnr") else {}
    if type(model).__name__ == "SDXL" and kind == "EDM":
        found |= {"edm_mean": model.latent_format.latents_mean, "edm_std": model.latent_format.latents_std}
    if type(model).__name__ == "SDXL" and kind == "V_PREDICTION_EDM":
        limits = settings.keys() & {"sigma_min", "sigma_max"}
        found |= {f"edm_vpred.{name}": torch.tensor(settings[name]) for name in limits}
    return found


def _for_detection(tensor: Tensor) -> Tensor:
    """The host reads the values of a few vectors, and otherwise only shapes."""
    return tensor.detach().cpu().float() if tensor.dim() < 2 else torch.zeros(()).expand(tensor.shape)


def _config(model: Any, tensors: Mapping[str, Tensor], path: str) -> str | None:
    """The settings that the tensors do not show, and that the model had from its own file's `config`."""

    def detected(config: str | None) -> Any:
        metadata = {"config": config} if config else None
        unet_config = comfy.model_detection.detect_unet_config(dict(tensors), "", metadata=metadata)
        return unet_config and comfy.model_detection.model_config_from_unet_config(unet_config, dict(tensors))

    def differences(found: Any) -> dict[str, Any]:
        settings = found.unet_config if found else {}
        own = model.model_config.unet_config.items()
        return {key: value for key, value in own if _is_json(value) and (key, value) not in settings.items()}

    found, config = detected(None), None
    if stated := differences(found):
        with_config = detected(config := json.dumps({"transformer": stated}))
        found, config = (found, None) if differences(with_config) == stated else (with_config, config)
    # Most families have one way of sampling, and their config then answers EPS whatever that is.
    same = type(found) is type(model.model_config)
    if not same or (
        type(found).model_type is not BASE.model_type and found.model_type(tensors, "") != model.model_type
    ):
        raise ModelFileError(path, "would not be recognised as the same model once it is saved", FROM_ITS_FILE)
    return config


def _is_json(value: Any) -> bool:
    if isinstance(value, list | tuple | dict):
        return all(map(_is_json, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str | int | float | None)
