"""Gives a diffusion model's attention to the op, through ComfyUI's `optimized_attention_override`.

The override is set only while the model is called, beneath whatever other nodes have set by then. So their order in the
graph does not matter, and Sear serves just the calls that they hand on to ComfyUI's own function.
"""

import collections
import functools
import weakref
from typing import Any

import torch
from comfy.patcher_extension import WrappersMP
from torch.nn import Module

from ....dispatch import Settings
from ....dispatch.each_layer import EXACT
from ....ops import attention
from ... import callbacks, compat
from ..notes import Notes
from ..refusals import PATCHED
from ..replacement import Refusal
from . import calls
from .run import Run

KEY, OVERRIDE, PART = "sear_attention", "optimized_attention_override", "attention"


class _Override:
    """Of one model. torch.compile traces it, and would take a new object for a change."""

    def __init__(self, settings: Settings) -> None:
        self._strict = Settings("strict", settings.backend)
        self.functions: dict[calls.Function, str] = {}
        self.run: Run | None = None
        self.refusal: str | None = None
        self.called = self.expected = False  # the second, once the model has run to its end with no other override
        self._beneath: tuple[calls.Function, calls.Function] | None = None

    def __call__(self, function: calls.Function, *args: Any, **kwargs: Any) -> Any:
        self.called = True
        baseline, given = self.functions.get(function), calls.named(args, kwargs)
        call = calls.to_op(baseline, given) if baseline else "is done by a function that Sear does not know"
        if isinstance(call, str):
            if not torch.compiler.is_compiling():
                self.refusal = self.refusal or call
            return function(*args, **kwargs)
        if torch.is_grad_enabled() or torch.is_autocast_enabled():
            return function(*args, **kwargs)
        if torch.compiler.is_compiling():  # where no layer can be checked
            exact = call if calls.may_be_lossy(given) else call._replace(baseline=calls.EXACT)
            return calls.from_op(attention.run(self._strict, *exact), given)
        if self.run is None:  # another pack has kept this override from an earlier run
            return function(*args, **kwargs)
        out = self.run.attend(call, given.get("transformer_options") or {}, calls.may_be_lossy(given))
        return function(*args, **kwargs) if out is None else calls.from_op(out, given)

    def beneath(self, theirs: calls.Function) -> calls.Function:
        def both(function: calls.Function, *args: Any, **kwargs: Any) -> Any:
            return theirs(functools.partial(self, function), *args, **kwargs)

        if self._beneath is None or self._beneath[0] is not theirs:
            self._beneath = theirs, compat.with_containers_of(theirs, both)
        return self._beneath[1]


def override_in(options: dict[str, Any]) -> _Override | None:
    """Sear's, if it is there and no other node's is on top of it."""
    override = options.get(OVERRIDE)
    return override if isinstance(override, _Override) else None


def _refusal(model: Module, settings: Settings) -> Refusal | None:
    if calls.torch_is_patched():
        return Refusal(PATCHED)
    if compat.chooses_attention(model):  # which any override would outrank
        return Refusal("is chosen by the model's file", "native")
    if settings.precision == "strict" and compat.attention_frees_inputs():
        return Refusal("is comfy-kitchen's, which needs less memory than an exact one", "native")
    return None


def exact_options(model: Module, backend: str) -> dict[str, Any]:
    """`transformer_options` for a model that is given none, such as a VAE. They let no lossy kernel of Sear's in."""
    settings = Settings("strict", backend)
    if backend == "torch" or _refusal(model, settings):
        return {}
    override = _Override(settings)
    override.functions, override.run = calls.known_functions(), Run(settings)
    return {OVERRIDE: override}


class FusedAttention:
    """Shared by a patcher and its clones."""

    def __init__(self, settings: Settings, notes: Notes) -> None:
        self._settings, self._notes = settings, notes
        self._overrides: weakref.WeakKeyDictionary[Module, _Override] = weakref.WeakKeyDictionary()
        self.layers: collections.Counter[str] = collections.Counter()  # by kernel, of the last run under `fast`

    def __deepcopy__(self, memo: dict[int, Any]) -> "FusedAttention":
        return self

    def start(self, patcher: Any) -> None:
        override = self._overrides.setdefault(patcher.model, _Override(self._settings))
        refusal = _refusal(patcher.model, self._settings)
        override.functions, override.refusal = calls.known_functions(), None
        override.called = override.expected = False
        override.run = None if refusal else Run(self._settings)
        self._notes.add(PART, refusal)

    def stop(self, patcher: Any) -> None:
        override = self._overrides.get(patcher.model)
        if override is not None and override.run is not None:
            self.layers, override.run = override.run.layers.outcome(), None
            lossy = self.layers.total() - self.layers[EXACT]
            detail = f"runs in 8 bits in {lossy} of {self.layers.total()} large layers" if self.layers else ""
            bypassed = override.expected and not override.called
            refusal = "does not go through ComfyUI's attention functions" if bypassed else override.refusal
            self._notes.add(PART, Refusal(refusal) if refusal else None, detail)

    def around_model(self, executor: Any, *args: Any, **kwargs: Any) -> Any:
        options = args[5] if len(args) > 5 else kwargs.get("transformer_options")
        override = self._overrides.get(executor.class_obj)
        if override is None or override.run is None or not isinstance(options, dict):
            return executor(*args, **kwargs)
        theirs = options.get(OVERRIDE)
        override.run.begin_forward()
        options[OVERRIDE] = override if theirs is None else override.beneath(theirs)
        try:
            result = executor(*args, **kwargs)
            override.expected |= theirs is None
            return result
        finally:
            options.pop(OVERRIDE, None)
            if theirs is not None:
                options[OVERRIDE] = theirs


def install(patcher: Any, settings: Settings | None, notes: Notes) -> None:
    """In place of any that `patcher` has inherited. With no settings, attention is left to ComfyUI."""
    callbacks.remove(patcher, KEY, WrappersMP.APPLY_MODEL)
    if settings is not None:
        fused = FusedAttention(settings, notes)
        callbacks.around_runs(patcher, KEY, fused.start, fused.stop)
        patcher.add_wrapper_with_key(WrappersMP.APPLY_MODEL, KEY, fused.around_model)
        patcher.set_attachments(KEY, fused)


def share_in_8_bits(patcher: Any) -> float | None:
    """Of the layers that were large enough for it, in the last run. None if there were none."""
    fused = patcher.get_attachment(KEY)
    return 1 - fused.layers[EXACT] / fused.layers.total() if fused and fused.layers else None
