"""Bounds-checked parsing of the values in a GGUF header."""

import struct
from collections import Counter
from dataclasses import dataclass
from typing import Any

from .errors import DOWNLOAD_AGAIN, ModelFileError
from .mapped import MappedFile

# Totals for a model, over all its shards, so that they bound time and memory. The largest real header, Gemma 4's,
# has 15 MiB, 0.8 million strings and 0.5 million numbers, and the largest models have a few thousand tensors.
MAX_HEADER_BYTES = 64 << 20
LIMITS = {
    "tensors": 1 << 14,
    "metadata keys": 1 << 14,
    "strings": 1 << 21,
    "numbers": 1 << 22,
    "nested arrays": 1 << 12,
}
MAX_NESTING = 8
MAX_NAME_BYTES = 512

SCALAR_CODES = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
STRING, ARRAY = 8, 9
_SCALARS = {code: struct.Struct("<" + code) for code in SCALAR_CODES.values()}


class Cursor:
    """A read position that can never leave the file. `before` has read the previous shard's header."""

    def __init__(self, file: MappedFile, at: int = 0, before: "Cursor | None" = None) -> None:
        self.file, self.data, self.at = file, file.data, at
        self.spent: Counter[str] = before.spent if before else Counter()
        self.limit: int = before.limit - before.at if before else MAX_HEADER_BYTES
        self.end = min(self.limit, len(self.data))

    def damaged(self, detail: str) -> ModelFileError:
        return self.file.damaged(detail)

    def require(self, size: int) -> None:
        if self.at + size > self.limit:
            raise self.damaged(f"a field at byte {self.at} claims {size} bytes, past the limit of {MAX_HEADER_BYTES}")
        if self.at + size > len(self.data):
            cause = f"is incomplete (it ends inside its header, with {len(self.data)} of over {self.at + size} bytes)"
            raise ModelFileError(self.file.path, cause, DOWNLOAD_AGAIN)

    def advance(self, size: int) -> int:
        start = self.at
        if start + size > self.end:
            self.require(size)
        self.at = start + size
        return start

    def scalars(self, code: str, count: int) -> tuple[Any, ...]:
        return struct.unpack_from(f"<{count}{code}", self.data, self.advance(count * _SCALARS[code].size))

    def scalar(self, code: str) -> Any:
        layout = _SCALARS[code]
        return layout.unpack_from(self.data, self.advance(layout.size))[0]

    def count(self, what: str, least_bytes_each: int) -> int:
        count: int = self.scalar("Q")
        self.spent[what] += count
        if self.spent[what] > LIMITS[what]:
            raise self.damaged(f"it claims {self.spent[what]} {what}, past the limit of {LIMITS[what]}")
        self.require(count * least_bytes_each)
        return count

    def string(self, most: int = MAX_HEADER_BYTES) -> str:
        size = self.scalar("Q")
        if size > most:
            raise self.damaged(f"a string at byte {self.at} claims {size} bytes, past the limit of {most}")
        start = self.advance(size)
        # Vocabularies may hold partial UTF-8 sequences; surrogateescape keeps their bytes.
        return self.data[start : self.at].decode("utf-8", "surrogateescape")

    def value(self, kind: int) -> Any:
        if kind in SCALAR_CODES:
            return self.scalar(SCALAR_CODES[kind])
        if kind == STRING:
            return self.string()
        if kind == ARRAY:
            return self._skip_array(0)
        raise self.damaged(f"unknown value type {kind} before byte {self.at}")

    def items(self, kind: int, count: int) -> list[Any]:
        """The items of an array whose extent has been checked."""
        if kind in SCALAR_CODES:
            return list(self.scalars(SCALAR_CODES[kind], count))
        if kind == ARRAY:
            return [self.items(self.scalar("I"), self.scalar("Q")) for _ in range(count)]
        data, length_at, end, texts = self.data, _SCALARS["Q"].unpack_from, self.at, []
        for _ in range(count):
            start = end + 8
            end = start + length_at(data, end)[0]
            texts.append(data[start:end].decode("utf-8", "surrogateescape"))
        self.at = end
        return texts

    def _skip_array(self, depth: int) -> "LazyArray":
        if depth >= MAX_NESTING:
            raise self.damaged(f"arrays nest more than {MAX_NESTING} deep")
        kind = self.scalar("I")
        count = self.count({STRING: "strings", ARRAY: "nested arrays"}.get(kind, "numbers"), 1)
        array = LazyArray(self.file, self.at, kind, count)
        if kind in SCALAR_CODES:
            self.advance(count * _SCALARS[SCALAR_CODES[kind]].size)
        elif kind == STRING:
            self._skip_strings(count)
        elif kind == ARRAY:
            for _ in range(count):
                self._skip_array(depth + 1)
        else:
            raise self.damaged(f"unknown value type {kind} before byte {self.at}")
        return array

    def _skip_strings(self, count: int) -> None:
        """Most of the time that opening a language model takes. The view's end is the bounds check."""
        length_at, at = _SCALARS["Q"].unpack_from, self.at
        with memoryview(self.data)[: self.end] as view:
            try:
                for _ in range(count):
                    at += length_at(view, at)[0] + 8
            except (struct.error, OverflowError):
                at += 8
        self.advance(at - self.at)


@dataclass(frozen=True)
class LazyArray:
    """A metadata array whose extent has been checked, and whose items are decoded only by `read`."""

    file: MappedFile
    start: int
    kind: int
    count: int

    def read(self) -> list[Any]:
        self.file.check_unchanged()
        return Cursor(self.file, self.start).items(self.kind, self.count)

    def __repr__(self) -> str:
        return f"a list of {self.count}"
