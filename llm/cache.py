"""What a decoder remembers of the tokens so far, in buffers that never move."""

import math

import torch
from torch import Tensor

from ..dispatch import DISPATCHER
from ..gguf.models.language import DecoderConfig


def _shapes(config: DecoderConfig, recurrent: bool, capacity: int) -> tuple[tuple[int, ...], ...]:
    if not recurrent or (net := config.delta) is None:
        return ((config.kv_heads, capacity, config.head_size),) * 2
    channels = 2 * net.key_heads * net.key_size + net.value_heads * net.value_size
    return (net.value_heads, net.value_size, net.key_size), (net.conv_taps - 1, channels)


def cache_bytes(config: DecoderConfig, capacity: int, dtype: torch.dtype) -> int:
    return 8 * capacity * len(config.frequencies) + sum(
        math.prod(shape) * (4 if recurrent else dtype.itemsize)
        for recurrent in config.recurrent
        for shape in _shapes(config, recurrent, capacity)
    )


class Cache:
    """Each layer has its keys and values in `dtype`, or its delta net's state and history in float32."""

    def __init__(self, config: DecoderConfig, capacity: int, dtype: torch.dtype, device: torch.device) -> None:
        self.capacity, self.dtype, self.nbytes = capacity, dtype, cache_bytes(config, capacity, dtype)
        with DISPATCHER.unrecorded(device):
            self.position = torch.zeros(1, dtype=torch.int32, device=device)  # the number of tokens that it holds
            self.layers: list[tuple[Tensor, ...]] = [
                tuple(
                    torch.zeros(shape, dtype=torch.float32 if recurrent else dtype, device=device)
                    for shape in _shapes(config, recurrent, capacity)
                )
                for recurrent in config.recurrent
            ]
            angles = torch.arange(capacity)[:, None] * torch.tensor(config.frequencies, dtype=torch.float64)
            self.angles = (torch.stack((angles.cos(), angles.sin()), 2) * config.rope_gain).float().to(device)

    def clear(self) -> None:
        for tensor in (self.position, *(tensor for layer in self.layers for tensor in layer)):
            tensor.zero_()
