"""A safetensors file among those of a text encoder. The host reads it, and would only log what it lacks."""

import functools
from collections.abc import Sequence
from typing import Any

import comfy.ops
import torch
from torch import Tensor
from torch.nn import Module

from ....gguf.leftovers import DESCRIPTION
from ....gguf.models.vision import IMAGE_PARTS, SOUND_PARTS
from ... import compat
from ...packed.layers import Operations
from .. import common
from ..shape_check import Absent
from .part import as_built, is_optional
from .towers import AbsentTower

_HEAD = "model.lm_head"
_FULL_FILE = "use a file that holds the whole model"


def finish(path: str, transformer: Any, missing: Sequence[str]) -> None:
    """Encoders are published without the parts that encoding a prompt does not run. Those raise when used."""
    lacking, spared = set(missing), []
    for name in IMAGE_PARTS + SOUND_PARTS:
        own = {key for key, _ in getattr(transformer, name, Module()).named_parameters(name)}
        if own and own <= lacking:
            cause = f"cannot read {'images' if name in IMAGE_PARTS else 'sound'}, because it has no weights for that"
            setattr(transformer, name, AbsentTower(path, cause, _FULL_FILE))
            spared.append(f"{name}.")
    if f"{_HEAD}.weight" in lacking:
        transformer.model.lm_head = Absent(path, "cannot generate text, because it lacks 'lm_head.weight'", _FULL_FILE)
        spared.append(f"{_HEAD}.")
    spared += drop_shared_projections(transformer)
    needed = [key for key in missing if not key.startswith(tuple(spared)) and not is_optional(key, transformer)]
    common.refuse_missing(path, needed)


def drop_shared_projections(transformer: Any) -> list[str]:
    """Gemma 4's last layers read an earlier one's keys and values. Gives the prefixes of what they then never use."""
    model, dropped = getattr(transformer, "model", None), []
    if model is not None and (shared := getattr(getattr(model, "config", None), "num_kv_shared_layers", 0)):
        for at in range(len(model.layers) - shared, len(model.layers)):
            for name in ("k_proj", "v_proj", "k_norm"):
                setattr(model.layers[at].self_attn, name, None)
                dropped.append(f"model.layers.{at}.self_attn.{name}.")
    return dropped


def quantised_layers(model: Module, weights: dict[str, Any], *_: Any) -> None:
    """The layers that a safetensors file holds in one of the host's own formats run on the host's layers."""
    host = comfy.ops.mixed_precision_ops({"mixed_ops": True}, torch.float32, full_precision_mm=True)
    for name in (key.removesuffix(DESCRIPTION).rstrip(".") for key in weights if key.endswith(DESCRIPTION)):
        parent, _dot, own = name.rpartition(".")
        try:
            layer = model.get_submodule(name)
        except AttributeError:  # one that this class does without, such as the head
            continue
        if isinstance(layer, Operations.Linear):
            made = host.Linear(layer.in_features, layer.out_features, "bias" in layer.declared_shapes, "cpu")
        else:
            made = host.Embedding(layer.num_embeddings, layer.embedding_dim, device="meta", dtype=torch.float32)
            if type(layer) is not Operations.Embedding:  # Gemma's, which scales its rows
                made.register_forward_hook(functools.partial(_scaled, compat.embedding_scale(layer)))
        setattr(model.get_submodule(parent), own, as_built(made))


def _scaled(scale: float, _: Module, inputs: Any, rows: Tensor) -> Tensor:
    return rows * scale
