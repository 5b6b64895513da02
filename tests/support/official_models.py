"""Random safetensors files under the names in ComfyUI's official workflows, at the sizes of `small_models`."""

import json
from pathlib import Path

import comfy.clip_model
import comfy.ops
import safetensors.torch
import torch
from comfy.ldm.lightricks.latent_upsampler import LatentUpsampler
from comfy.ldm.lightricks.vae.audio_vae import AudioVAE
from comfy.ldm.lightricks.vae.causal_audio_autoencoder import CausalAudioAutoencoder
from comfy.text_encoders import llama, t5

from comfy_sear.bench import models, vaes, weights
from support import converted, diffusion, small_models

LTX, QWEN = diffusion.FAMILIES["LTX 2"], diffusion.FAMILIES["Qwen-Image"]
AUDIO = {"audio_vae": CausalAudioAutoencoder.get_default_config(None), "vocoder": {"upsample_initial_channel": 64}}
AUDIO["audio_vae"]["model"]["params"]["ddconfig"].update(ch=32, num_res_blocks=1)
VIDEO = json.loads(vaes.FAMILIES["ltx"].metadata["config"])
VIDEO["vae"]["decode_noise_scale"] = 0  # so that two decodes can be compared


def dense(shapes, seed=""):
    return {name: weights.random_dense(seed + name, shape).half() for name, shape in shapes.items()}


def under(prefix, tensors):
    return {prefix + name: value for name, value in tensors.items()}


def _shapes(model):
    return {name: tuple(value.shape) for name, value in model.state_dict().items()}


def _encoder(model_class, config):
    with small_models.shrunk(vaes):
        return dense(models.declared_shapes(model_class, config))


def _pieces(model):
    return {"spiece_model": torch.frombuffer(bytearray(model), dtype=torch.uint8)}


def _t5(config_name):
    config = json.loads(Path(t5.__file__).with_name(config_name).read_bytes())
    # ComfyUI tells its T5 models apart by this tensor.
    return _encoder(t5.T5, config) | dense({"encoder.block.23.layer.1.DenseReluDense.wi_1.weight": (10240, 1)})


def clip_l():
    config = json.loads(Path(comfy.clip_model.__file__).with_name("sd1_clip_config.json").read_bytes())
    return dense(models.declared_shapes(comfy.clip_model.CLIPTextModel, config))


def gemma():
    mark = dense({"model.layers.47.self_attn.q_norm.weight": (256,), "model.layers.5.self_attn.v_proj.weight": (1, 1)})
    return _encoder(llama.Gemma3_12B, {}) | mark | _pieces(converted.gemma_pieces())


def qwen_vl():
    return _encoder(llama.Qwen25_7BVLI, {})


def vae(family):
    return vaes.weights(vaes.FAMILIES[family], miniature=True)


def ltx_audio_vae():
    shapes = _shapes(AudioVAE({"config": AUDIO}))
    return dense({name.replace("autoencoder.", "audio_vae."): shape for name, shape in shapes.items()})


def ltx_projection():
    inputs = small_models.GEMMA_WIDTH * (small_models.GEMMA_LAYERS + 1)
    return dense({"text_embedding_projection.aggregate_embed.weight": (small_models.LTX_CAPTION, inputs)})


def _ltx_checkpoint():
    model = under("model.diffusion_model.", dense(LTX.shapes))
    return model | under("vae.", vae("ltx")) | ltx_audio_vae() | ltx_projection()


def _flux_checkpoint():
    model = under("model.diffusion_model.", dense(models.flux(miniature=True)))
    encoders = under("clip_l.transformer.", clip_l()) | under("t5xxl.transformer.", _t5("t5_config_xxl.json"))
    return model | under("vae.", vae("sd")) | under("text_encoders.", encoders)


def writer(make, config=None):
    return lambda path: safetensors.torch.save_file(make(), path, config and {"config": json.dumps(config)})


def _wan(path):
    writer(lambda: dense(models.wan(miniature=True), seed=path.name))(path)


_UPSCALER = {"in_channels": 128, "mid_channels": 32, "num_blocks_per_stage": 1, "dims": 3}
WRITERS = {
    "flux1-schnell-fp8.safetensors": writer(_flux_checkpoint),
    "flux1-dev.safetensors": writer(lambda: dense(models.flux(miniature=True))),
    "clip_l.safetensors": writer(clip_l),
    "t5xxl_fp16.safetensors": writer(lambda: _t5("t5_config_xxl.json")),
    "ae.safetensors": writer(lambda: vae("sd")),
    **{f"wan2.2_t2v_{noise}_noise_14B_fp8_scaled.safetensors": _wan for noise in ("high", "low")},
    **{
        f"wan2.2_t2v_lightx2v_4steps_lora_v1.1_{noise}_noise.safetensors": writer(
            lambda seed=noise: weights.random_lora(models.wan(miniature=True), seed=seed)
        )
        for noise in ("high", "low")
    },
    "umt5_xxl_fp8_e4m3fn_scaled.safetensors": writer(
        lambda: _t5("umt5_config_xxl.json") | _pieces(converted.umt5_pieces())
    ),
    "wan_2.1_vae.safetensors": writer(lambda: vae("wan2.1")),
    "qwen_image_edit_2511_fp8mixed.safetensors": writer(lambda: dense(QWEN.shapes)),
    "Qwen-Image-Edit-2511-Lightning-4steps-V1.0-bf16.safetensors": writer(lambda: weights.random_lora(QWEN.shapes)),
    "qwen_2.5_vl_7b_fp8_scaled.safetensors": writer(qwen_vl),
    "qwen_image_vae.safetensors": writer(lambda: vae("wan2.1")),
    "ltx-2-19b-distilled.safetensors": writer(_ltx_checkpoint, {"transformer": LTX.config, **VIDEO, **AUDIO}),
    "gemma_3_12B_it_fp4_mixed.safetensors": writer(gemma),
    "ltx-2-spatial-upscaler-x2-1.0.safetensors": writer(
        lambda: dense(_shapes(LatentUpsampler.from_config(_UPSCALER, comfy.ops.disable_weight_init))), _UPSCALER
    ),
}
