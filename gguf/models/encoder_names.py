"""The prefixes that a text encoder's tensors gain inside a checkpoint, or lose when saved without the model's head."""

import copy
import re
from collections.abc import Collection
from typing import Any, TypeVar

from ..model_file import ModelFile

File = TypeVar("File", bound=ModelFile[Any])
TOKENIZERS = ("spiece_model", "tekken_model", "tokenizer_json")
LTX_PROJECTION = "text_embedding_projection."
# The first group tells a checkpoint's encoders apart. `model.` stands before an OpenCLIP model.
CHECKPOINT_PREFIX = re.compile(
    r"(text_encoders\.\w+|(cond_stage_model(?:\.\d|\.clip_\w)?|conditioner\.embedders\.\d))\.(?:transformer\.|(?(2)model\.))?"
)
# Two names by which a base model is known, and what it has lost.
_BASE_MODELS = (
    ("embed_tokens.weight", "layers.0.mlp.down_proj.weight", "model."),
    ("language_model.embed_tokens.weight", "language_model.layers.0.mlp.down_proj.weight", "model."),
    ("embed_tokens.weight", "block.0.layer.0.SelfAttention.k.weight", "encoder."),
    ("embeddings.token_embedding.weight", "encoder.layers.0.mlp.fc1.weight", "text_model."),
)
_OUTSIDE = ("lm_head.", "text_projection", "logit_scale", "scaled_fp8", *TOKENIZERS)


def bare_names(stored: Collection[str]) -> dict[str, str]:
    """Stored name to key, as the encoder has them in a file of its own."""
    keys = {name: name[match.end() :] if (match := CHECKPOINT_PREFIX.match(name)) else name for name in stored}
    present = set(keys.values())
    lost = next((prefix for *signs, prefix in _BASE_MODELS if present.issuperset(signs)), "")
    outside = _OUTSIDE if "language_model.embed_tokens.weight" in present else (*_OUTSIDE, "visual.")
    return {name: key if key.startswith(outside) else lost + key for name, key in keys.items()}


def encoders_in(file: File) -> list[File]:
    """For each encoder of a checkpoint, the file as if it held no other model. CLIP models come last, by size."""
    held: dict[str, dict[str, Any]] = {}
    for name, info in file.tensors.items():
        if match := CHECKPOINT_PREFIX.match(name):
            held.setdefault(match[1], {})[name] = info
    if not held or any(name.startswith(LTX_PROJECTION) for name in file.tensors):
        return [file]
    views = []
    for tensors in sorted(held.values(), key=_rank):
        views.append(copy.copy(file))
        views[-1].tensors = tensors | {name: file.tensors[name] for name in TOKENIZERS if name in file.tensors}
    return views


def _rank(tensors: dict[str, Any]) -> tuple[bool, int]:
    is_clip = any("text_model." in name or ".resblocks." in name for name in tensors)
    return is_clip, -sum(info.nbytes for info in tensors.values())
