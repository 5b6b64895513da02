"""Which weights may be quantised, judged by where they stand in a model and by their shapes, and never by its family.

Nearly all weights lie in numbered blocks, each of which adds a little to a stream. What lies outside them sets that
stream up or reads it out, so its error reaches the result whole, and it is small.
"""

import enum
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..models.encoder_names import CHECKPOINT_PREFIX
from .model import Weight

LEAST_SIDE, LEAST_WEIGHTS = 32, 4096  # of a matrix that is worth quantising
LARGE_TABLE, LARGE_PARAMETER = 8192, 1 << 20  # rows, and weights
_BLOCK = re.compile(r"(.*?(?:\.|block))(\d+)\.((?:\d+\.)*[^\d].*\.\w+)")
_TABLE = re.compile(r"(shared|embed_tokens\w*|token_emb\w+|word_embeddings|lm_head|^output)\.weight$")
# Stacks of blocks that prepare an input or finish the output.
_OUTER = re.compile(r"emb|_in\.|refiner|connector|adapter|final|head")
_LOOKED_UP = re.compile(r"(embeddings?|embd|_bias|_rel_b|norm\d*)\.weight$")
_ROUTER = re.compile(r"gate|router")


class Grade(enum.Enum):
    FREE = "gets the type that was asked for"
    GUARDED = "gets 8 bits or more"
    WIDE = "is not quantised"


class Place(NamedTuple):
    grade: Grade
    part: str = ""  # its name within the block
    block: int = 0
    blocks: int = 1  # in its stack


def places(weights: Sequence[Weight]) -> dict[str, Place]:
    bare = {weight.name: _bare(weight.name) for weight in weights if _is_layer(weight)}
    inside = {name: match for name, key in bare.items() if (match := _BLOCK.fullmatch(key))}
    # A numbered thing with one layer is a list of projections.
    layers = Counter(name.removesuffix(match[3]) for name, match in inside.items())
    inside = {name: match for name, match in inside.items() if layers[name.removesuffix(match[3])] > 1}
    depths: dict[str, int] = defaultdict(int)
    for match in inside.values():
        depths[match[1]] = max(depths[match[1]], int(match[2]) + 1)

    def place(weight: Weight) -> Place:
        match = inside.get(weight.name)
        if weight.name in bare and _TABLE.search(weight.name) and weight.rows >= LARGE_TABLE:
            return Place(Grade.GUARDED)
        if match is None or _LOOKED_UP.search(weight.name):
            return Place(Grade.WIDE)
        return Place(
            Grade.GUARDED if _OUTER.search(match[1]) else Grade.FREE, match[3], int(match[2]), depths[match[1]]
        )

    return {weight.name: place(weight) for weight in weights}


def _bare(name: str) -> str:
    return name[match.end() :] if (match := CHECKPOINT_PREFIX.match(name)) else name


def _is_layer(weight: Weight) -> bool:
    """A matrix or a 2D convolution, which are what loaders keep packed."""
    routes = _ROUTER.search(weight.name) and 8 * weight.rows <= weight.width  # its few outputs choose among experts
    sizeable = min(weight.rows, weight.width) >= LEAST_SIDE and weight.count > LEAST_WEIGHTS
    return weight.name.endswith(".weight") and len(weight.shape) in (2, 4) and sizeable and not routes


def wide_type(weight: Weight) -> str:
    """As it came, but ComfyUI-GGUF reads bf16 only in layers, and vectors are float32 in all GGUF files."""
    dtype = weight.kind.plain_dtype
    if dtype is not None and not dtype.is_floating_point:
        return weight.stored
    if _is_layer(weight):
        return weight.stored if dtype or weight.packed else "BF16"
    if weight.count > LARGE_PARAMETER and (dtype == torch.float16 or (dtype and _BLOCK.fullmatch(weight.name))):
        return weight.stored
    return "F32"
