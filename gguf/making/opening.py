"""Opens the files of a model to quantise: GGUF, or safetensors alone, in shards or as a folder."""

import json
import re
from pathlib import Path
from typing import Any

from ..errors import DOWNLOAD_AGAIN, ModelFileError
from ..model_file import ModelFile
from ..reader import GGUFFile
from ..safetensors_file import SUFFIXES, SafetensorsFile

_SHARD = re.compile(r"(.*)-([0-9]{5})-of-([0-9]{5,6})(\.\w+)", re.DOTALL)
_INDEX = ".safetensors.index.json"


def open_input(path: str) -> ModelFile[Any]:
    chosen = _only_model(Path(path)) if Path(path).is_dir() else Path(path)
    file = GGUFFile(chosen) if chosen.suffix.lower() == ".gguf" else _joined(chosen)
    file.check_tail()
    file.check_whole()
    return file


def _only_model(folder: Path) -> Path:
    files = sorted(path for path in folder.iterdir() if path.suffix.lower() in SUFFIXES)
    sets = {match[1] if (match := _SHARD.fullmatch(path.name)) else path.name for path in files}
    if len(sets) != 1:
        raise ModelFileError(folder, f"is a folder with {len(sets)} safetensors models", "name the model's own file")
    return files[0]


def _paths(path: Path) -> list[Path]:
    if path.name.lower().endswith(_INDEX):
        try:
            names = set(json.loads(path.read_bytes())["weight_map"].values())
            return [path.with_name(name) for name in sorted(names)]
        except (OSError, ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise ModelFileError(path, f"is no index of shards ({error})", "name one of the shards instead") from error
    if path.suffix.lower() not in SUFFIXES:
        if not path.exists():
            raise ModelFileError(path, "does not exist", "name the model's file or folder")
        cause = "is not a .gguf or .safetensors file, and Sear never unpickles a model"
        raise ModelFileError(path, cause, "use its safetensors version, or load it in ComfyUI and use Sear Save GGUF")
    if not (match := _SHARD.fullmatch(path.name)) or not path.exists():
        return [path]
    zeroth, *rest = (path.with_name(f"{match[1]}-{at:05}-of-{match[3]}{match[4]}") for at in range(int(match[3]) + 1))
    return [zeroth, *rest] if zeroth.exists() else rest  # a few publishers count from 0


def _joined(path: Path) -> ModelFile[Any]:
    paths = _paths(path)
    if paths != [path] and (missing := next((each for each in paths if not each.exists()), None)):
        cause = f"is from a set of {len(paths)} shards, which lacks '{missing.name}'"
        raise ModelFileError(path, cause, "download every shard into the same folder")
    parts = [SafetensorsFile(each) for each in paths]
    file = ModelFile(str(path), {home: part.tensors for part in parts for home in set(part.homes.values())})
    if len(file.tensors) != sum(len(part.tensors) for part in parts):
        raise ModelFileError(path, "is from a set of shards that repeat a tensor", DOWNLOAD_AGAIN)
    file.metadata = {key: value for part in reversed(parts) for key, value in part.metadata.items()}
    return file
