"""ComfyUI's own model classes with random weights, at full and miniature size."""

from typing import Any

import comfy.ldm.flux.model
import comfy.ldm.minimax.model
import comfy.ldm.wan.model
import comfy.ops
import comfy.text_encoders.llama
import comfy.text_encoders.t5
import torch

from .weights import Shapes

MINIATURE_TEXT_WIDTH = 512


def declared_shapes(model_class: Any, *args: Any, **sizes: Any) -> Shapes:
    with torch.device("meta"):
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


def wan(miniature: bool) -> Shapes:
    """Wan 2.1 14B, text to video."""
    width, hidden, layers = (256, 512, 2) if miniature else (5120, 13824, 40)
    return declared_shapes(
        comfy.ldm.wan.model.WanModel, dim=width, ffn_dim=hidden, num_heads=width // 128, num_layers=layers
    )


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
