"""Sees the moment at which a node finishes each file, for the node that is stopped after the third of four."""

import builtins
import functools
import io
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import PIL.Image
import safetensors.torch

from .delivery import Delivery

PNG_END = b"IEND\xaeB`\x82"


class Writer(io.BufferedWriter):
    """Finished when its `with` block ends without an error."""

    finished: Callable[[], None]

    def __exit__(self, kind: Any, *details: Any) -> None:
        super().__exit__(kind, *details)
        if kind is None:
            self.finished()


def watch(current: Callable[[], Delivery | None]) -> None:
    plain_open = builtins.open

    def covered(file: Any) -> tuple[Delivery, Path] | None:
        if (delivery := current()) is None or not isinstance(file, str | bytes | os.PathLike):
            return None
        path = Path(os.path.abspath(os.fsdecode(file)))
        return (delivery, path) if delivery.covers(path) else None

    def watched_open(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if not set(mode) & set("wxa+") or (place := covered(file)) is None:
            return plain_open(file, mode, *args, **kwargs)
        delivery, path = place
        if "x" not in mode:
            delivery.writing(path, anew="w" in mode)
        opened = plain_open(file, mode, *args, **kwargs)
        if isinstance(opened, io.BufferedWriter) and "a" not in mode:
            opened = Writer(opened.detach())
            opened.finished = lambda: delivery.finished(path) if _seems_whole(path) else None
        delivery.opened(path, opened)
        return opened

    def watched_save(save: Callable[..., Any], keyword: str) -> Callable[..., Any]:
        @functools.wraps(save)
        def run(*args: Any, **kwargs: Any) -> Any:
            if (place := covered(args[1] if len(args) > 1 else kwargs.get(keyword))) is None:
                return save(*args, **kwargs)
            delivery, path = place
            delivery.writing(path, anew=not kwargs.get("append"))
            result = save(*args, **kwargs)
            delivery.finished(path)
            return result

        return run

    builtins.open = io.open = staticmethod(watched_open)  # which, like the built-in, no class binds
    PIL.Image.Image.save = watched_save(PIL.Image.Image.save, "fp")  # type: ignore[method-assign]
    safetensors.torch.save_file = watched_save(safetensors.torch.save_file, "filename")


def _seems_whole(path: Path) -> bool:
    """A node may also close a file that it has only reserved or begun."""
    try:
        with path.open("rb") as file:
            file.seek(max(0, path.stat().st_size - len(PNG_END)))
            end = file.read()
    except OSError:
        return False
    return end == PNG_END if path.suffix == ".png" else bool(end)
