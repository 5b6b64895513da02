"""Puts Sear's forwards on a model's blocks for the length of a sampling run.

Between runs the blocks are as ComfyUI built them, so a node further down the graph can patch, wrap, compile or replace
one in any way, and the next run sees that. An object patch on each block would overwrite what such a node had set.
"""

import weakref
from collections.abc import Sequence
from typing import Any

from comfy.patcher_extension import CallbacksMP, WrappersMP
from torch.nn import Module

from ....dispatch.records import BlockNote
from ... import compat
from ...callbacks import around_runs
from .. import refusals
from ..notes import Notes
from ..patch import Patch
from ..replacement import Arguments, Refusal, Replacement

KEY = "sear_blocks"  # of an object patch on the model, and of the callbacks and the wrapper


class _BlockPatch(Patch):
    def __init__(self, block: Module, replacement: Replacement, notes: Notes) -> None:
        super().__init__(block, replacement, notes)
        self.owner: tuple[weakref.ref[Module], weakref.ref[FusedBlocks]] | None = None

    def _admitted(self, block: Any, args: tuple[Any, ...], kwargs: Arguments) -> Arguments | None:
        # Another clone may be loaded before the run has ended, as by a guider with two models.
        loaded = self.owner is not None and getattr(self.owner[0](), KEY, None) is self.owner[1]()
        return super()._admitted(block, args, kwargs) if loaded else None


def _block_at(model: Module, path: str) -> Any:
    try:
        block = model.get_submodule(path)
    except AttributeError:
        return None
    while (inner := block._modules.get("_orig_mod")) is not None:  # torch.compile's wrapper calls it
        block = inner
    return block


def _start_last(executor: Any, *args: Any, **kwargs: Any) -> Any:
    """Other packs patch a model as a run starts, too, and the loader's callback would come before all of theirs."""
    patcher = executor.class_obj.model_patcher
    for callback in patcher.get_callbacks(CallbacksMP.ON_PRE_RUN, KEY):
        patcher.remove_callbacks_with_key(CallbacksMP.ON_PRE_RUN, KEY)
        patcher.add_callback_with_key(CallbacksMP.ON_PRE_RUN, KEY, callback)
    return executor(*args, **kwargs)


class FusedBlocks:
    """Shared by a patcher and its clones, also those with a module tree of their own, as for another GPU."""

    def __init__(
        self, replacements: Sequence[Replacement], switched_off: Sequence[str], notes: Notes, nothing: str | None
    ) -> None:
        """`nothing` says why the model has no block to fuse."""
        self.replacements, self._switched_off, self._notes, self._nothing = replacements, switched_off, notes, nothing
        # The same patch serves a block in every run: torch.compile would take a new one for a change.
        self._patches: weakref.WeakKeyDictionary[Module, _BlockPatch] = weakref.WeakKeyDictionary()
        self._running: weakref.WeakKeyDictionary[Module, list[_BlockPatch]] = weakref.WeakKeyDictionary()

    def __deepcopy__(self, memo: dict[int, Any]) -> "FusedBlocks":
        return self

    def install(self, patcher: Any) -> None:
        """In place of any that `patcher` has inherited."""
        patcher.add_object_patch(KEY, self)
        around_runs(patcher, KEY, self._start, self._stop)
        patcher.remove_wrappers_with_key(WrappersMP.OUTER_SAMPLE, KEY)
        patcher.add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, KEY, _start_last)
        for replacement in self.replacements:
            reason = refusals.to_installing(patcher, replacement)
            self._notes.add(replacement.path, Refusal(reason) if reason else None)

    def outcome(self) -> list[BlockNote]:
        """For this clone, as of its last run. The notes are shared with clones that have other settings."""
        notes = self._notes
        whole = [notes.about("", Refusal(self._nothing))] if self._nothing else []
        off = [notes.about(path, Refusal("is switched off", "switched off")) for path in self._switched_off]
        if compat.is_training():
            return whole + [notes.about(each.path, Refusal("is being trained")) for each in self.replacements] + off
        return whole + [note for path, note in notes.blocks.items() if path and path not in self._switched_off] + off

    def _start(self, patcher: Any) -> None:
        self._take_off(model := patcher.model)
        self._notes.drop(self._switched_off)
        if compat.is_training():  # Sear's ops have no gradients
            return
        running = self._running[model] = []
        for replacement in self.replacements:
            block = _block_at(model, replacement.path)
            if reason := refusals.to_taking_over(block, replacement):
                self._notes.add(replacement.path, Refusal(reason))
                continue
            if (patch := self._patches.get(block)) is None:
                patch = self._patches[block] = _BlockPatch(block, replacement, self._notes)
                patch.owner = weakref.ref(model), weakref.ref(self)
            running.append(patch)
            patch.review()
            vars(block)[replacement.method] = patch

    def _stop(self, patcher: Any) -> None:
        self._take_off(patcher.model)

    def _take_off(self, model: Module) -> None:
        for patch in self._running.pop(model, []):
            patch.retire()
            block, method = patch.block, patch.replacement.method
            if block is not None and vars(block).get(method) is patch:
                del vars(block)[method]
