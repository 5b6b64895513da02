"""Changes loaded files, before and in the middle of every use of their models, and prints what happens.

It ends with a bus error that has nothing to do with Sear.
"""

import mmap
import os
import shutil
import sys
import unittest.mock
from pathlib import Path

import safetensors.torch
import torch

from comfy_sear.headless.locate import import_comfyui

sys.path.insert(0, str(Path(__file__).parent.parent))
import_comfyui(Path.cwd())

import comfy.model_management  # noqa: E402
import comfy.model_patcher  # noqa: E402
import comfy.sd  # noqa: E402
from comfy_extras.nodes_model_merging import ModelMergeSimple, ModelSave  # noqa: E402

from comfy_sear.dispatch import Settings  # noqa: E402
from comfy_sear.gguf import ModelFileError  # noqa: E402
from comfy_sear.host.load import diffusion, text_encoder  # noqa: E402
from comfy_sear.host.load.language import LanguageClip  # noqa: E402
from support import language, oracle_weights  # noqa: E402
from support.patching import LAYER, encode, sample  # noqa: E402

torch.set_num_threads(4)  # several threads may fault at once
os.environ["SEAR_TUNE"] = "off"
SETTINGS = Settings(backend="torch")


def fresh():
    Path("flux.gguf").unlink(missing_ok=True)
    return diffusion.load(shutil.copy("whole.gguf", "flux.gguf"), SETTINGS)


def cut(value=None, name="flux.gguf"):
    os.truncate(name, 1 << 12)
    return value


def used(model):
    sample(model)
    return model


def make_room():
    model = cut(used(fresh()))
    model.partially_unload(model.offload_device, model.model_size() // 2)
    comfy.model_management.unload_all_models()


def merged_into(first):
    return ModelMergeSimple().merge(first, fresh(), 0.5)[0]


def overwrite(name="flux.gguf"):
    """With other weights, and the size and date that it had."""
    before = os.stat(name)
    with open(name, "r+b") as file:
        file.seek(before.st_size // 2)
        file.write(b"\x01" * 4096)
    os.utime(name, ns=(before.st_atime_ns, before.st_mtime_ns))


def recopy(name):
    shutil.copy(name, "copy")
    shutil.copy("copy", name)


def midway(model, layer, change):
    """The weights are read from the file after the change, unless a GPU has them."""
    patcher = getattr(model, "patcher", model)
    patcher.get_model_object(layer).register_forward_pre_hook(lambda *_: change())
    return model


def moved():
    os.chmod("flux.gguf", 0o600)
    os.replace(shutil.copy("t5.gguf", "part"), "flux.gguf")


def in_fp8():
    """The host keeps its quantised weights in its own mapping of the file."""
    tensors = {key: value.half() for key, value in oracle_weights("whole.gguf").items()}
    name = LAYER.removeprefix("diffusion_model.")
    tensors |= {f"{name}.weight": tensors[f"{name}.weight"].to(torch.float8_e4m3fn), "scaled_fp8": torch.zeros(2)}
    safetensors.torch.save_file(tensors | {f"{name}.scale_weight": torch.ones(())}, "flux.safetensors")
    return diffusion.load("flux.safetensors", SETTINGS)


def t5():
    return text_encoder.load([shutil.copy("t5.gguf", "encoder.gguf")], "chroma", None, False, SETTINGS)


def generate(change):
    path, _ = language.miniature(Path.cwd(), "llama", type_name="Q8_0", name="llm.gguf")
    clip = LanguageClip(str(path), "auto", SETTINGS)
    step = clip.engine.generate

    def tokens(*args):
        for token in step(*args):
            yield token
            change(name="llm.gguf")

    clip.engine.generate = tokens
    clip.generate([5, 9], False, 3)


def loading():
    read = comfy.sd.load_diffusion_model_state_dict
    with unittest.mock.patch.object(comfy.sd, read.__name__, lambda *args, **kwargs: read(*cut(args), **kwargs)):
        fresh()


def moving():
    load = comfy.model_patcher.ModelPatcher.load
    model = fresh()
    with unittest.mock.patch.object(comfy.model_patcher.ModelPatcher, "load", lambda *a, **k: load(*cut(a), **k)):
        sample(model)


T5_LAYER = "t5xxl.transformer.encoder.block.1"
USES = {
    "loading": loading,
    "moving to the device": moving,
    "the last step": lambda: sample(midway(fresh(), LAYER, cut)),
    "a step, in place": lambda: sample(midway(fresh(), LAYER, overwrite)),
    "a step, with the same bytes": lambda: sample(midway(fresh(), LAYER, lambda: recopy("flux.gguf"))),
    "a step of a safetensors model": lambda: sample(midway(in_fp8(), LAYER, lambda: cut(name="flux.safetensors"))),
    "saving a safetensors model": lambda: ModelSave().save(cut(in_fp8(), "flux.safetensors"), "model"),
    "the middle of encoding": lambda: encode(midway(t5(), T5_LAYER, lambda: cut(name="encoder.gguf"))),
    "generating": lambda: generate(cut),
    "generating, in place": lambda: generate(overwrite),
    "renaming another over it": lambda: sample(midway(fresh(), LAYER, moved)),
    "the first run": lambda: sample(cut(fresh())),
    "a later run": lambda: sample(cut(used(fresh()))),
    "the next step": lambda: sample(fresh(), steps=2, callback=lambda *_: cut()),
    "saving": lambda: ModelSave().save(cut(fresh()), "model"),
    "reading a weight": lambda: cut(fresh()).model_state_dict()[f"{LAYER}.weight"].sum(),
    "patching a weight": lambda: cut(fresh()).patch_weight_to_device(f"{LAYER}.weight", return_weight=True),
    "a merge into a GGUF model": lambda: sample(cut(merged_into(diffusion.load("whole.gguf", SETTINGS)))),
    "a merge into a stock model": lambda: sample(
        cut(merged_into(comfy.sd.load_diffusion_model_state_dict(oracle_weights("whole.gguf"))))
    ),
    "encoding": lambda: encode(cut(t5(), "encoder.gguf")),
    "making room": make_room,
    "loading it again": lambda: sample(fresh()),
}

for name, use in USES.items():
    try:
        with torch.inference_mode():
            use()
        print(name, "-> done", flush=True)
    except ModelFileError as error:
        print(name, "->", error, flush=True)

with open(shutil.copy("t5.gguf", "other"), "r+b") as other:
    pages = mmap.mmap(other.fileno(), 0)
    other.truncate(0)
    print("another mapping ->", pages[0], flush=True)
