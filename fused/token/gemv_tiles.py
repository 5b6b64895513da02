"""How gemv.cu divides a layer among its blocks and warps."""

import functools
from typing import NamedTuple

# The weights and the bytes of a row that a warp takes at a time.
STRIPS = {"Q4_K": (256, 144), "PTQ1_0": (512, 112)}
# A multiprocessor then has room for the feed beside a block, and seldom for a second block. On an H100 a Qwen3-8B token
# takes 2.22 ms with these, and 2.82 with 12 warps and 90 KiB, of which two blocks fit.
MOST_WARPS, REGISTERS = 24, 72
# The feed's loads wait behind those that fill the rings. A Bonsai 27B token takes 4.1 ms with 80 KiB, and 4.3 with 130.
RING_BYTES = {"Q4_K": 130 << 10, "PTQ1_0": 80 << 10}


class Tile(NamedTuple):
    type_name: str
    k: int
    across: int  # warps side by side in a row
    down: int  # warps that take turns down a strip
    depth: int  # of each warp's ring
    rows: int  # that a block has room for
    parts: int  # of the matrix

    @property
    def warps(self) -> int:
        return self.across * self.down

    @property
    def shared_bytes(self) -> int:
        return self.warps * self.depth * (16 * STRIPS[self.type_name][1] + 8) + 4 * self.across * self.rows

    def header(self) -> str:
        sizes = ", ".join(f"{name.upper()} = {getattr(self, name)}" for name in self._fields[1:])
        return f"#define Blocks {self.type_name}\nconstexpr int {sizes}, REGISTERS = {REGISTERS};\n"


@functools.cache
def divide(type_name: str, n: int, k: int, processors: int, parts: int = 1) -> tuple[Tile, int]:
    """The tile, and the rows of each block. Each of its threads writes one at most."""
    weights, nbytes = STRIPS[type_name]
    turns = -(-k // (weights * MOST_WARPS))
    across = -(-k // (weights * turns))
    down = MOST_WARPS // across
    waves = -(-n // (32 * across * down * processors))
    rows = -(-n // (8 * waves * processors)) * 8
    tiles = -(-rows // 16)
    down = min(down, tiles)
    depth = min(RING_BYTES[type_name] // (across * down * 16 * nbytes), turns * -(-tiles // down))
    return Tile(type_name, k, across, down, depth, 16 * tiles, parts), rows
