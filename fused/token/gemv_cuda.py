"""Starts gemv.cu."""

import functools
import itertools
from collections.abc import Sequence

from torch import Tensor

from ..runtime.card import multiprocessors
from ..runtime.launch_cuda import Kernel, tensor_map
from .gemv_tiles import STRIPS, Tile, divide
from .project import PART_STEP


@functools.cache
def _kernel(tile: Tile) -> Kernel:
    return Kernel("token/gemv.cu", "gemv", tile.header(), 32 * tile.warps, tile.shared_bytes)


def multiply(
    out: Tensor, digits: Tensor, k: int, parts: Sequence[Tensor], type_name: str, bias: Tensor | None, add: bool
) -> None:
    """It reads `parts` before the kernels ahead of it have ended, so no chained kernel may be writing those."""
    ends = list(itertools.accumulate(map(len, parts)))
    tile, rows = divide(type_name, ends[-1], k, multiprocessors(out.device), len(parts))
    weights = [tensor_map(part, PART_STEP, STRIPS[type_name][1]) for part in parts]
    _kernel(tile)(out.device, -(-ends[-1] // rows), weights, (out, digits, bias), *ends, rows, add)
