"""Connects the dispatcher to ComfyUI's memory manager, Cancel button, user folder and websocket."""

import logging
from pathlib import Path
from typing import Any

import comfy.memory_management
import comfy.model_management
import folder_paths
import torch

from ..dispatch import DISPATCHER, HostHooks, backends
from . import compat
from .api import events, summary

log = logging.getLogger("sear")


def _scratch_budget(device: torch.device) -> float:
    """What is free, and what dynamic VRAM could release.

    ModelPatcher.get_free_memory counts the same, but inside a layer it logs a warning for each page that is in use.
    """
    models = (model for model in comfy.model_management.loaded_models() if model is not None and model.is_dynamic())
    held = (m.loaded_size() - m.model.model_loaded_weight_memory for m in models if m.load_device == device)
    return float(comfy.model_management.get_free_memory(device) + max(sum(held) - compat.PINNED_BYTES.get(), 0))


def device() -> torch.device:
    chosen: torch.device = comfy.model_management.get_torch_device()
    return chosen


def connect() -> None:
    DISPATCHER.hooks = HostHooks(
        scratch_budget=_scratch_budget,
        check_cancel=comfy.model_management.throw_exception_if_processing_interrupted,
        is_out_of_memory=comfy.model_management.is_oom,
        cache_dir=lambda: Path(folder_paths.get_system_user_directory("sear")),
        # Dynamic VRAM may evict weights inside any allocation, which a capture does not survive.
        may_capture=lambda: not comfy.memory_management.aimdo_enabled,
        unrecorded=compat.unrecorded,
        show_tuning=events.show_tuning,
    )
    if device().type == "cuda" and (problem := backends.TRITON.state("cuda")[1]):
        log.warning("Sear: the Triton back end %s", problem)


def report() -> dict[str, Any]:
    return {**DISPATCHER.report(device()), "prompt": summary.of_latest()}
