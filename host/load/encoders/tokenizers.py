"""The tokenizers that the host expects to find in a state dict, as tensors of bytes."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from ....gguf import GGUFFile
from ....gguf.models.encoder_names import TOKENIZERS, bare_names
from .. import common
from . import tokenizer_files


def stored(file: GGUFFile) -> dict[str, Tensor]:
    names = bare_names(file.tensors).items()
    return {key: common.stored_bytes(file, name, "tokenizer") for name, key in names if key in TOKENIZERS}


def needed(file: GGUFFile, kind: str) -> dict[str, Tensor]:
    """For this kind of model: the file's own tensor, or else one made from its vocabulary. The host bundles some."""
    if kind not in tokenizer_files.FORMATS:
        return {}
    (key, rebuild), found = tokenizer_files.FORMATS[kind], stored(file)
    return {key: found[key] if key in found else _tensor(rebuild(file))}


def _tensor(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def built_from_tekken(data: Tensor) -> Any:
    return _handed_over(tokenizer_files.from_tekken(data.numpy().tobytes()))


def _handed_over(tokenizer: Any) -> Any:
    """transformers copies the tokenizer that it is given, through JSON, which takes longer than building it."""

    def itself(memo: Any) -> Any:
        del tokenizer.__deepcopy__
        return tokenizer

    with contextlib.suppress(AttributeError):  # a version that takes no attributes is copied
        tokenizer.__deepcopy__ = itself
    return tokenizer
