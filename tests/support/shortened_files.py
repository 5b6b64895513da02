"""Cuts loaded files short, uses their models in every way, and prints what happens. A bus error would end it."""

import os
import shutil
import sys
from pathlib import Path

import torch

from comfy_sear.host.locate import import_comfyui

sys.path.insert(0, str(Path(__file__).parent.parent))
import_comfyui(Path.cwd())

import comfy.model_management  # noqa: E402
import comfy.sd  # noqa: E402
from comfy_extras.nodes_model_merging import ModelMergeSimple, ModelSave  # noqa: E402

from comfy_sear.dispatch import Settings  # noqa: E402
from comfy_sear.gguf import ModelFileError  # noqa: E402
from comfy_sear.host import diffusion, text_encoder  # noqa: E402
from support import oracle_weights  # noqa: E402
from support.patching import LAYER, encode, sample  # noqa: E402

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


USES = {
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
    "encoding": lambda: encode(cut(text_encoder.load(["t5.gguf"], "chroma", None, False, SETTINGS), "t5.gguf")),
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
