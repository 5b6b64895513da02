"""Nodes for the tests of `comfy-sear run`, which stall, fail, crash and save as other people's nodes do."""

import errno
import io
import json
import os
import sys
import time
from pathlib import Path
from unittest import mock

import comfy.model_management
import comfy.utils
import folder_paths
import nodes
import torch
from PIL import Image, PngImagePlugin

if os.environ.get("NO_HARD_LINKS"):  # as on exFAT
    os.link = mock.Mock(side_effect=PermissionError(errno.EPERM, "Operation not permitted"))


class Act:
    """Appends its process's id to the file `journal`, and then does as it is told."""

    RETURN_TYPES = ("*",)
    FUNCTION = "run"
    OUTPUT_NODE = True

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"action": ("STRING", {}), "journal": ("STRING", {})}, "optional": {"after": ("*", {})}}

    def run(self, action, journal, after=None):
        with open(journal, "a") as file:
            print(os.getpid(), file=file)
        first = len(Path(journal).read_text().split()) == 1
        if action == "raise":
            raise ValueError("the pan is too hot")
        if action == "crash" or (action == "crash once" and first):
            os._exit(9)
        while (action == "stall" or (action == "stall once" and first)) and not os.path.exists(f"{journal}.go"):
            comfy.model_management.throw_exception_if_processing_interrupted()
            time.sleep(0.05)
        if action == "count":
            bar = comfy.utils.ProgressBar(200)
            for _ in range(200):
                bar.update(1)
        return {"ui": {"text": [action]}, "result": (action,)}


class Show:
    RETURN_TYPES = ()
    FUNCTION = "run"
    OUTPUT_NODE = True

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"ui": ("STRING", {})}}

    def run(self, ui):
        return {"ui": json.loads(ui)}


class SaveUnlisted:
    """As ModelSave does."""

    RETURN_TYPES = ()
    FUNCTION = "run"
    OUTPUT_NODE = True

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {}}

    def run(self):
        folder = Path(folder_paths.get_output_directory(), "checkpoints")
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "unlisted.bin").write_bytes(b"weights")
        return {}


class SaveThreeOfFour:
    """Has SaveImage write half of the last of four pictures, and acts. Before, it saves in two other ways."""

    RETURN_TYPES = ()
    FUNCTION = "run"
    OUTPUT_NODE = True
    INPUT_TYPES = Act.INPUT_TYPES

    def run(self, action, journal, after=None):
        output, count = Path(folder_paths.get_output_directory()), iter(range(4))
        comfy.utils.save_torch_file({"weight": torch.ones(2)}, str(output / "step.safetensors"))
        with open(output / "drawing.svg", "wb") as file:
            file.write(b"<svg/>")
        (output / "begun.png").write_bytes(b"\x89PNG")

        def encode(image, file, name):
            PngImagePlugin._save(image, whole := io.BytesIO(), name)
            file.write(whole.getvalue()[:60])
            file.flush()
            if next(count) == 3:
                Act().run(action, journal)
            file.write(whole.getvalue()[60:])

        with mock.patch.dict(Image.SAVE, PNG=encode):
            return {"ui": nodes.SaveImage().save_images(torch.rand(4, 16, 16, 3), "batch")["ui"]}


class SaveUnderOneName:
    """Writes over its last file, and deletes a picture that it needed only on the way."""

    RETURN_TYPES = ()
    FUNCTION = "run"
    OUTPUT_NODE = True

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"text": ("STRING", {})}}

    def run(self, text):
        output = Path(folder_paths.get_output_directory())
        Image.new("RGB", (8, 8)).save(output / "frame.png")
        (output / "report.json").write_bytes(b"draft")
        (output / "report.json").write_bytes(b"a node's")
        descriptor = os.open(output / "same.bin", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)  # as other programs do
        os.write(descriptor, text.encode())
        os.close(descriptor)
        (output / "frame.png").unlink()
        return {"ui": {"files": [{"filename": "same.bin", "subfolder": "", "type": "output"}]}}


class Surroundings:
    RETURN_TYPES = ()
    FUNCTION = "run"
    OUTPUT_NODE = True

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {}}

    def run(self):
        bridges = [module for name, module in list(sys.modules.items()) if name.endswith(".host.bridge")]
        facts = {
            "packs": [str(Path(module.__file__).parents[1]) for module in bridges],
            "choices": [str(module.DISPATCHER.hooks.cache_dir()) for module in bridges],
            "loras": folder_paths.get_filename_list("loras"),
            "device": comfy.model_management.get_torch_device().type,
            "gpus": os.environ.get("CUDA_VISIBLE_DEVICES"),
        }
        return {"ui": {"text": [json.dumps(facts)]}}


NODE_CLASS_MAPPINGS = {
    cls.__name__: cls for cls in (Act, Show, SaveUnlisted, SaveThreeOfFour, SaveUnderOneName, Surroundings)
}
