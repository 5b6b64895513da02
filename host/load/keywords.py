"""The keywords that Generate Text passes to a CLIP. Each version adds some, and dropping one changes the text."""

import inspect
from collections.abc import Collection, Mapping
from typing import Any, NoReturn

from ...gguf import ModelFileError

# Padding means nothing to a model that only generates, and speculative decoding only changes its speed.
HARMLESS = ("min_length", "mtp")
_MEDIA = ("image", "video", "audio")


def given(keywords: Mapping[str, Any], harmless: Collection[str] = ()) -> list[str]:
    return [name for name, value in keywords.items() if name not in harmless and not _is_empty(value)]


def _is_empty(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return all(map(_is_empty, value.values() if isinstance(value, dict) else value))
    return value is None or (isinstance(value, str | int | float) and not value)


def is_parameter(tokenizer: type, name: str) -> bool:
    """Such a one is read, though at its default it changes nothing."""
    methods = filter(None, (vars(base).get("tokenize_with_weights") for base in tokenizer.__mro__))
    return any(name in inspect.signature(method).parameters for method in methods)


def is_medium(name: str) -> bool:
    return name.removesuffix("s") in _MEDIA


def refuse(path: str, name: str) -> NoReturn:
    cause = f"got the input '{name}', which would have no effect on this model"
    raise ModelFileError(path, cause, "leave it empty or off, or update Sear")
