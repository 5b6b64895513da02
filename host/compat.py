"""Every probe of what this ComfyUI has. Versions are named for the reader alone: forks and nightlies mix features."""

import contextlib
import threading
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import comfy.model_prefetch
from torch import Tensor

_thread = threading.local()


@contextlib.contextmanager
def unrecorded() -> Iterator[None]:
    """Pauses the allocation recorder ("Comfy compiler", after 0.33), for which one failed allocation ends the prompt.

    The host's pause does not count how often it was entered, so only the outermost of ours uses it.
    """
    pause = getattr(comfy.model_prefetch, "pause_malloc_graph", None)
    if pause is None or getattr(_thread, "paused", False):
        yield
        return
    _thread.paused = True
    try:
        with pause(sync=True):
            yield
    finally:
        _thread.paused = False


def attention_choice(block: Any) -> dict[str, Any]:
    """The keyword for the attention that a checkpoint has chosen for this block (after 0.33)."""
    choice = getattr(block, "comfy_attention", None)
    return {} if choice is None else {"preferred_attention": choice}


def handed_over(host: ModuleType, *tensors: Tensor) -> list[Any]:
    """q, k and v as the blocks of `host` pass them. From 0.33, some let the attention free each once it is done."""
    container = getattr(host, "AttentionTensorContainer", None)
    return [tensor if container is None else container(tensor) for tensor in tensors]


def runs_in_chunks(host: ModuleType, x: Tensor, options: dict[str, Any], ranges: Any) -> bool:
    """Whether Flux's blocks take this stream a part at a time to save memory (after 0.33)."""
    return hasattr(host, "chunk_tokens") and bool(host.chunk_tokens(x, options, ranges))


def take_model_state(keywords: dict[str, Any]) -> Any:
    """Takes out the conversation that Generate Text passes (after 0.33). The input has had two names."""
    states = [keywords.pop(name, None) for name in ("model_state", "state")]
    return next((state for state in states if state is not None), None)


def state_contents(state: Any) -> tuple[Any, Any]:
    """A model state's metadata and tensors (after 0.33). Some versions have the latter only in a file."""
    return getattr(state, "metadata", None), getattr(state, "tensors", None)
