"""From llama.cpp's language-model tensors back to transformers': their names, and what the converter changed."""

import torch
from torch import Tensor

from .language import DecoderConfig
from .prism import Rotation

# A name's ".weight" or ".bias" carries over, unless the table has the whole name.
_GLOBAL_NAMES = {"token_embd": "{model}.embed_tokens", "output_norm": "{model}.norm", "output": "lm_head"}
_BLOCK_NAMES = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}
# Their last rows belong to a delta net's value heads: as many as the head's size to each, or one.
_WHOLE_HEADS = ("attn_qkv", "attn_gate", "ssm_conv1d")
_ROW_PER_HEAD = ("ssm_alpha", "ssm_beta", "ssm_a", "ssm_dt")


def _kind(name: str) -> str:
    return name.split(".")[2 if name.startswith("blk.") else 0]


def original_name(config: DecoderConfig, name: str) -> str:
    model = "model.language_model" if config.architecture == "qwen35" else "model"
    kind = _kind(name)
    if kind in _GLOBAL_NAMES:
        return name.replace(kind, _GLOBAL_NAMES[kind].format(model=model))
    _, layer, rest = name.split(".", 2)
    return f"{model}.layers.{layer}.{_BLOCK_NAMES.get(rest) or rest.replace(kind, _BLOCK_NAMES[kind])}"


def original_rows(config: DecoderConfig, name: str, count: int) -> Tensor | None:
    """The indices that put the tensor's `count` rows back in order, or None if the converter did not move them."""
    kind, delta, rows = _kind(name), config.delta, torch.arange(count, device="cpu")
    if config.interleaved_rope and kind in ("attn_q", "attn_k"):
        return rows.view(-1, config.head_size // 2, 2).transpose(1, 2).flatten()
    if delta is None or delta.value_heads == delta.key_heads or kind not in _WHOLE_HEADS + _ROW_PER_HEAD:
        return None
    size = delta.value_size if kind in _WHOLE_HEADS else 1
    first = count - delta.value_heads * size
    return torch.cat([rows[:first], rows[first:].view(-1, delta.key_heads, size).transpose(0, 1).flatten()])


def tiled_columns(config: DecoderConfig, rotation: Rotation | None, name: str) -> tuple[int, int, int] | None:
    """(key heads, value heads to each, head size) if the matrix reads value heads in llama.cpp's tiled order."""
    delta = config.delta
    if delta is None or delta.value_heads == delta.key_heads or _kind(name) != "ssm_out":
        return None
    if rotation is not None and name in rotation.forward and any(rotation.grouped):
        return None
    return delta.key_heads, delta.value_heads // delta.key_heads, delta.value_size


def original_values(config: DecoderConfig, name: str, values: Tensor) -> Tensor:
    """For the float32 values of any tensor but a linear layer's or embedding's matrix."""
    kind = _kind(name)
    if kind == "ssm_a":
        return (-values).log()
    if kind == "ssm_conv1d":
        return values[:, None]
    if config.architecture == "qwen35" and kind.endswith("norm") and kind != "ssm_norm":
        return values - 1
    return values
