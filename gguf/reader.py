"""A memory-mapped GGUF reader. Opening a file checks its whole header and reads no weights."""

import contextlib
import itertools
import math
import mmap
import os
import warnings
import weakref
from dataclasses import dataclass, replace
from typing import Any

import torch

from .blocks import BLOCK_TYPES, BlockType
from .errors import DOWNLOAD_AGAIN, ModelFileError
from .header import Cursor, LazyArray

MAX_DIMS = 8
_BY_ID = {kind.ggml_id: kind for kind in BLOCK_TYPES.values()}
_Q2_0, _PQ2_0 = BLOCK_TYPES["Q2_0"], BLOCK_TYPES["PQ2_0"]


@dataclass(frozen=True)
class TensorInfo:
    name: str
    type: BlockType
    shape: tuple[int, ...]  # PyTorch order
    offset: int  # from the start of the file

    @property
    def nbytes(self) -> int:
        return self.type.nbytes(math.prod(self.shape))


class GGUFFile:
    """`metadata` maps keys to scalars, strings and `LazyArray`s; `tensors` maps names to `TensorInfo`."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = os.fspath(path)
        try:
            self.handle = open(self.path, "rb")  # noqa: SIM115 - stays open for the host's direct reads
            weakref.finalize(self, self.handle.close)
            if os.fstat(self.handle.fileno()).st_size == 0:
                raise ModelFileError(self.path, "is empty", DOWNLOAD_AGAIN)
            # Read-only: Windows charges a copy-on-write mapping to the commit limit in full.
            self._data = mmap.mmap(self.handle.fileno(), 0, access=mmap.ACCESS_READ)
        except OSError as error:
            raise ModelFileError(self.path, f"cannot be read ({error.strerror})", "check the file") from error

        cursor = Cursor(self.path, self._data)
        self._check_signature(cursor)
        tensor_count = cursor.count("tensors", 24)
        self.metadata: dict[str, Any] = {}
        for _ in range(cursor.count("metadata keys", 13)):
            key = cursor.string()
            self.metadata[key] = cursor.value(cursor.scalar("I"))
        self.tensors = self._read_tensor_table(cursor, tensor_count)

    def raw(self, name: str) -> torch.Tensor:
        """The tensor's bytes: a read-only uint8 view of the file, with a storage of its own."""
        info = self.tensors[name]
        if info.nbytes == 0:
            return torch.empty(0, dtype=torch.uint8)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message="The given buffer is not writable")
            return torch.frombuffer(self._data, dtype=torch.uint8, count=info.nbytes, offset=info.offset)

    def _check_signature(self, cursor: Cursor) -> None:
        start = self._data[:256]
        if not b"GGUF".startswith(start[:4]):
            raise ModelFileError(self.path, *_what_it_is_instead(start))
        cursor.advance(4)
        version = cursor.scalar("I")
        if version in (2 << 24, 3 << 24):
            raise ModelFileError(self.path, "is a big-endian GGUF file", "get the ordinary little-endian one")
        if version not in (2, 3):
            raise ModelFileError(self.path, f"has GGUF version {version}", "get a version 2 or 3 file, or update Sear")

    def _read_tensor_table(self, cursor: Cursor, count: int) -> dict[str, TensorInfo]:
        entries = [self._read_entry(cursor) for _ in range(count)]
        alignment = self.metadata.get("general.alignment", 32)
        if type(alignment) is not int or alignment < 4 or alignment & (alignment - 1):
            raise cursor.damaged("general.alignment is not a power of two, 4 or more")
        base = -(-cursor.at // alignment) * alignment

        tensors: dict[str, TensorInfo] = {}
        for name, kind, shape, offset in entries:
            if name in tensors:
                raise cursor.damaged(f"tensor '{name}' appears twice")
            if offset % alignment:
                raise cursor.damaged(f"tensor '{name}' is not aligned")
            tensors[name] = TensorInfo(name, kind, shape, base + offset)

        if self._has_long_q2_0_blocks(list(tensors.values()), alignment):
            tensors = {name: replace(t, type=_PQ2_0) if t.type is _Q2_0 else t for name, t in tensors.items()}

        in_order = sorted((info for info in tensors.values() if info.nbytes), key=lambda info: info.offset)
        for first, second in itertools.pairwise(in_order):
            if first.offset + first.nbytes > second.offset:
                raise cursor.damaged(f"tensors '{first.name}' and '{second.name}' overlap")
        if in_order and (end := in_order[-1].offset + in_order[-1].nbytes) > len(self._data):
            raise ModelFileError(self.path, f"is incomplete (it has {len(self._data)} of {end} bytes)", DOWNLOAD_AGAIN)
        return tensors

    def _has_long_q2_0_blocks(self, tensors: list[TensorInfo], alignment: int) -> bool:
        """Early Bonsai files give PQ2_0's layout Q2_0's id, and only the distances between tensors tell."""
        tensors = sorted((info for info in tensors if info.nbytes), key=lambda info: info.offset)
        ends = [*(info.offset for info in tensors[1:]), len(self._data)]
        spans = [(info, end - info.offset) for info, end in zip(tensors, ends, strict=False) if info.type is _Q2_0]

        def fits(kind: BlockType, info: TensorInfo, span: int) -> bool:
            size = kind.nbytes(math.prod(info.shape))
            cut_short = info.offset + span == len(self._data) and span < size and len(spans) > 1  # reported later
            return math.prod(info.shape) % kind.block_size == 0 and (0 <= span - size < alignment or cut_short)

        fitting = [kind for kind in (_Q2_0, _PQ2_0) if all(fits(kind, *span) for span in spans)]
        if spans and len(fitting) != 1:
            cause = "has Q2_0 tensors whose sizes do not tell which of that type's two layouts they use"
            raise ModelFileError(self.path, cause, "download it again, or use the model's PQ2_0 file")
        return fitting == [_PQ2_0]

    def _read_entry(self, cursor: Cursor) -> tuple[str, BlockType, tuple[int, ...], int]:
        name, rank = cursor.string(), cursor.scalar("I")
        if rank > MAX_DIMS:
            raise cursor.damaged(f"tensor '{name}' claims {rank} dimensions")
        shape = cursor.scalars("Q", rank)[::-1]
        type_id, offset = cursor.scalar("I"), cursor.scalar("Q")
        if type_id not in _BY_ID:
            cause = f"stores tensor '{name}' as {_type_label(type_id)}, which Sear cannot decode"
            raise ModelFileError(self.path, cause, "use another quantisation of the model, such as Q4_K or Q8_0")
        kind = _BY_ID[type_id]
        if math.prod(max(size, 1) for size in shape) >= 1 << 40 or (shape[-1] if shape else 1) % kind.block_size:
            raise cursor.damaged(f"tensor '{name}' claims shape {list(shape)} in {kind.name}")

        # Converters flatten what ggml cannot hold, and record the true shape under this key.
        original = self.metadata.get(f"comfy.gguf.orig_shape.{name}")
        if original is not None:
            sizes = original.read() if isinstance(original, LazyArray) and original.count <= MAX_DIMS else [0]
            if not all(type(size) is int and size > 0 for size in sizes) or math.prod(sizes) != math.prod(shape):
                raise cursor.damaged(f"the original shape of tensor '{name}' does not fit its data")
            shape = tuple(sizes)
        return name, kind, shape, offset


def _type_label(type_id: int) -> str:
    import gguf

    with contextlib.suppress(ValueError):
        return f"{gguf.GGMLQuantizationType(type_id).name} (type {type_id})"
    return f"type {type_id}"


def _what_it_is_instead(start: bytes) -> tuple[str, str]:
    if start.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the model", "fetch the file itself with `git lfs pull` or its download link"
    if start.lstrip().lower().startswith((b"<!doctype", b"<html")):
        return "is a web page, not the model", "use the page's download link"
    if start[8:10] == b'{"':
        return "is a safetensors file", "rename it to end in .safetensors"
    return "is not a GGUF file", DOWNLOAD_AGAIN
