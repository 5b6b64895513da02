"""Moving values between the channels and the other axes of a clip, with channels-last results."""

import math
from collections.abc import Sequence

from torch import Tensor

from ....fused.conv.channels_last import empty_clip


def join(*clips: Tensor) -> Tensor:
    """In time. Clips without frames cost nothing."""
    parts = [clip for clip in clips if clip.shape[2]] or [clips[0]]
    if len(parts) == 1:
        return parts[0]
    b, c, _, h, w = parts[0].shape
    lengths = [part.shape[2] for part in parts]
    whole = empty_clip(parts[0], b, c, sum(lengths), h, w)
    for place, part in zip(whole.split(lengths, 2), parts, strict=True):
        place.copy_(part)
    return whole


def _aligned(fine: Tensor, coarse: Tensor, factors: Sequence[int], order: str) -> tuple[Tensor, Tensor]:
    """Views of both in which equal indices name the same value."""
    (b, c), (t, h, w), (in_t, in_h, in_w) = fine.shape[:2], coarse.shape[2:], factors
    axes = ["_c_t_h_w".index(letter) for letter in order]
    cells = fine.view(b, c, t, in_t, h, in_h, w, in_w).permute(0, *axes, 2, 4, 6)
    return cells, coarse.view(cells.shape)


def fold(x: Tensor, factors: Sequence[int], order: str) -> Tensor:
    """Each cell of `factors` (time, height, width) becomes one voxel.

    `order` spells how its channels nest, outermost first: c for x's channel, and t, h and w for the place in the cell.
    """
    sizes = [size // factor for size, factor in zip(x.shape[2:], factors, strict=True)]
    folded = empty_clip(x, len(x), x.shape[1] * math.prod(factors), *sizes)
    source, destination = _aligned(x, folded, factors, order)
    destination.copy_(source)
    return folded


def unfold(x: Tensor, factors: Sequence[int], order: str) -> Tensor:
    """The inverse of `fold`."""
    sizes = [size * factor for size, factor in zip(x.shape[2:], factors, strict=True)]
    unfolded = empty_clip(x, len(x), x.shape[1] // math.prod(factors), *sizes)
    destination, source = _aligned(unfolded, x, factors, order)
    destination.copy_(source)
    return unfolded


def averaged(x: Tensor, channels: int) -> Tensor:
    """Runs of neighbouring channels, each replaced by its mean."""
    return x if x.shape[1] == channels else x.movedim(1, -1).unflatten(-1, (channels, -1)).mean(-1).movedim(-1, 1)


def add_repeated_(y: Tensor, x: Tensor) -> Tensor:
    """Adds each of x's channels to a run of y's."""
    y.unflatten(1, (x.shape[1], -1)).add_(x[:, :, None])
    return y
