"""Starts gemv.cu."""

import functools

from torch import Tensor

from ..runtime.card import multiprocessors
from ..runtime.launch_cuda import Kernel, tensor_map
from .gemv_tiles import STRIPS, Tile, divide


@functools.cache
def _kernel(tile: Tile) -> Kernel:
    return Kernel("token/gemv.cu", "gemv", tile.header(), 32 * tile.warps, tile.shared_bytes)


def multiply(out: Tensor, digits: Tensor, k: int, raw: Tensor, type_name: str, bias: Tensor | None, add: bool) -> None:
    """It reads `raw` before the kernels ahead of it have ended, so no chained kernel may be writing that."""
    n = len(raw)
    tile, rows = divide(type_name, n, k, multiprocessors(out.device))
    weights = tensor_map(raw, 8, STRIPS[type_name][1])
    _kernel(tile)(out.device, -(-n // rows), (weights,), (out, digits, bias), n, rows, add)
