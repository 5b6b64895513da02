"""A workflow's folder of results. A file is whole when it appears there, and replaces nothing."""

import contextlib
import itertools
import json
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

# One rule everywhere, since the server and a Ray worker may run on another system than the caller. It also covers what
# a terminal obeys or a script takes for the end of a line, so that a name can be printed as it is.
UNSAFE = re.compile(
    r'[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069<>:"|?*/\\\ud800-\udfff]'
    r"|[. ]$|^(?=(con|prn|aux|nul|com\d|lpt\d)(\.|$))",
    re.IGNORECASE,
)


def safe_name(name: str) -> str:
    return UNSAFE.sub("_", name)


def place_in(folder: Path, name: str) -> Path:
    """Inside the folder, whatever the name holds."""
    parts = [safe_name(part) for part in re.split(r"[/\\]", name) if part not in ("", ".", "..")]
    return folder.joinpath(*parts or ["_"])


def _claim(parent: Path, stem: str, suffix: str, create: Callable[[Path], None]) -> Path:
    """Create the first of stem, stem-2, stem-3... that is free. Creating is the test, so two runs never share one."""
    parent.mkdir(parents=True, exist_ok=True)
    for count in itertools.count(1):
        path = parent / f"{stem}{f'-{count}' if count > 1 else ''}{suffix}"
        with contextlib.suppress(FileExistsError):
            create(path)
            break
    return path


def files_in(folder: Path) -> list[Path]:
    return sorted(Path(parent, name) for parent, _, names in os.walk(folder) for name in names)


class Folder:
    """Made under `parent` when it is first needed. Files are written in `drafts`, which is on the same disk."""

    def __init__(self, parent: Path, name: str, drafts: Path | None = None) -> None:
        self._parent, self._name, self._drafts = parent, safe_name(name), drafts or parent
        self.path: Path | None = None
        self.files: list[Path] = []
        self._texts: list[Path] = []

    @property
    def saved(self) -> list[Path]:
        """Pictures and the like come first, whenever they were finished."""
        return [*self.files, *self._texts]

    def make(self) -> Path:
        self.path = self.path or _claim(self._parent, self._name, "", Path.mkdir)
        return self.path

    @contextlib.contextmanager
    def draft(self) -> Iterator[Path]:
        """Where to write a file for `move_in`."""
        self._drafts.mkdir(parents=True, exist_ok=True)
        path = self._drafts / f".draft-{uuid.uuid4().hex}"
        try:
            yield path
        finally:
            path.unlink(missing_ok=True)

    def move_in(self, name: str, source: Path) -> Path:
        def move(path: Path) -> None:
            if os.path.lexists(path):  # no other run writes to this folder
                raise FileExistsError(path)
            source.rename(path)

        return self._add(name, move)

    def link_in(self, name: str, source: Path) -> Path:
        """Takes no space, if the disk has hard links and `source` is on it."""
        try:
            return self._add(name, lambda path: os.link(source, path))
        except OSError:
            return self.copy_in(name, source)

    def copy_in(self, name: str, source: Path) -> Path:
        with self.draft() as draft:
            shutil.copyfile(source, draft)
            return self.move_in(name, draft)

    def write(self, name: str, content: bytes) -> Path:
        with self.draft() as draft:
            draft.write_bytes(content)
            return self.move_in(name, draft)

    def write_note(self, name: str, content: bytes) -> None:
        self.write(name, content)
        self._texts.append(self.files.pop())

    def write_json(self, name: str, value: Any) -> None:
        self.write_note(name, json.dumps(value, indent=2).encode() + b"\n")

    def write_shown(self, node_id: str, texts: Iterable[str]) -> None:
        for text in texts:
            self.write_note(f"{safe_name(node_id)}.txt", text.encode(errors="replace"))

    def remove(self, path: Path) -> None:
        path.unlink(missing_ok=True)
        self.files.remove(path)

    def _add(self, name: str, create: Callable[[Path], None]) -> Path:
        wanted = place_in(self.make(), name)
        self.files.append(path := _claim(wanted.parent, wanted.stem, wanted.suffix, create))
        return path
