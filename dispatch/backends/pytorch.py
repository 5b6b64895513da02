"""torch's own kernels, and those of the libraries that come with it."""

from typing import TYPE_CHECKING

from .record import Backend
from .self_test import rms_rope_error

if TYPE_CHECKING:
    import torch


def _version() -> str:
    import torch

    return str(torch.__version__)


def _self_test(device: "torch.device") -> float:
    from ...fused.transformer.rms_rope import rms_rope_

    return rms_rope_error(rms_rope_, device)


TORCH = Backend(
    "torch",
    _version,
    problem=lambda *functions: None,
    remedy=lambda: "Update the GPU's driver, and install a torch that is built for this GPU",
    self_test=_self_test,
    needs_gpu=False,
)
