"""Rotates a row that a program holds in registers, and rounds it to int8 with one scale. See int8_reference.py.

The rotation is two products with a 16 x 16 matrix, on tensor cores. The codes are stored in the order that those leave
them in, which the product of two such rows does not depend on. A row is a tuple of chunks, each [threads, 16].
"""

import triton
import triton.language as tl

from ..runtime.bytes_triton import PTX, Several, join4, split4

Four = tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]


@triton.jit
def _pair(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Two floats, rounded to bf16, in one word."""
    return tl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $2, $1;", "=r,f,f", [low, high], tl.int32, True, 1)


@triton.jit
def _mma(a: "Four", b0: tl.tensor, b1: tl.tensor, c: "Four") -> "Four":
    """a [16, 16] @ b [16, 8] + c across a warp, each given as the registers that one thread holds of it.

    tl.dot would pass the operands through shared memory, and in Triton 3.6 it miscompiles a product this shallow.
    """
    return tl.inline_asm_elementwise(
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
        "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};",
        "=f,=f,=f,=f,r,r,r,r,r,r,f,f,f,f",
        [a[0], a[1], a[2], a[3], b0, b1, c[0], c[1], c[2], c[3]],
        (tl.float32, tl.float32, tl.float32, tl.float32),
        True,
        1,
    )


@triton.jit
def _apart(a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor, SALT: tl.constexpr) -> "Four":
    """The same values. Knowing that some are equal, ptxas would keep one copy, and lay out four before each product."""
    zero = tl.num_programs(2) - 1
    return a + zero * SALT, b + zero * (SALT + 1), c + zero * (SALT + 2), d + zero * (SALT + 3)


@triton.jit
def _rotated_in_registers(units: tl.tensor, t: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """A warp holds two runs of 256. A thread's number is (run, a, b), and a value's place in it is (c, d).

    The first product mixes b and d. It also transposes, which puts (run, a) where the second one sums, beside c.
    The matrices' entries are built as pairs of bf16: 0x3E80 is 1/4, 0x3F00 is 1/2, and 0x8000 negates.
    """
    BOTH: tl.constexpr = 0x80008000 - (1 << 32)
    row, column, upper = t // 4 % 4, t % 4, t // 16 % 2
    plain = 0x3E803E80 ^ tl.where(row == column, BOTH, 0)
    first = _apart(plain ^ (0x8000 << 16 * upper), plain, plain, plain ^ (0x8000 << 16 * upper), 0)
    diagonal = tl.where(row // 2 == column % 2, 1 << 16 * (row % 2), 0)
    entries = 0x3E803E80 ^ diagonal << 15 if SIZE == 256 else diagonal * 0x3F00
    zero = tl.zeros(t.shape, tl.float32)

    once = ()  # type: Several
    twice = ()  # type: Several
    by_d = split4(tl.reshape(units, (units.shape[0], 4, 4)))
    d0, d1, d2, d3 = split4(by_d[0]), split4(by_d[1]), split4(by_d[2]), split4(by_d[3])
    for c in tl.static_range(4):
        mixed = _mma(first, _pair(d0[c], d1[c]), _pair(d2[c], d3[c]), (zero, zero, zero, zero))
        once += (_pair(mixed[0], mixed[1]), _pair(mixed[2], mixed[3]))
    for run in tl.static_range(2):
        same = tl.where(column // 2 == run, entries, 0)
        even, odd = same ^ tl.where(upper == 0, BOTH, 0), same ^ tl.where(upper == 1, BOTH, 0)
        for half in tl.static_range(2):
            mixed = _mma(_apart(even, same, odd, same, 0), once[half], once[2 + half], (zero, zero, zero, zero))
            mixed = _mma(_apart(same, even, same, odd, 4), once[4 + half], once[6 + half], mixed)
            twice += (join4(mixed[0], mixed[1], mixed[2], mixed[3]),)
    return tl.reshape(join4(twice[0], twice[1], twice[2], twice[3]), units.shape)


@triton.jit
def _mixed(values: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    return 0.5 * tl.sum(values, AXIS, keep_dims=True) - values


@triton.jit
def _like_bf16(values: tl.tensor) -> tl.tensor:
    bits = values.to(tl.int32, bitcast=True)
    return ((bits + 0x7FFF + ((bits >> 16) & 1)) & ~0xFFFF).to(tl.float32, bitcast=True)


@triton.jit
def _rotated(units: tl.tensor, t: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """float32 [T, 16]. A place in a run of 256 has the base-4 digits a, b, c, d: mix b and d, then c and a."""
    if PTX:
        rotated = _rotated_in_registers(units, t, SIZE)
    else:
        once = _mixed(_mixed(tl.reshape(_like_bf16(units), (units.shape[0] // 16, 4, 4, 4, 4)), 2), 4)
        twice = _mixed(_like_bf16(once), 3)
        rotated = tl.reshape(_mixed(twice, 1) if SIZE == 256 else twice, units.shape)
    return rotated


@triton.jit
def columns(t: tl.tensor, CHUNK: tl.constexpr, K: tl.constexpr) -> tl.tensor:
    """Each thread's unit of 16 columns. One past the end repeats the last, so that no load needs a mask."""
    j = CHUNK * t.shape[0] + t
    return tl.minimum(j, K // 16 - 1) if (CHUNK + 1) * t.shape[0] > K // 16 else j


@triton.jit
def present(units: tl.tensor, t: tl.tensor, CHUNK: tl.constexpr, K: tl.constexpr) -> tl.tensor:
    """With zeros past the end."""
    if (CHUNK + 1) * t.shape[0] > K // 16:
        units = tl.where((t + CHUNK * t.shape[0] < K // 16)[:, None], units, 0.0)
    return units


@triton.jit
def store_row(row: "Several", codes: tl.tensor, t: tl.tensor, K: tl.constexpr) -> tl.tensor:
    """Gives the scale. The codes are padded with zeros to a multiple of 512."""
    chunks = ()  # type: Several
    peaks = tl.zeros(t.shape, tl.float32)
    for i in tl.static_range(len(row)):
        chunks += (_rotated(present(row[i], t, i, K), t, 256 if K % 256 == 0 else 64),)
        peaks = tl.maximum(peaks, tl.max(tl.abs(chunks[i]), 1))
    scale = tl.maximum(tl.max(peaks), 1e-30) / 127.0
    at = tl.arange(0, t.shape[0])[:, None] * 16 + tl.arange(0, 16)[None, :]
    for i in tl.static_range(len(chunks)):
        # Adding 1.5 * 2 ** 23 rounds to the nearest integer, and leaves it in the low bits.
        rounded = (chunks[i] * (1 / scale) + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)
        tl.store(codes + at + i * at.numel, rounded, mask=at + i * at.numel < (K + 511) // 512 * 512)
    return scale
