"""Language models with random weights, in files like the published ones."""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import torch
from tokenizers.pre_tokenizers import ByteLevel

from ..gguf.models.layers import EMBEDDING, Attention, DecoderConfig, DeltaNet, Experts, Gated, LayerSpec, tensor_shapes
from ..gguf.models.rope import plain_rope
from . import weights

ROPE_BASE = 1e6


class Recipe(NamedTuple):
    config: DecoderConfig
    type_name: str
    rotation: int = 0  # its block size


def _attention(heads: int, kv_heads: int, size: int, gated: bool = False) -> Attention:
    return Attention(heads, kv_heads, size, plain_rope(ROPE_BASE, size // (8 if gated else 2)), True, gated=gated)


def _config(architecture: str, width: int, vocabulary: int, layers: list[LayerSpec]) -> DecoderConfig:
    return DecoderConfig(architecture, width, vocabulary, 32768, 1e-6, tuple(layers), architecture == "gemma3")


def bonsai_27b(miniature: bool) -> Recipe:
    net = DeltaNet(1, 2, 64, 64, 4) if miniature else DeltaNet(16, 48, 128, 128, 4)
    attention, mlp = (
        (_attention(2, 1, 64, True), Gated(128)) if miniature else (_attention(24, 4, 256, True), Gated(17408))
    )
    four = [LayerSpec(mixer, mlp, "post_attention_norm") for mixer in (net, net, net, attention)]
    if miniature:
        return Recipe(_config("qwen35", 128, 320, four), "PTQ1_0", 128)
    return Recipe(_config("qwen35", 5120, 248320, four * 16), "PTQ1_0", 1024)


def qwen3_8b(miniature: bool) -> Recipe:
    if miniature:
        return Recipe(_config("qwen3", 256, 320, [LayerSpec(_attention(4, 2, 64), Gated(256))]), "Q4_K")
    return Recipe(_config("qwen3", 4096, 151936, [LayerSpec(_attention(32, 8, 128), Gated(12288))] * 36), "Q4_K")


def qwen3_vl_8b(miniature: bool) -> Recipe:
    """ComfyUI knows this and Gemma by their widths, which their miniatures therefore keep."""
    layers = [LayerSpec(_attention(2, 1, 128), Gated(256))] if miniature else list(qwen3_8b(False).config.layers)
    return Recipe(_config("qwen3vl", 4096, 320 if miniature else 151936, layers), "Q4_K")


def qwen3_30b_a3b(miniature: bool) -> Recipe:
    if miniature:
        return Recipe(_config("qwen3moe", 256, 320, [LayerSpec(_attention(4, 2, 64), Experts(4, 2, 256))]), "Q4_K")
    layer = LayerSpec(_attention(32, 4, 128), Experts(128, 8, 768))
    return Recipe(_config("qwen3moe", 2048, 151936, [layer] * 48), "Q4_K")


def gemma3_12b(miniature: bool) -> Recipe:
    full, mlp = (_attention(1, 1, 256), Gated(256, True)) if miniature else (_attention(16, 8, 256), Gated(15360, True))
    six = [
        LayerSpec(mixer, mlp, post_norms=True)
        for mixer in [replace(full, window=8 if miniature else 1024)] * 5 + [full]
    ]
    return Recipe(_config("gemma3", 3840, 320, six) if miniature else _config("gemma3", 3840, 262144, six * 8), "Q4_K")


def _model_keys(config: DecoderConfig) -> dict[str, Any]:
    attention, mlp = config.attention, config.layers[0].mlp
    keys: dict[str, Any] = {
        "block_count": len(config.layers),
        "context_length": config.context,
        "embedding_length": config.width,
        "feed_forward_length": mlp.width,
        "attention.head_count": attention.heads,
        "attention.head_count_kv": attention.kv_heads,
        "attention.key_length": attention.head_size,
        "attention.value_length": attention.head_size,
        "attention.layer_norm_rms_epsilon": config.eps,
        "rope.freq_base": ROPE_BASE,
        "rope.dimension_count": 2 * len(attention.rope.frequencies),
    }
    if config.architecture == "qwen3vl":
        keys["rope.dimension_sections"] = [share * attention.head_size // 32 for share in (6, 5, 5, 0)]
    if attention.window:
        keys |= {
            "attention.sliding_window": attention.window,
            "rope.scaling.type": "linear",
            "rope.scaling.factor": 8.0,
        }
    if isinstance(mlp, Experts):
        keys |= {"expert_count": mlp.count, "expert_used_count": mlp.chosen, "expert_feed_forward_length": mlp.width}
    if net := config.delta:
        keys |= {
            "full_attention_interval": 4,
            "ssm.conv_kernel": net.conv_taps,
            "ssm.state_size": net.key_size,
            "ssm.group_count": net.key_heads,
            "ssm.time_step_rank": net.value_heads,
            "ssm.inner_size": net.value_heads * net.value_size,
        }
    return {f"{config.architecture}.{key}": value for key, value in keys.items()}


def _tokenizer_keys(size: int) -> dict[str, Any]:
    """Bytes, one merge and then numbers. There is no stop token, so every text runs to its full length."""
    tokens = [*sorted(ByteLevel.alphabet()), "ab"]
    keys = {
        "model": "gpt2",
        "pre": "qwen2",
        "tokens": tokens + [f"[{index}]" for index in range(len(tokens), size)],
        "token_type": [int(gguf.TokenType.NORMAL)] * size,
        "merges": ["a b"],
    }
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def _sentencepiece_keys(size: int) -> dict[str, Any]:
    """Gemma's kind, from which ComfyUI builds its tokenizer."""
    kinds = gguf.TokenType
    tokens = {"<pad>": kinds.CONTROL, "<s>": kinds.CONTROL, "<bos>": kinds.CONTROL, "<unk>": kinds.UNKNOWN}
    tokens |= {f"<0x{byte:02X}>": kinds.BYTE for byte in range(256)}
    tokens |= {f"[{index}]": kinds.NORMAL for index in range(len(tokens), size)}
    keys = {
        "model": "llama",
        "tokens": list(tokens),
        "token_type": list(map(int, tokens.values())),
        "scores": [-float(index) for index in range(size)],
    }
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def _rotation_keys(block: int, shapes: weights.Shapes) -> dict[str, Any]:
    widths = sorted({shape[1] for shape in shapes.values()})
    keys = {
        "version": 1,
        "block_size": block,
        "transform": "normalized-sylvester-walsh-hadamard",
        "axis": "input-last-dimension",
        "sign_mode": "explicit",
        "sign_widths": widths,
        "sign_values": weights.random_dense("signs", (sum(widths),)).sign().int().tolist(),
        "weight_names": [name for name in shapes if name != EMBEDDING],
        "inverse_weight_names": [EMBEDDING],
        "gdn_v_grouped": True,
    }
    return {f"prism.hadamard.{key}": value for key, value in keys.items()}


def write(path: Path, recipe: Recipe, device: torch.device) -> Path:
    config, shapes = recipe.config, tensor_shapes(recipe.config)
    plain = {name: "BF16" for name in shapes if name.endswith(("ssm_alpha.weight", "ssm_beta.weight"))}
    plain |= {name: "F32" for name in shapes if name.endswith("ffn_gate_inp.weight")}
    experts = {name: recipe.type_name for name in shapes if name.endswith("_exps.weight")}
    vocabulary = _sentencepiece_keys if config.architecture == "gemma3" else _tokenizer_keys
    keys = _model_keys(config) | vocabulary(config.vocabulary)
    if recipe.rotation:
        matrices = {name: shape for name, shape in shapes.items() if len(shape) == 2 and "conv" not in name}
        keys |= _rotation_keys(recipe.rotation, {name: matrices[name] for name in matrices if name not in plain})
    return weights.write_gguf(path, shapes, recipe.type_name, config.architecture, device, keys, plain | experts)
