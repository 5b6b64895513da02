"""Replaces the `forward` of a model's blocks through its patcher, where that is known to be safe.

Clones of a patcher share one module tree, on which the patches of the last one loaded stay in place. So a
replacement acts only inside `fused_run`, and code that reaches the modules any other way gets stock behaviour.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import comfy.ops
import torch

from ..dispatch import DISPATCHER
from ..dispatch.records import BlockNote

_run_state: ContextVar[dict[Any, Any] | None] = ContextVar("sear_run_state", default=None)


@dataclass(frozen=True)
class Replacement:
    path: str
    expected: type  # the block's exact class
    forward: Callable[..., Any]  # takes the block, then the same parameters as the forward that it replaces
    bypassed: tuple[str, ...] = ()  # children whose own forward it never calls


class _Patch:
    def __init__(self, block: torch.nn.Module, forward: Callable[..., Any]) -> None:
        self._block, self._forward = block, forward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if _run_state.get() is None:
            return stock_forward(self._block, *args, **kwargs)
        comfy.ops.run_every_op()  # Cancel; the host checks for it in the layers that we bypass
        return self._forward(self._block, *args, **kwargs)


def stock_forward(block: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
    return type(block).forward(block, *args, **kwargs)  # block.forward may be a live patch


@contextlib.contextmanager
def fused_run() -> Iterator[None]:
    token = _run_state.set({})
    try:
        yield
    finally:
        _run_state.reset(token)


def run_state() -> dict[Any, Any]:
    """Room for what a replacement keeps during one encode or decode, and no longer."""
    state = _run_state.get()
    assert state is not None, "replacements only run inside fused_run"
    return state


@contextlib.contextmanager
def parameters(layer: torch.nn.Module, x: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor | None]]:
    """A layer's weight and bias, ready for `x`. Under dynamic VRAM, `layer.weight` itself stays on the CPU."""
    weight, bias, lease = comfy.ops.cast_bias_weight(layer, x, offloadable=True)
    try:
        yield weight, bias
    finally:
        comfy.ops.uncast_bias_weight(layer, weight, bias, lease)


def remove_ours(patcher: Any) -> None:
    patcher.object_patches = {key: obj for key, obj in patcher.object_patches.items() if not isinstance(obj, _Patch)}


def install(patcher: Any, family: str, replacements: Iterable[Replacement]) -> None:
    foreign = set(patcher.object_patches)
    for replacement in replacements:
        block = patcher.model.get_submodule(replacement.path)
        if reason := _objection(block, replacement, foreign):
            DISPATCHER.note(BlockNote(family, replacement.path, "passed through", reason))
        else:
            patcher.add_object_patch(f"{replacement.path}.forward", _Patch(block, replacement.forward))
            DISPATCHER.note(BlockNote(family, replacement.path, "fused", ""))


def _parameter_names(forward: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(forward).parameters)[1:]


def _objection(block: torch.nn.Module, replacement: Replacement, foreign: set[str]) -> str | None:
    if type(block) is not replacement.expected:
        return f"is a {type(block).__name__}, not ComfyUI's {replacement.expected.__name__}"
    theirs, ours = _parameter_names(type(block).forward), _parameter_names(replacement.forward)
    if theirs != ours:
        return f"its forward takes ({', '.join(theirs)}) in this ComfyUI, and Sear knows ({', '.join(ours)})"
    for child in ("", *replacement.bypassed):
        module, path = block.get_submodule(child), f"{replacement.path}.{child}".rstrip(".")
        # Unpatching leaves the class's own method bound on the instance.
        current = vars(module).get("forward")
        replaced = not (current is None or isinstance(current, _Patch))
        replaced = replaced and getattr(current, "__func__", None) is not type(module).forward
        rewritten = type(module).forward.__module__.partition(".")[0] not in ("comfy", "torch")
        hooked = bool(child and (module._forward_hooks or module._forward_pre_hooks))
        if replaced or rewritten or hooked or {path, f"{path}.forward"} & foreign:
            return f"another pack has patched {path}"
    return None
