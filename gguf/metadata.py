"""Typed access to a file's metadata, where a missing, mistyped or absurd value is a clear error."""

import math
import reprlib
from dataclasses import dataclass
from typing import Any, TypeVar

from .errors import OTHER_CONVERSION, ModelFileError
from .header import STRING, LazyArray
from .reader import GGUFFile

T = TypeVar("T")
_ARRAY_KINDS: dict[type, set[int]] = {int: {0, 1, 2, 3, 4, 5, 10, 11}, float: {6, 12}, bool: {7}, str: {STRING}}
_NOUNS: dict[type, str] = {int: "whole numbers", float: "numbers", bool: "booleans", str: "strings"}


@dataclass(frozen=True)
class Keys:
    """The keys below `prefix`. One that is read without a default is required."""

    file: GGUFFile
    prefix: str

    def __contains__(self, key: str) -> bool:
        return self.prefix + key in self.file.metadata

    def get(self, key: str, default: Any = None) -> Any:
        if key not in self and default is None:
            raise ModelFileError(self.file.path, f"lacks the key '{self.prefix}{key}'", OTHER_CONVERSION)
        return self.file.metadata.get(self.prefix + key, default)

    def shown(self, key: str) -> str:
        return reprlib.repr(self.get(key))

    def wrong(self, key: str, expected: str) -> ModelFileError:
        found = self.shown(key) if key in self else "missing"
        return ModelFileError(self.file.path, f"needs {expected} in '{self.prefix}{key}' ({found})", OTHER_CONVERSION)

    def integer(self, key: str, default: int | None = None, least: int = 1, most: int = 1 << 30) -> int:
        value = self.get(key, default)
        if type(value) is not int or not least <= value <= most:
            raise self.wrong(key, f"a whole number from {least} to {most}")
        return value

    def number(self, key: str, default: float | None = None, least: float = 1e-30, most: float = 1e30) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or math.isnan(value) or not least <= value <= most:
            raise self.wrong(key, f"a number from {least:g} to {most:g}")
        return float(value)

    def flag(self, key: str, default: bool) -> bool:
        value = self.get(key, default)
        if not isinstance(value, bool):
            raise self.wrong(key, "true or false")
        return value

    def text(self, key: str, default: str | None = None) -> str:
        value = self.get(key, default)
        if not isinstance(value, str):
            raise self.wrong(key, "a string")
        return value

    def array(self, key: str, item: type[T], count: int | None = None) -> list[T]:
        value = self.get(key)
        is_list = isinstance(value, LazyArray) and (value.count == 0 or value.kind in _ARRAY_KINDS[item])
        if not is_list or count not in (None, value.count):
            raise self.wrong(key, f"a list of {'' if count is None else f'{count} '}{_NOUNS[item]}")
        return value.read()
