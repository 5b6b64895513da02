"""A language model's sizes, read from its tensors' shapes and named as in the host's configs."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ....gguf import ModelFileError
from ....gguf.errors import OTHER_CONVERSION
from ....gguf.models.language import MAX_LAYERS
from .. import common
from ..stored_shapes import Shape


@dataclass(frozen=True)
class Shapes:
    """By key. Asking for one that the file lacks is an error that names it as the file would."""

    path: str
    known: Mapping[str, Shape]
    stored_name: Callable[[str], str]

    def __contains__(self, key: str) -> bool:
        return key in self.known

    def size(self, key: str, axis: int = 0) -> int:
        common.refuse_missing(self.path, [] if key in self else [self.stored_name(key)])
        if len(shape := self.known[key]) <= max(axis, -1 - axis) or 0 in shape:
            cause = f"gives the tensor '{self.stored_name(key)}' shape {list(shape)}"
            raise ModelFileError(self.path, cause, OTHER_CONVERSION)
        return shape[axis]

    def count(self, prefix: str, stated: int = 0) -> int:
        """Of the blocks under `prefix`, with any that are left out."""
        numbered = re.compile(re.escape(prefix) + r"([0-9]{1,9})\.")
        count = max(stated, 1, *(1 + int(match[1]) for key in self.known if (match := numbered.match(key))))
        if count > MAX_LAYERS:
            raise ModelFileError(self.path, f"has {count} layers, and Sear takes {MAX_LAYERS}", OTHER_CONVERSION)
        return count


def text_sizes(shapes: Shapes, family: str, layers: int, stated: Mapping[str, Any], host: Any) -> dict[str, Any]:
    """What to change in `host`, the config that the host's class has by itself."""
    sizes: dict[str, Any] = {key: value for key, value in stated.items() if key != "sliding_window"} | {
        "vocab_size": shapes.size("model.embed_tokens.weight"),
        "intermediate_size": shapes.size("model.layers.0.mlp.gate_proj.weight"),
        "num_hidden_layers": layers,
    }
    attending = [0]
    if family == "qwen35":
        sizes |= _delta_nets(shapes, layers, stated, host)
        attending = [at for at, kind in enumerate(sizes["layer_types"]) if kind == "full_attention"]
    if attending:
        first = f"model.layers.{attending[0]}.self_attn"
        norm = f"{first}.q_norm.weight"
        head = shapes.size(norm) if norm in shapes else stated.get("head_dim", host.head_dim)
        sizes |= {
            "head_dim": head,
            "num_attention_heads": shapes.size(f"{first}.o_proj.weight", 1) // head,
            "num_key_value_heads": shapes.size(f"{first}.k_proj.weight") // head,
        }
    if family in ("gemma3", "gemma4"):
        window = stated.get("sliding_window", max(host.sliding_attention))
        sizes["sliding_attention"] = [window if local else False for local in host.sliding_attention]
        if family == "gemma4":
            sizes |= _gemma4(shapes, sizes, window)
    return sizes


def _delta_nets(shapes: Shapes, layers: int, stated: Mapping[str, Any], host: Any) -> dict[str, Any]:
    found = [f"model.layers.{at}.linear_attn.in_proj_z.weight" in shapes for at in range(layers)]
    kinds = stated.get("layer_types") or ["linear_attention" if net else "full_attention" for net in found]
    if "linear_attention" not in kinds:
        return {"layer_types": kinds}
    first = f"model.layers.{kinds.index('linear_attention')}.linear_attn"
    heads, size = shapes.size(f"{first}.A_log"), shapes.size(f"{first}.norm.weight")
    key_rows = (shapes.size(f"{first}.in_proj_qkv.weight") - heads * size) // 2
    return {
        "layer_types": kinds,
        "linear_num_key_heads": key_rows // stated.get("linear_key_head_dim", host.linear_key_head_dim),
        "linear_num_value_heads": heads,
        "linear_value_head_dim": size,
        "conv_kernel_size": shapes.size(f"{first}.conv1d.weight", -1),
    }


def _gemma4(shapes: Shapes, sizes: Mapping[str, Any], window: int) -> dict[str, Any]:
    """Its global layers have larger heads than the others, and in some models use their keys as values."""
    layers = sizes["num_hidden_layers"]
    heads = [shapes.size(f"model.layers.{at}.self_attn.q_norm.weight") for at in range(layers)]
    last_ffn = shapes.size(f"model.layers.{layers - 1}.mlp.gate_proj.weight")
    per_layer = any(key.startswith("model.layers.0.per_layer") for key in shapes.known)
    found: dict[str, Any] = {
        "sliding_attention": [window if head == heads[0] else False for head in heads],
        "use_double_wide_mlp": last_ffn != sizes["intermediate_size"],
        "hidden_size_per_layer_input": shapes.size("model.per_layer_projection_norm.weight") if per_layer else 0,
    }
    if (head := max(heads)) != heads[0]:
        first = f"model.layers.{heads.index(head)}.self_attn"
        found |= {
            "global_head_dim": head,
            "attention_k_eq_v": not per_layer and f"{first}.v_proj.weight" not in shapes,
            "num_global_key_value_heads": shapes.size(f"{first}.k_proj.weight") // head,
        }
    return found
