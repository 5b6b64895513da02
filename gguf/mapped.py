"""One file on disk, mapped into memory, and what it is when it is not a model."""

import itertools
import mmap
import os
import re
import stat
import weakref
from collections.abc import Iterable
from typing import Protocol

from .errors import DOWNLOAD_AGAIN, ModelFileError, sentence

_BLANK_BYTES = 16 << 10
_PROBES = 16


class Span(Protocol):
    """A tensor's place in its file."""

    @property
    def name(self) -> str: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def offset(self) -> int: ...
    @property
    def nbytes(self) -> int: ...


class MappedFile:
    def __init__(self, path: str) -> None:
        self.path = path
        try:
            if not stat.S_ISREG(os.stat(path).st_mode):  # opening a pipe would wait for ever
                raise OSError("it is not a regular file")
            self.handle = open(path, "rb")  # noqa: SIM115 - stays open for the host's direct reads
            weakref.finalize(self, self.handle.close)
            self._stamp = self._current_stamp()
            # Read-only: Windows charges a copy-on-write mapping to the commit limit in full.
            data = mmap.mmap(self.handle.fileno(), 0, access=mmap.ACCESS_READ) if self._stamp[0] else None
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", None) or error
            raise ModelFileError(path, f"cannot be read ({reason})", "check the file") from error
        if data is None:
            raise ModelFileError(path, "is empty", DOWNLOAD_AGAIN)
        self.data = data

    def _current_stamp(self) -> tuple[int, int]:
        # Of the open file, not of its name: one that was deleted or replaced by renaming stays whole while mapped.
        status = os.fstat(self.handle.fileno())
        return status.st_size, status.st_mtime_ns

    def check_unchanged(self) -> None:
        """Reading a mapping past the end of a shortened file kills the process."""
        try:
            unchanged = self._current_stamp() == self._stamp
        except OSError:  # its drive is gone
            unchanged = False
        if not unchanged:
            remedy = "let any download finish, then load the model again"
            raise ModelFileError(self.path, "has changed on disk since it was loaded", remedy)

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

    def blank_warnings(self, tensors: Iterable[Span]) -> list[str]:
        """Download managers make the whole file first. A bias may be all zeros, but a trained matrix seldom ends so."""

        def ends_blank(tensor: Span) -> bool:
            size, end = min(tensor.nbytes, _BLANK_BYTES), tensor.offset + tensor.nbytes
            return self.data[end - size : end] == bytes(size)

        self.check_unchanged()
        remedy = "if the output is wrong, let the download finish or download it again"
        in_order = sorted((tensor for tensor in tensors if tensor.nbytes), key=lambda tensor: tensor.offset)
        matrices = [tensor for tensor in in_order if len(tensor.shape) - tensor.shape.count(1) > 1]
        if matrices and all(ends_blank(tensor) for tensor in in_order if tensor.offset >= matrices[-1].offset):
            return [sentence(self.path, "has a blank end, as an unfinished download does", remedy)]
        # Those that fetch several ranges at once may have finished the last.
        for at in range(1, len(matrices), len(matrices) // _PROBES + 1):
            if ends_blank(matrices[at]) and ends_blank(matrices[at - 1]):
                cause = f"is blank around the tensor '{matrices[at].name}', as an unfinished download is"
                return [sentence(self.path, cause, remedy)]
        return []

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
            raise ModelFileError(self.path, cause, "check the link, log in if the site asks, and download it again")


def size_text(nbytes: int) -> str:
    """In decimal units, as download pages give it."""
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if nbytes >= scale:
            return f"{nbytes / scale:.1f} {unit}"
    return f"{nbytes} B"
