"""A miniature Flux and T5, patches for them, and ways to run them in this process."""

import types

import comfy.hooks
import comfy.model_management
import comfy.sample
import comfy.sd
import comfy.text_encoders.pixart_t5
import torch

from comfy_sear.bench import models, weights
from support import DEVICE, noise

SHAPES = models.flux(miniature=True)
LAYER = "diffusion_model.single_blocks.0.linear2"


def predict(patcher):
    """One forward pass on the model as it is loaded now."""
    inputs = {"c_crossattn": noise(1, 8, 512), "y": noise(1, 768), "guidance": torch.ones(1, device=DEVICE)}
    return patcher.model.apply_model(noise(1, 16, 8, 8), torch.full((1,), 0.7, device=DEVICE), **inputs)


def run(patcher):
    comfy.model_management.load_models_gpu([patcher])
    return predict(patcher)


def sample(patcher, steps=1, hooks=None, negative_hooks=None, callback=None, side=8, sampler="euler", **extras):
    """Through the function behind KSampler, with CFG if the negative prompt has hooks of its own."""
    prompt = [[noise(1, 8, 512).cpu(), {"pooled_output": noise(1, 768).cpu(), **extras}]]
    positive, negative = (comfy.hooks.set_hooks_for_conditioning(prompt, group) for group in (hooks, negative_hooks))
    start, cfg = noise(1, 16, side, side).cpu(), 1.0 if negative_hooks is None else 2.0
    return comfy.sample.sample(
        patcher, start, steps, cfg, sampler, "simple", positive, negative, torch.zeros_like(start),
        callback=callback, disable_pbar=True, seed=0,
    )  # fmt: skip


def adapt(patcher, *loras):
    for lora in loras:
        patcher = comfy.sd.load_lora_for_models(patcher, None, lora, 0.8, 0)[0]
    return patcher


def tensors(stem, **shapes):
    return {
        f"{stem}.{name.replace('__', '.')}": weights.random_dense(name + ".weight", shape)
        for name, shape in shapes.items()
    }


def factors(stem, n, k, rank=4):
    return tensors(stem, lora_up__weight=(n, rank), lora_down__weight=(rank, k))


LORA = factors(LAYER, 256, 1280)
DORA = {**LORA, **tensors(LAYER, dora_scale=(256, 1))}
LOKR = tensors(LAYER, lokr_w1=(4, 4), lokr_w2=(64, 320))

T5_LAYER = "text_encoders.t5xxl.transformer.encoder.block.1.layer.1.DenseReluDense.wo"
T5_TOKENS = "text_encoders.t5xxl.transformer.shared"
T5_LORA = {**factors(T5_LAYER, 512, 256), **factors(T5_TOKENS, 32128, 512)}


def stock_t5(values):
    """The host's own encoder for type chroma, at the size of `models.miniature_t5`."""
    config = {"num_layers": 2, "d_model": 512, "d_kv": 64, "num_heads": 4, "d_ff": 256}
    family = comfy.text_encoders.pixart_t5
    target = types.SimpleNamespace(params={}, clip=family.pixart_te(), tokenizer=family.PixArtTokenizer)
    options = {"t5xxl_model_config": config, "dtype": torch.float32}
    return comfy.sd.CLIP(target, state_dict=[dict(values)], model_options=options)


def encode(clip):
    return clip.encode("a copper pan")
