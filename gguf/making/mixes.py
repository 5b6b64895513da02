"""The types that can be asked for by name, and what each gives a weight."""

import re
from collections.abc import Callable
from typing import NamedTuple

from ..types.blocks import BLOCK_TYPES
from ..types.quantizers import QUANTIZERS
from .model import Weight
from .places import Grade, Place, wide_type


def _first_eighth(place: Place) -> bool:
    return place.block < place.blocks // 8


def _half(place: Place) -> bool:
    """The first and last eighths, and every third block between, as llama.cpp picks them."""
    late, eighth = place.block >= 7 * place.blocks // 8, place.blocks // 8
    return _first_eighth(place) or late or (place.block - eighth) % 3 == 2


class Mix(NamedTuple):
    base: str
    more: str | None = None  # for attention's values, and for the layer that ends an MLP
    where: Callable[[Place], bool] = lambda place: True
    joined: str | None = None  # for q, k and v in one matrix


MIXES = {
    "Q3_K_S": Mix("Q3_K"),
    "Q3_K_M": Mix("Q3_K", "Q4_K", joined="Q4_K"),
    "Q3_K_L": Mix("Q3_K", "Q5_K", joined="Q4_K"),
    "Q4_K_S": Mix("Q4_K", "Q5_K", _first_eighth),
    "Q4_K_M": Mix("Q4_K", "Q6_K", _half, "Q5_K"),
    "Q5_K_S": Mix("Q5_K"),
    "Q5_K_M": Mix("Q5_K", "Q6_K", _half, "Q6_K"),
} | {name: Mix(name) for name in (*QUANTIZERS, "BF16", "F16")}
# For rows that are no multiple of 256.
_SHORT_BLOCKS = {"Q2_K": "Q4_0", "Q3_K": "Q4_0", "IQ4_XS": "IQ4_NL", "Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}
_VALUES = re.compile(r"(^|[._])(v|w\d?v|value)(_proj)?\.weight$")
_ATTENTION = re.compile(r"attn|attention", re.IGNORECASE)


def bits(type_name: str) -> float:
    return 8 * BLOCK_TYPES[type_name].block_bytes / BLOCK_TYPES[type_name].block_size


def names() -> list[str]:
    """The largest first."""
    return sorted(MIXES, key=lambda name: (-bits(MIXES[name].base), -bits(MIXES[name].more or MIXES[name].base), name))


def takes(weight: Weight, type_name: str) -> bool:
    """A convolution is decoded whole, so its blocks may span rows. A matrix stored so would miss the kernels."""
    return (weight.count if len(weight.shape) > 2 else weight.width) % BLOCK_TYPES[type_name].block_size == 0


def type_in(mix: Mix, weight: Weight, place: Place) -> str:
    wanted = mix.base
    if place.grade is Grade.WIDE:
        return wide_type(weight)
    if place.grade is Grade.GUARDED:
        wanted = max(wanted, "Q8_0", key=bits)
    elif mix.joined and "qkv" in place.part:
        wanted = mix.joined
    elif mix.more and mix.where(place) and (_VALUES.search(place.part) or _ends_an_mlp(weight, place)):
        wanted = mix.more
    chosen = next((name for name in (wanted, _SHORT_BLOCKS.get(wanted)) if name and takes(weight, name)), None)
    # More bits would bring back nothing that the file has lost.
    if chosen is None or (weight.packed and bits(weight.stored) <= bits(chosen)):
        return wide_type(weight)
    return chosen


def _ends_an_mlp(weight: Weight, place: Place) -> bool:
    return len(weight.shape) == 2 and weight.width > weight.rows and not _ATTENTION.search(place.part)
