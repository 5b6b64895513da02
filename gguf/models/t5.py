"""T5 encoders: llama.cpp's tensor names, and the model's sizes as its tensors give them."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from ..errors import OTHER_CONVERSION, ModelFileError

_GLOBAL_NAMES = {"token_embd": "shared", "enc.output_norm": "encoder.final_layer_norm"}
_BLOCK_NAMES = {
    "attn_q": "0.SelfAttention.q",
    "attn_k": "0.SelfAttention.k",
    "attn_v": "0.SelfAttention.v",
    "attn_o": "0.SelfAttention.o",
    "attn_rel_b": "0.SelfAttention.relative_attention_bias",
    "attn_norm": "0.layer_norm",
    "ffn_gate": "1.DenseReluDense.wi_0",
    "ffn_up": "1.DenseReluDense.wi_1",
    "ffn_down": "1.DenseReluDense.wo",
    "ffn_norm": "1.layer_norm",
}


def _block_key(block: int | str, role: str) -> str:
    return f"encoder.block.{block}.layer.{_BLOCK_NAMES[role]}.weight"


def encoder_names(stored: Sequence[str]) -> dict[str, str]:
    """Map stored names to transformers' (and ComfyUI's). Leaves out a decoder; empty if this is no T5."""
    if _block_key(0, "attn_k") in stored:
        table = "shared.weight" if "shared.weight" in stored else "encoder.embed_tokens.weight"
        names = {name: name for name in stored if name.startswith(("encoder.block.", "encoder.final_"))}
        return names | ({table: "shared.weight"} if table in stored else {})
    if "enc.blk.0.attn_k.weight" not in stored:
        return {}
    gated = "enc.blk.0.ffn_gate.weight" in stored
    names = {}
    for name in stored:
        stem = name.removesuffix(".weight")
        if stem in _GLOBAL_NAMES:
            names[name] = f"{_GLOBAL_NAMES[stem]}.weight"
        elif (match := re.fullmatch(r"enc\.blk\.(\d+)\.(\w+)\.(.+)", name)) and match[2] in _BLOCK_NAMES:
            key = _block_key(match[1], match[2]).removesuffix("weight") + match[3]
            names[name] = key if gated else key.replace(".wi_1.", ".wi.")
    return names


def encoder_config(path: str, shapes: Mapping[str, Sequence[int]], metadata: Mapping[str, Any]) -> dict[str, Any]:
    """A transformers-style config for tensors named by `encoder_names`. Raises if one is missing."""

    def shape(key: str, rank: int) -> Sequence[int]:
        if key not in shapes:
            raise ModelFileError(path, f"lacks the T5 tensor '{key}'", OTHER_CONVERSION)
        if len(shapes[key]) != rank or 0 in shapes[key]:
            raise ModelFileError(path, f"gives the T5 tensor '{key}' shape {list(shapes[key])}", OTHER_CONVERSION)
        return shapes[key]

    layers = 1 + max(int(match[1]) for key in shapes if (match := re.match(r"encoder\.block\.(\d+)\.", key)))
    stated = metadata.get(f"{metadata.get('general.architecture')}.block_count")
    layers = max(layers, stated) if isinstance(stated, int) else layers
    gated = _block_key(0, "ffn_gate") in shapes
    bias_per_layer = sum(key.endswith(".relative_attention_bias.weight") for key in shapes) > 1
    for block in range(layers):
        for role in _BLOCK_NAMES:
            if (role == "ffn_gate" and not gated) or (role == "attn_rel_b" and block and not bias_per_layer):
                continue
            key = _block_key(block, role)
            shape(key if gated else key.replace(".wi_1.", ".wi."), 1 if role.endswith("norm") else 2)
    shape("encoder.final_layer_norm.weight", 1)

    vocab_size, d_model = shape("shared.weight", 2)
    heads = shapes[_block_key(0, "attn_rel_b")][1]
    return {
        "model_type": "umt5" if bias_per_layer else "t5",
        "vocab_size": vocab_size,
        "d_model": d_model,
        "d_ff": shapes[_block_key(0, "ffn_down")][1],
        "d_kv": shapes[_block_key(0, "attn_k")][0] // heads,
        "num_heads": heads,
        "num_layers": layers,
        "is_gated_act": gated,
        "dense_act_fn": "gelu_pytorch_tanh" if gated else "relu",
    }
