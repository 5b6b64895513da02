"""Replaces methods of a model's blocks, usually `forward`, through its patcher, where that is known to be safe.

Clones of a patcher share one module tree, on which the patches of the last one loaded stay in place. Other nodes reach
a VAE's modules without loading it, so its replacements are *scoped*: they act only inside `fused_run`.
"""

import contextlib
import copy
import importlib
import logging
import pkgutil
import weakref
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from types import ModuleType
from typing import Any

import comfy.ops
import torch
from comfy.patcher_extension import CallbacksMP
from torch import Tensor

from ...dispatch import DISPATCHER
from ...dispatch.records import BlockNote
from . import refusals
from .refusals import Ours, Replacement

_run_state: ContextVar[dict[Any, Any] | None] = ContextVar("sear_run_state", default=None)
log = logging.getLogger("sear")


class _Patch(Ours):
    def __init__(self, block: torch.nn.Module, replacement: Replacement, family: str, scoped: bool) -> None:
        # Weak, because the patch is stored on the block: a cycle would hold its VRAM until the next collection.
        self._block, self.replacement, self._family, self._scoped = weakref.ref(block), replacement, family, scoped
        self._active = False

    def moved_to(self, block: Any) -> "_Patch":
        return _Patch(block, self.replacement, self._family, self._scoped)

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Patch":
        return self.moved_to(copy.deepcopy(self._block(), memo))

    def review(self, *call: Any) -> bool:
        """`call` is the positional and the keyword arguments of the one that waits, if one does."""
        block, replacement = self._block(), self.replacement
        assert block is not None
        reason = refusals.to_running(block, replacement)
        if reason is None and call and replacement.trial is not None:
            theirs = getattr(type(block), replacement.method)
            reason = replacement.trial(block, (theirs, replacement.function), *call)
        _note(self._family, replacement, reason)
        self._active = reason is None
        return self._active

    def _applies(self, *call: Any) -> bool:
        if not self._scoped:
            return self._active and not torch.is_grad_enabled()
        state = _run_state.get()
        if state is not None and self not in state:
            state[self] = self.review(*call)
        return state is not None and state[self]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        block = self._block()
        if not self._applies(args, kwargs):
            return getattr(type(block), self.replacement.method)(block, *args, **kwargs)
        return self.replacement.function(block, *args, **kwargs)


class StandIn:
    """A block with some attributes swapped, on which the host's own method can run."""

    def __init__(self, block: Any, **swapped: Any) -> None:
        self._block = block
        for name, value in swapped.items():
            setattr(self, name, value)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._block, name)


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
    assert state is not None, "scoped replacements only run inside fused_run"
    return state


@contextlib.contextmanager
def parameters(layer: torch.nn.Module, x: Tensor) -> Iterator[tuple[Tensor, Tensor | None]]:
    """A layer's weight and bias, ready for `x`. Under dynamic VRAM, `layer.weight` itself stays on the CPU."""
    comfy.ops.run_every_op()  # Cancel; the host checks for it in the layers that we bypass
    weight, bias, lease = comfy.ops.cast_bias_weight(layer, x, offloadable=True)
    try:
        yield weight, bias
    finally:
        comfy.ops.uncast_bias_weight(layer, weight, bias, lease)


def norm_vectors(norm: Any, x: Tensor) -> tuple[Tensor | None, Tensor | None]:
    """A norm's weight and bias, to keep. Those in the host's buffer are copied: its next layer may reuse the place."""
    weight, bias = norm.weight, getattr(norm, "bias", None)
    if weight is None:
        return None, None
    borrowed = norm.comfy_cast_weights or norm.weight_function or norm.bias_function
    if not borrowed and weight.dtype == x.dtype and weight.device == x.device:
        return weight, bias
    with parameters(norm, x) as (scale, shift):
        return scale if scale is weight else scale.clone(), shift if shift is bias or shift is None else shift.clone()


def adapters(package: ModuleType) -> Iterator[ModuleType]:
    """Those that fit this ComfyUI. Each names the host's classes as it is imported."""
    for module in pkgutil.iter_modules(package.__path__):
        try:
            yield importlib.import_module(f".{module.name}", package.__name__)
        except (ImportError, AttributeError) as error:
            DISPATCHER.note(
                BlockNote(module.name, "", "passed through", f"is built differently in this ComfyUI ({error})")
            )


def pass_through(model: str, reason: str) -> None:
    DISPATCHER.note(BlockNote(model, "", "passed through", reason))
    log.info("Sear: %s %s, so it runs unchanged.", model, reason)


def unserved(device: torch.device) -> str | None:
    """Elsewhere there is no kernel to gain from, and channels-last clips are not known to work."""
    return None if device.type in ("cuda", "cpu") else f"is on {device.type}, where Sear has no kernels"


def _note(family: str, replacement: Replacement, refusal: str | None) -> None:
    name = replacement.key.removesuffix(".forward")
    DISPATCHER.note(BlockNote(family, name, "passed through" if refusal else "fused", refusal or ""))


def _follow_model(original: Any, clone: Any) -> None:
    """A clone for another GPU has a module tree of its own, and must not run the original's blocks."""
    for key, patch in clone.object_patches.items():
        if isinstance(patch, _Patch) and clone.model is not original.model:
            clone.object_patches[key] = patch.moved_to(clone.model.get_submodule(patch.replacement.path))


def _review_all(patcher: Any) -> None:
    for patch in patcher.object_patches.values():
        if isinstance(patch, _Patch):
            patch.review()


def install(patcher: Any, replacements: Iterable[tuple[str, Replacement]], scoped: bool) -> None:
    """Replace any patches of ours on `patcher` with these, each of which comes with its family's name."""
    patcher.object_patches = {key: obj for key, obj in patcher.object_patches.items() if not isinstance(obj, _Patch)}
    for event, callback in ((CallbacksMP.ON_CLONE, _follow_model), (CallbacksMP.ON_PRE_RUN, _review_all)):
        patcher.remove_callbacks_with_key(event, __name__)
        patcher.add_callback_with_key(event, __name__, callback)
    for family, replacement in replacements:
        reason = refusals.to_installing(patcher, replacement)
        _note(family, replacement, reason)
        if reason is None:
            block = patcher.model.get_submodule(replacement.path)
            patcher.add_object_patch(replacement.key, _Patch(block, replacement, family, scoped))
