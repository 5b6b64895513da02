"""Writes a GGUF file through gguf-py, so that it appears whole or not at all, and never in place of another."""

import contextlib
import functools
import os
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import gguf
from torch import Tensor

from ..errors import ModelFileError
from ..mapped import size_text
from ..types.blocks import STORED_TYPES
from .model import Key


class Entry(NamedTuple):
    """It stands in for the array that gguf-py's writer takes."""

    name: str
    shape: tuple[int, ...]
    type_name: str
    nbytes: int
    slabs: Callable[[], Iterable[Tensor]]

    def tofile(self, file: BinaryIO) -> None:
        for slab in self.slabs():
            file.write(slab.contiguous().numpy().data)


def _encoded(value: Any) -> Any:
    """The reader escapes the partial characters of a vocabulary. JSON can hold other surrogates too."""
    if isinstance(value, list):
        return list(map(_encoded, value))
    if not isinstance(value, str):
        return value
    try:
        return value.encode(errors="surrogateescape")
    except UnicodeEncodeError:
        return value.encode(errors="replace")


@contextlib.contextmanager
def _headed(path: Path, label: str, keys: Mapping[str, Key], entries: Iterable[Entry]) -> Iterator[Any]:
    with contextlib.closing(gguf.GGUFWriter(path, _encoded(label))) as writer:
        for key, (value, kind, items) in keys.items():
            writer.add_key_value(key, _encoded(value), kind, items)
        for entry in entries:
            writer.add_tensor_info(entry.name, entry.shape, None, entry.nbytes, STORED_TYPES[entry.type_name].ggml_id)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        yield writer


def size(label: str, keys: Mapping[str, Key], entries: list[Entry]) -> int:
    with tempfile.TemporaryDirectory() as folder, _headed(Path(folder, "header"), label, keys, entries) as writer:
        parts = [writer.fout[0].tell(), *(entry.nbytes for entry in entries)]
        return int(sum(writer.ggml_pad(part, writer.data_alignment) for part in parts))


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = f"cannot be written ({error.strerror or error})"
        raise ModelFileError(path, cause, "choose a folder that exists, may be written to and has room") from error


@contextlib.contextmanager
def draft_for(path: Path) -> Iterator[Path]:
    """An empty file in the same folder, which no loader lists, and which is gone afterwards."""
    if os.path.lexists(path):
        raise ModelFileError(path, "exists already, and Sear replaces no file", "choose another name, or delete it")
    draft = path.with_name(f"sear-{uuid.uuid4().hex[:12]}.part")
    with _writing(path):
        with contextlib.suppress(FileNotFoundError):
            path.stat()  # fails for a name that is too long
        try:
            draft.touch(exist_ok=False)
            yield draft
        finally:
            draft.unlink(missing_ok=True)


def require_room(path: Path, nbytes: int) -> None:
    if (free := shutil.disk_usage(path.parent).free) < nbytes:
        cause = f"would take {size_text(nbytes)}, and its disk has {size_text(free)} free"
        raise ModelFileError(path, cause, "make room, or choose another disk or a smaller type")


def write(draft: Path, label: str, keys: Mapping[str, Key], entries: list[Entry]) -> None:
    with _headed(draft, label, keys, entries) as writer, ThreadPoolExecutor(1) as disk:
        sync = functools.partial(os.fsync, writer.fout[0].fileno())
        syncing = disk.submit(sync)  # or the disk would idle until the end
        for entry in entries:
            writer.write_tensor_data(entry)
            if syncing.done():
                syncing.result()
                syncing = disk.submit(sync)
        syncing.result()
        writer.flush()
        sync()  # some file systems tell only now that they are full


def publish(draft: Path, path: Path) -> Path:
    """Under `path`, or under a name beside it if another file has taken that meanwhile."""
    target, count = path, 1
    while True:
        try:
            _rename_unless_taken(draft, target)
            return target
        except FileExistsError:
            target = path.with_stem(f"{path.stem}-{(count := count + 1)}")


def _rename_unless_taken(draft: Path, target: Path) -> None:
    try:
        os.link(draft, target)
    except FileExistsError:
        raise
    except OSError:  # FAT and some shares have no links
        target.touch(exist_ok=False)
        draft.replace(target)
