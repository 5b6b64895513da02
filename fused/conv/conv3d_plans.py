"""How conv3d_triton.py divides a convolution among programs. Plain arithmetic: nothing here needs a GPU."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

NARROWEST = 16  # of a tensor-core product in Triton
MAX_ACCUMULATORS = 3


def _accumulators(width: int) -> tuple[int, ...]:
    return tuple(1 << bit for bit in reversed(range(width.bit_length())) if width >> bit & 1)


@functools.cache
def tile_widths(channels: int, widest: int) -> tuple[int, tuple[int, ...]]:
    """How many equal tiles cover the output channels, and the widths of a tile's accumulators.

    Triton's tensors are powers of two, so a 96-wide tile is two products, 64 + 32, on the same input tile. The choice
    wastes the fewest channels on padding, and then takes the fewest products.
    """
    fewest, options = -(-channels // widest), []
    for width in range(NARROWEST, widest + 1, NARROWEST):
        count, parts = -(-channels // width), _accumulators(width)
        if count <= 2 * fewest and len(parts) <= MAX_ACCUMULATORS:
            options.append((count * width, count * len(parts), count, parts))
    return min(options)[2:]


class Tiling(NamedTuple):
    rows: int  # output voxels, all of one frame
    across: int  # tiles over the output channels
    widths: tuple[int, ...]
    depth: int  # input channels a step
    stages: int
    warps: int
    tma: bool
    fp16_sum: bool


@dataclass(frozen=True)
class Plan:
    """The limits from which a tiling follows for any layer."""

    rows: int
    widest: int
    depth: int
    warps: int
    shared_kb: int
    tma: bool = False
    fp16_sum: bool = False
    most_stages: int = 6

    def tiling(self, inputs: int, outputs: int) -> Tiling:
        count, widths = tile_widths(outputs, self.widest)
        depth = min(self.depth, 32) if inputs % self.depth else self.depth
        stage_bytes = (self.rows + sum(widths)) * depth * 2
        stages = min(self.most_stages, ((self.shared_kb - 1) << 10) // stage_bytes)  # the rest holds barriers
        return Tiling(self.rows, count, widths, depth, stages, self.warps, self.tma, self.fp16_sum)
