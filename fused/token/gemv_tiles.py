"""How gemv.cu divides a layer among its blocks and warps."""

import functools
from typing import NamedTuple

# The weights and the bytes of a row that a warp takes at a time.
STRIPS = {"Q4_K": (256, 144), "PTQ1_0": (512, 112)}
# These leave room on a multiprocessor for the next layer's block, and for the kernels between the two.
MOST_WARPS, REGISTERS, RING_BYTES = 12, 72, 90 << 10


class Tile(NamedTuple):
    type_name: str
    k: int
    warps: int
    depth: int  # of each warp's ring
    rows: int  # that a block has room for

    @property
    def shared_bytes(self) -> int:
        return self.warps * (self.depth * 16 * STRIPS[self.type_name][1] + 4 * self.rows)

    def header(self) -> str:
        sizes = f"K = {self.k}, WARPS = {self.warps}, DEPTH = {self.depth}, ROWS = {self.rows}, REGISTERS = {REGISTERS}"
        return f"#define Blocks {self.type_name}\nconstexpr int {sizes};\n"


@functools.cache
def divide(type_name: str, n: int, k: int, processors: int) -> tuple[Tile, int]:
    """The tile, and the rows of each block. Each of its threads writes one at most."""
    weights, nbytes = STRIPS[type_name]
    strips = k // weights
    turns = -(-strips // MOST_WARPS)
    warps = -(-strips // turns)
    waves = -(-n // (32 * warps * processors))
    rows = -(-n // (waves * processors))
    tiles = -(-rows // 16)
    return Tile(type_name, k, warps, min(RING_BYTES // (warps * 16 * nbytes), turns * tiles), 16 * tiles), rows
