"""Replaces methods of a model's blocks, usually `forward`, through its patcher, where that is known to be safe.

Clones of a patcher share one module tree, on which the patches of the last one loaded stay in place. So a
replacement acts only inside `fused_run`, and code that reaches the modules any other way gets stock behaviour.
"""

import contextlib
import inspect
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import comfy.ops
import torch
from comfy.patcher_extension import CallbacksMP

from ..dispatch import DISPATCHER
from ..dispatch.records import BlockNote

_run_state: ContextVar[dict[Any, Any] | None] = ContextVar("sear_run_state", default=None)


@dataclass(frozen=True)
class Replacement:
    path: str  # of the block; empty for the model itself
    expected: type  # the block's exact class
    function: Callable[..., Any]  # takes the block, then the same parameters as the method that it replaces
    bypassed: tuple[str, ...] = ()  # children whose own forward it never calls
    method: str = "forward"


class _Patch:
    def __init__(self, block: torch.nn.Module, replacement: Replacement) -> None:
        # Weak, because the patch is stored on the block: a cycle would hold its VRAM until the next collection.
        self._block, self.replacement = weakref.ref(block), replacement

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        block = self._block()
        if _run_state.get() is None:
            return getattr(type(block), self.replacement.method)(block, *args, **kwargs)
        comfy.ops.run_every_op()  # Cancel; the host checks for it in the layers that we bypass
        return self.replacement.function(block, *args, **kwargs)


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


def _follow_model(original: Any, clone: Any) -> None:
    """A clone for another GPU has a module tree of its own, and must not run the original's blocks."""
    for key, patch in clone.object_patches.items():
        if isinstance(patch, _Patch) and clone.model is not original.model:
            clone.object_patches[key] = _Patch(clone.model.get_submodule(patch.replacement.path), patch.replacement)


def install(patcher: Any, family: str, replacements: Iterable[Replacement]) -> None:
    """Replace any patches of ours on `patcher` with these."""
    patcher.object_patches = {key: obj for key, obj in patcher.object_patches.items() if not isinstance(obj, _Patch)}
    patcher.remove_callbacks_with_key(CallbacksMP.ON_CLONE, __name__)
    patcher.add_callback_with_key(CallbacksMP.ON_CLONE, __name__, _follow_model)
    foreign = set(patcher.object_patches)
    for replacement in replacements:
        block, key = patcher.model.get_submodule(replacement.path), _join(replacement.path, replacement.method)
        name = key.removesuffix(".forward")
        if reason := _objection(block, replacement, foreign):
            DISPATCHER.note(BlockNote(family, name, "passed through", reason))
        else:
            patcher.add_object_patch(key, _Patch(block, replacement))
            DISPATCHER.note(BlockNote(family, name, "fused", ""))


def _join(*parts: str) -> str:
    return ".".join(filter(None, parts))


def _parameter_names(method: Callable[..., Any]) -> str:
    return ", ".join(list(inspect.signature(method).parameters)[1:])


def _overridden(module: torch.nn.Module, method: str) -> bool:
    """Whether something outside ComfyUI and Sear has replaced the method, on the instance or on its class."""
    of_class, own = getattr(type(module), method), vars(module).get(method)
    # Unpatching leaves the class's own method bound on the instance.
    if not (own is None or isinstance(own, _Patch) or getattr(own, "__func__", None) is of_class):
        return True
    return of_class.__module__.partition(".")[0] not in ("comfy", "torch")


def _objection(block: torch.nn.Module, replacement: Replacement, foreign: set[str]) -> str | None:
    path, method = replacement.path, replacement.method
    if type(block) is not replacement.expected:
        return f"is a {type(block).__name__}, not ComfyUI's {replacement.expected.__name__}"
    if not hasattr(block, method):
        return "does not exist in this ComfyUI"
    theirs, ours = _parameter_names(getattr(type(block), method)), _parameter_names(replacement.function)
    if theirs != ours:
        return f"takes ({theirs}) in this ComfyUI, and Sear knows ({ours})"
    if _overridden(block, method) or {path, _join(path, method)} & foreign:
        return "another pack has patched it"
    for name in replacement.bypassed:
        child, child_path = block.get_submodule(name), _join(path, name)
        hooked = child._forward_hooks or child._forward_pre_hooks
        if hooked or _overridden(child, "forward") or {child_path, f"{child_path}.forward"} & foreign:
            return f"another pack has patched {child_path}"
    return None
