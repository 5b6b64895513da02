"""From llama.cpp's language-model tensors back to the original model's: their names, and what the converter changed."""

import re
from collections.abc import Mapping

from torch import Tensor

from .layers import DecoderConfig
from .prism import Rotation
from .shuffle import Shuffle

# In a table, "{}" is a block's number. A name's last part carries over, unless the table has the whole name.
Table = Mapping[str, str]
_NUMBERED = re.compile(r"((?:\w+\.)*?(?:blk|deepstack|layers|blocks|deepstack_merger_list)\.)([0-9]{1,9})(\..*)")


def blocks(stored: str, original: str, names: Table) -> dict[str, str]:
    return {f"{stored}.{{}}.{name}": f"{original}.{{}}.{key}" for name, key in names.items()}


def _layers(names: Table) -> dict[str, str]:
    return blocks("blk", "model.layers", names)


_COMMON = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "model.lm_head"} | _layers(
    {
        "attn_norm": "input_layernorm",
        "attn_q": "self_attn.q_proj",
        "attn_k": "self_attn.k_proj",
        "attn_v": "self_attn.v_proj",
        "attn_output": "self_attn.o_proj",
        "attn_q_norm": "self_attn.q_norm",
        "attn_k_norm": "self_attn.k_norm",
        "ffn_gate": "mlp.gate_proj",
        "ffn_up": "mlp.up_proj",
        "ffn_down": "mlp.down_proj",
    }
)
_LLAMA = _COMMON | _layers({"ffn_norm": "post_attention_layernorm"})
_QWEN35 = _COMMON | _layers(
    {
        "post_attention_norm": "post_attention_layernorm",
        "attn_qkv": "linear_attn.in_proj_qkv",
        "attn_gate": "linear_attn.in_proj_z",
        "ssm_alpha": "linear_attn.in_proj_a",
        "ssm_beta": "linear_attn.in_proj_b",
        "ssm_conv1d": "linear_attn.conv1d",
        "ssm_a": "linear_attn.A_log",
        "ssm_dt.bias": "linear_attn.dt_bias",
        "ssm_norm": "linear_attn.norm",
        "ssm_out": "linear_attn.out_proj",
    }
)
_GEMMA = _COMMON | _layers(
    {
        "post_attention_norm": "post_attention_layernorm",
        "ffn_norm": "pre_feedforward_layernorm",
        "post_ffw_norm": "post_feedforward_layernorm",
    }
)
_GEMMA4 = {
    **_GEMMA,
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
    **_layers(
        {
            "inp_gate": "per_layer_input_gate",
            "proj": "per_layer_projection",
            "post_norm": "post_per_layer_input_norm",
            "layer_output_scale.weight": "layer_scalar",
        }
    ),
}
TABLES: dict[str, Table] = {
    **dict.fromkeys(["llama", "qwen2", "qwen3", "qwen3vl"], _LLAMA),
    **dict.fromkeys(["gemma2", "gemma3"], _GEMMA),
    "qwen35": _QWEN35,
    "gemma4": _GEMMA4,
}
# Their norms multiply by 1 + w, and the file holds that sum.
_NORMS_FROM_ONE = ("qwen35", "gemma2", "gemma3")
# Their last rows belong to a delta net's value heads: as many as the head's size to each, or one.
_WHOLE_HEADS = ("attn_qkv", "attn_gate", "ssm_conv1d")
_ROW_PER_HEAD = ("ssm_alpha", "ssm_beta", "ssm_a", "ssm_dt")


def rename(table: Table, name: str) -> str | None:
    match = _NUMBERED.fullmatch(name)
    pattern, number = (f"{match[1]}{{}}{match[3]}", match[2]) if match else (name, "")
    if pattern in table:
        return table[pattern].format(number)
    stem, _, last = pattern.rpartition(".")
    return f"{table[stem].format(number)}.{last}" if stem in table else None


def stored_name(table: Table, key: str) -> str:
    """What a file would call a tensor that it lacks."""
    return rename({original: stored for stored, original in table.items()}, key) or key


def _kind(name: str) -> str:
    return name.split(".")[2 if name.startswith("blk.") else 0]


def moved_rows(config: DecoderConfig, name: str) -> Shuffle | None:
    kind, delta = _kind(name), config.delta
    if config.attention.rope.interleaved and kind in ("attn_q", "attn_k"):
        return Shuffle(0, config.attention.head_size // 2, 2, 1)
    if delta is None or delta.value_heads == delta.key_heads or kind not in _WHOLE_HEADS + _ROW_PER_HEAD:
        return None
    first = 2 * delta.key_heads * delta.key_size if kind in ("attn_qkv", "ssm_conv1d") else 0
    size = delta.value_size if kind in _WHOLE_HEADS else 1
    return Shuffle(first, delta.value_heads // delta.key_heads, delta.key_heads, size)


def tiled_columns(config: DecoderConfig, rotation: Rotation | None, name: str) -> tuple[int, int, int] | None:
    """(key heads, value heads to each, head size) if the matrix reads value heads in llama.cpp's tiled order."""
    delta = config.delta
    if delta is None or delta.value_heads == delta.key_heads or _kind(name) != "ssm_out":
        return None
    if rotation is not None and name in rotation.forward and any(rotation.grouped):
        return None
    return delta.key_heads, delta.value_heads // delta.key_heads, delta.value_size


def original_values(family: str, name: str, values: Tensor) -> Tensor:
    """For the float32 values of any tensor but a linear layer's or embedding's matrix."""
    kind = _kind(name)
    if kind == "ssm_a":
        return (-values).log()
    if kind == "ssm_conv1d":
        return values[:, None]
    if family in _NORMS_FROM_ONE and kind.endswith("norm") and kind != "ssm_norm":
        return values - 1
    return values
