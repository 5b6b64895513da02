"""Tells the user which blocks of a model are fused, and why the others are not: in the report, log and web UI."""

import itertools
import logging
import os
import weakref
from collections.abc import Iterable
from typing import Any

from ...dispatch import DISPATCHER
from ...dispatch.records import BlockNote
from ..api import events
from .replacement import Refusal

log = logging.getLogger("sear")
_numbers = itertools.count(1)


class Notes:
    """Of one model, such as one of Wan 2.2's two experts."""

    def __init__(self, model: Any, family: str, file: str) -> None:
        self._model, self._family, self._file, self._instance = weakref.ref(model), family, file, next(_numbers)
        self._refusals: dict[str, Refusal | None] = {}
        self._details: dict[str, str] = {}
        self._logged = False

    def __deepcopy__(self, memo: dict[int, Any]) -> "Notes":
        return self

    def add(self, block: str, refusal: Refusal | None, detail: str = "") -> None:
        """`detail` is for a part that is fused."""
        self._refusals[block], self._details[block] = refusal, detail
        reason, status = refusal or (detail, "fused")
        DISPATCHER.note(BlockNote(self._family, block, status, reason, self._file, self._instance))
        if refusal and not self._logged:
            self._logged = True
            level = logging.WARNING if block and status == "passed through" else logging.INFO
            model = f"{self._family} ({self._file})" if self._file else self._family
            text = "Sear: ComfyUI's own code runs %s. Sear Kernel Report lists all that is not fused."
            log.log(level, text, f"{block} of {model}: {reason}" if block else f"{model}, which {reason}")

    def show(self) -> None:
        """On the node that is running. That leaves out the file's name, in which the front end would read markup."""
        lines = [f"Sear: {block} {self._details[block]}." for block in self._refusals if self._details[block]]
        if refused := [(block, each.reason) for block, each in self._refusals.items() if each]:
            block, reason = refused[0]
            count = f"{len(refused)} of {len(self._refusals)} parts run on ComfyUI's own code. {block}: {reason}"
            lines.insert(0, f"Sear: {self._family}{f': {count}' if block else f' {reason}'}.")
        if lines:
            events.show_text("\n".join(lines))

    def drop(self, blocks: Iterable[str]) -> None:
        """Those that another clone of the model has fused, and the one now running does not."""
        if dropped := self._refusals.keys() & blocks:
            kept = {block: refusal for block, refusal in self._refusals.items() if block not in dropped}
            self.clear()
            for block, refusal in kept.items():
                self.add(block, refusal, self._details[block])

    def clear(self) -> None:
        self._refusals.clear()
        DISPATCHER.drop_notes(self._instance)


_all: list[Notes] = []


def fresh_notes(patcher: Any, family: str) -> Notes:
    """Those of a model that is gone stay in the report until its file is loaded again."""
    path = next(iter(patcher.cached_patcher_init[1]), "") if patcher.cached_patcher_init else ""
    file = os.path.basename(path) if isinstance(path, str) else ""
    for gone in [each for each in _all if each._model() is None and (each._family, each._file) == (family, file)]:
        gone.clear()
        _all.remove(gone)
    notes = next((each for each in _all if each._model() is patcher.model), None)
    if notes is None:
        _all.append(notes := Notes(patcher.model, family, file))
    notes.clear()
    return notes
