"""Where a model belongs: in which of ComfyUI's folders, and whether on a given card."""

import itertools
import math
from collections.abc import Iterable, Mapping
from pathlib import PurePath
from typing import Any

from . import identity
from .identity import Kind

SPARE_BYTES = 3 << 29  # about what sampling a picture takes beside the weights
# The kinds that each folder's loaders take. Other packs keep a language model's sidecar beside it.
_FOLDERS = {
    "diffusion_models": (identity.DIFFUSION_MODEL,),
    "checkpoints": (identity.DIFFUSION_MODEL,),
    "text_encoders": (identity.TEXT_ENCODER, identity.LANGUAGE_MODEL, identity.VISION_SIDECAR),
    "LLM": (identity.LANGUAGE_MODEL, identity.VISION_SIDECAR),
    "vae": (identity.VAE,),
    "loras": (identity.LORA,),
    "controlnet": (identity.CONTROLNET, identity.LORA),  # a control LoRA is both
}
_OLDER_NAMES = {"unet": "diffusion_models", "clip": "text_encoders"}


def folder_of(path: PurePath) -> str | None:
    """Going by the last `models` in the path."""
    parts = path.parent.parts
    names = [name for parent, name in itertools.pairwise(parts) if parent.lower() == "models"]
    return names[-1] if names else None


def misplaced(found: Mapping[Kind, str], folder: str | None) -> tuple[str, str] | None:
    """The cause and the remedy, if no loader would take these models from that folder of ComfyUI's."""
    taken = _FOLDERS.get(_OLDER_NAMES.get(folder or "", folder or ""))
    if not found or taken is None or found.keys() & taken:
        return None
    kind, family = next(iter(found.items()))
    return f"is {identity.phrase(kind, family)}, but lies in models/{folder}", kind.advice()


def vram(tensors: Iterable[Any], main: Kind | None, card: int | None) -> dict[str, Any]:
    """Diffusion models and VAEs are held in at most 16 bits, and a VAE in no fewer."""

    def held(tensor: Any) -> int:
        halves = 2 * math.prod(tensor.shape)
        if main is identity.VAE:
            return int(halves)
        return int(min(tensor.nbytes, halves) if main is identity.DIFFUSION_MODEL else tensor.nbytes)

    weights = sum(map(held, tensors))
    return {"weights": weights, "card": card, "fits": None if card is None else weights + SPARE_BYTES <= card}
