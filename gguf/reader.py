"""A memory-mapped GGUF reader. Opening a model checks the whole header of each of its files and reads no weights."""

import os
import warnings
from typing import Any, BinaryIO

import torch

from . import shards
from .errors import ModelFileError
from .mapped import MappedFile
from .table import Shard, TensorInfo

_SAME_SET = "download all the shards again, from one place"


class GGUFFile:
    """A model in one file, or a set of shards opened from any one of them.

    `metadata` maps keys to scalars, strings and `LazyArray`s; `tensors` maps names to `TensorInfo`.
    `path` is the file that was asked for, and `paths` all of them in order.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = os.fspath(path)
        parts = _open_set(self.path)
        self._files = [part.file for part in parts]
        self.paths = [file.path for file in self._files]
        self.metadata: dict[str, Any] = {}
        for part in parts:
            self.metadata.update({key: value for key, value in part.metadata.items() if key not in self.metadata})

        self.tensors: dict[str, TensorInfo] = {}
        self._homes: dict[str, MappedFile] = {}
        for part in parts:
            for name, info in part.tensors(self.metadata).items():
                if name in self.tensors:
                    cause = f"repeats the tensor '{name}' of '{os.path.basename(self._homes[name].path)}'"
                    raise ModelFileError(part.file.path, cause, _SAME_SET)
                self.tensors[name], self._homes[name] = info, part.file
        if len(parts) > 1:
            for part in parts:
                if part.metadata.get("split.tensors.count", len(self.tensors)) != len(self.tensors):
                    stated = part.metadata["split.tensors.count"]
                    cause = f"is from a set of {stated} tensors, but the shards here hold {len(self.tensors)}"
                    raise ModelFileError(part.file.path, cause, _SAME_SET)

    @property
    def nbytes(self) -> int:
        return sum(len(file.data) for file in self._files)

    def raw(self, name: str) -> torch.Tensor:
        """The tensor's bytes: a read-only uint8 view of the file, with a storage of its own."""
        info, file = self.tensors[name], self._homes[name]
        if info.nbytes == 0:
            return torch.empty(0, dtype=torch.uint8)
        file.check_unchanged()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message="The given buffer is not writable")
            return torch.frombuffer(file.data, dtype=torch.uint8, count=info.nbytes, offset=info.offset)

    def handle_of(self, name: str) -> BinaryIO:
        """The open file that the tensor's offset counts in. It closes when this object is collected."""
        return self._homes[name].handle

    def check_unchanged(self) -> None:
        """Call before using the views from `raw`: if a new download has shortened the file, they kill the process."""
        for file in self._files:
            file.check_unchanged()

    def warnings(self) -> list[str]:
        """Sentences on what looks wrong, though the file can be loaded. Reads a few pages of each shard."""
        held: dict[MappedFile, list[TensorInfo]] = {file: [] for file in self._files}
        for name, info in self.tensors.items():
            held[self._homes[name]].append(info)
        return [warning for file, tensors in held.items() for warning in file.blank_warnings(tensors)]


def _open_set(path: str) -> list[Shard]:
    chosen = Shard(path)
    index, count = _stated_place(chosen)
    if count == 1:
        return [chosen]
    if shards.place(path) != (index, count):
        remedy = f"give the shards their original names, this one ending in -{index + 1:05}-of-{count:05}.gguf"
        raise ModelFileError(path, f"is shard {index + 1} of {count} of a split model, but is not named so", remedy)
    paths = shards.paths(path)
    if missing := [os.path.basename(other) for other in paths if not os.path.exists(other)]:
        others = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
        cause = f"is one of {count} shards, and the set lacks '{missing[0]}'{others}"
        raise ModelFileError(path, cause, "download every shard into the same folder")
    parts, latest = [], chosen
    for position, other in enumerate(paths):
        if position != index:
            latest = Shard(other, latest)
            if (stated := _stated_place(latest)) != (position, count):
                cause = f"should be shard {position + 1} of {count}, but calls itself {stated[0] + 1} of {stated[1]}"
                raise ModelFileError(other, cause, _SAME_SET)
        parts.append(chosen if position == index else latest)
    return parts


def _stated_place(shard: Shard) -> tuple[int, int]:
    index, count = shard.metadata.get("split.no"), shard.metadata.get("split.count", 1)
    if count in (0, 1):  # llama.cpp leaves 0 in a merged file
        return 0, 1
    if type(index) is not int or type(count) is not int or not 0 <= index < count <= shards.MAX_SHARDS:
        cause = f"has a damaged header (split.no and split.count name no shard of at most {shards.MAX_SHARDS})"
        raise ModelFileError(shard.file.path, cause, _SAME_SET)
    return index, count
