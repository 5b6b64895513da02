"""ggml's own quantisers and decoders, from the library beside llama.cpp's programs."""

import ctypes

import pytest
import torch

from comfy_sear.bench import ggml
from comfy_sear.gguf import BLOCK_TYPES


def _library():
    return ggml.library() or pytest.skip(ggml.NEEDS)


def quantize(matrix, name, importance=None):
    return ggml.quantize(_library(), matrix, name, importance)


def dequantize(raw, name):
    raw = raw.cpu().contiguous()
    values = torch.empty(len(raw), BLOCK_TYPES[name].weights(raw.shape[1]))
    decode = getattr(_library(), f"dequantize_row_{name.lower().replace('_k', '_K')}")
    decode(ctypes.c_void_p(raw.data_ptr()), ctypes.c_void_p(values.data_ptr()), ctypes.c_int64(values.numel()))
    return values
