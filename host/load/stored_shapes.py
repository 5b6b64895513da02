"""The shapes that converters store, and the way back.

ggml has four axes and drops leading unit ones. None of these changes moves a byte.
"""

import re
from collections.abc import Mapping

Shape = tuple[int, ...]

# Tensors whose leading unit axis the host's detection counts on, with their ranks. `ShapeCheck` mends all others.
_RANKS = {
    "pos_embed": 3,
    "pos_embed.pos_embed": 3,
    "positional_encoding": 3,
    "img_emb.emb_pos": 3,
    "txtfusion.projector.weight": 2,
}
_UNET_PROJECTION = re.compile(r"((?:input_blocks\.\d+|middle_block|output_blocks\.\d+)\.1)\.proj_(?:in|out)\.weight")
_SD1_TEXT_WIDTH = 768
_MOST_FRAMES = 4  # of a 3D kernel. A transposed 2D convolution can look merged too, and `ShapeCheck` then undoes this


def holds(stored: Shape, wanted: Shape) -> bool:
    """Whether a converter could have stored `wanted` so. Equal sizes are not enough: a transposed matrix has them."""
    if len(stored) == len(wanted):
        return stored == wanted
    return _solid(stored) == _solid(wanted) or _solid(_merged(stored)) == _solid(_merged(wanted))


def _merged(shape: Shape) -> Shape:
    return (shape[0] * shape[1], *shape[2:]) if len(shape) == 5 else shape


def _solid(shape: Shape) -> list[int]:
    return [size for size in shape if size != 1]


def for_detection(shapes: Mapping[str, Shape]) -> dict[str, Shape]:
    """Mend what the host reads to tell which model to build. Before that, only other tensors can say what is right."""
    return {key: _mended(key, shape, shapes) for key, shape in shapes.items()}


def _mended(key: str, shape: Shape, shapes: Mapping[str, Shape]) -> Shape:
    if key in _RANKS:
        return (1,) * (_RANKS[key] - len(shape)) + shape
    if match := _UNET_PROJECTION.fullmatch(key):
        # Convolutions in SD 1 and matrices after it, but stable-diffusion.cpp stores convolutions for all.
        text = shapes.get(f"{match[1]}.transformer_blocks.0.attn2.to_k.weight")
        if text and shape[2:] in ((), (1, 1)):
            return shape[:2] + ((1, 1) if text[-1] == _SD1_TEXT_WIDTH else ())
    bias = shapes.get(key.removesuffix("weight") + "bias", ()) if key.endswith(".weight") else ()
    if len(shape) == 4 and len(bias) == 1 and shape[1] <= _MOST_FRAMES and 0 < bias[0] < shape[0]:
        inputs, rest = divmod(shape[0], bias[0])
        if not rest:
            return (bias[0], inputs, *shape[1:])
    return shape
