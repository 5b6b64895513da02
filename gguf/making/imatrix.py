"""Importance: the mean square of each input of each layer, and llama.cpp's imatrix files, which hold it."""

import functools
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import gguf
import torch
from torch import Tensor

from ..errors import ModelFileError
from ..header import MAX_NAME_BYTES, Cursor
from ..mapped import MappedFile
from ..models import language_names, t5
from ..reader import GGUFFile
from ..types.blocks import dequantize
from . import output
from .model import Key, Weight, text

_SUMS, _COUNTS = ".in_sum2", ".counts"
_REMEDY = "use a file that Sear Importance or llama-imatrix made from this model"
# What differs between a layer's name in a file and in the model that ComfyUI builds from it.
_SPELLINGS = (
    (r"^((model|diffusion_model|language_model|net)\.)+", ""),
    (r"mlp\.fc1\.", "mlp.0."),
    (r"mlp\.fc2\.", "mlp.2."),
    (r"\.linear\.", ".lin."),
    (r"_", "."),
)


class Inputs(NamedTuple):
    """Of one layer."""

    squares: Tensor  # each column's sum
    rows: float


def _spelled(name: str) -> str:
    name = language_names.rename(language_names.TABLES["llama"], name) or name
    return functools.reduce(lambda name, rule: re.sub(rule[0], rule[1], name), _SPELLINGS, name)


@dataclass(frozen=True)
class Importance:
    path: str  # for errors
    layers: Mapping[str, Inputs]  # by the weight's name

    def of(self, weights: Iterable[Weight]) -> dict[str, Tensor]:
        """Each column's mean square, for those of these weights that it has seen."""
        renamed = t5.encoder_names(list(self.layers))
        known = {_spelled(key): self.layers[name] for name in self.layers for key in (name, renamed.get(name, name))}
        found = {}
        for weight in weights:
            if (inputs := known.get(_spelled(weight.name))) is None:
                continue
            if len(inputs.squares) != weight.width:
                cause = f"gives '{weight.name}' {len(inputs.squares)} inputs, and the model gives it {weight.width}"
                raise ModelFileError(self.path, cause, _REMEDY)
            if not (inputs.squares.isfinite() & (inputs.squares >= 0)).all():
                cause = f"has importance for '{weight.name}' that is negative or not finite"
                raise ModelFileError(self.path, cause, "calibrate again, with the model in bf16 or float32")
            if inputs.rows > 0 and inputs.squares.any():
                found[weight.name] = inputs.squares.double() / inputs.rows
        if not found:
            raise ModelFileError(self.path, "has importance for none of the model's layers", _REMEDY)
        return found


def read(path: str) -> Importance:
    file = MappedFile(path)
    if file.data[:4] != b"GGUF":
        file.refuse_other_content()
        return Importance(path, _read_dat(file))
    held = GGUFFile(path)

    def values(name: str) -> Tensor:
        return dequantize(held.raw(name), held.tensors[name].type_name, held.tensors[name].shape, torch.float32)

    names = [name.removesuffix(_SUMS) for name in held.tensors if name.endswith(_SUMS)]
    if not names or any(name + _COUNTS not in held.tensors for name in names):
        raise ModelFileError(path, "is not an imatrix file", _REMEDY)
    layers = {name: Inputs(values(name + _SUMS).flatten(), float(values(name + _COUNTS).sum())) for name in names}
    return Importance(path, layers)


def _read_dat(file: MappedFile) -> dict[str, Inputs]:
    """The earlier format, which stable-diffusion.cpp writes too."""
    cursor, layers = Cursor(file), {}
    cursor.limit = cursor.end = len(file.data)
    try:
        for _ in range(cursor.scalar("I")):
            if (size := cursor.scalar("I")) not in range(1, MAX_NAME_BYTES):
                raise cursor.damaged("a name's length")
            name, (calls, count) = file.data[cursor.advance(size) : cursor.at], cursor.scalars("I", 2)
            layers[name.decode(errors="replace")] = Inputs(torch.tensor(cursor.scalars("f", count)), max(calls, 1))
    except ModelFileError as error:
        raise ModelFileError(file.path, "is not an imatrix file, or not a whole one", _REMEDY) from error
    return layers


def write(path: Path, layers: Mapping[str, Inputs], calls: int) -> Path:
    """`calls` of the model stand for llama.cpp's chunks of text."""
    kinds, entries = gguf.GGUFValueType, []
    keys: dict[str, Key] = {
        "general.type": text("imatrix"),
        "imatrix.datasets": (["ComfyUI"], kinds.ARRAY, kinds.STRING),
        "imatrix.chunk_count": (calls, kinds.UINT32, None),
        "imatrix.chunk_size": (max(int(max(each.rows for each in layers.values())) // calls, 1), kinds.UINT32, None),
    }
    for name, inputs in sorted(layers.items()):
        for suffix, values in ((_SUMS, inputs.squares.float()), (_COUNTS, torch.tensor([float(inputs.rows)]))):
            entries.append(output.Entry(name + suffix, (len(values),), "F32", values.nbytes, [values].copy))
    with output.draft_for(path) as draft:
        output.write(draft, "", keys, entries)
        return output.publish(draft, path)
