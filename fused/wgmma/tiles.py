"""The sizes of the main loop's tiles, and the header that tells a kernel them. Plain arithmetic."""

import functools
from typing import Literal, NamedTuple

import torch

WIDEST, CLUSTER, THREADS = 256, 2, 384
SHARED_BYTES, MOST_STAGES = 227 << 10, 10
HALVES = {torch.float16: "f16", torch.bfloat16: "bf16"}


def widest_divisor(columns: int, widest: int = WIDEST) -> int:
    """`columns` is a multiple of 16, and so is the result."""
    return max(width for width in range(16, widest + 1, 16) if columns % width == 0)


@functools.cache
def width_for(columns: int, widest: int = WIDEST) -> int:
    """A tile is one instruction: all the columns, padded to a multiple of 16, or else their widest divisor.

    A divisor under 64 would leave the tensor cores waiting for their operands, so there the last tile is padded.
    """
    padded = -(-columns // 16) * 16
    divisor = widest_divisor(padded, widest)
    return divisor if divisor >= min(padded, 64) else -(-padded // (16 * -(-padded // widest))) * 16


class Tile(NamedTuple):
    """Two warpgroups each take `blocks` x 64 rows by `width` columns."""

    kind: Literal["dense", "int8", "sparse"]
    dtype: torch.dtype  # of the result
    width: int
    blocks: int
    depth: int  # bytes of each column in a stage: 64 or 128
    terms: int = 1  # numbers that each column's result needs
    taps: tuple[int, int] = (1, 1)
    halo: int = 0  # rows that a step fetches beside its own
    paired: bool = False  # whether each result is made from two columns
    operands: torch.dtype | None = None  # if they are neither int8 nor of the result's dtype

    @property
    def rows(self) -> int:
        return 128 * self.blocks

    @property
    def out_width(self) -> int:
        return self.width // 2 if self.paired else self.width

    @property
    def row_bytes(self) -> int:
        return self.depth // 2 if self.kind == "sparse" else self.depth

    @property
    def panel(self) -> int:
        """Columns of the result that one copy stores. A sparse tile's is transposed, so those are its rows."""
        return 64 if self.kind == "sparse" else min(self.out_width & -self.out_width, 64)

    @property
    def slot_bytes(self) -> int:
        return -(-(self.rows + self.halo) * (self.row_bytes + 8 * (self.kind == "sparse")) // 1024) * 1024

    def slots(self, stages: int) -> int:
        return -(-(stages - 1) // (self.taps[0] * self.taps[1])) + 1

    def shared_bytes(self, stages: int) -> int:
        operands = self.slots(stages) * self.slot_bytes + stages * self.width * self.depth
        return operands + self.out_width * (2 * self.rows + 4 * self.terms) + 16 * (stages + 1)

    @property
    def stages(self) -> int:
        return max(count for count in range(MOST_STAGES + 1) if not count or self.shared_bytes(count) <= SHARED_BYTES)

    def header(self) -> str:
        """The text of "tile.cuh"."""
        stages, sparse = self.stages, int(self.kind == "sparse")
        constants = {
            "WIDTH": self.width, "BLOCKS": self.blocks, "ROWS": self.rows, "DEPTH": self.depth,
            "ROW_BYTES": self.row_bytes, "TERMS": self.terms, "TAPS": self.taps[0] * self.taps[1],
            "TAPS_ACROSS": self.taps[1], "PANEL": self.panel, "SLOT_BYTES": self.slot_bytes, "STAGES": stages,
            "SLOTS": self.slots(stages), "SHARED_BYTES": self.shared_bytes(stages), "OUT_WIDTH": self.out_width,
            "INT8": int(self.kind == "int8"), "SPARSE": sparse, "TRANSPOSED": sparse, "PAIRED": int(self.paired),
        }  # fmt: skip
        return f"""
            #define HALF "{HALVES[self.dtype]}"
            #include "hopper.cuh"
            constexpr int {", ".join(f"{name} = {value}" for name, value in constants.items())};
            using Sum = {"int" if self.kind == "int8" else "float"};
            DEVICE void multiply(Sum (&sums)[WIDTH / 2], u64 left, u64 right, int add, u32 kept, int k) {{
                {f"if (k) {self._instruction(1)} else " * sparse}{self._instruction(0)}
            }}
        """

    def _instruction(self, selector: int) -> str:
        count, half = self.width // 2, HALVES[self.operands or self.dtype]
        kept = f"%{count + 3}, {selector}"
        form, last = {
            "dense": (f"sync.aligned.m64n{self.width}k16.f32.{half}.{half}", "p, 1, 1, 0, 0"),
            "int8": (f"sync.aligned.m64n{self.width}k32.s32.s8.s8", "p"),
            "sparse": (f"sp.sync.aligned.m64n{self.width}k32.f32.{half}.{half}", f"{kept}, p, 1, 1, 0, 0"),
        }[self.kind]  # fmt: skip
        sums = ", ".join(f'"+{"r" if self.kind == "int8" else "f"}"(sums[{i}])' for i in range(count))
        names = ", ".join(f"%{i}" for i in range(count))
        return (
            f'asm volatile("{{ .reg .pred p; setp.ne.b32 p, %{count + 2}, 0; '
            f'wgmma.mma_async.{form} {{{names}}}, %{count}, %{count + 1}, {last}; }}" '
            f': {sums} : "l"(left), "l"(right), "r"(add), "r"(kept));'
        )


def waves(tiles: int, multiprocessors: int) -> int:
    """`tiles` are a cluster's."""
    return -(-tiles // (multiprocessors // CLUSTER))
