"""One file on disk, mapped into memory, and what it is when it is not a model."""

import functools
import itertools
import mmap
import os
import re
import stat
import threading
import weakref
from collections import Counter
from collections.abc import Iterable
from typing import Any, Protocol

import numpy as np

from . import sigbus
from .errors import DOWNLOAD_AGAIN, ModelFileError

# By path, how often a mapping was lost. The file itself may look as before, as when its drive has come back.
LOSSES: Counter[str] = Counter()
_ATTRIBUTES = ("st_nlink", "st_mode", "st_uid", "st_gid")


class Span(Protocol):
    """A tensor's place in its file."""

    @property
    def name(self) -> str: ...
    @property
    def type_name(self) -> str: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def offset(self) -> int: ...
    @property
    def nbytes(self) -> int: ...


class _Mapping(mmap.mmap):
    """Takes attributes, as `sigbus` needs."""


class MappedFile:
    def __init__(self, path: str) -> None:
        self.path, self.lock, self._losses = path, threading.Lock(), LOSSES[path]
        try:
            if not stat.S_ISREG(os.stat(path).st_mode):  # opening a pipe would wait for ever
                raise OSError("it is not a regular file")
            self.handle = open(path, "rb", buffering=0)  # noqa: SIM115 - stays open for the host's direct reads
            weakref.finalize(self, self.handle.close)
            self._status = os.fstat(self.handle.fileno())
            # Read-only: Windows charges a copy-on-write mapping to the commit limit in full.
            data = self.map(mmap.ACCESS_READ) if self._status.st_size else None
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", None) or error
            raise ModelFileError(path, f"cannot be read ({reason})", "check the file") from error
        if data is None:
            raise ModelFileError(path, "is empty", DOWNLOAD_AGAIN)
        self.data = data

    def map(self, access: int, start: int = 0, size: int = 0) -> mmap.mmap:
        """All of it, or from a multiple of `mmap.ALLOCATIONGRANULARITY`."""
        mapping = _Mapping(self.handle.fileno(), size, access=access, offset=start)
        self.protect(mapping, np.frombuffer(mapping, np.uint8).ctypes.data, len(mapping))
        return mapping

    def protect(self, owner: Any, start: int, nbytes: int) -> None:
        """For any mapping of this file: if it shrinks, reads give zeros and `check_unchanged` fails."""
        sigbus.protect(owner, start, nbytes, functools.partial(LOSSES.update, [self.path]))

    def read(self, offset: int, size: int) -> bytes:
        """Past the mapping, through which the system would read far more."""
        with self.lock:
            self.handle.seek(offset)
            return self.handle.read(size)

    def check_unchanged(self) -> None:
        try:
            unchanged = LOSSES[self.path] == self._losses and self._same_contents()
        except OSError:  # its drive is gone
            unchanged = False
        if not unchanged:
            remedy = "let any download finish, then load the model again"
            raise ModelFileError(self.path, "has changed on disk since it was loaded", remedy)

    def _same_contents(self) -> bool:
        # Of the open file, not of its name: one that was deleted or replaced by renaming stays whole while mapped.
        before, now = self._status, os.fstat(self.handle.fileno())
        if (now.st_size, now.st_mtime_ns) != (before.st_size, before.st_mtime_ns):
            return False
        if now.st_ctime_ns == before.st_ctime_ns:
            return True
        # A copy can restore the date, but not this time of the last change. Renaming, links and rights also set it.
        in_place = os.path.exists(self.path) and os.path.samestat(now, os.stat(self.path))
        if in_place and all(getattr(now, key) == getattr(before, key) for key in _ATTRIBUTES):
            return False
        self._status = now
        return True

    def damaged(self, detail: str) -> ModelFileError:
        return ModelFileError(self.path, f"has a damaged header ({detail})", DOWNLOAD_AGAIN)

    def check_spans(self, tensors: Iterable[Span]) -> None:
        spans = sorted((t.offset, t.offset + size, t.name) for t in tensors if (size := t.nbytes))
        for (_, end, first), (start, _, second) in itertools.pairwise(spans):
            if end > start:
                raise self.damaged(f"tensors '{first}' and '{second}' overlap")
        if spans and spans[-1][1] > len(self.data):
            cause = f"is incomplete (it has {len(self.data)} of {spans[-1][1]} bytes)"
            raise ModelFileError(self.path, cause, DOWNLOAD_AGAIN)

    def starts_as_safetensors(self) -> bool:
        return self.data[4:9] == b"\0\0\0\0{"

    def refuse_other_content(self) -> None:
        """For a file that does not start as its format does."""
        start = self.data[:512]
        if start.startswith(b"version https://git-lfs"):
            size = re.search(rb"^size (\d{1,18})\s*$", start, re.MULTILINE)
            cause = f"is a Git LFS pointer{f' to a {size_text(int(size[1]))} file' if size else ''}, not the model"
            raise ModelFileError(self.path, cause, "fetch the file itself with `git lfs pull` or its download link")
        if start.removeprefix(b"\xef\xbb\xbf").lstrip().lower().startswith((b"<!doctype", b"<html", b"<?xml")):
            raise ModelFileError(self.path, "is a web page, not the model", "use the page's download link")
        if start.startswith(b"PK\x03\x04"):
            cause = "is a zip archive or a PyTorch pickle"
            raise ModelFileError(self.path, cause, "unpack it, or get the model as GGUF or safetensors")
        if len(start) > 8 and not any(start):
            raise ModelFileError(self.path, "starts with zeros, as an unfinished download does", DOWNLOAD_AGAIN)
        if len(self.data) < 512 and re.fullmatch(rb"[ -~\s]{8,}", start):
            cause = f"holds a message, not the model ({' '.join(start.decode().split())[:100]})"
            raise ModelFileError(self.path, cause, f"check the link, log in if the site asks, and {DOWNLOAD_AGAIN}")


def size_text(nbytes: int) -> str:
    """In decimal units, as download pages give it."""
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if nbytes >= scale:
            return f"{nbytes / scale:.1f} {unit}"
    return f"{nbytes} B"
