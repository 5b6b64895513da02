"""Stands in for a method of a model's block, usually `forward`.

Clones of a patcher share one module tree, and other packs keep what they find on it. So a patch runs the host's
method unless it has been reviewed for the run that is under way.
"""

import copy
import weakref
from collections.abc import Hashable, Iterable
from typing import Any

import comfy.model_management
import torch
from comfy.patcher_extension import CallbacksMP

from ...dispatch import DISPATCHER
from . import refusals
from .notes import Notes
from .replacement import Arguments, Gate, Refusal, Replacement
from .run import CURRENT, Run
from .signature import Signature, signature


class Patch(refusals.Ours):
    def __init__(self, block: torch.nn.Module, replacement: Replacement, notes: Notes) -> None:
        # Weak, because the patch is stored on the block: a cycle would hold its VRAM until the next collection.
        self._block, self.replacement, self.notes = weakref.ref(block), replacement, notes
        self._ready: tuple[Signature, Gate] | None = None
        self._refusal: Refusal | None = None
        self._sure = False  # of the host's code

    @property
    def block(self) -> torch.nn.Module | None:
        return self._block()

    def moved_to(self, block: Any) -> "Patch":
        return type(self)(block, self.replacement, self.notes)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Patch":
        return self.moved_to(copy.deepcopy(self._block(), memo))

    def review(self) -> None:
        block, replacement = self._block(), self.replacement
        assert block is not None
        self._ready, survey = None, refusals.survey(block, replacement)
        outcome = Refusal(survey) if isinstance(survey, str) else replacement.trial.gate(block, replacement, survey)
        if not isinstance(outcome, Refusal) and not isinstance(survey, str):
            self._ready = signature(getattr(type(block), replacement.method), replacement.function), outcome
            self._sure = survey.mirrored.known
        self._refusal = outcome if isinstance(outcome, Refusal) else None
        self._note()

    def is_expected_to_run(self) -> bool:
        """In place of code that Sear knows, going by its last call if there has been one."""
        if self._ready is None and self._refusal is None:
            self.review()
        return self._sure and (self._refusal is None or self._refusal.status == "native")

    def retire(self) -> None:
        self._ready = None
        self._note()

    def _note(self) -> None:
        self.notes.add(self.replacement.key.removesuffix(".forward"), self._refusal)

    def _refuse(self, refusal: Refusal) -> None:
        if self._refusal is None:
            self._refusal = refusal
            if not torch.compiler.is_compiling():  # which leaves it to `retire`
                self._note()

    def _admitted(self, block: Any, args: tuple[Any, ...], kwargs: Arguments) -> Arguments | None:
        verdict = self._verdict(block, args, kwargs)
        return None if isinstance(verdict, Refusal) else verdict

    def _verdict(self, block: Any, args: tuple[Any, ...], kwargs: Arguments) -> Arguments | Refusal | None:
        if self._ready is None or torch.is_grad_enabled():
            return None
        bound, gate = self._ready
        arguments = bound.bind(args, kwargs)
        if getattr(type(block), self.replacement.method) is not bound.host:  # as within a pack's wrapper of one step
            arguments = refusals.PATCHED
        refusal = Refusal(arguments) if isinstance(arguments, str) else gate(block, arguments)
        if refusal is not None:
            self._refuse(refusal)
        return refusal if refusal is not None or isinstance(arguments, str) else arguments

    def admits(self, arguments: Arguments) -> bool:
        """For a caller that does this method's work itself."""
        return self._admitted(self._block(), (), arguments) is not None

    def _host(self, block: Any, args: tuple[Any, ...], kwargs: Arguments) -> Any:
        return getattr(type(block), self.replacement.method)(block, *args, **kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        block = self._block()
        arguments = self._admitted(block, args, kwargs)
        return self._host(block, args, kwargs) if arguments is None else self.replacement.function(block, **arguments)


class ScopedPatch(Patch):
    """For a VAE. It acts only inside `fused_run`, and is reviewed on its first call in each."""

    def __init__(self, block: torch.nn.Module, replacement: Replacement, notes: Notes) -> None:
        super().__init__(block, replacement, notes)
        # The inputs on which the host has proved quicker. A review would add a tenth to a small one's time.
        self._slower: dict[Hashable, Refusal] = {}

    def _in_run(self, run: Run, block: Any, args: tuple[Any, ...], kwargs: Arguments) -> Arguments | None:
        tensors = (arg for arg in (*args, *kwargs.values()) if isinstance(arg, torch.Tensor))
        key = DISPATCHER.clearings, *((x.shape, x.dtype, x.device) for x in tensors)
        if key in self._slower:
            self._refuse(self._slower[key])
            return None
        if self not in run.reviewed:
            run.reviewed.add(self)
            self.review()
        verdict = self._verdict(block, args, kwargs)
        if isinstance(verdict, Refusal) and verdict.status == "native":
            self._slower[key] = verdict
        return None if isinstance(verdict, Refusal) else verdict

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        block, run = self._block(), CURRENT.get()
        if run is not None and (arguments := self._in_run(run, block, args, kwargs)) is not None:
            try:
                return self.replacement.function(block, **arguments)
            except Exception as error:
                # Sear needs no more memory than the hosts that it knows. Later ones work in strips, and reserve less.
                if self._sure or not comfy.model_management.is_oom(error):
                    raise
            self._ready = None
            self._refuse(Refusal("needs more memory when fused than was free"))
        return self._host(block, args, kwargs)


def _patches(patcher: Any) -> list[Patch]:
    return [patch for patch in patcher.object_patches.values() if isinstance(patch, Patch)]


def _follow_model(original: Any, clone: Any) -> None:
    """A clone for another GPU has a module tree of its own, and must not run the original's blocks."""
    for patch in _patches(clone) if clone.model is not original.model else ():
        block = clone.model.get_submodule(patch.replacement.path)
        clone.object_patches[patch.replacement.key] = patch.moved_to(block)


def install(patcher: Any, replacements: Iterable[Replacement], notes: Notes) -> None:
    """Replace any patches of ours on a VAE's patcher with these."""
    patcher.object_patches = {key: obj for key, obj in patcher.object_patches.items() if not isinstance(obj, Patch)}
    patcher.remove_callbacks_with_key(CallbacksMP.ON_CLONE, __name__)
    patcher.add_callback_with_key(CallbacksMP.ON_CLONE, __name__, _follow_model)
    for replacement in replacements:
        reason = refusals.to_installing(patcher, replacement)
        notes.add(replacement.key.removesuffix(".forward"), Refusal(reason) if reason else None)
        if reason is None:
            patch = ScopedPatch(patcher.model.get_submodule(replacement.path), replacement, notes)
            patcher.add_object_patch(replacement.key, patch)
