"""Bounds-checked parsing of the values in a GGUF header."""

import mmap
import struct
from dataclasses import dataclass
from typing import Any

from .errors import DOWNLOAD_AGAIN, ModelFileError

# Far above real files: the largest vocabularies have about 500,000 entries and make a header of 15 MiB.
MAX_HEADER_BYTES = 256 << 20
MAX_ITEMS = 1 << 22
MAX_NESTING = 8

SCALAR_CODES = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
STRING, ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")


class Cursor:
    """A read position that can never leave the file."""

    def __init__(self, path: str, data: mmap.mmap, at: int = 0) -> None:
        self.path, self.data, self.at = path, data, at

    def damaged(self, detail: str) -> ModelFileError:
        return ModelFileError(self.path, f"has a damaged header ({detail})", DOWNLOAD_AGAIN)

    def require(self, size: int) -> None:
        if self.at + size > MAX_HEADER_BYTES:
            raise self.damaged(f"a field at byte {self.at} claims {size} bytes")
        if self.at + size > len(self.data):
            cause = f"is incomplete (it ends inside its header, after {len(self.data)} bytes)"
            raise ModelFileError(self.path, cause, DOWNLOAD_AGAIN)

    def advance(self, size: int) -> int:
        self.require(size)
        self.at += size
        return self.at - size

    def scalars(self, code: str, count: int) -> tuple[Any, ...]:
        return struct.unpack_from(f"<{count}{code}", self.data, self.advance(count * struct.calcsize("<" + code)))

    def scalar(self, code: str) -> Any:
        return self.scalars(code, 1)[0]

    def count(self, what: str, least_bytes_each: int) -> int:
        count: int = self.scalar("Q")
        if count > MAX_ITEMS:
            raise self.damaged(f"it claims {count} {what}")
        self.require(count * least_bytes_each)
        return count

    def string(self) -> str:
        start = self.advance(self.scalar("Q"))
        # Vocabularies may hold partial UTF-8 sequences; surrogateescape keeps their bytes.
        return self.data[start : self.at].decode("utf-8", "surrogateescape")

    def value(self, kind: int, depth: int = 0) -> Any:
        if kind in SCALAR_CODES:
            return self.scalar(SCALAR_CODES[kind])
        if kind == STRING:
            return self.string()
        if kind == ARRAY:
            return self._skip_array(depth)
        raise self.damaged(f"unknown value type {kind} before byte {self.at}")

    def _skip_array(self, depth: int) -> "LazyArray":
        if depth >= MAX_NESTING:
            raise self.damaged(f"arrays nest more than {MAX_NESTING} deep")
        kind = self.scalar("I")
        count = self.count("array items", 1)
        array = LazyArray(self.path, self.data, self.at, kind, count)
        if kind in SCALAR_CODES:
            self.advance(count * struct.calcsize("<" + SCALAR_CODES[kind]))
        elif kind == STRING:
            for _ in range(count):
                self.advance(_LENGTH.unpack_from(self.data, self.advance(8))[0])
        else:
            for _ in range(count):
                self.value(kind, depth + 1)
        return array


@dataclass(frozen=True)
class LazyArray:
    """A metadata array whose extent has been checked, and whose items are decoded only by `read`."""

    path: str
    data: mmap.mmap
    start: int
    kind: int
    count: int

    def read(self) -> list[Any]:
        cursor = Cursor(self.path, self.data, self.start)
        if self.kind in SCALAR_CODES:
            return list(cursor.scalars(SCALAR_CODES[self.kind], self.count))
        items = [cursor.value(self.kind) for _ in range(self.count)]
        return [item.read() for item in items] if self.kind == ARRAY else items
