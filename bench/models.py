"""ComfyUI's own model classes with random weights, at full and miniature size."""

from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import comfy.ldm.flux.model
import comfy.ldm.krea2.model
import comfy.ldm.lightricks.av_model
import comfy.ldm.lumina.model
import comfy.ldm.minimax.model
import comfy.ldm.modules.diffusionmodules.openaimodel
import comfy.ldm.qwen_image.model
import comfy.ldm.wan.model
import comfy.memory_management
import comfy.ops
import comfy.text_encoders.llama
import comfy.text_encoders.t5
import torch

from .weights import Shapes

MINIATURE_TEXT_WIDTH = 512


def eager_layers() -> AbstractContextManager[object]:
    """Under dynamic VRAM, ComfyUI's linear layers get no weights until they are loaded."""
    return mock.patch.object(comfy.memory_management, "aimdo_enabled", False)


def declared_shapes(model_class: Any, *args: Any, **sizes: Any) -> Shapes:
    with torch.device("meta"), eager_layers():
        model = model_class(
            *args, **sizes, dtype=torch.float32, device="meta", operations=comfy.ops.disable_weight_init
        )
    return {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}


def flux(miniature: bool) -> Shapes:
    """Flux.1 dev."""
    width, text, double, single = (256, MINIATURE_TEXT_WIDTH, 1, 1) if miniature else (3072, 4096, 19, 38)
    return declared_shapes(
        comfy.ldm.flux.model.Flux,
        in_channels=16, out_channels=16, vec_in_dim=768, context_in_dim=text, hidden_size=width, mlp_ratio=4.0,
        num_heads=width // 128, depth=double, depth_single_blocks=single, axes_dim=[16, 56, 56], theta=10000,
        patch_size=2, qkv_bias=True, guidance_embed=True, txt_ids_dims=[],
    )  # fmt: skip


def wan(miniature: bool, layers: int = 40) -> Shapes:
    """Wan 2.1 14B, text to video."""
    width, hidden, layers = (256, 512, 2) if miniature else (5120, 13824, layers)
    return declared_shapes(
        comfy.ldm.wan.model.WanModel, dim=width, ffn_dim=hidden, num_heads=width // 128, num_layers=layers
    )


def qwen_image(layers: int) -> Shapes:
    """ComfyUI fixes its width."""
    return declared_shapes(comfy.ldm.qwen_image.model.QwenImageTransformer2DModel, num_layers=layers)


def z_image(miniature: bool) -> Shapes:
    """ComfyUI fixes its width, and its four refiner layers."""
    return declared_shapes(
        comfy.ldm.lumina.model.NextDiT,
        in_channels=16, dim=3840, cap_feat_dim=2560, n_layers=1 if miniature else 30, n_heads=30, n_kv_heads=30,
        qk_norm=True, axes_dims=[32, 48, 48], axes_lens=[1536, 512, 512], ffn_dim_multiplier=8 / 3,
        z_image_modulation=True, pad_tokens_multiple=32,
    )  # fmt: skip


def krea_2(miniature: bool) -> Shapes:
    sizes = {"features": 256, "heads": 2, "kvheads": 1, "layers": 2, "txtdim": 160, "txtlayers": 2} if miniature else {}
    return declared_shapes(comfy.ldm.krea2.model.SingleStreamDiT, **sizes)


def sdxl(miniature: bool) -> Shapes:
    """ComfyUI knows it by its first width, and by the depths of the transformers on its way down."""
    widths, middle, up = ([1, 1, 1], -1, [0] * 9) if miniature else ([1, 2, 4], 10, [0, 0, 0, 2, 2, 2, 10, 10, 10])
    return declared_shapes(
        comfy.ldm.modules.diffusionmodules.openaimodel.UNetModel,
        image_size=32, in_channels=4, out_channels=4, model_channels=320, channel_mult=widths, num_res_blocks=[2, 2, 2],
        transformer_depth=[0, 0, 2, 2, 10, 10], transformer_depth_middle=middle, transformer_depth_output=up,
        use_spatial_transformer=True, use_linear_in_transformer=True, legacy=False, num_head_channels=64,
        context_dim=2048, num_classes="sequential", adm_in_channels=2816,
    )  # fmt: skip


def ltx_2_config(miniature: bool, layers: int) -> dict[str, Any]:
    """The 19B model's settings, as its file gives them under `config`."""
    config = {
        "num_layers": layers, "caption_channels": 3840, "rope_type": "split", "frequencies_precision": "float64",
        "causal_temporal_positioning": True, "use_middle_indices_grid": True, "av_ca_timestep_scale_multiplier": 1000.0,
    }  # fmt: skip
    narrow = {
        "num_layers": 1, "caption_channels": 128, "num_attention_heads": 2, "attention_head_dim": 128,
        "cross_attention_dim": 256, "audio_num_attention_heads": 2, "audio_attention_head_dim": 32,
        "audio_cross_attention_dim": 64, "connector_num_attention_heads": 2, "connector_attention_head_dim": 64,
    }  # fmt: skip
    return config | narrow if miniature else config


def ltx_2(config: dict[str, Any]) -> Shapes:
    return declared_shapes(comfy.ldm.lightricks.av_model.LTXAVModel, **config)


def minimax_h3(layers: int) -> Shapes:
    """In the pruned form that the templates load, whose modulation comes from a small table."""
    sizes = {"num_layers": layers, "adaln_curve_grid": 1025, "time_embed_dim": 8}
    return declared_shapes(comfy.ldm.minimax.model.MiniMaxH3Model, **sizes)


def miniature_h3() -> Shapes:
    return declared_shapes(
        comfy.ldm.minimax.model.MiniMaxH3Model,
        hidden_size=256, num_layers=2, token_refiner_num_layers=1, num_attention_heads=2, ffn_hidden_size=512,
        text_dim=MINIATURE_TEXT_WIDTH, time_embed_hidden_size=256, time_embed_dim=256,
    )  # fmt: skip


def miniature_t5(layers: int = 2) -> Shapes:
    config = {
        "num_layers": layers, "d_model": MINIATURE_TEXT_WIDTH, "d_kv": 64, "num_heads": 4, "d_ff": 256,
        "vocab_size": 32128, "dense_act_fn": "gelu_pytorch_tanh", "is_gated_act": True, "model_type": "t5",
    }  # fmt: skip
    return declared_shapes(comfy.text_encoders.t5.T5, config)


def qwen3(sizes: dict[str, Any]) -> Shapes:
    """Qwen3-8B, with any of its config overridden."""
    return declared_shapes(comfy.text_encoders.llama.Qwen3_8B, sizes)
