"""One server through a hundred mixed prompts, with cancels, /free and too little VRAM for its models."""

import dataclasses
import hashlib
import random
import threading
from pathlib import Path

import pytest
import safetensors.torch
import torch

from comfy_sear.bench import language_models, measure, models, vaes, weights
from comfy_sear.headless.scratch_install import WorkflowError
from support import DEVICE, GPU
from support.generation import text_node
from support.workflows import ProbedServer, flatten, fusion_states, node, sampler, with_lora

pytestmark = pytest.mark.slow
PROMPTS, ROUND, VRAM_GB = (100, 20, 1.5) if GPU else (12, 3, 0)
MIB = 1 << 20
SLACK = {"ram": 200 * MIB, "tensors": 16 * MIB, "card": 128 * MIB, "threads": 2}


def write_models(server):
    """On a GPU they have their real widths, and about 4 GB in all. Gives Flux's text width."""
    flux, wan = models.flux(not GPU), models.wan(not GPU)
    if GPU:
        flux, wan = first_blocks(flux, 4), first_blocks(wan, 4)
    for name, shapes, kind in (("flux", flux, "Q4_K"), ("wan", wan, "Q6_K")):
        weights.write_gguf(server.place("diffusion_models", f"{name}.gguf"), shapes, kind, device=DEVICE)
        for rank in (8, 32):
            weights.write_lora(server.place("loras", f"{name}{rank}.safetensors"), shapes, rank)
    weights.write_gguf(server.place("text_encoders", "t5.gguf"), models.miniature_t5(), "Q8_0")
    for name in ("sd", "wan2.1") if GPU else ():
        safetensors.torch.save_file(
            vaes.weights(vaes.FAMILIES[name], False), server.place("vae", f"{name}.safetensors")
        )
    for make in (language_models.bonsai_27b, language_models.qwen3_8b):
        recipe = make(not GPU)
        if GPU:
            config = recipe.config
            fewer = {"layers": config.layers[:4], "vocabulary": 32768}
            recipe = recipe._replace(config=dataclasses.replace(config, **fewer))
        language_models.write(server.place("LLM", f"{make.__name__}.gguf"), recipe, DEVICE)
    measure.release_models()
    return flux["txt_in.weight"][1]


def first_blocks(shapes, count):
    return {name: shape for name, shape in shapes.items() if "blocks." not in name or int(name.split(".")[1]) < count}


def jobs(text_width):
    """By name: each takes a number of steps or tokens."""

    def picture(family, ranks, size, precision, fused):
        model = node("SearLoadDiffusionModel", unet_name=f"{family}.gguf", precision=precision, fuse=fused)
        for rank in ranks:
            model = with_lora(model, f"{family}{rank}.safetensors")
        model = node("SearFuseModel", model=model) if fused and ranks else model
        width, height, *frames = (side if GPU else min(side, 64) for side in size)
        if family == "flux":
            vae, blank = "sd", node("EmptySD3LatentImage", width=width, height=height, batch_size=1)
        else:
            vae, blank = (
                "wan2.1",
                node("EmptyHunyuanLatentVideo", width=width, height=height, length=frames[0], batch_size=1),
            )
        stand_in = node("SearFuseVAE", vae=node("MiniatureVAE", family=vae))
        vae = node("SearLoadVAE", vae_name=f"{vae}.safetensors") if GPU else stand_in
        width = text_width if family == "flux" else 4096
        return lambda steps: node("VAEDecode", samples=sampler(model, width, blank, 256, steps), vae=vae)

    def text(name, length, seed):
        clip = node("SearLoadLanguageModel", model_name=f"{name}.gguf")
        return lambda steps: text_node(clip, "x" * length, 8 * steps, seed, use_default_template=False)

    encoder = node("SearLoadTextEncoder", clip_name1="t5.gguf", type="chroma")
    return {
        "flux": picture("flux", (), (512, 512), "strict", False),
        "flux, LoRA": picture("flux", (32,), (640, 384), "strict", True),
        "flux, two LoRAs, fast": picture("flux", (8, 32), (768, 768), "fast", True),
        "wan": picture("wan", (), (320, 192, 9), "strict", True),
        "wan, LoRA": picture("wan", (8,), (208, 272, 5), "strict", False),
        "bonsai": text("bonsai_27b", 90, 1),
        "bonsai, long": text("bonsai_27b", 1150 if GPU else 100, None),
        "qwen": text("qwen3_8b", 70, 2),
        "t5": lambda steps: node("CLIPTextEncode", clip=encoder, text="a copper pan"),
    }


def digest(server, name, value):
    is_text = value["class_type"] == "TextGenerate"
    graph, (end,) = flatten(node("PreviewAny", source=value) if is_text else node("SaveTensor", value=value))
    output = server.run(graph)[end]
    if is_text:
        return output["text"][0]
    path = Path(output["path"][0])
    data = path.read_bytes()
    path.unlink()
    assert safetensors.torch.load(data)["value"].isfinite().all(), name
    return hashlib.sha256(data).hexdigest()


def cancel(server, name, value, after):
    done = threading.Event()

    def interrupt():
        while not done.wait(after):
            server.request("/interrupt", {})

    (thread := threading.Thread(target=interrupt)).start()
    try:
        with pytest.raises(WorkflowError, match="cancel"):
            digest(server, name, value)
    finally:
        done.set()
        thread.join()


def in_use_once_freed(server):
    server.free()
    (used,) = server.run({"0": node("MemoryInUse")})["0"]["used"]
    return used


@pytest.mark.parametrize("manager", [[], pytest.param(["--disable-dynamic-vram"], marks=pytest.mark.gpu)], ids=str)
def test_a_hundred_mixed_prompts(manager, tmp_path):
    """The card must be otherwise idle, since its free memory sets the limit."""
    text_width, own = write_models(ProbedServer(tmp_path)), random.Random(0)
    limit = ["--reserve-vram", str(torch.cuda.mem_get_info()[0] / measure.GIB - VRAM_GB - 1)] if GPU else []
    work, digests, levels, cancels = jobs(text_width), {}, [], 0
    with ProbedServer(tmp_path, *manager, *limit) as server:
        digest(server, "flux", work["flux"](1))  # torch runs a process's first attention with another kernel
        names, last = [], None
        for index in range(1, PROMPTS + 1):
            while not names or names[-1] == last:  # ComfyUI would answer a repeat from its cache
                names = own.sample(list(work), len(work))
            last = name = names.pop()
            if index % 6 == 0 and name != "t5":
                cancel(server, name, work[name](2000), own.uniform(0.05, 1.5))
                cancels += 1
            else:
                result = digest(server, name, work[name](2))
                assert digests.setdefault(name, result) == result, f"prompt {index}, {name}"
            if index % ROUND == 0:
                levels.append(in_use_once_freed(server))
                print(index, levels[-1], flush=True)
            elif index % 7 == 0:
                server.request("/free", {"unload_models": True})
        report = server.request("/sear/report")

    log = server.log.read_text(encoding="utf-8").partition("got prompt")[2]  # before it, ComfyUI may lack extras
    assert cancels and log and "Traceback" not in log and "memory leak" not in log and "retrying with tiled" not in log
    assert "pin_count" not in log  # asking dynamic VRAM for its free memory from inside a layer
    assert fusion_states(report) == {"fused"}
    assert not [v for op in report["ops"] for v in op["candidates"] if v["status"] == "raised"]
    if GPU:
        assert len(digests) == len(work)
        assert {op["op"] for op in report["ops"] if op["chosen"].startswith("triton")} >= {
            "linear",
            "conv3d",
            "project",
        }
        # By the second round every kernel has been compiled and tuned.
        assert not {what for what, slack in SLACK.items() if levels[-1][what] > levels[1][what] + slack}, levels
