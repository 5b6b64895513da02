"""Starts a kernel that runs the main loop."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from ..runtime.card import multiprocessors
from ..runtime.launch_cuda import Kernel
from .tiles import CLUSTER, THREADS, Tile


@functools.cache
def _kernel(source: str, name: str, tile: Tile) -> Kernel:
    return Kernel(source, name, tile.header(), THREADS, tile.shared_bytes(tile.stages))


def launch(
    source: str,
    name: str,
    tile: Tile,
    device: torch.device,
    maps: Sequence[bytes],
    tensors: Sequence[Tensor | None],
    tiles: int,
    *numbers: int,
) -> None:
    """`tiles` are a cluster's, and come first among the struct's numbers."""
    blocks = CLUSTER * min(tiles, multiprocessors(device) // CLUSTER)
    _kernel(source, name, tile)(device, blocks, maps, tensors, tiles, *numbers)
