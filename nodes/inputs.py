"""Inputs that several nodes share."""

from typing import Any

from comfy_api.latest import io

from ..dispatch import BACKENDS, PRECISIONS

CATEGORY = "sear"


def kernel_inputs() -> list[Any]:
    return [
        io.Combo.Input(
            "precision",
            options=list(PRECISIONS),
            default="strict",
            optional=True,
            tooltip="strict: only kernels about as exact as stock ComfyUI. fast: also lossy ones, up to 2% error.",
        ),
        io.Combo.Input(
            "backend",
            options=list(BACKENDS),
            default="auto",
            optional=True,
            tooltip="auto takes the fastest correct kernel on this GPU. torch switches every kernel off.",
        ),
    ]
