"""Miniature diffusion models of each family, their twins for the stock loader, and sampling in process."""

import functools
import json
import math
import os
from dataclasses import dataclass, field, replace

import comfy.ldm.flux.model
import comfy.ldm.hunyuan_video.model
import comfy.ldm.lightricks.av_model
import comfy.ldm.lightricks.model
import comfy.ldm.lumina.model
import comfy.ldm.minimax.model
import comfy.ldm.modules.diffusionmodules.mmdit
import comfy.ldm.modules.diffusionmodules.openaimodel
import comfy.ldm.qwen_image.model
import comfy.ldm.wan.model
import comfy.nested_tensor
import comfy.sample
import comfy.sd
import comfy.supported_models
import comfy.utils
import gguf
import torch

from comfy_sear.bench import models, weights
from comfy_sear.dispatch import Settings
from comfy_sear.gguf import BLOCK_TYPES
from comfy_sear.host.load import diffusion
from support import oracle_weights


@dataclass(frozen=True)
class Family:
    host: str  # the class in comfy.supported_models that the file must be taken for
    model: type
    sizes: dict
    latents: tuple  # one shape, or one for the video and one for the sound
    text_width: int
    pooled_width: int = 768
    config: dict | None = None  # the file's key of that name
    # Where ComfyUI fixes a family's width: the settings by which it is told instead, and those that it then gets.
    narrowed: tuple[dict, dict] | None = None
    conditioning: dict = field(default_factory=dict)

    @functools.cached_property
    def shapes(self):
        return models.declared_shapes(self.model, **self.sizes)

    @property
    def metadata(self):
        return {"config": json.dumps({"transformer": self.config})} if self.config else {}

    def resized(self, **sizes):
        return replace(self, sizes=self.sizes | sizes)

    def narrow(self, monkeypatch):
        """For both loaders alike."""
        if self.narrowed:
            host, (told_by, sizes) = getattr(comfy.supported_models, self.host), self.narrowed
            monkeypatch.setattr(host, "unet_config", told_by)
            monkeypatch.setattr(host, "unet_extra_config", {**host.unet_extra_config, **sizes})


ldm = comfy.ldm
IMAGE, CLIP, UNET_IMAGE = [(1, 16, 4, 6)], [(1, 16, 2, 4, 6)], [(1, 4, 8, 8)]
FLUX = {
    "in_channels": 16, "out_channels": 16, "vec_in_dim": 768, "context_in_dim": 256, "hidden_size": 256,
    "mlp_ratio": 4.0, "num_heads": 2, "depth": 1, "depth_single_blocks": 1, "axes_dim": [16, 56, 56], "theta": 10000,
    "patch_size": 2, "qkv_bias": True, "guidance_embed": True, "txt_ids_dims": [],
}  # fmt: skip
FLUX_2 = {**FLUX, "in_channels": 128, "out_channels": 128, "patch_size": 1, "mlp_ratio": 3.0, "vec_in_dim": None}
FLUX_2.update(global_modulation=True, mlp_silu_act=True, ops_bias=False, qkv_bias=False)
HUNYUAN = {key: value for key, value in FLUX.items() if key != "txt_ids_dims"}
HUNYUAN.update(patch_size=[1, 2, 2], byt5=False, meanflow=False, use_cond_type_embedding=False)
HUNYUAN.update(vision_in_dim=None, meanflow_sum=False)
WAN = {"dim": 256, "ffn_dim": 256, "num_heads": 2, "num_layers": 1}
WAN_FIRST_AND_LAST = {**WAN, "model_type": "i2v", "in_dim": 36, "flf_pos_embed_token_number": 6}
H3 = {"hidden_size": 256, "num_layers": 1, "token_refiner_num_layers": 1, "num_attention_heads": 2, "text_dim": 256}
H3.update(ffn_hidden_size=256, adaln_curve_grid=300, time_embed_dim=32)
LTX = {"cross_attention_dim": 256, "attention_head_dim": 8, "num_layers": 1}
LTX_2 = {"cross_attention_dim": 256, "attention_head_dim": 128, "num_attention_heads": 2, "num_layers": 1}
LTX_2.update(audio_cross_attention_dim=64, audio_attention_head_dim=32, audio_num_attention_heads=2, rope_type="split")
LTX_2.update(caption_channels=128, connector_attention_head_dim=64, connector_num_attention_heads=2)
LTX_2.update(connector_num_layers=1, av_ca_timestep_scale_multiplier=1000.0, use_middle_indices_grid=True)
QWEN = {"num_attention_heads": 2, "joint_attention_dim": 256}
Z_IMAGE = {"n_heads": 2, "n_kv_heads": 2, "axes_dims": [32, 48, 48], "axes_lens": [1536, 512, 512], "rope_theta": 256.0}
Z_IMAGE.update(ffn_dim_multiplier=8 / 3, z_image_modulation=True, time_scale=1000.0, pad_tokens_multiple=32)
LUMINA = {"in_channels": 16, "cap_feat_dim": 256, "n_layers": 1, "qk_norm": True}
SD3 = {"in_channels": 16, "depth": 4, "input_size": None, "adm_in_channels": 2048, "qk_norm": "rms"}
SD3.update(num_patches=64, pos_embed_max_size=8)
SD3["context_embedder_config"] = {"target": "torch.nn.Linear", "params": {"in_features": 256, "out_features": 256}}
UNET = {"image_size": 32, "in_channels": 4, "out_channels": 4, "use_spatial_transformer": True, "legacy": False}
UNET.update(model_channels=64, channel_mult=[1, 2], num_res_blocks=[1, 1], dropout=0, transformer_depth_middle=1)
UNET.update(transformer_depth=[1, 0], transformer_depth_output=[0, 0, 1, 0])
SD15 = {**UNET, "context_dim": 768, "num_heads": 8}
SDXL = {**UNET, "context_dim": 2048, "num_head_channels": 64, "use_linear_in_transformer": True}
SDXL.update(num_classes="sequential", adm_in_channels=2816)
Flux, UNet = ldm.flux.model.Flux, ldm.modules.diffusionmodules.openaimodel.UNetModel
Qwen, Lumina = ldm.qwen_image.model.QwenImageTransformer2DModel, ldm.lumina.model.NextDiT
MASKED = {"attention_mask": torch.ones(1, 5, dtype=torch.long)}

FAMILIES = {
    "Flux 1": Family("Flux", Flux, FLUX, IMAGE, 256),
    "Flux 2": Family("Flux2", Flux, FLUX_2, [(1, 128, 2, 3)], 256),
    "Wan": Family("WAN21_T2V", ldm.wan.model.WanModel, WAN, CLIP, 4096),
    "Wan from two frames": Family("WAN21_I2V", ldm.wan.model.WanModel, WAN_FIRST_AND_LAST, CLIP, 4096),
    "Hunyuan Video": Family("HunyuanVideo", ldm.hunyuan_video.model.HunyuanVideo, HUNYUAN, CLIP, 256),
    "MiniMax H3": Family("MiniMaxH3", ldm.minimax.model.MiniMaxH3Model, H3, [(1, 24, 2, 4, 4), (1, 32, 2, 8)], 256),
    "LTX-Video": Family("LTXV", ldm.lightricks.model.LTXVModel, LTX, [(1, 128, 2, 2, 3)], 4096, conditioning=MASKED),
    "LTX 2": Family(
        "LTXAV", ldm.lightricks.av_model.LTXAVModel, LTX_2, [(1, 128, 2, 2, 3), (1, 8, 3, 16)], 128, config=LTX_2,
        conditioning={"unprocessed_ltxav_embeds": True},
    ),
    "Qwen-Image": Family(
        "QwenImage", Qwen, {**QWEN, "num_layers": 1, "default_ref_method": "index_timestep_zero"}, [(1, 16, 1, 4, 6)],
        256, narrowed=({"image_model": "qwen_image"}, QWEN),
    ),
    "Z-Image": Family(
        "ZImage", Lumina, {**LUMINA, **Z_IMAGE, "dim": 256, "n_refiner_layers": 1}, IMAGE, 256,
        narrowed=({"image_model": "lumina2"}, {**Z_IMAGE, "n_refiner_layers": 1}),
    ),
    "SD3": Family("SD3", ldm.modules.diffusionmodules.mmdit.MMDiT, SD3, IMAGE, 256, 2048),
    "SD 1.5": Family(
        "SD15", UNet, SD15, UNET_IMAGE, 768, narrowed=({"context_dim": 768, "use_linear_in_transformer": False}, {})
    ),
    "SDXL": Family(
        "SDXL", UNet, SDXL, UNET_IMAGE, 2048, 1280,
        narrowed=({"context_dim": 2048, "use_linear_in_transformer": True}, {})
    ),
}  # fmt: skip

SDXL_DEPTHS = {"channel_mult": [1, 1, 1], "num_res_blocks": [2, 2, 2], "transformer_depth": [0, 0, 2, 2, 10, 10]}
SDXL_DEPTHS.update(transformer_depth_output=[0] * 9, transformer_depth_middle=-1)
Z_IMAGE_WIDTH = {"dim": 3840, "n_heads": 30, "n_kv_heads": 30}
# The narrowed families as the unchanged host takes them: 26, 134, 380 and 900 million weights.
FULL_WIDTH = {
    "SD 1.5": Family("SD15", UNet, {**SD15, "model_channels": 320, "channel_mult": [1, 1]}, UNET_IMAGE, 768),
    "SDXL": Family("SDXL", UNet, {**SDXL, **SDXL_DEPTHS, "model_channels": 320}, UNET_IMAGE, 2048, 1280),
    "Qwen-Image": Family("QwenImage", Qwen, {"num_layers": 1}, [(1, 16, 1, 4, 6)], 3584),
    "Z-Image": Family("ZImage", Lumina, {**LUMINA, **Z_IMAGE, **Z_IMAGE_WIDTH}, IMAGE, 256),
}


def quantised(shape):
    """The type that a converter which spares nothing gives a tensor."""
    width = shape[-1]
    return "F32" if not width else "Q4_K" if width % 256 == 0 else "Q8_0" if width % 32 == 0 else "BF16"


def as_converters_do(shapes, type_name):
    """ComfyUI-GGUF's recipe: F32 for vectors, BF16 for the embedders and the last layer, and the type for blocks."""
    return {
        name: "F32" if len(shape) == 1 else type_name if "blocks." in name else "BF16" for name, shape in shapes.items()
    }


def as_ggml_stores_it(name, shape):
    """No leading unit axes, at most four others, and a UNet's projections as convolutions."""
    if name.endswith((".1.proj_in.weight", ".1.proj_out.weight")):
        return (*shape[:2], 1, 1)
    while len(shape) > 1 and shape[0] == 1:
        shape = shape[1:]
    return (shape[0] * shape[1], *shape[2:]) if len(shape) == 5 else shape or (1,)


def write_careless(path, family, prefix=""):
    """Every tensor quantised or BF16, in ggml's shapes, and no key but `config`."""
    stored = {prefix + name: as_ggml_stores_it(name, shape) for name, shape in family.shapes.items()}
    types = {name: quantised(shape) for name, shape in stored.items()}
    return weights.write_gguf(path, stored, "Q4_K", None, metadata=family.metadata, other_types=types)


def write_flattened(path, family, prefix=""):
    """As ComfyUI-GGUF's converter stores a UNet: what has no rows of 256 gets them, and a key for its shape."""
    shapes = {prefix + name: shape for name, shape in family.shapes.items()}
    flat = {name: s for name, s in shapes.items() if len(s) > 1 and s[-1] % 256 and math.prod(s) % 256 == 0}
    stored = shapes | {name: (math.prod(shape) // 256, 256) for name, shape in flat.items()}
    keys = {f"comfy.gguf.orig_shape.{name}": list(shape) for name, shape in flat.items()}
    return weights.write_gguf(path, stored, "Q5_K", "sdxl", metadata=keys)


def write_sparse(path, shapes, types):
    """A file of zeros that takes no room on the disk. Its last tensor is not, as a finished download's."""
    writer = gguf.GGUFWriter(path, "sparse")
    sizes = {name: BLOCK_TYPES[types[name]].nbytes(math.prod(shape)) for name, shape in shapes.items()}
    for name, shape in shapes.items():
        writer.add_tensor_info(name, shape, None, sizes[name], BLOCK_TYPES[types[name]].ggml_id)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    with open(path, "r+b") as file:
        file.truncate(sum(-(-size // 32) * 32 for size in (path.stat().st_size, *sizes.values())))
        last = next(reversed(sizes.values()))
        file.seek(-last - -last % 32, os.SEEK_END)
        file.write(b"\x01" * last)
    return path


def load(path):
    return diffusion.load(str(path), Settings())


def twin_weights(path, shapes, prefix=""):
    """gguf-py's values, in the model's true shapes."""
    values = oracle_weights(path)
    return {name: values[prefix + name].reshape(shape) for name, shape in shapes.items()}


def twin(path, family, prefix=""):
    return comfy.sd.load_diffusion_model_state_dict(twin_weights(path, family.shapes, prefix), metadata=family.metadata)


def sample(model, family, text_scale=1.0, steps=2, **conditioning):
    """Euler steps, as one flat tensor."""
    noises = [5 * weights.random_dense("noise", shape) for shape in family.latents]
    noise, empty = (
        comfy.nested_tensor.NestedTensor(parts) if len(parts) > 1 else parts[0]
        for parts in (noises, [torch.zeros_like(part) for part in noises])
    )
    text = 5 * text_scale * weights.random_dense("text", (1, 5, family.text_width))
    pooled = weights.random_dense("pooled", (1, family.pooled_width))
    prompt = [[text, {"pooled_output": pooled, "guidance": 4.0, **family.conditioning, **conditioning}]]
    result = comfy.sample.sample(
        model, noise, steps, 1.0, "euler", "simple", prompt, prompt, empty, disable_pbar=True, seed=0
    )
    return torch.cat([part.flatten() for part in (result.unbind() if result.is_nested else [result])])


DIFFUSERS_NAMES = {
    "Flux 1": lambda: comfy.utils.flux_to_diffusers({"depth": 1, "depth_single_blocks": 1, "hidden_size": 256}),
    "SD3": lambda: comfy.utils.mmdit_to_diffusers({"depth": 4}),
}


def diffusers_shapes(name):
    shapes, named = FAMILIES[name].shapes, {}
    for key, target in DIFFUSERS_NAMES[name]().items():
        own, rows = (target, None) if isinstance(target, str) else target[:2]
        if own in shapes and (rows or own not in named):  # the map also has other names for whole matrices
            named.setdefault(own, {})[key] = (rows[2], *shapes[own][1:]) if rows else shapes[own]
    return {key: shape for parts in named.values() for key, shape in parts.items()}
