"""The models and the prompts of the soak. On a GPU most models have their real widths, and a few layers."""

import copy
import dataclasses
import functools
import re
from unittest import mock

import safetensors.torch
from PIL import Image

from comfy_sear.bench import language_models, measure, models, vaes, weights
from support import DEVICE, GPU, converted, language
from support.generation import text_node
from support.workflows import node, sampler, with_lora

ADAPTERS = ("LoKr", "LoHa", "DoRA")
ENDLESS = 10000  # steps or tokens, of a prompt that is to be cancelled


def _first_blocks(shapes, count):
    return {name: s for name, s in shapes.items() if int((re.match(r"\w*blocks\.(\d+)", name) or "00")[1]) < count}


def _write_diffusion_models(server):
    """Gives each one's text width."""
    flux, wan, krea = (_first_blocks(shapes(not GPU), 4) for shapes in (models.flux, models.wan, models.krea_2))
    h3 = models.minimax_h3(2) if GPU else models.miniature_h3()
    for name, shapes, kind in (
        ("flux", flux, "Q4_K"),
        ("wan", wan, "Q6_K"),
        ("krea", krea, "Q8_0"),
        ("h3", h3, "Q5_K"),
    ):
        weights.write_gguf(server.place("diffusion_models", f"{name}.gguf"), shapes, kind, device=DEVICE)
    for name, shapes, rank in (("flux", flux, 8), ("flux", flux, 32), ("wan", wan, 8)):
        weights.write_lora(server.place("loras", f"{name}{rank}.safetensors"), shapes, rank)
    for kind in ADAPTERS:
        file = weights.random_adapter(kind, flux, 8, DEVICE)
        safetensors.torch.save_file(file, server.place("loras", f"flux{kind}.safetensors"))
    dense = {name: weights.random_dense(name, shape).bfloat16() for name, shape in models.flux(True).items()}
    safetensors.torch.save_file(dense, server.place("diffusion_models", "dense.safetensors"))
    return {
        "flux": flux["txt_in.weight"][1],
        "wan": 4096,
        "krea": krea["txtfusion.projector.weight"][1] * krea["txtmlp.1.weight"][1],
        "h3": h3["condition_proj.weight"][1],
        "dense": models.MINIATURE_TEXT_WIDTH,
    }


def _write_text_models(server):
    weights.write_gguf(server.place("text_encoders", "t5.gguf"), models.miniature_t5(), "Q8_0")
    for make in (language_models.bonsai_27b, language_models.qwen3_8b, language_models.qwen3_30b_a3b):
        recipe = make(not GPU)
        if GPU:
            fewer = {"layers": recipe.config.layers[:4], "vocabulary": 32768}
            recipe = recipe._replace(config=dataclasses.replace(recipe.config, **fewer))
        language_models.write(server.place("LLM", f"{make.__name__}.gguf"), recipe, DEVICE)
    sizes = {"width": 1024, "vocabulary": 151936, "layers": 2, "yarn": None}  # by which ComfyUI knows Qwen3 0.6B
    folder = server.place("text_encoders", "writer.gguf").parent
    language.miniature(folder, "qwen3", name="writer.gguf", type_name="Q8_0", tied=True, **sizes)

    *recipe, _ = copy.deepcopy(converted.RECIPES["qwen3-vl-4b"])
    marks = functools.partial(
        language.write_vocabulary, controls=["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"]
    )
    with mock.patch.dict(converted.RECIPES, captioner=(*recipe, marks)):
        converted.miniature(server.place("LLM", "captioner").parent, "captioner")


def _sampled(widths, family, size, steps, precision="strict", loras=(), fuse=True):
    file = "dense.safetensors" if family == "dense" else f"{family}.gguf"
    model = node("SearLoadDiffusionModel", unet_name=file, precision=precision, fuse=fuse)
    for name in loras:
        model = with_lora(model, f"{family}{name}.safetensors")
    model = node("SearFuseModel", model=model) if fuse and len(loras) > 1 else model
    size = dict(zip(("width", "height", "length"), (side if GPU else min(side, 64) for side in size), strict=False))
    if family == "h3":
        blank, vae = node("EmptyMiniMaxH3LatentAV", **size), None
    elif family == "wan":
        blank, vae = node("EmptyHunyuanLatentVideo", **size, batch_size=1), "wan2.1"
    else:
        blank, vae = node("EmptySD3LatentImage", **size, batch_size=1), "wan2.1" if family == "krea" else "sd"

    def job(endless):
        latent = sampler(model, widths[family], blank, 256 if GPU else 16, ENDLESS if endless else steps)
        if vae is None:
            return latent
        stand_in = node("SearFuseVAE", vae=node("MiniatureVAE", family=vae))
        return node(
            "VAEDecode", samples=latent, vae=node("SearLoadVAE", vae_name=f"{vae}.safetensors") if GPU else stand_in
        )

    return job


def _text(clip, length, seed):
    return lambda endless: text_node(clip, "x" * length, ENDLESS if endless else 16, seed, use_default_template=False)


def jobs(server):
    """Writes the files. Gives by name the prompts that can be made endless, and those that cannot."""
    picture = functools.partial(_sampled, _write_diffusion_models(server))
    _write_text_models(server)
    for name in ("sd", "wan2.1") if GPU else ():
        values = vaes.weights(vaes.FAMILIES[name], False)
        safetensors.torch.save_file(values, server.place("vae", f"{name}.safetensors"))
    (server.base / "input").mkdir(exist_ok=True)
    Image.radial_gradient("L").resize((96, 64)).save(server.base / "input/pan.png")
    measure.release_models()

    def model(name):
        return node("SearLoadLanguageModel", model_name=f"{name}.gguf")

    # From 8 steps on a run keeps its weights, and `fast` takes few layers in a short one.
    long = {
        "flux": picture("flux", (512, 512), 2, fuse=False),
        "flux, LoRA": picture("flux", (640, 384), 9, loras=[32]),
        "flux, two LoRAs, fast": picture("flux", (768, 768), 20, "fast", [8, 32]),
        "flux, LoKr": picture("flux", (768, 768), 9, loras=["LoKr"]),
        "flux, LoHa and DoRA, fast": picture("flux", (1024, 1024), 12, "fast", ["LoHa", "DoRA"]),
        "dense flux, fast": picture("dense", (512, 512), 9, "fast"),
        "krea": picture("krea", (768, 768), 9),
        "wan, fast": picture("wan", (480, 320, 17), 4, "fast"),
        "wan, LoRA": picture("wan", (208, 272, 5), 2, loras=[8], fuse=False),
        "h3": picture("h3", (320, 256, 5), 3),
        "bonsai": _text(model("bonsai_27b"), 90, 1),
        "bonsai, long": _text(model("bonsai_27b"), 1150 if GPU else 100, None),
        "qwen": _text(model("qwen3_8b"), 70, 2),
        "experts": _text(model("qwen3_30b_a3b"), 40, 3),
    }
    t5, writer = (
        node("SearLoadTextEncoder", clip_name1=f"{name}.gguf", type=kind)
        for name, kind in (("t5", "chroma"), ("writer", "stable_diffusion"))
    )
    pan, dense = node("LoadImage", image="pan.png"), node("SearLoadDiffusionModel", unet_name="dense.safetensors")
    short = {
        "t5": node("CLIPTextEncode", clip=t5, text="a copper pan"),
        "text from an encoder": text_node(writer, "a copper pan", 8, 4),
        "caption": node("SearGenerateText", clip=model("captioner-Q8_0"), prompt="What?", image=pan, max_length=8),
        "quantising": node("SearSaveGGUF", model=dense, type="Q4_K", filename_prefix="saved"),
    }
    return long, short
