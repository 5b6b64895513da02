"""What tells ComfyUI that a loader's file is no longer the one whose results it has cached."""

import os
import zlib
from collections import Counter
from collections.abc import Hashable

from ..gguf import shards
from ..gguf.mapped import LOSSES
from ..gguf.models import sidecars
from . import folders

_SAMPLES, _SAMPLE_BYTES = 16, 1 << 12
# By folder and name, the stamp of every file that has been loaded; and by folder, how often one of those has changed.
_loaded: dict[tuple[str, str], Hashable] = {}
_changes: Counter[str] = Counter()


def of_input(folder: str, name: str | None) -> Hashable:
    """ComfyUI gives None for a name that comes through a link, which may then be that of any file loaded so far."""
    if name is not None:
        return _stamp(folder, name)
    for loaded in list(_loaded):
        if loaded[0] == folder:
            _note(*loaded)
    return _changes[folder]


def loading(folder: str, name: str) -> str:
    """The path of a file that a node is about to load."""
    path = folders.path(folders.holding(folder, name), name)
    _note(folder, name)
    return path


def _note(folder: str, name: str) -> None:
    stamp = _stamp(folder, name)
    _changes[folder] += _loaded.get((folder, name), stamp) != stamp
    _loaded[folder, name] = stamp


def _stamp(folder: str, name: str) -> Hashable:
    """Of every shard, and of the sidecars from which a GGUF encoder or language model would choose its own."""
    chosen = folders.find(folders.holding(folder, name), name)
    if chosen is None:
        return None
    beside = sidecars.nearby(chosen) if folder in folders.WITH_SIDECARS and folders.is_gguf(name) else []
    return tuple(_file_stamp(shard) for file in (chosen, *beside) for shard in shards.paths(file))


def _file_stamp(path: str) -> Hashable:
    """A copy can keep size and date. Windows and FAT drives have no time of the last change, hence the samples."""
    if not os.path.isfile(path):  # opening a pipe would wait for ever
        return None
    try:
        status, checksum = os.stat(path), 0
        with open(path, "rb", buffering=0) as file:
            for at in range(_SAMPLES):
                file.seek(status.st_size * at // _SAMPLES)
                checksum = zlib.crc32(file.read(_SAMPLE_BYTES), checksum)
    except OSError:
        return None
    return os.path.realpath(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns, checksum, LOSSES[path]
