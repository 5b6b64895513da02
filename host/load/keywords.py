"""The keywords that Generate Text passes to a CLIP. Each version adds some, and dropping one changes the text."""

from collections.abc import Collection, Mapping
from typing import Any, NoReturn

from ...gguf import ModelFileError

_MEDIA = ("image", "video", "audio")


def given(keywords: Mapping[str, Any], harmless: Collection[str] = ()) -> list[str]:
    return [name for name, value in keywords.items() if name not in harmless and not _is_empty(value)]


def _is_empty(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return all(map(_is_empty, value.values() if isinstance(value, dict) else value))
    return value is None or (isinstance(value, str | int | float) and not value)


def is_medium(name: str) -> bool:
    return name.removesuffix("s") in _MEDIA


def refuse(path: str, name: str) -> NoReturn:
    cause = f"got the input '{name}', which would have no effect on this model"
    raise ModelFileError(path, cause, "leave it empty or off, or update Sear")
