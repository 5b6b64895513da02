"""Saves the files of a workflow that Ray runs: early, as its nodes finish them, and once, however often it is run."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

from ..headless.companion.folder import Folder


class Arrivals:
    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self._saved: dict[str, tuple[Path, bytes]] = {}

    def names(self) -> set[str]:
        return set(self._saved)

    def add(self, files: Mapping[str, bytes]) -> None:
        for name, content in files.items():
            if name not in self._saved:
                self._saved[name] = self.folder.write(name, content), _digest(content)

    def complete(self, files: Mapping[str, bytes], failed: bool) -> None:
        """Where an earlier try made something else, as with a preview's random name, the last try's file counts."""
        paths = []
        for name, content in files.items():
            path, digest = self._saved.get(name, (None, b""))
            if path is None or digest != _digest(content):
                with self.folder.draft() as draft:
                    draft.write_bytes(content)
                    self._withdraw(path, digest)
                    path = self.folder.move_in(name, draft)
                self._saved[name] = path, _digest(content)
            paths.append(path)
        if not failed:
            for name in self._saved.keys() - files.keys():
                self._withdraw(*self._saved[name])
        self.folder.files = list(dict.fromkeys([*paths, *self.folder.files]))

    def _withdraw(self, path: Path | None, digest: bytes) -> None:
        """Unless the user has edited it."""
        if path is not None and path.is_file() and _digest(path.read_bytes()) == digest:
            self.folder.remove(path)


def _digest(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()
