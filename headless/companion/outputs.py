"""Finds the files and the texts in a node's output, as /history gives it."""

from collections.abc import Iterator, Mapping
from typing import Any


def texts(value: Any) -> Iterator[str]:
    if isinstance(value, str | int | float):
        yield str(value)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from texts(item)


def _is_result(item: Any) -> bool:
    """A node may also name an input, or a file that it only describes, such as a model."""
    named = isinstance(item, dict) and isinstance(item.get("filename"), str)
    return named and item.get("type", "output" if "subfolder" in item else None) in ("output", "temp")


def listed_files(output: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Every kind of output lists its files alike, under a key of its own: images, audio, latents, gifs..."""
    lists = (values for values in output.values() if isinstance(values, list | tuple))
    return filter(_is_result, (item for values in lists for item in values))


def name_of(file: Mapping[str, Any]) -> str:
    return f"{file.get('subfolder') or '.'}/{file['filename']}".removeprefix("./")
