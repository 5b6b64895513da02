"""Weights of which at least two in every four along a row are zero, as 2:4 pruning leaves them."""

import torch
from torch import Tensor

from ...gguf.types.blocks import BLOCK_TYPES, CHUNK_WEIGHTS
from ..quant.decode import decode


def is_sparse(raw: Tensor, type_name: str) -> bool:
    """Of packed rows, once decoded. It waits for their device, and a weight that is not fails on its first row."""
    step = max(CHUNK_WEIGHTS // BLOCK_TYPES[type_name].weights(raw.shape[1]), 1)
    fours = (decode(rows, type_name, torch.float32).unflatten(1, (-1, 4)) for rows in (raw[:1], *raw.split(step)))
    return all(int(each.count_nonzero(2).max()) <= 2 for each in fours)
