"""Says so when a diffusion model is given the conditioning of another model's text encoder."""

import contextlib
import traceback
from collections.abc import Iterator, Mapping
from typing import Any

import comfy.model_base
import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from ..gguf import ModelFileError

# T5-XXL and UMT5-XXL have one width, so either's conditioning runs through the other's models, and means nothing there.
_LOOKALIKES = (
    (comfy.model_base.WAN21, "t5xxl", "T5", "UMT5 with the type wan"),
    (comfy.model_base.Flux, "umt5xxl", "UMT5", "the text encoder of this model, with its own type"),
)
_encoders = WeakTensorKeyDictionary()


def remember(text: Any, encoder: torch.nn.Module) -> None:
    """Beside the tensor, so that the conditioning stays exactly the stock loader's."""
    if isinstance(text, Tensor):
        _encoders[text] = {name for name, _ in encoder.named_children()}


@contextlib.contextmanager
def explained(path: str, model: Any, prompts: Mapping[str, list[dict[str, Any]]]) -> Iterator[None]:
    """Surrounds a sampling run on these prompts."""
    given = [part.get("cross_attn") for prompt in prompts.values() for part in prompt]
    texts = [text for text in given if isinstance(text, Tensor) and text.dim()]
    for family, encoder, noun, right in _LOOKALIKES:
        if isinstance(model, family) and any(encoder in _encoders.get(text, ()) for text in texts):
            cause = f"was given conditioning from {noun}, which is another model's text encoder"
            raise ModelFileError(path, cause, f"encode the prompt with {right}")
    try:
        yield
    except (RuntimeError, ValueError) as error:
        if (widths := _misfit(error)) and any(text.shape[-1] == widths[0] for text in texts):
            cause = f"takes conditioning of width {widths[1]}, and was given another model's, of width {widths[0]}"
            remedy = "encode the prompt with the text encoder and the type that this model was made for"
            raise ModelFileError(path, cause, remedy) from error
        raise


def _misfit(error: Exception) -> tuple[int, int] | None:
    """If a layer failed on an input of the wrong width, that width and its own. No one setting holds the latter."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        layer, given = frame.f_locals.get("self"), frame.f_locals.get("input", frame.f_locals.get("x"))
        if isinstance(layer, torch.nn.Module) and isinstance(given, Tensor) and given.dim():
            own = getattr(layer, "in_features", None) or (getattr(layer, "normalized_shape", None) or [None])[-1]
            if own not in (None, given.shape[-1]):
                return given.shape[-1], own
    return None
