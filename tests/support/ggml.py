"""ggml's own quantisers and decoders, from the library beside llama.cpp's programs."""

import ctypes
import functools
import shutil
from pathlib import Path

import pytest
import torch

from comfy_sear.gguf import BLOCK_TYPES


@functools.cache
def _library():
    program = shutil.which("llama-quantize")
    folder = program and Path(program).resolve().parent
    found = [*folder.glob("libggml-base.*"), *folder.parent.glob("lib/libggml-base.*")] if folder else []
    if not found:
        pytest.skip("needs llama-quantize on PATH, with its libggml-base")
    library = ctypes.CDLL(str(found[0]))
    library.ggml_quantize_chunk.argtypes = [
        ctypes.c_int,
        *[ctypes.c_void_p] * 2,
        *[ctypes.c_int64] * 3,
        ctypes.c_void_p,
    ]
    return library


def quantize(matrix, name, importance=None):
    kind, matrix = BLOCK_TYPES[name], matrix.float().contiguous()
    raw = torch.empty(len(matrix), kind.nbytes(matrix.shape[1]), dtype=torch.uint8)
    weights = None if importance is None else importance.float().contiguous()
    pointer = None if weights is None else weights.data_ptr()
    _library().ggml_quantize_chunk(kind.ggml_id, matrix.data_ptr(), raw.data_ptr(), 0, *matrix.shape, pointer)
    return raw


def dequantize(raw, name):
    raw = raw.cpu().contiguous()
    values = torch.empty(len(raw), BLOCK_TYPES[name].weights(raw.shape[1]))
    decode = getattr(_library(), f"dequantize_row_{name.lower().replace('_k', '_K')}")
    decode(ctypes.c_void_p(raw.data_ptr()), ctypes.c_void_p(values.data_ptr()), ctypes.c_int64(values.numel()))
    return values
