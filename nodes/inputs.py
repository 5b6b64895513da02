"""Inputs that several nodes share."""

from typing import Any

from comfy_api.latest import io

from ..dispatch import BACKENDS, PRECISIONS
from ..gguf import shards

CATEGORY = "sear"
NONE = "none"  # among the choices of an optional file
STRICT = "strict: about as exact as stock ComfyUI."
VAE_PRECISION = f"{STRICT} fast: changes nothing unless the VAE runs in float16, and then allows 2% error a layer."


class Files(list[str]):
    """A file input's choices. A set of shards is listed once, and any of its names passes ComfyUI's validation.

    A node's own validation would blame every file input for one missing file, in an error that the editor never clears.
    """

    def __contains__(self, name: object) -> bool:
        if super().__contains__(name):
            return True
        is_shard = isinstance(name, str) and shards.place(name) is not None
        return is_shard and len(shards.listed_once([*self, str(name)])) == len(shards.listed_once(self))


def kernel_inputs(precision_tooltip: str, inherit: str | None = None, default: str = "strict") -> list[Any]:
    """`inherit` names a further precision, the default, which keeps that of the input model."""
    precisions = [inherit, *PRECISIONS] if inherit else list(PRECISIONS)
    return [
        io.Combo.Input(
            "precision",
            options=precisions,
            default=inherit or default,
            optional=True,
            tooltip=precision_tooltip,
        ),
        io.Combo.Input(
            "backend",
            options=list(BACKENDS),
            default="auto",
            optional=True,
            tooltip="auto: the fastest kernel that passes Sear's check. triton, kitchen, cuda: prefer those. "
            "torch: plain PyTorch, which is slower and rules the kernels out.",
        ),
    ]
