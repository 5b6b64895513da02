"""Random models under the names that the templates give, as small as ComfyUI's loaders allow."""

import json
import shutil
from unittest import mock

import comfy.ldm.minimax.audio_vae
import comfy.text_encoders.minimax
import safetensors.torch
import torch

from comfy_sear.bench import models, vaes, weights
from support import converted, diffusion, language, official_models, small_h3


def _dense(path, shapes):
    values = {name: weights.random_dense(name, shape).half() for name, shape in shapes.items()}
    safetensors.torch.save_file(values, path)


def _vae(family, config=None):
    return official_models.writer(lambda: official_models.vae(family), config)


def _packed(shapes, architecture, **options):
    return lambda path: weights.write_gguf(path, shapes, "Q4_K", architecture, **options)


def _umt5(path):
    (name, config), *tokenizer = converted.RECIPES["umt5"]
    with mock.patch.dict(converted.RECIPES, umt5=((name, config | {"d_model": 4096}), *tokenizer)):
        made = converted.miniature(path.parent, "umt5")
    made.path.rename(path)
    shutil.rmtree(made.source)


def _h3(path):
    sizes = diffusion.H3 | {"text_dim": small_h3.WIDTH}
    weights.write_gguf(path, models.declared_shapes(diffusion.FAMILIES["MiniMax H3"].model, **sizes), "Q4_K", None)


def _h3_encoder(path):
    with small_h3.shrunk(vaes):
        _dense(path, models.declared_shapes(comfy.text_encoders.minimax.MiniMaxQwen3VL, {}))


def _h3_audio_vae(path):
    with torch.device("meta"):
        model = comfy.ldm.minimax.audio_vae.MiniMaxH3AudioVAE()
    _dense(path, {name: tuple(value.shape) for name, value in model.state_dict().items()})


def _z_image(path):
    family = diffusion.FULL_WIDTH["Z-Image"]
    shapes = models.declared_shapes(family.model, **family.sizes | {"cap_feat_dim": 2560})
    weights.write_gguf(path, shapes, "Q5_K", "lumina2")


def _bonsai(path):
    language.miniature(path.parent, "qwen35", name=path.name, type_name="PTQ1_0", rotated=512)


def _qwen3(path):
    sizes = {"width": 2560, "vocabulary": 151936, "layers": 3, "yarn": None}
    language.miniature(path.parent, "qwen3", name=path.name, type_name="Q8_0", tied=True, **sizes)


LTX, QWEN = official_models.LTX, official_models.QWEN
WRITERS = official_models.WRITERS | {
    "flux1-dev-Q4_K_S.gguf": _packed(models.flux(miniature=True), "flux"),
    "flux_realism_lora.safetensors": lambda path: weights.write_lora(path, models.flux(miniature=True)),
    "t5-v1_1-xxl-encoder-Q5_K_M.gguf": lambda path: weights.write_gguf(path, models.miniature_t5(), "Q5_K"),
    "wan2.1-t2v-14b-Q4_K_M.gguf": _packed(models.wan(miniature=True), "wan"),
    "Wan2.2-T2V-A14B-HighNoise-Q4_K_M.gguf": _packed(models.wan(miniature=True), "wan"),
    "Wan2.2-T2V-A14B-LowNoise-Q4_K_M.gguf": _packed(models.wan(miniature=True), "wan"),
    "qwen-image-edit-2511-Q4_K_M.gguf": _packed(QWEN.shapes, "qwen_image"),
    "ltx-2-19b-distilled_Q4_K_M.gguf": _packed(
        LTX.shapes, "ltxv", metadata={"config": json.dumps({"transformer": LTX.config})}
    ),
    "ltx-2-19b-embeddings_connector_distill_bf16.safetensors": official_models.writer(official_models.ltx_projection),
    "LTX2_video_vae_bf16.safetensors": _vae("ltx", official_models.VIDEO),
    "LTX2_audio_vae_bf16.safetensors": official_models.writer(official_models.ltx_audio_vae, official_models.AUDIO),
    "umt5-xxl-encoder-Q5_K_M.gguf": _umt5,
    "minimax_h3_fl2va_pruned-Q4_K.gguf": _h3,
    "qwen3vl_32b_minimax_h3_nvfp4_awq.safetensors": _h3_encoder,
    "minimax_h3_video_vae_fp16.safetensors": _vae("h3"),
    "minimax_h3_audio_vae_fp32.safetensors": _h3_audio_vae,
    "Ternary-Bonsai-2-27B-PTQ1_0.gguf": _bonsai,
    "z_image_turbo-Q5_K_M.gguf": _z_image,
    "Qwen3-4B-Q8_0.gguf": _qwen3,
}
