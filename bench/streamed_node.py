"""The node through which the `streamed` suite measures inside a server. ComfyUI loads this file on its own."""

import importlib
import os
import sys
import uuid
from typing import Any

import comfy.memory_management
import comfy.model_management
import comfy_aimdo.control
import folder_paths
import safetensors.torch


def _pack(module: str) -> Any:
    name = next(name for name in sys.modules if name.endswith(".host.bridge")).removesuffix(".host.bridge")
    return importlib.import_module(f"{name}.{module}")


class SearBenchSteps:
    RETURN_TYPES = ()
    FUNCTION = "run"
    OUTPUT_NODE = True

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        sizes = {name: ("INT", {"max": 1 << 50}) for name in ("side", "text_width", "timed_steps", "reserve")}
        return {"required": {"model": ("MODEL",), **sizes}}

    @classmethod
    def IS_CHANGED(cls, **_: Any) -> float:
        return float("nan")

    def run(self, model: Any, side: int, text_width: int, timed_steps: int, reserve: int) -> dict[str, Any]:
        host, measure = comfy.model_management, _pack("bench.measure")
        host.unload_all_models()
        host.EXTRA_RESERVED_VRAM = reserve  # with the next lines, what --reserve-vram sets
        if comfy.memory_management.aimdo_enabled:
            comfy_aimdo.control.lib.set_simple_vram_headroom(reserve)

        sampler = _pack("bench.sampling").Sampler((1, 16, side, side), text_width, timed_steps)
        result = sampler.sample(model)
        step_ms, added_gib = measure.with_peak(lambda: sampler.step_ms(model))
        path = os.path.join(folder_paths.get_output_directory(), f"{uuid.uuid4().hex}.safetensors")
        os.makedirs(os.path.dirname(path), exist_ok=True)
        safetensors.torch.save_file({"result": result.contiguous()}, path)
        facts = {
            "path": path,
            "step_ms": step_ms,
            "dynamic": model.is_dynamic(),
            "model_bytes": model.model_size(),
            "resident_bytes": model.loaded_size(),
            "pinned_bytes": host.TOTAL_PINNED_MEMORY,
            "peak_gib": None if added_gib is None else added_gib + model.loaded_size() / measure.GIB,
            "ops": measure.ops_used(model.load_device),
        }
        return {"ui": {"facts": [facts]}}


NODE_CLASS_MAPPINGS = {"SearBenchSteps": SearBenchSteps}
