"""ggml's own quantisers, from the library beside llama.cpp's programs."""

import ctypes
import functools
import shutil
from pathlib import Path

import torch
from torch import Tensor

from ..gguf import BLOCK_TYPES

NEEDS = "needs llama-quantize on PATH, with its libggml-base"


@functools.cache
def library() -> ctypes.CDLL | None:
    if (program := shutil.which("llama-quantize")) is None:
        return None
    folder = Path(program).resolve().parent
    if not (found := [*folder.glob("libggml-base.*"), *folder.parent.glob("lib/libggml-base.*")]):
        return None
    loaded, pointer = ctypes.CDLL(str(found[0])), ctypes.c_void_p
    loaded.ggml_quantize_chunk.argtypes = [ctypes.c_int, pointer, pointer, *[ctypes.c_int64] * 3, pointer]
    return loaded


def quantize(loaded: ctypes.CDLL, matrix: Tensor, type_name: str, importance: Tensor | None = None) -> Tensor:
    """On one core, and without Python's lock."""
    kind, matrix = BLOCK_TYPES[type_name], matrix.float().contiguous()
    raw = torch.empty(len(matrix), kind.nbytes(matrix.shape[1]), dtype=torch.uint8)
    weights = None if importance is None else importance.float().contiguous()
    pointer = None if weights is None else weights.data_ptr()
    loaded.ggml_quantize_chunk(kind.ggml_id, matrix.data_ptr(), raw.data_ptr(), 0, *matrix.shape, pointer)
    return raw
