"""Which blocks of a model are fused, and why the others are not: for the report, the log and the lines on the nodes."""

import itertools
import logging
import os
import weakref
from collections.abc import Iterable
from typing import Any

from ...dispatch import DISPATCHER
from ...dispatch.records import BlockNote
from .replacement import Refusal

log = logging.getLogger("sear")
_numbers = itertools.count(1)


class Notes:
    """Of one model, such as one of Wan 2.2's two experts."""

    def __init__(self, model: Any, family: str, file: str) -> None:
        self._model, self.family, self._file, self._instance = weakref.ref(model), family, file, next(_numbers)
        self.blocks: dict[str, BlockNote] = {}
        self._logged = False

    def __deepcopy__(self, memo: dict[int, Any]) -> "Notes":
        return self

    def about(self, block: str, refusal: Refusal | None, detail: str = "") -> BlockNote:
        """`detail` is for a part that is fused."""
        reason, status = refusal or (detail, "fused")
        return BlockNote(self.family, block, status, reason, self._file, self._instance)

    def add(self, block: str, refusal: Refusal | None, detail: str = "", quiet: bool = False) -> None:
        note = self.blocks[block] = self.about(block, refusal, detail)
        DISPATCHER.note(note)
        if refusal and not (quiet or self._logged):
            self._logged = True
            level = logging.WARNING if block and note.status == "passed through" else logging.INFO
            model = f"{self.family} ({self._file})" if self._file else self.family
            text = "Sear: ComfyUI's own code runs %s. Sear Kernel Report lists all that is not fused."
            log.log(level, text, f"{block} of {model}: {note.reason}" if block else f"{model}, which {note.reason}")

    def drop(self, blocks: Iterable[str]) -> None:
        """Those that another clone of the model has fused, and the one now running does not."""
        if dropped := self.blocks.keys() & blocks:
            self.blocks = {block: note for block, note in self.blocks.items() if block not in dropped}
            DISPATCHER.drop_notes(self._instance)
            for note in self.blocks.values():
                DISPATCHER.note(note)

    def clear(self) -> None:
        self.blocks.clear()
        DISPATCHER.drop_notes(self._instance)


_all: list[Notes] = []


def file_of(patcher: Any) -> str:
    """Its name, where the loader has left one. A text encoder may have several."""
    given = next(iter(patcher.cached_patcher_init[1]), "") if patcher.cached_patcher_init else ""
    paths = given if isinstance(given, list) else [given]
    return ", ".join(os.path.basename(path) for path in paths if isinstance(path, str))


def notes_of(patcher: Any) -> Notes | None:
    return next((each for each in _all if each._model() is patcher.model), None)


def fresh_notes(patcher: Any, family: str) -> Notes:
    """Those of a model that is gone stay in the report until its file is loaded again."""
    file = file_of(patcher)
    for gone in [each for each in _all if each._model() is None and (each.family, each._file) == (family, file)]:
        gone.clear()
        _all.remove(gone)
    if (notes := notes_of(patcher)) is None:
        _all.append(notes := Notes(patcher.model, family, file))
    notes.clear()
    return notes
