"""The header of one GGUF file: its metadata, and a table of tensors that is known to fit the file."""

import contextlib
import math
from dataclasses import dataclass, replace
from typing import Any

from .errors import DOWNLOAD_AGAIN, OTHER_QUANTISATION, ModelFileError
from .header import MAX_NAME_BYTES, SCALAR_CODES, Cursor, LazyArray
from .mapped import MappedFile
from .types.blocks import BLOCK_TYPES, STORED_TYPES, BlockType

MAX_DIMS = 8
_ALIGNMENT = 32
_BY_ID = {kind.ggml_id: kind for kind in STORED_TYPES.values()}
_Q2_0, _PQ2_0 = BLOCK_TYPES["Q2_0"], BLOCK_TYPES["PQ2_0"]

_Entry = tuple[str, BlockType, tuple[int, ...], int]


@dataclass(frozen=True)
class TensorInfo:
    name: str
    type: BlockType
    shape: tuple[int, ...]  # PyTorch order
    offset: int  # from the start of its shard

    @property
    def type_name(self) -> str:
        return self.type.name

    @property
    def nbytes(self) -> int:
        return self.type.nbytes(math.prod(self.shape))


class Shard:
    """One file. Its tensors are read in a second step, because the model's first shard has keys that bear on them."""

    def __init__(self, path: str, before: "Shard | None" = None) -> None:
        self.file = MappedFile(path)
        self._cursor: Cursor = Cursor(self.file, before=before._cursor if before else None)
        cursor = self._cursor
        self._check_signature()
        tensor_count = cursor.count("tensors", 24)
        self.metadata: dict[str, Any] = {}
        for _ in range(cursor.count("metadata keys", 13)):
            key = cursor.string(MAX_NAME_BYTES)
            if key in self.metadata:
                raise cursor.damaged(f"key '{key}' appears twice")
            self.metadata[key] = cursor.value(cursor.scalar("I"))
        self._entries = [self._read_entry() for _ in range(tensor_count)]

    def _check_signature(self) -> None:
        path = self.file.path
        if not b"GGUF".startswith(self.file.data[:4]):
            self.file.refuse_other_content()
            if self.file.starts_as_safetensors():
                raise ModelFileError(path, "is a safetensors file", "rename it to end in .safetensors")
            raise ModelFileError(path, "is not a GGUF file", DOWNLOAD_AGAIN)
        self._cursor.advance(4)
        version = self._cursor.scalar("I")
        if version in (2 << 24, 3 << 24):
            raise ModelFileError(path, "is a big-endian GGUF file", "get the ordinary little-endian one")
        if version not in (2, 3):
            raise ModelFileError(path, f"has GGUF version {version}", "get a version 2 or 3 file, or update Sear")

    def _read_entry(self) -> _Entry:
        cursor = self._cursor
        name, rank = cursor.string(MAX_NAME_BYTES), cursor.scalar("I")
        if rank > MAX_DIMS:
            raise cursor.damaged(f"tensor '{name}' claims {rank} dimensions")
        shape = cursor.scalars("Q", rank)[::-1]
        type_id, offset = cursor.scalar("I"), cursor.scalar("Q")
        if type_id not in _BY_ID:
            cause = f"stores tensor '{name}' as {_type_label(type_id)}, which Sear cannot decode"
            raise ModelFileError(self.file.path, cause, OTHER_QUANTISATION)
        kind = _BY_ID[type_id]
        if math.prod(filter(None, shape)) >= 1 << 40 or (shape[-1] if shape else 1) % kind.block_size:
            raise cursor.damaged(f"tensor '{name}' claims shape {list(shape)} in {kind.name}")
        return name, kind, shape, offset

    def tensors(self, metadata: dict[str, Any]) -> dict[str, TensorInfo]:
        """`metadata` is the whole model's."""
        cursor, alignment = self._cursor, self._alignment(metadata)
        base = _rounded_up(cursor.at, alignment)
        tensors: dict[str, TensorInfo] = {}
        for name, kind, shape, offset in self._entries:
            if name in tensors:
                raise cursor.damaged(f"tensor '{name}' appears twice")
            if offset % alignment:
                raise cursor.damaged(f"tensor '{name}' is not aligned")
            tensors[name] = TensorInfo(name, kind, self._true_shape(name, shape, metadata), base + offset)

        if self._has_long_q2_0_blocks(list(tensors.values()), alignment):
            tensors = {name: replace(t, type=_PQ2_0) if t.type is _Q2_0 else t for name, t in tensors.items()}
        self.file.check_spans(tensors.values())
        return tensors

    def _alignment(self, metadata: dict[str, Any]) -> int:
        key = "general.alignment"
        alignment = self.metadata.get(key, metadata.get(key, _ALIGNMENT))
        if type(alignment) is not int or alignment < 4 or alignment & (alignment - 1):
            raise self._cursor.damaged(f"{key} is not a power of two, 4 or more")
        if "split.count" in self.metadata and alignment != _ALIGNMENT:
            # gguf-py's shards keep the stated alignment. llama-gguf-split copies the key but pads to 32.
            end = max((at + kind.nbytes(math.prod(shape)) for _, kind, shape, at in self._entries), default=0)
            if _rounded_up(self._cursor.at, _ALIGNMENT) + _rounded_up(end, _ALIGNMENT) == len(self.file.data):
                return _ALIGNMENT
        return alignment

    def _true_shape(self, name: str, shape: tuple[int, ...], metadata: dict[str, Any]) -> tuple[int, ...]:
        """Converters flatten what ggml cannot hold, and record the true shape under a key."""
        original = metadata.get(f"comfy.gguf.orig_shape.{name}")
        if original is None:
            return shape
        is_shape = isinstance(original, LazyArray) and original.kind in SCALAR_CODES and original.count <= MAX_DIMS
        sizes = original.read() if is_shape else [0]
        if not all(type(size) is int and size > 0 for size in sizes) or math.prod(sizes) != math.prod(shape):
            raise self._cursor.damaged(f"the original shape of tensor '{name}' does not fit its data")
        return tuple(sizes)

    def _has_long_q2_0_blocks(self, tensors: list[TensorInfo], alignment: int) -> bool:
        """Early Bonsai files give PQ2_0's layout Q2_0's id, and only the distances between tensors tell."""
        if not any(info.type is _Q2_0 for info in tensors):
            return False
        length = len(self.file.data)
        tensors = sorted((info for info in tensors if info.nbytes), key=lambda info: info.offset)
        ends = [*(info.offset for info in tensors[1:]), length]
        spans = [(info, end - info.offset) for info, end in zip(tensors, ends, strict=False) if info.type is _Q2_0]

        def fits(kind: BlockType, info: TensorInfo, span: int) -> bool:
            size = kind.nbytes(math.prod(info.shape))
            cut_short = info.offset + span == length and span < size and len(spans) > 1  # reported later
            return math.prod(info.shape) % kind.block_size == 0 and (0 <= span - size < alignment or cut_short)

        fitting = [kind for kind in (_Q2_0, _PQ2_0) if all(fits(kind, *span) for span in spans)]
        if spans and len(fitting) != 1:
            cause = "has Q2_0 tensors whose sizes do not tell which of that type's two layouts they use"
            raise ModelFileError(self.file.path, cause, f"{DOWNLOAD_AGAIN}, or use the model's PQ2_0 file")
        return fitting == [_PQ2_0]


def _rounded_up(size: int, step: int) -> int:
    return -(-size // step) * step


def _type_label(type_id: int) -> str:
    import gguf

    with contextlib.suppress(ValueError):
        return f"{gguf.GGMLQuantizationType(type_id).name} (type {type_id})"
    return f"type {type_id}"
