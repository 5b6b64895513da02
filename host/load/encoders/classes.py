"""The host's classes for language models, and the tensors by which it chooses among them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ... import compat


@dataclass(frozen=True)
class HostClass:
    markers: Mapping[str, int]  # keys and their heights
    tokenizer: str  # a key of rebuilt.FORMATS, or of BUNDLED_TOKENS
    depth: int | None = None  # if it reads the bare output of that many layers


# How many ids the tokenizers that come with the host give out.
BUNDLED_TOKENS = {"hunyuan_video": 128259, "llama": 128256, "qwen2": 151665, "qwen3": 151669, "qwen35": 248070}
# Their diffusion models need Qwen3-VL, whose text part has the same tensors as Qwen3.
_QWEN3VL_TYPES = ("boogu", "fibo2", "flux3", "joyimage", "krea2", "mage", "minimax")


def _layer(index: int, name: str) -> str:
    return f"model.layers.{index}.{name}"


_NORM, _Q_NORM = _layer(0, "post_attention_layernorm.weight"), "self_attn.q_norm.weight"
_GEMMA2 = {_layer(0, "post_feedforward_layernorm.weight"): 1}
_GEMMA3 = _GEMMA2 | {_layer(0, _Q_NORM): 1}
_DEEPSTACK = "visual.deepstack_merger_list.0.norm.weight"
# With these it also takes the dtype of the file, without which LTX's encoder would stay on the CPU.
COMMON_MARKERS = {_layer(0, "self_attn.k_proj.weight"): 1, _layer(0, "input_layernorm.weight"): 1}
WHOLE_MISTRAL = 40, _layer(39, "post_attention_layernorm.weight")

# By family and width, which is also what a diffusion model depends on.
CLASSES = {
    ("llama", 4096): HostClass({_NORM: 4096}, "llama"),
    **{("llama", width): HostClass({_NORM: width}, "mistral") for width in (3072, 5120)},
    ("qwen2", 2048): HostClass({_layer(0, "self_attn.k_proj.bias"): 256}, "qwen2"),
    ("qwen2", 3584): HostClass({_layer(0, "self_attn.k_proj.bias"): 512}, "qwen2"),
    **{
        ("qwen3", width): HostClass({_NORM: width, _layer(0, _Q_NORM): 1}, "qwen3")
        for width in (1024, 2048, 2560, 4096)
    },
    **{
        ("qwen3vl", width): HostClass(
            {f"model.{_DEEPSTACK}": 1, "model.visual.merger.linear_fc2.weight": width}, "qwen3"
        )
        for width in (2560, 4096)
    },
    ("qwen3vl", 5120): HostClass({_DEEPSTACK: 1, _layer(49, "self_attn.q_proj.weight"): 1}, "qwen3", depth=50),
    **{
        ("qwen35", width): HostClass(
            {
                f"model.language_model.layers.0.{name}": width
                for name in ("linear_attn.A_log", "input_layernorm.weight")
            },
            "qwen35",
        )
        for width in (1024, 2048, 2560, 4096, 5120)
    },
    ("gemma2", 2304): HostClass(_GEMMA2, "gemma2"),
    ("gemma3", 2560): HostClass(_GEMMA3, "gemma3"),
    ("gemma3", 3840): HostClass(_GEMMA3 | {_layer(47, _Q_NORM): 1, _layer(5, "self_attn.v_proj.weight"): 1}, "gemma3"),
    **{
        ("gemma4", width): HostClass(_GEMMA3 | {_layer(last, _Q_NORM): 1}, "gemma4")
        for width, last in ((1536, 34), (2560, 41), (3840, 47), (5376, 59))
    },
}


def needs_qwen3vl(type_name: str, width: int) -> bool:
    """The host ignores the type for other sizes of Qwen3, so many workflows have qwen_image beside those."""
    return type_name in _QWEN3VL_TYPES or ((type_name, width) == ("qwen_image", 4096) and compat.has_qwen_image_2_1())


def computes(config: Any, family: str, width: int) -> bool:
    """Whether a model with this config of the host's is of that family."""
    kind = getattr(config, "transformer_type", "").partition("_")[0]
    if kind == "llama":
        kind = "qwen2" if config.qkv_bias else "qwen3" if config.q_norm else "llama"
    return kind == family.removesuffix("vl") and config.hidden_size == width
