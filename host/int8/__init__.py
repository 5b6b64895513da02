"""Under `fast`, multiplies a diffusion model's large linear layers in int8, packed or dense. `run.py` decides which.

A packed layer asks the run itself. A dense one gets a `forward` that does, for the length of the sampling run.
"""

import contextlib
import copy
import weakref
from typing import Any

import torch
from comfy.patcher_extension import WrappersMP
from torch.nn import Module

from ...dispatch import Settings
from .. import callbacks, compat
from ..fusion.notes import fresh_notes, notes_of
from ..fusion.refusals import Ours
from ..packed.tensor import is_packed
from . import layers
from .run import CURRENT, Run

KEY, PART = "sear_int8", "int8 layers"


class _Forward(Ours):
    def __init__(self, layer: Module) -> None:
        self._layer = weakref.ref(layer)

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Forward":
        return _Forward(copy.deepcopy(self._layer(), memo))  # type: ignore[arg-type]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        layer: Any = self._layer()
        run = None if torch.compiler.is_compiling() or kwargs or len(args) != 1 else CURRENT.get()
        y = None if run is None else run.product(layer, *args)
        return type(layer).forward(layer, *args, **kwargs) if y is None else y


class Int8Layers:
    """Shared by a patcher and its clones."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self.wanted = settings, settings.precision == "fast" and settings.backend != "torch"
        # The same object serves a layer in every run: torch.compile would take a new one for a change.
        self._forwards: weakref.WeakKeyDictionary[Module, _Forward] = weakref.WeakKeyDictionary()
        self._running: dict[Module, tuple[Run, list[Module]]] = {}
        self.outcome: list[bool] = []  # of the last run: for each layer that would gain, whether it stayed in int8

    def __deepcopy__(self, memo: dict[int, Any]) -> "Int8Layers":
        return self

    def start(self, patcher: Any) -> None:
        self.stop(patcher)
        if notes := notes_of(patcher):
            notes.drop([PART])  # which may be another clone's
        if not self.wanted or compat.is_training() or not hasattr(patcher.model, "memory_required"):
            return
        found = layers.in_blocks(patcher.model.diffusion_model)
        eligible = [layer for layer in found if is_packed(layer.weight) or "forward" not in vars(layer)]
        dense = [layer for layer in eligible if not is_packed(layer.weight)]
        for layer in dense:
            vars(layer)["forward"] = self._forwards.setdefault(layer, _Forward(layer))
        self._running[patcher.model] = Run(patcher, self._settings, eligible), dense

    def stop(self, patcher: Any) -> None:
        run, dense = self._running.pop(patcher.model, (None, []))
        for layer in dense:
            if vars(layer).get("forward") is self._forwards[layer]:
                del vars(layer)["forward"]
        if run is not None:
            run.end()
            self.outcome = list(run.outcome.values())
            if self.outcome:
                notes = notes_of(patcher) or fresh_notes(patcher, type(patcher.model.diffusion_model).__name__)
                notes.add(PART, None, f"{sum(self.outcome)} of {len(self.outcome)} large layers multiply in 8 bits")

    def around_model(self, executor: Any, x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        run, _ = self._running.get(executor.class_obj, (None, None))
        if run is None or torch.compiler.is_compiling():
            return executor(x, *args, **kwargs)
        options = args[4] if len(args) > 4 else kwargs.get("transformer_options", {})
        steps = max(len(options.get("sample_sigmas", ())) - 1, 1)
        run.begin_forward(x.shape, tuple(options.get("cond_or_uncond", ())), steps)
        token = CURRENT.set(run)
        try:
            with torch.cuda.device(x.device) if x.is_cuda else contextlib.nullcontext():  # where Triton launches
                return executor(x, *args, **kwargs)
        finally:
            CURRENT.reset(token)


def install(patcher: Any, settings: Settings) -> None:
    """In place of any that `patcher` has inherited."""
    callbacks.remove(patcher, KEY, WrappersMP.APPLY_MODEL)
    callbacks.around_runs(patcher, KEY, (own := Int8Layers(settings)).start, own.stop)
    if own.wanted:
        patcher.add_wrapper_with_key(WrappersMP.APPLY_MODEL, KEY, own.around_model)
        patcher.set_attachments(KEY, own)


def share_in_8_bits(patcher: Any) -> float | None:
    """Of the layers that would gain, in the last run. None if there were none."""
    own = patcher.get_attachment(KEY)
    return sum(own.outcome) / len(own.outcome) if own and own.outcome else None
