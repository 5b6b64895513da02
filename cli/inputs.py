"""Finds the files that a job's loaders name, on this machine or in ComfyUI.

A table or a workflow may be someone else's. So they reach only media files, and only in their own folder and below.
"""

import contextlib
import functools
import hashlib
import math
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from ..headless.companion.folder import safe_name
from ..headless.locate import find_base
from .common import user_path
from .overrides import declarations, names_a_file
from .workflows import BadInput, leading_to_outputs

MEDIA = {
    *(".apng", ".avif", ".bmp", ".exr", ".gif", ".heic", ".jfif", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"),
    *(".aac", ".aif", ".aiff", ".flac", ".m4a", ".mp3", ".ogg", ".opus", ".wav"),
    *(".avi", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".webm"),
    *(".fbx", ".glb", ".gltf", ".ksplat", ".obj", ".ply", ".splat", ".spz", ".stl", ".latent"),
}
REMEMBERED = 1024  # digests


class Withheld(BadInput):
    """A file that a table or a workflow may not send."""


@dataclass(frozen=True)
class Upload:
    node: str
    input: str
    name: str
    content: bytes


@dataclass(frozen=True)
class LocalFile:
    node: str
    input: str
    path: str
    sha256: str

    def read(self) -> Upload:
        """Its name in ComfyUI follows from its content, so it never meets another file there."""
        try:
            content = Path(self.path).read_bytes()
        except OSError as error:
            raise BadInput(f"{self.path} cannot be read ({error.strerror}): put it back, and add --resume") from None
        if hashlib.sha256(content).hexdigest() != self.sha256:
            raise BadInput(f"{self.path} has changed since this run began: add --resume to run the job with it")
        return Upload(self.node, self.input, f"sear/{self.sha256[:16]}/{safe_name(Path(self.path).name)}", content)


@dataclass(frozen=True)
class Found:
    path: Path | None  # None for a file that ComfyUI has
    sha256: str


def file_inputs(workflow: Mapping[str, Any], object_info: Mapping[str, Any]) -> Iterator[tuple[str, str, str]]:
    """(node, input, file name)"""
    for node_id in leading_to_outputs(workflow, object_info):
        node = workflow[node_id]
        declared = declarations(node, object_info)
        for name, value in node["inputs"].items():
            if isinstance(value, str) and value not in ("", "none") and names_a_file(node, declared.get(name, ())):
                yield node_id, name, value


class InputFiles:
    """Each lookup gives None for a file that is nowhere."""

    def __init__(
        self,
        comfyuis_digest: Callable[[str], str | None],
        comfyui: Literal["own", "server", "ray"],
        limit: float = math.inf,
    ) -> None:
        self._comfyuis_digest = functools.lru_cache(REMEMBERED)(comfyuis_digest)
        self._digest = functools.lru_cache(REMEMBERED)(_digest)
        self._comfyui, self._limit = comfyui, limit
        self._editors_folder: Path | None = None
        with contextlib.suppress(FileNotFoundError):
            if comfyui != "own" and (base := find_base()):
                self._editors_folder = base / "input"

    def from_command_line(self, name: str) -> Found | None:
        path = user_path(name)
        return self._local(path) if os.path.isfile(path) else self._comfyuis(name)

    def from_table(self, name: str, folder: Path) -> Found | None:
        path = _inside(folder, name)
        return self._local(path) if path else self._comfyuis(name)

    def from_workflow(self, name: str, folder: Path) -> Found | None:
        """The editor chose the name from an input folder, so the running ComfyUI's comes first."""
        theirs = self._comfyuis(name)
        if theirs is None:
            path = _inside(folder, name) or (self._editors_folder and _inside(self._editors_folder, name))
            return self._local(path) if path else None
        if self._comfyui == "own":
            return theirs
        beside, editors = (_inside_or_none(each, name) for each in (folder, self._editors_folder))
        if beside and self._hashed(beside) != theirs.sha256:
            raise BadInput(
                f"ComfyUI has a file of that name too, which differs from {beside}. "
                f'Choose with --set: "{beside}" for this one, or "{name} [input]" for ComfyUI\'s'
            )
        # Only one worker was asked, and the others may lack the file.
        if self._comfyui == "ray" and (path := beside or editors) and self._hashed(path) == theirs.sha256:
            return self._local(path)
        return theirs

    def _comfyuis(self, name: str) -> Found | None:
        digest = self._comfyuis_digest(name)
        return None if digest is None else Found(None, digest)

    def _local(self, path: Path) -> Found:
        found = Found(path, self._hashed(path))
        if (size := path.stat().st_size) > self._limit:
            sizes = f"{path} has {size / 2**20:.1f} MB, and the server takes {self._limit / 2**20:g}"
            raise BadInput(f"{sizes}, so start it with a larger --max-upload-size")
        return found

    def _hashed(self, path: Path) -> str:
        try:
            return self._digest(path)
        except OSError as error:
            raise BadInput(f"{path} cannot be read ({error.strerror}), so allow that, or name another file") from None


def _digest(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
    return digest.hexdigest()


def _inside(folder: Path, name: str) -> Path | None:
    """The file, if there is one."""
    remedy = "Move the file that names it to a folder above it, or name it with --set"
    outside = Withheld(f"it is outside {folder}, so it is not sent to ComfyUI. {remedy}")
    real_folder, path = folder.resolve(), Path(os.path.abspath(folder / name.replace("\\", "/")))
    # By its text first: on Windows, merely looking at \\host\share connects to that host.
    if not (path.is_relative_to(folder) or path.is_relative_to(real_folder)):
        raise outside
    if not os.path.isfile(path):
        return None
    if not (real := path.resolve()).is_relative_to(real_folder):
        raise outside
    if real.suffix.lower() not in MEDIA or any(part.startswith(".") for part in real.relative_to(real_folder).parts):
        kind = "hidden, or no picture, sound, video, 3D model or latent"
        raise Withheld(f"it is {kind}, so it is not sent to ComfyUI. To send it, name it with --set")
    return path


def _inside_or_none(folder: Path | None, name: str) -> Path | None:
    try:
        return _inside(folder, name) if folder else None
    except Withheld:
        return None
