"""ComfyUI's own diffusion models at a size that runs in an instant, for each way in which they use the fused blocks."""

import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import comfy.ldm.modules.attention
import comfy.model_management
import comfy.model_patcher
import comfy.ops
import torch
from torch import Tensor

from .weights import random_dense


@dataclass(frozen=True)
class Miniature:
    cls: str  # below comfy.ldm, by name, since another ComfyUI may lack it
    arguments: Mapping[str, Any]
    latent: Any
    inputs: Mapping[str, Any] = field(default_factory=dict)  # here and in `latent`, a tuple is the shape of some noise
    attributes: Mapping[str, Any] = field(default_factory=dict)
    zero_centred: bool = False  # its norms add 1 to their scales. At twice the size, rounding errors vary by chance

    def build(self, device: torch.device, dtype: torch.dtype = torch.float32) -> Any:
        """A patcher. The weights are exact in bfloat16, and so the same in every dtype."""
        cls, holder = pkgutil.resolve_name(f"comfy.ldm.{self.cls}"), torch.nn.Module()
        model = holder.diffusion_model = cls(**self.arguments, dtype=dtype, operations=comfy.ops.disable_weight_init)
        for key, weight in model.requires_grad_(False).named_parameters():
            weight.data.copy_(
                (random_dense(key, weight.shape) - int(self.zero_centred and key.endswith(".scale"))).bfloat16()
            )
        for key, buffer in model.named_buffers():
            if key.endswith("inv_freq"):  # H3's come from its file
                buffer.copy_(torch.linspace(1, 0.01, len(buffer)))
        vars(model).update(self.attributes)
        return comfy.model_patcher.ModelPatcher(holder, device, device)

    def step(self, patcher: Any, options: Mapping[str, Any] | None = None, **more: Any) -> Tensor:
        """One call of the model, as a sampler makes it. `options` are added to its `transformer_options`."""
        model, device = patcher.model.diffusion_model, patcher.load_device

        def made(value: Any) -> Any:
            if not isinstance(value, tuple):
                return list(map(made, value)) if isinstance(value, list) else value
            noise = torch.randn(value, generator=torch.Generator().manual_seed(sum(value)))
            return noise.bfloat16().to(device, model.dtype)

        batch = (self.latent[0] if isinstance(self.latent, list) else self.latent)[0]
        inputs = {key: made(value) for key, value in self.inputs.items()}
        timestep = inputs.pop("timestep", torch.tensor([0.5, 0.25], device=device)[:batch])
        options = {"optimized_attention_override": torch_attention, **(options or {})}
        options = {key: value for key, value in options.items() if value is not None}
        comfy.model_management.load_models_gpu([patcher])
        patcher.pre_run()
        try:
            context = made((batch, 5, 48))
            result = model(made(self.latent), timestep, context=context, transformer_options=options, **inputs, **more)
        finally:
            patcher.cleanup()
        return torch.cat([part.flatten() for part in (result if isinstance(result, list) else [result])])


def torch_attention(_: Any, *args: Any, **kwargs: Any) -> Any:
    """The host's choice may need a GPU, and its choice for a CPU cannot be compiled."""
    return comfy.ldm.modules.attention.attention_pytorch(*args, **kwargs)


FLUX: dict[str, Any] = {
    "in_channels": 16, "out_channels": 16, "vec_in_dim": 32, "context_in_dim": 48, "hidden_size": 128, "mlp_ratio": 2.0,
    "num_heads": 2, "depth": 2, "depth_single_blocks": 2, "axes_dim": [16, 24, 24], "theta": 10000, "patch_size": 2,
    "qkv_bias": True, "guidance_embed": False, "txt_ids_dims": [],
}  # fmt: skip
FLUX_2 = {**FLUX, "global_modulation": True, "mlp_silu_act": True, "ops_bias": False, "vec_in_dim": None}
CHROMA = {key: value for key, value in FLUX.items() if key != "guidance_embed"}
CHROMA.update(in_channels=64, out_channels=64, in_dim=64, out_dim=128, hidden_dim=64, n_layers=1)
HUNYUAN = {key: value for key, value in FLUX.items() if key != "txt_ids_dims"}
HUNYUAN.update(patch_size=[1, 2, 2], byt5=False, meanflow=False, use_cond_type_embedding=False)
HUNYUAN.update(vision_in_dim=None, meanflow_sum=False)
QWEN: dict[str, Any] = {"num_layers": 2, "attention_head_dim": 64, "num_attention_heads": 2, "joint_attention_dim": 48}
QWEN.update(axes_dims_rope=(16, 24, 24))
WAN = {"dim": 192, "ffn_dim": 128, "num_heads": 3, "num_layers": 2, "text_dim": 48}
LTX = {"in_channels": 16, "cross_attention_dim": 128, "num_attention_heads": 2, "caption_channels": 48, "num_layers": 2}
LTX_2: dict[str, Any] = {
    **LTX,
    "caption_channels": 24,
    "attention_head_dim": 64,
    "audio_num_attention_heads": 2,
    "rope_type": "split",
}
LTX_2.update(audio_cross_attention_dim=64, audio_attention_head_dim=32, apply_gated_attention=True)
LTX_2.update(connector_attention_head_dim=12, connector_num_attention_heads=2, connector_num_layers=0)
LUMINA: dict[str, Any] = {"in_channels": 16, "dim": 256, "n_layers": 2, "n_refiner_layers": 1, "n_heads": 4}
LUMINA.update(multiple_of=32, ffn_dim_multiplier=1.0, qk_norm=True, cap_feat_dim=48, axes_dims=[16, 24, 24])
Z_IMAGE = {**LUMINA, "z_image_modulation": True, "pad_tokens_multiple": 4}
KREA = {"features": 256, "txtdim": 24, "txtlayers": 2, "txtheads": 1, "txtkvheads": 1, "heads": 4, "kvheads": 2}
KREA.update(multiplier=1, layers=2)
H3 = {"hidden_size": 128, "num_layers": 2, "token_refiner_num_layers": 1, "num_attention_heads": 2, "text_dim": 48}
H3.update(ffn_hidden_size=128, time_embed_hidden_size=64, time_embed_dim=32)
UNET: dict[str, Any] = {"image_size": 32, "in_channels": 4, "out_channels": 4, "model_channels": 64, "context_dim": 48}
UNET.update(channel_mult=[1], num_res_blocks=[1], transformer_depth=[1], transformer_depth_output=[0, 1])
UNET.update(transformer_depth_middle=-2, num_head_channels=32, use_spatial_transformer=True, legacy=False)
UNET.update(use_linear_in_transformer=True)
AT_ZERO = {"ref_latents_method": "index_timestep_zero"}  # reference images then have a modulation of their own
IMAGE, CLIP = (2, 16, 4, 6), (2, 16, 2, 4, 6)
_FLUX, _WAN, _LTX = "flux.model:Flux", "wan.model:WanModel", "lightricks.model:LTXVModel"
_HUNYUAN, _QWEN = "hunyuan_video.model:HunyuanVideo", "qwen_image.model:QwenImageTransformer2DModel"
_LUMINA, _KREA = "lumina.model:NextDiT", "krea2.model:SingleStreamDiT"
_FRAME, _NO_MASK = (2, 16, 1, 4, 6), {"attention_mask": None}

MODELS = {
    "Flux": Miniature(_FLUX, FLUX, IMAGE, {"y": (2, 32)}),
    "Flux 2": Miniature(_FLUX, FLUX_2, IMAGE),
    "Ovis": Miniature(_FLUX, {**FLUX, "yak_mlp": True}, IMAGE),
    "Flux 2 with a reference": Miniature(_FLUX, FLUX_2, (1, 16, 4, 6), {"ref_latents": [(1, 16, 4, 4)], **AT_ZERO}),
    "Chroma": Miniature("chroma.model:Chroma", CHROMA, IMAGE, {"guidance": (2,)}),
    "Hunyuan Video": Miniature(_HUNYUAN, HUNYUAN, CLIP, {"y": (2, 32)}),
    "Hunyuan Video from an image": Miniature(_HUNYUAN, HUNYUAN, CLIP, {"y": (2, 32), "guiding_frame_index": (1,)}),
    "Qwen-Image": Miniature(_QWEN, QWEN, _FRAME, {"attention_mask": (2, 5)}),
    "Qwen-Image-Edit": Miniature(_QWEN, QWEN, _FRAME, {"ref_latents": [(2, 16, 1, 4, 4)], **AT_ZERO}),
    "Z-Image": Miniature(_LUMINA, Z_IMAGE, IMAGE, {"num_tokens": 5}),
    "Z-Image Omni": Miniature(_LUMINA, Z_IMAGE, IMAGE, {"num_tokens": 5, "ref_latents": [(2, 16, 4, 4)]}),
    "Lumina 2": Miniature(_LUMINA, {**LUMINA, "n_kv_heads": 2}, IMAGE, {"num_tokens": 5}),
    "Krea 2": Miniature(_KREA, KREA, IMAGE, zero_centred=True),
    "Krea 2 with a reference": Miniature(
        _KREA, KREA, IMAGE, {"ref_latents": [(2, 16, 4, 8)], **AT_ZERO}, zero_centred=True
    ),
    "MiniMax H3": Miniature("minimax.model:MiniMaxH3Model", H3, [(1, 24, 2, 4, 4), (1, 32, 2, 3)]),
    "Wan": Miniature(_WAN, WAN, CLIP),
    "Wan with a timestep for each frame": Miniature(_WAN, WAN, CLIP, {"timestep": (2, 2)}),
    "Wan from an image": Miniature(_WAN, {**WAN, "model_type": "i2v"}, CLIP, {"clip_fea": (2, 3, 1280)}),
    "Wan VACE": Miniature(
        "wan.model:VaceWanModel",
        {**WAN, "num_layers": 2, "vace_layers": 2, "vace_in_dim": 8},
        CLIP,
        {"vace_context": (2, 1, 8, 2, 4, 6), "vace_strength": [0.5]},
    ),
    "Mage-Flow": Miniature("mage_flow.model:MageFlowTransformer2DModel", {**QWEN, "in_channels": 16}, IMAGE),
    "LTX 2, with sound": Miniature("lightricks.av_model:LTXAVModel", LTX_2, [CLIP, (2, 8, 3, 16)]),
    "LTX 2.3": Miniature(
        "lightricks.av_model:LTXAVModel", LTX_2 | {"cross_attention_adaln": True}, [CLIP, (2, 8, 3, 16)]
    ),
    "SDXL": Miniature("modules.diffusionmodules.openaimodel:UNetModel", UNET, (2, 4, 4, 6)),
    "LTX": Miniature(_LTX, LTX, CLIP, _NO_MASK),
    "LTX, split-half": Miniature(_LTX, LTX, CLIP, _NO_MASK, {"split_positional_embedding": True}),
}
