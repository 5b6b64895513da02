"""The header of a safetensors file, checked as a GGUF header is. ComfyUI reads the weights."""

import json
import math
import os
from dataclasses import dataclass
from typing import Any

from .errors import DOWNLOAD_AGAIN, ModelFileError
from .header import Cursor
from .mapped import MappedFile
from .model_file import ModelFile
from .table import MAX_DIMS

SUFFIXES = (".safetensors", ".sft")
# They bound the time that parsing takes. A quantised file has up to four tensors for each weight.
MAX_HEADER_BYTES, MAX_TENSORS, MAX_VALUES = 32 << 20, 1 << 15, 1 << 20


@dataclass(frozen=True)
class StoredTensor:
    name: str
    type_name: str
    shape: tuple[int, ...]
    offset: int
    nbytes: int


class SafetensorsFile(ModelFile[StoredTensor]):
    """`metadata` maps keys to strings, and `tensors` names to `StoredTensor`s."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = os.fspath(path)
        self._file = MappedFile(self.path)
        self._cursor = Cursor(self._file)
        header = self._read_header()
        self.metadata = header.pop("__metadata__", None) or {}
        if not isinstance(self.metadata, dict):
            raise self._cursor.damaged("__metadata__ is no object")
        if len(header) > MAX_TENSORS:
            raise self._cursor.damaged(f"it claims {len(header)} tensors, past the limit of {MAX_TENSORS}")
        tensors = {name: self._tensor(name, entry) for name, entry in header.items()}
        self._file.check_spans(tensors.values())
        super().__init__(self.path, {self._file: tensors})

    def _read_header(self) -> dict[str, Any]:
        file, cursor = self._file, self._cursor
        if file.data[:4] == b"GGUF":
            raise ModelFileError(self.path, "is a GGUF file", "rename it to end in .gguf")
        if not file.starts_as_safetensors():
            file.refuse_other_content()
            cursor.require(9)
            raise ModelFileError(self.path, "is not a safetensors file", DOWNLOAD_AGAIN)
        text = cursor.string(MAX_HEADER_BYTES)
        if sum(map(text.count, ",[{")) > MAX_VALUES:
            raise cursor.damaged(f"it has more than {MAX_VALUES} values")
        try:
            header: dict[str, Any] = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise cursor.damaged("it is not JSON") from error
        return header

    def _tensor(self, name: str, entry: Any) -> StoredTensor:
        match entry:
            case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [start, end]} if (
                len(shape) <= MAX_DIMS
                and all(type(size) is int and 0 <= size < 1 << 62 for size in (*shape, start, end))
                and (end - start) * 8 == math.prod(shape) * _bits(dtype)
            ):
                return StoredTensor(name, dtype, tuple(shape), self._cursor.at + start, end - start)
        raise self._cursor.damaged(f"the type, shape and size of tensor '{name}' do not fit")


def _bits(dtype: str) -> int:
    """The format names each type by its width: BF16, F8_E4M3, U8."""
    digits = dtype.lstrip("BCFIU").partition("_")[0]
    return int(digits) if digits in ("4", "6", "8", "16", "32", "64") else 8
