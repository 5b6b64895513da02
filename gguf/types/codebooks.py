"""Plain torch decoders for the IQ types, whose codes index a codebook. gguf-py supplies the tables.

See decoders.py for the contract.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from .decoders import codes4, fields, floats, packed_fields, scaled


@functools.cache
def codebook(name: str, device: torch.device) -> Tensor:
    """int8 [entries, weights in each]. At most 16 KiB, and kept once made."""
    import gguf.quants

    source: Any = getattr(gguf.quants, name)
    if name == "IQ4_NL":
        return torch.tensor(source.kvalues, dtype=torch.int8, device=device)[:, None]
    source.init_grid()
    return torch.tensor(source.grid.reshape(source.grid_shape), device=device).to(torch.int8)


def _look_up(name: str, indices: Tensor) -> Tensor:
    return codebook(name, indices.device)[indices.flatten(1).long()].flatten(1).float()


def _words(data: Tensor, size: int) -> Tensor:
    """Little-endian unsigned integers of `size` bytes along the last axis."""
    return (data.unflatten(-1, (-1, size)).long() << torch.arange(0, 8 * size, 8, device=data.device)).sum(-1)


def _slices(words: Tensor, bits: int) -> Tensor:
    """The lowest four `bits`-wide fields of each of [blocks, n]: [blocks, 4 * n]."""
    return ((words[..., None] >> torch.arange(0, 4 * bits, bits, device=words.device)) % (1 << bits)).flatten(1)


def _signs(data: Tensor) -> Tensor:
    return 1 - 2 * packed_fields(data, 1).float()


def _even_signs(sevens: Tensor) -> Tensor:
    """Eight signs from seven bits: the last makes the number of minus signs even."""
    first = _signs(sevens.to(torch.uint8)).unflatten(1, (-1, 8))[..., :7]
    return torch.cat([first, first.prod(-1, keepdim=True)], dim=-1).flatten(1)


def iq4_nl(b: Tensor) -> Tensor:
    return floats(b, 0) * _look_up("IQ4_NL", codes4(b[:, 2:]))


def iq4_xs(b: Tensor) -> Tensor:
    scales = packed_fields(b[:, 4:8], 4) + 16 * packed_fields(b[:, 2:4], 2)
    return scaled(floats(b, 0) * (scales.float() - 32), _look_up("IQ4_NL", fields(b[:, 8:].unflatten(1, (8, 16)), 4)))


def iq2_xxs(b: Tensor) -> Tensor:
    indices, control = b[:, 2:].unflatten(1, (8, 2, 4)).unbind(2)
    words = _words(control, 4).flatten(1)
    values = _look_up("IQ2_XXS", indices) * _even_signs(_slices(words, 7))
    return scaled(floats(b, 0) * (2 * (words >> 28) + 1) / 8, values)


def iq2_xs(b: Tensor) -> Tensor:
    words = _words(b[:, 2:66], 2)
    values = _look_up("IQ2_XS", words % 512) * _even_signs(words // 512)
    return scaled(floats(b, 0) * (2 * packed_fields(b[:, 66:], 4) + 1) / 8, values)


def iq2_s(b: Tensor) -> Tensor:
    values = _look_up("IQ2_S", b[:, 2:34] + 256 * packed_fields(b[:, 66:74], 2).long()) * _signs(b[:, 34:66])
    return scaled(floats(b, 0) * (2 * packed_fields(b[:, 74:], 4) + 1) / 8, values)


def iq3_xxs(b: Tensor) -> Tensor:
    words = _words(b[:, 66:], 4)
    values = _look_up("IQ3_XXS", b[:, 2:66]) * _even_signs(_slices(words, 7))
    return scaled(floats(b, 0) * (2 * (words >> 28) + 1) / 4, values)


def iq3_s(b: Tensor) -> Tensor:
    values = _look_up("IQ3_S", b[:, 2:66] + 256 * packed_fields(b[:, 66:74], 1).long()) * _signs(b[:, 74:106])
    return scaled(floats(b, 0) * (2 * packed_fields(b[:, 106:], 4) + 1), values)


def _shifted_trits(low: Tensor, high: Tensor, downward: Tensor) -> Tensor:
    """IQ1's values: a ternary entry, moved by an eighth in the direction that `downward` gives for each run."""
    values = _look_up("IQ1_S", low + 256 * high.long()).unflatten(1, (downward.shape[1], -1))
    return values + torch.where(downward, -0.125, 0.125)[..., None]


def iq1_s(b: Tensor) -> Tensor:
    words = _words(b[:, 34:], 2)
    values = _shifted_trits(b[:, 2:34], _slices(words, 3), words >= 1 << 15)
    return scaled(floats(b, 0) * (2 * ((words >> 12) % 8) + 1), values)


def iq1_m(b: Tensor) -> Tensor:
    nibbles = packed_fields(b[:, 32:48], 4)
    # The block's fp16 scale is spread over the top nibbles of its four scale words.
    d = floats(b[:, 49::4] // 16 + b[:, 51::4] // 16 * 16, 0)
    return scaled(d * (2 * _slices(_words(b[:, 48:], 2), 3) + 1), _shifted_trits(b[:, :32], nibbles % 8, nibbles >= 8))
