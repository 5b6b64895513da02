"""The nodes through which the benchmark measures inside a server. ComfyUI loads this file on its own."""

import hashlib
import importlib
import json
import os
import sys
import uuid
from typing import Any

import comfy.memory_management
import comfy.model_management
import comfy_aimdo.control
import folder_paths
import safetensors.torch
import torch


def _suite(name: str) -> Any:
    pack = next(name for name in sys.modules if name.endswith(".host.bridge")).removesuffix(".host.bridge")
    return importlib.import_module(f"{pack}.bench.{name}")


class SearBenchFamily:
    RETURN_TYPES = ()
    FUNCTION = "run"
    OUTPUT_NODE = True

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"given": ("STRING", {})}}

    def run(self, given: str) -> dict[str, Any]:
        return {"ui": {"facts": [_suite("defaults").in_server(**json.loads(given))]}}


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

    def run(self, model: Any, reserve: int, **sizes: int) -> dict[str, Any]:
        comfy.model_management.unload_all_models()
        comfy.model_management.EXTRA_RESERVED_VRAM = reserve  # with the next lines, what --reserve-vram sets
        if comfy.memory_management.aimdo_enabled:
            comfy_aimdo.control.lib.set_simple_vram_headroom(reserve)
        facts = dict(vars(_suite("streamed").timed(model, **sizes)))
        facts["path"] = os.path.join(folder_paths.get_output_directory(), f"{uuid.uuid4().hex}.safetensors")
        os.makedirs(folder_paths.get_output_directory(), exist_ok=True)
        safetensors.torch.save_file({"result": facts.pop("result").contiguous()}, facts["path"])
        return {"ui": {"facts": [facts]}}


class SearBenchConditioning:
    RETURN_TYPES = ("CONDITIONING",)
    FUNCTION = "run"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {name: ("INT", {"max": 1 << 16}) for name in ("width", "tokens")}}

    def run(self, width: int, tokens: int) -> tuple[Any]:
        generator = torch.Generator().manual_seed(0)
        text, pooled = torch.randn(1, tokens, width, generator=generator), torch.randn(1, 768, generator=generator)
        return ([[text, {"pooled_output": pooled}]],)


class SearBenchDigest:
    RETURN_TYPES = ()
    FUNCTION = "run"
    OUTPUT_NODE = True

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"value": ("*", {})}}

    def run(self, value: str | torch.Tensor) -> dict[str, Any]:
        data = value.encode() if isinstance(value, str) else value.float().cpu().numpy().tobytes()
        return {"ui": {"text": [hashlib.sha256(data).hexdigest()]}}


NODE_CLASS_MAPPINGS = {
    node.__name__: node for node in (SearBenchFamily, SearBenchSteps, SearBenchConditioning, SearBenchDigest)
}
