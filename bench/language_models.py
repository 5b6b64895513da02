"""Language models with random weights, in files like the published ones."""

from pathlib import Path
from typing import Any, NamedTuple

import gguf
import torch
from tokenizers.pre_tokenizers import ByteLevel

from ..gguf.models.language import EMBEDDING, DecoderConfig, DeltaNet, tensor_shapes
from . import weights

ROPE_BASE = 1e6


class Recipe(NamedTuple):
    config: DecoderConfig
    type_name: str
    rotation: int = 0  # its block size


def _config(
    layers: int, width: int, ffn: int, vocabulary: int, heads: tuple[int, int, int], net: DeltaNet | None = None
) -> DecoderConfig:
    pairs = heads[2] // (8 if net else 2)
    return DecoderConfig(
        "qwen35" if net else "qwen3", layers, width, ffn, vocabulary, 32768, *heads, 1e-6, False,
        tuple(ROPE_BASE ** (-i / pairs) for i in range(pairs)), 1.0,
        tuple(net is not None and i % 4 != 3 for i in range(layers)), net, False,
    )  # fmt: skip


def bonsai_27b(miniature: bool) -> Recipe:
    if miniature:
        return Recipe(_config(4, 128, 128, 320, (2, 1, 64), DeltaNet(1, 2, 64, 64, 4)), "PTQ1_0", 128)
    return Recipe(_config(64, 5120, 17408, 248320, (24, 4, 256), DeltaNet(16, 48, 128, 128, 4)), "PTQ1_0", 1024)


def qwen3_8b(miniature: bool) -> Recipe:
    if miniature:
        return Recipe(_config(1, 256, 256, 320, (4, 2, 64)), "Q4_K")
    return Recipe(_config(36, 4096, 12288, 151936, (32, 8, 128)), "Q4_K")


def _model_keys(config: DecoderConfig) -> dict[str, Any]:
    keys = {
        "block_count": config.layers,
        "context_length": config.context,
        "embedding_length": config.width,
        "feed_forward_length": config.ffn_width,
        "attention.head_count": config.heads,
        "attention.head_count_kv": config.kv_heads,
        "attention.key_length": config.head_size,
        "attention.value_length": config.head_size,
        "attention.layer_norm_rms_epsilon": config.eps,
        "rope.freq_base": ROPE_BASE,
        "rope.dimension_count": 2 * len(config.frequencies),
    }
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
    keys = _model_keys(config) | _tokenizer_keys(config.vocabulary)
    if recipe.rotation:
        matrices = {name: shape for name, shape in shapes.items() if len(shape) == 2 and "conv" not in name}
        keys |= _rotation_keys(recipe.rotation, {name: matrices[name] for name in matrices if name not in plain})
    return weights.write_gguf(path, shapes, recipe.type_name, config.architecture, device, keys, plain)
