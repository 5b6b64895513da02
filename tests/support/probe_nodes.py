"""Nodes for the test server: small VAEs in, and raw tensors and figures of memory out."""

import importlib
import os
import sys
import uuid

import comfy.model_management
import folder_paths
import psutil
import safetensors.torch
import torch


class SaveTensor:
    RETURN_TYPES = ()
    FUNCTION = "run"
    OUTPUT_NODE = True

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"value": ("*", {})}}

    def run(self, value):
        tensor = value["samples"] if isinstance(value, dict) else value[0][0] if isinstance(value, list) else value
        if tensor.is_nested:
            tensor = torch.cat([part.flatten() for part in tensor.unbind()])
        os.makedirs(folder_paths.get_output_directory(), exist_ok=True)
        path = os.path.join(folder_paths.get_output_directory(), f"{uuid.uuid4().hex}.safetensors")
        safetensors.torch.save_file({"value": tensor.contiguous()}, path)
        return {"ui": {"path": [path]}}


class MiniatureVAE:
    RETURN_TYPES = ("VAE",)
    FUNCTION = "run"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"family": ("STRING", {})}, "optional": {"known": ("BOOLEAN", {})}}

    def run(self, family, known=True):
        """Without `known`, ComfyUI's code counts as new to Sear until this node runs again."""
        pack = next(name for name in sys.modules if name.endswith(".host.bridge")).removesuffix(".host.bridge")
        vaes = importlib.import_module(f"{pack}.bench.vaes")
        source, digests = (
            importlib.import_module(f"{pack}.host.fusion.{name}") for name in ("source", "known_digests")
        )
        source.KNOWN_DIGESTS, source._traced = digests.KNOWN_DIGESTS if known else {}, {}
        vae = vaes.build(vaes.FAMILIES[family], miniature=True)
        vae.first_stage_model.decode_noise_scale = 0  # LTX's, which has no seed
        return (vae,)


class MemoryInUse:
    RETURN_TYPES = ()
    FUNCTION = "run"
    OUTPUT_NODE = True

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {}}

    def run(self):
        process, (free, total) = psutil.Process(), torch.cuda.mem_get_info() if torch.cuda.is_available() else (0, 0)
        ram = process.memory_info()
        used = {"ram": ram.rss - getattr(ram, "shared", 0), "tensors": torch.cuda.memory_allocated()}
        return {"ui": {"used": [{**used, "card": total - free, "threads": process.num_threads()}]}}


class ScratchBudget:
    RETURN_TYPES = ()
    FUNCTION = "run"
    OUTPUT_NODE = True

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"model": ("MODEL",), "after": ("LATENT",)}}

    def run(self, model, after):
        bridge = next(module for name, module in sys.modules.items() if name.endswith(".host.bridge"))
        device = model.load_device
        ours, free = bridge.DISPATCHER.hooks.scratch_budget(device), comfy.model_management.get_free_memory(device)
        hosts, again = model.get_free_memory(device), comfy.model_management.get_free_memory(device)
        return {"ui": {"releasable": [ours - free, hosts - again]}}


class Replaying:
    RETURN_TYPES = ("MODEL",)
    FUNCTION = "run"

    @classmethod
    def INPUT_TYPES(cls):
        optional = {"cancel": ("BOOLEAN", {}), "full": ("BOOLEAN", {})}
        return {"required": {"model": ("MODEL",), "on": ("BOOLEAN", {})}, "optional": optional}

    @classmethod
    def IS_CHANGED(cls, **_):
        return float("nan")

    def run(self, model, on, cancel=False, full=False):
        """Whatever the clock says. `cancel` presses Cancel as the next recording begins. `full` is for the card."""
        run = next(module for name, module in sys.modules.items() if name.endswith(".host.fusion.forward.run"))
        settled = run.Residence.settled

        def cancelling(residence):
            run.Residence.settled = settled
            comfy.model_management.interrupt_current_processing()
            return settled(residence)

        run.Residence.settled = cancelling if cancel else settled
        run.Room.is_ample = lambda *_: not full
        verdict = next(module for name, module in sys.modules.items() if name.endswith(".host.fusion.forward.verdict"))
        verdict.Verdict.is_short, verdict.Verdict.pays = True, lambda _, replays: replays > 1
        comfy.model_management.args.disable_cuda_graphs = not on
        return (model,)


NODES = (SaveTensor, MiniatureVAE, MemoryInUse, ScratchBudget, Replaying)
NODE_CLASS_MAPPINGS = {cls.__name__: cls for cls in NODES}
