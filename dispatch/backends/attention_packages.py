"""FlashAttention and SageAttention, for those who have installed them."""

import functools
from typing import TYPE_CHECKING

from .record import Backend, Problem, installed_version, load
from .self_test import attention_error

if TYPE_CHECKING:
    import torch


def _package(name: str, module: str, kernel: str, tolerance: float = Backend.tolerance) -> Backend:
    remedy = f"Install a build of {module} for this torch and GPU, or uninstall it"

    def problem(*functions: str) -> Problem | None:
        if installed_version(module) is None:
            return Problem(f"needs the package {module}", expected=True)
        found, failure = load(module)
        return None if found else Problem(f"cannot be imported ({failure})", remedy)

    def self_test(device: "torch.device") -> float:
        from ...fused.attention import libraries

        return attention_error(getattr(libraries, kernel), device)

    version = functools.partial(installed_version, module)
    return Backend(name, version, problem, lambda: remedy, self_test, optional=True, tolerance=tolerance)


FLASH = _package("flash", "flash_attn", "flash_attention")
SAGE = _package("sage", "sageattention", "sage_attention", tolerance=3e-2)
