"""A memory-mapped GGUF reader. Opening a model checks the whole header of each of its files and reads no weights."""

import os

from . import shards
from .errors import ModelFileError
from .model_file import ModelFile
from .table import Shard, TensorInfo

_SAME_SET = "download all the shards again, from one place"


class GGUFFile(ModelFile[TensorInfo]):
    """A model in one file, or a set of shards opened from any one of them.

    `metadata` maps keys to scalars, strings and `LazyArray`s; `tensors` maps names to `TensorInfo`.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        parts = _open_set(os.fspath(path))
        self.metadata = {}
        for part in parts:
            self.metadata.update({key: value for key, value in part.metadata.items() if key not in self.metadata})

        held = {part.file: part.tensors(self.metadata) for part in parts}
        super().__init__(os.fspath(path), held)
        for file, tensors in held.items():
            if name := next((name for name in tensors if self.homes[name] is not file), None):
                cause = f"repeats the tensor '{name}' of '{os.path.basename(file.path)}'"
                raise ModelFileError(self.homes[name].path, cause, _SAME_SET)
        if len(parts) > 1:
            for part in parts:
                if part.metadata.get("split.tensors.count", len(self.tensors)) != len(self.tensors):
                    stated = part.metadata["split.tensors.count"]
                    cause = f"is from a set of {stated} tensors, but the shards here hold {len(self.tensors)}"
                    raise ModelFileError(part.file.path, cause, _SAME_SET)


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
