"""A node that reads the scratch budget beside ComfyUI's own figures. ComfyUI loads this file on its own."""

import sys

import comfy.model_management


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


NODE_CLASS_MAPPINGS = {"ScratchBudget": ScratchBudget}
