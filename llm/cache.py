"""What a decoder remembers of the tokens so far, in buffers that never move."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..dispatch import DISPATCHER
from ..gguf.models.layers import Attention, DecoderConfig, DeltaNet, Rope
from .images import Image, positions


def _shapes(mixer: Attention | DeltaNet, capacity: int) -> tuple[tuple[int, ...], ...]:
    if isinstance(mixer, DeltaNet):
        return (mixer.value_heads, mixer.value_size, mixer.key_size), (mixer.conv_taps - 1, mixer.channels)
    return ((mixer.kv_heads, capacity, mixer.head_size),) * 2 if mixer.source is None else ()


def _ropes(config: DecoderConfig) -> set[Rope]:
    return {layer.mixer.rope for layer in config.layers if isinstance(layer.mixer, Attention)}


def cache_bytes(config: DecoderConfig, capacity: int, dtype: torch.dtype) -> int:
    return sum(8 * capacity * len(rope.frequencies) for rope in _ropes(config)) + sum(
        math.prod(shape) * (4 if isinstance(layer.mixer, DeltaNet) else dtype.itemsize)
        for layer in config.layers
        for shape in _shapes(layer.mixer, capacity)
    )


class Cache:
    """Each layer has its keys and values in `dtype`, or its delta net's state and history in float32, or nothing."""

    def __init__(self, config: DecoderConfig, capacity: int, dtype: torch.dtype, device: torch.device) -> None:
        self.capacity, self.dtype, self.nbytes = capacity, dtype, cache_bytes(config, capacity, dtype)
        self.layers: list[tuple[Tensor, ...]] = []
        self._states: list[Tensor] = []  # the delta nets', which cannot be cut back to an earlier token
        self._tokens: list[Tensor] = []
        with DISPATCHER.unrecorded(device):
            self.position = torch.zeros(1, dtype=torch.int32, device=device)  # the number of tokens that it holds
            for layer in config.layers:
                kind, held = (
                    (torch.float32, self._states) if isinstance(layer.mixer, DeltaNet) else (dtype, self._tokens)
                )
                shapes = _shapes(layer.mixer, capacity)
                self.layers.append(tuple(torch.zeros(shape, dtype=kind, device=device) for shape in shapes))
                held += self.layers[-1]
            self.angles = {
                rope: torch.empty((capacity, len(rope.frequencies), 2), device=device) for rope in _ropes(config)
            }
        self._places: Tensor | None = None
        self._saved: tuple[int, list[Tensor]] = 0, []

    def place(self, images: Sequence[Image], start: Tensor | None = None) -> None:
        """Fill the tables of cos and sin for a prompt with these images, or these positions, and for the text after."""
        with DISPATCHER.unrecorded(self.position.device):
            places = positions(images, self.capacity)
            if start is not None:
                places[len(start) :] += int(start[-1].max()) + 1 - len(start)
                places[: len(start)] = start
        if self._places is None or not torch.equal(places, self._places):
            self._places = None
            for rope, table in self.angles.items():
                angles = places[:, list(rope.axes) or [0]] * torch.tensor(rope.frequencies, dtype=torch.float64)
                table.copy_((torch.stack((angles.cos(), angles.sin()), 2) * rope.gain).float())
            self._places = places

    def save(self, length: int) -> None:
        """Make this the length to which delta nets can go back. Their copy is in RAM."""
        with DISPATCHER.unrecorded(self.position.device):
            self._saved = length, [state.to("cpu", copy=True) for state in self._states]

    def cut_back(self, length: int) -> int:
        """Keep at most this many tokens, and say how many."""
        saved, states = self._saved
        if self._states and saved > length:
            self._saved = saved, states = 0, []
        length = saved if self._states else length
        for index, state in enumerate(self._states):
            state.copy_(states[index]) if length else state.zero_()
        for tensor in self._tokens:
            tensor[:, length:].zero_()
        self.position.fill_(length)
        return length
