"""Puts each file of a workflow into its folder of results as soon as it is finished.

ComfyUI does this itself, before the node goes on, so it does not matter which process is killed afterwards. The file
also stays where the node wrote it until the workflow ends, for later nodes and for ComfyUI's numbering.
"""

import contextlib
import re
import threading
import weakref
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import IO, Any, NamedTuple

import folder_paths
from comfy_execution.utils import get_executing_context

from .folder import Folder, files_in
from .outputs import listed_files, name_of, texts

NUMBERED = re.compile(r"_\d{5,}_?$")  # ComfyUI never writes to such a name again
TAKEN = {"outputs.json": "outputs-2.json", "report.json": "report-2.json", "comfyui.log": "comfyui-2.log"}


class Delivered(NamedTuple):
    name: str
    target: Path
    stamps: tuple[object, object]  # of the source and the target


def _stamp(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


class Delivery:
    """Of one workflow. Until `end`, nothing here raises for a file: what cannot be delivered is tried again then."""

    def __init__(self, folder: Folder, scratch: Path) -> None:
        self._folder, self._scratch, self._lock = folder, scratch, threading.RLock()
        self._output = Path(folder_paths.get_output_directory())
        self._delivered: dict[Path, Delivered] = {}
        self._superseded: dict[Path, Delivered] = {}  # these stay until their new version is finished
        self._overdue: dict[Path, str] = {}  # finished, but not delivered
        self._opened: dict[Path, weakref.ref[IO[Any]]] = {}
        self._listed: set[Path] = set()
        self._executed: set[str] = set()
        self._shown: set[str] = set()
        self._spoilt: set[Path] = set()
        self.spoil()  # what Windows did not let an earlier workflow delete
        self.writers: set[str] = set()  # the ids of the nodes that made files

    def covers(self, path: Path) -> bool:
        """The user's own output folder may have the scratch one in it."""
        ours = self._output.is_relative_to(self._scratch)
        return path.is_relative_to(self._output) and (ours or not path.is_relative_to(self._scratch))

    def writing(self, path: Path, anew: bool) -> None:
        """What a node is about to write must not show through a link."""
        with self._lock:
            self._overdue.pop(path, None)
            self._spoilt.discard(path)
            with contextlib.suppress(OSError):
                if anew and path in self._delivered:
                    if path.stat().st_nlink > 1:
                        path.unlink()
                    self._superseded[path] = self._delivered.pop(path)
            with contextlib.suppress(OSError):
                self._withdraw(path, self._delivered)

    def opened(self, path: Path, file: IO[Any]) -> None:
        with self._lock:
            self._opened[path] = weakref.ref(file)
            self._note_writer()

    def finished(self, path: Path) -> None:
        with self._lock:
            self._try(path, path.relative_to(self._output).as_posix())

    def sweep(self) -> None:
        """When no node is at work, what is in the output folder is finished."""
        with self._lock:
            for path in self._new():
                self.finished(path)

    def spoil(self) -> None:
        """When a node has failed, what it was not seen to finish may be partial."""
        with self._lock:
            self._spoilt.update(self._new())

    def executed(self, node_id: str, output: Mapping[str, Any]) -> None:
        with self._lock:
            self._executed.add(node_id)
            for file in listed_files(output):
                root = folder_paths.get_directory_by_type(file.get("type", "output"))
                self._listed.add(path := Path(root, name_of(file)))
                self.writers.add(node_id)
                self._try(path, name_of(file))
            with contextlib.suppress(OSError):
                self._show(node_id, output)

    def end(self, outputs: Mapping[str, Any], failed: bool) -> dict[str, list[str]]:
        """What was saved and what was not. ComfyUI keeps no file, so that none takes its space twice."""
        with self._lock:
            for node_id, output in outputs.items():
                if node_id not in self._executed:
                    self.executed(node_id, output)
            if not failed:
                self._review()
            self._delete(set(self._own_files()) - {*self._overdue})  # first, as the disk may be full
            faults = []
            for path, name in self._overdue.items():
                if path not in self._listed and not path.exists():
                    continue
                try:
                    self._deliver(path, name, last=True)
                except OSError as error:
                    faults.append(f"{name} was not saved ({error.strerror}): {_remedy(error)}")
            self._delete(self._own_files())
            for node_id, output in outputs.items():
                try:
                    self._show(node_id, output)
                except OSError as error:
                    faults.append(f"the text of node {node_id} was not saved ({error.strerror}): {_remedy(error)}")
            root = self._folder.make()
            return {"saved": [path.relative_to(root).as_posix() for path in self._folder.saved], "faults": faults}

    def _review(self) -> None:
        """Nodes delete their intermediate files, and have other programs rewrite their results."""
        self._overdue |= {path: path.relative_to(self._output).as_posix() for path in self._new()}
        for path, delivered in list(self._delivered.items()):
            if path.exists():
                self._try(path, delivered.name)
            elif path not in self._listed and Path(__file__).exists():  # else the whole scratch folder was deleted
                self.writing(path, anew=False)

    def _new(self) -> list[Path]:
        """Others may be writing to the user's own output folder, so only what was opened here counts in that."""
        found = files_in(self._output) if self._output.is_relative_to(self._scratch) else list(self._opened)
        known = (self._delivered, self._overdue, self._spoilt)
        return [path for path in found if not any(path in paths for paths in known) and not self._is_open(path)]

    def _is_open(self, path: Path) -> bool:
        file = self._opened[path]() if path in self._opened else None
        return file is not None and not file.closed

    def _try(self, path: Path, name: str) -> None:
        self._note_writer()
        self._overdue[path] = name
        if not self._is_open(path):
            with contextlib.suppress(OSError):
                self._deliver(path, name)
                del self._overdue[path]

    def _deliver(self, path: Path, name: str, last: bool = False) -> None:
        stamp = _stamp(path)
        if path in self._delivered and stamp in (None, self._delivered[path].stamps[0]):
            return
        source, add = path.resolve(strict=True), self._folder.copy_in
        self._withdraw(path, self._delivered)
        self._withdraw(path, self._superseded)
        if source.is_relative_to(self._scratch.resolve()):
            add = self._folder.move_in if last and not self._is_open(path) else self._folder.link_in
        elif NUMBERED.search(source.stem):  # through a link, whatever overwrote the source would change the result
            add = self._folder.link_in
        target = add(TAKEN.get(name, name), source)
        self._delivered[path] = Delivered(name, target, (stamp, _stamp(target)))

    def _withdraw(self, path: Path, record: dict[Path, Delivered]) -> None:
        """Unless the user has put something else there."""
        delivered = record.pop(path, None)
        if delivered and _stamp(delivered.target) in (delivered.stamps[1], _stamp(path)):
            self._folder.remove(delivered.target)

    def _show(self, node_id: str, output: Mapping[str, Any]) -> None:
        if node_id not in self._shown and "text" in output:
            self._folder.write_shown(node_id, texts(output["text"]))
            self._shown.add(node_id)

    def _note_writer(self) -> None:
        if context := get_executing_context():
            self.writers.add(context.node_id)

    def _own_files(self) -> list[Path]:
        listed = [path for path in self._listed if path.resolve().is_relative_to(self._scratch.resolve())]
        return [*files_in(self._scratch / "output"), *listed]

    def _delete(self, paths: Iterable[Path]) -> None:
        for path in paths:
            with contextlib.suppress(OSError):
                path.unlink()


def _remedy(error: OSError) -> str:
    missing = isinstance(error, FileNotFoundError)
    return "its node lists a file that is not there" if missing else "give --out a folder with room to write"
