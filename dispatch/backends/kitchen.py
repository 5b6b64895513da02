"""comfy-kitchen's CUDA back end."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from .record import Backend, Problem, installed_version, load, pip_install
from .self_test import rms_rope_error

if TYPE_CHECKING:
    import torch

UPDATE_COMFYUI = "Update ComfyUI and its requirements, which pin comfy-kitchen's version"
_UNREGISTERED = ("int8_attention",)  # which its registry does not list


def _version() -> str | None:
    return installed_version("comfy-kitchen")


def _problem(*functions: str) -> Problem | None:
    import torch

    module, failure = load("comfy_kitchen")
    if module is None:
        remedy = f"In ComfyUI's folder, run: {pip_install('-r requirements.txt')}"
        return Problem(f"needs comfy-kitchen ({failure})", remedy)
    if torch.version.hip:
        return Problem("needs an NVIDIA GPU", expected=True)
    cuda = module.registry.list_backends().get("cuda", {})
    if cuda.get("disabled"):
        return Problem(
            "needs comfy-kitchen's CUDA back end, which ComfyUI turns off unless torch is built for CUDA 13 or later",
            f"Update the GPU's driver, and replace torch {torch.__version__} with a build for CUDA 13 (cu130) or later",
            expected=True,
        )
    if not cuda.get("available"):
        cause = cuda.get("unavailable_reason") or "not loaded"
        return Problem(f"needs comfy-kitchen's CUDA back end ({cause})", _remedy())
    has = {*cuda["capabilities"], *(name for name in _UNREGISTERED if hasattr(module, name))}
    if lacking := [function for function in functions if function not in has]:
        return Problem(f"needs a comfy-kitchen with {', '.join(lacking)}, got {_version()}", UPDATE_COMFYUI)
    return None


def _remedy() -> str:
    command = pip_install(f"--force-reinstall --no-deps comfy-kitchen=={_version()}")
    return f"Update the GPU's driver, and reinstall comfy-kitchen: {command}"


def _self_test(device: "torch.device") -> float:
    from ...fused import kitchen

    return rms_rope_error(kitchen.norm_then_rope_ if _problem("rms_rope_split_half_") else kitchen.rms_rope_, device)


def _set_up(import_comfyui: Callable[[], bool]) -> None:
    """ComfyUI switches the CUDA back end off for older builds of torch. Without ComfyUI, its rule is applied here."""
    import torch

    module, _ = load("comfy_kitchen")
    if module and not import_comfyui() and int((torch.version.cuda or "0").split(".")[0]) < 13:
        module.registry.disable("cuda")


KITCHEN = Backend(
    "kitchen",
    _version,
    _problem,
    _remedy,
    _self_test,
    functions=(
        *("adaln", "apply_rope1", "fp16_conv3d", "group_norm_silu_pad3d", "rms_adaln", "rms_rope_split_half_"),
        *_UNREGISTERED,
    ),
    set_up=_set_up,
)
