"""Triton decoders for the types whose codes are numbers, each named after its type.

The unit of work is 16 consecutive weights, which share one scale in every type. A decoder takes the packed bytes,
a block number `first` [T], a unit number j [T] counted from that block, and the type's codebook if it has one. It
returns a `Unit`. Each product of a scale and a code fits float32's 24 bits, so the weights equal the torch
decoders' exactly, whether or not the compiler contracts them into FMAs.
"""

import triton
import triton.language as tl

from ..runtime.bytes_triton import (
    TOP_BITS,
    Unit,
    as_half,
    byte,
    constant,
    field,
    half,
    join4,
    look_up,
    loose_word,
    no_minimum,
    quad,
    short,
    split4,
    spread16,
    word,
)


@triton.jit
def nibbles(raw: tl.tensor, qs: tl.tensor, j: tl.tensor, ALIGN: tl.constexpr) -> tl.tensor:
    """16 bytes whose low nibbles are one unit and whose high nibbles are the next."""
    return field(quad(raw, qs, ALIGN), j % 2 * 4, 15)


@triton.jit
def _codes5(raw: tl.tensor, qh: tl.tensor, j: tl.tensor, ALIGN: tl.constexpr) -> tl.tensor:
    """4 bytes of fifth bits, one per weight, then the nibbles."""
    return nibbles(raw, qh + 4, j, ALIGN) | spread16(short(raw, qh + j % 2 * 2)) << 4


@triton.jit
def q4_0(raw: tl.tensor, first: tl.tensor, j: tl.tensor, table: tl.tensor) -> "Unit":
    block = (first + j // 2) * 18
    return no_minimum(nibbles(raw, block + 2, j, 2), 8, half(raw, block))


@triton.jit
def q4_1(raw: tl.tensor, first: tl.tensor, j: tl.tensor, table: tl.tensor) -> "Unit":
    block = (first + j // 2) * 20
    return nibbles(raw, block + 4, j, 4), constant(0), half(raw, block), -half(raw, block + 2)


@triton.jit
def q5_0(raw: tl.tensor, first: tl.tensor, j: tl.tensor, table: tl.tensor) -> "Unit":
    block = (first + j // 2) * 22
    return no_minimum(_codes5(raw, block + 2, j, 2), 16, half(raw, block))


@triton.jit
def q5_1(raw: tl.tensor, first: tl.tensor, j: tl.tensor, table: tl.tensor) -> "Unit":
    block = (first + j // 2) * 24
    return _codes5(raw, block + 4, j, 4), constant(0), half(raw, block), -half(raw, block + 2)


@triton.jit
def q8_0(raw: tl.tensor, first: tl.tensor, j: tl.tensor, table: tl.tensor) -> "Unit":
    block = (first + j // 2) * 34
    return no_minimum(quad(raw, block + 2 + j % 2 * 16, 2) ^ TOP_BITS, 128, half(raw, block))


@triton.jit
def _crumbs(raw: tl.tensor, qs: tl.tensor, u: tl.tensor, ALIGN: tl.constexpr) -> tl.tensor:
    """64 bytes of 2-bit codes: each run of 32 bytes holds four runs of 32 weights."""
    return field(quad(raw, qs + u // 8 * 32 + u % 2 * 16, ALIGN), u // 2 % 4 * 2, 3)


@triton.jit
def _top_bits(raw: tl.tensor, qh: tl.tensor, u: tl.tensor, ALIGN: tl.constexpr) -> tl.tensor:
    """32 bytes, each with one bit for each run of 32 weights."""
    return field(quad(raw, qh + u % 2 * 16, ALIGN), u // 2, 1)


@triton.jit
def q2_k(raw: tl.tensor, first: tl.tensor, j: tl.tensor, table: tl.tensor) -> "Unit":
    block, u = (first + j // 16) * 84, j % 16
    both, d = byte(raw, block + u), word(raw, block + 80)
    scale, minimum = as_half(d) * (both & 15).to(tl.float32), as_half(d >> 16) * (both >> 4).to(tl.float32)
    return _crumbs(raw, block + 16, u, 4), constant(0), scale, minimum


@triton.jit
def q3_k(raw: tl.tensor, first: tl.tensor, j: tl.tensor, table: tl.tensor) -> "Unit":
    block, u = (first + j // 16) * 110, j % 16
    low, high = byte(raw, block + 96 + u % 8) >> (u // 8 * 4), byte(raw, block + 104 + u % 4) >> (u // 4 * 2)
    scale = half(raw, block + 108) * ((low & 15 | (high & 3) << 4) - 32).to(tl.float32)
    return no_minimum(_crumbs(raw, block + 32, u, 2) | _top_bits(raw, block, u, 2) << 2, 4, scale)


@triton.jit
def _k_affine(raw: tl.tensor, block: tl.tensor, u: tl.tensor, codes: tl.tensor) -> "Unit":
    """A 6-bit scale and minimum per 32 weights. The last four borrow the top bits of the first four's bytes."""
    d, a, b, c = split4(quad(raw, block, 16))
    shift = u // 2 % 4 * 8
    a, b, c = a >> shift, b >> shift, c >> shift
    scale = tl.where(u < 8, a & 63, (c & 15) | ((a >> 2) & 48))
    minimum = tl.where(u < 8, b & 63, ((c >> 4) & 15) | ((b >> 2) & 48))
    return codes, constant(0), as_half(d) * scale.to(tl.float32), as_half(d >> 16) * minimum.to(tl.float32)


@triton.jit
def _k_nibbles(raw: tl.tensor, qs: tl.tensor, u: tl.tensor) -> tl.tensor:
    return nibbles(raw, qs + u // 4 * 32 + u % 2 * 16, u // 2, 16)


@triton.jit
def q4_k(raw: tl.tensor, first: tl.tensor, j: tl.tensor, table: tl.tensor) -> "Unit":
    block, u = (first + j // 16) * 144, j % 16
    return _k_affine(raw, block, u, _k_nibbles(raw, block + 16, u))


@triton.jit
def q5_k(raw: tl.tensor, first: tl.tensor, j: tl.tensor, table: tl.tensor) -> "Unit":
    block, u = (first + j // 16) * 176, j % 16
    return _k_affine(raw, block, u, _k_nibbles(raw, block + 48, u) | _top_bits(raw, block + 16, u, 16) << 4)


@triton.jit
def q6_k(raw: tl.tensor, first: tl.tensor, j: tl.tensor, table: tl.tensor) -> "Unit":
    block, u = (first + j // 16) * 210, j % 16
    codes = nibbles(raw, block + u // 8 * 64 + u % 4 * 16, u // 4, 2) | _crumbs(raw, block + 128, u, 2) << 4
    scale = byte(raw, block + 192 + u).to(tl.int8).to(tl.float32)
    return no_minimum(codes, 32, half(raw, block + 208) * scale)


@triton.jit
def _digit(pair: tl.tensor, power: tl.tensor) -> tl.tensor:
    """Two bytes, 16 bits apart. Each is a base-3 fraction of 256, so tripling it carries out a digit."""
    return ((((pair & 0xFF00FF) * power) & 0xFF00FF) * 3 >> 8) & 0x30003


@triton.jit
def _trits(raw: tl.tensor, block: tl.tensor, e: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    """Weights e to e + 3. In each run, of RUN, RUN / 2 and RUN / 8 bytes, digit p of byte i is weight p * run + i."""
    second, third = e - 5 * RUN, e - 15 * RUN // 2
    at = tl.where(third >= 0, 3 * RUN // 2, tl.where(second >= 0, RUN + e % (RUN // 2), e % RUN))
    digit = tl.where(third >= 0, third // (RUN // 8), tl.where(second >= 0, second // (RUN // 2), e // RUN))
    power = tl.where(digit == 4, 81, (0x1B090301 >> (digit % 4 * 8)) & 255)
    if RUN == 16:
        # The last run has two bytes, so four weights take two digits from each.
        four = word(raw, block + at)
        four = tl.where(third >= 0, (four & 0xFFFF) | ((four * 3) & 255) << 16 | ((four >> 8) * 3) << 24, four)
    else:
        four = loose_word(raw, block + at)
    return _digit(four, power) | _digit(four >> 8, power) << 8


@triton.jit
def _ternary(raw: tl.tensor, block: tl.tensor, e: tl.tensor, RUN: tl.constexpr) -> "Unit":
    codes = join4(
        _trits(raw, block, e, RUN),
        _trits(raw, block, e + 4, RUN),
        _trits(raw, block, e + 8, RUN),
        _trits(raw, block, e + 12, RUN),
    )
    return no_minimum(codes, 1, half(raw, block + 13 * RUN // 8))


@triton.jit
def tq1_0(raw: tl.tensor, first: tl.tensor, j: tl.tensor, table: tl.tensor) -> "Unit":
    return _ternary(raw, (first + j // 16) * 54, j % 16 * 16, 32)


@triton.jit
def ptq1_0(raw: tl.tensor, first: tl.tensor, j: tl.tensor, table: tl.tensor) -> "Unit":
    return _ternary(raw, (first + j // 8) * 28, j % 8 * 16, 16)


@triton.jit
def tq2_0(raw: tl.tensor, first: tl.tensor, j: tl.tensor, table: tl.tensor) -> "Unit":
    block = (first + j // 16) * 66
    return no_minimum(_crumbs(raw, block, j % 16, 2), 1, half(raw, block + 64))


@triton.jit
def q1_0(raw: tl.tensor, first: tl.tensor, j: tl.tensor, table: tl.tensor) -> "Unit":
    block = (first + j // 8) * 18
    return no_minimum(spread16(short(raw, block + 2 + j % 8 * 2)) << 1, 1, half(raw, block))


@triton.jit
def _q2(raw: tl.tensor, block: tl.tensor, u: tl.tensor) -> "Unit":
    """A byte holds four consecutive codes."""
    four = loose_word(raw, block + 2 + 4 * u)
    codes = join4(four, four >> 8, four >> 16, four >> 24) & 255
    codes |= codes << 12
    return no_minimum((codes | codes << 6) & 0x03030303, 1, half(raw, block))


@triton.jit
def q2_0(raw: tl.tensor, first: tl.tensor, j: tl.tensor, table: tl.tensor) -> "Unit":
    return _q2(raw, (first + j // 4) * 18, j % 4)


@triton.jit
def pq2_0(raw: tl.tensor, first: tl.tensor, j: tl.tensor, table: tl.tensor) -> "Unit":
    return _q2(raw, (first + j // 8) * 34, j % 8)


@triton.jit
def _e2m1(codes: tl.tensor, half_scale: tl.tensor) -> "Unit":
    """The table holds twice each 4-bit float's value, plus 12."""
    doubled = look_up(codes, constant(0x0F0E0D0C), constant(0x18141210), constant(0x090A0B0C), constant(0x00040608))
    return no_minimum(doubled, 12, half_scale)


@triton.jit
def mxfp4(raw: tl.tensor, first: tl.tensor, j: tl.tensor, table: tl.tensor) -> "Unit":
    block = (first + j // 2) * 17
    e = byte(raw, block)
    return _e2m1(
        nibbles(raw, block + 1, j, 1), tl.where(e < 2, (e + 1) << 21, (e - 1) << 23).to(tl.float32, bitcast=True)
    )


@triton.jit
def nvfp4(raw: tl.tensor, first: tl.tensor, j: tl.tensor, table: tl.tensor) -> "Unit":
    block, u = (first + j // 4) * 36, j % 4
    a, b, e4m3 = word(raw, block + 4 + 8 * u), word(raw, block + 8 + 8 * u), byte(raw, block + u)
    # The same bits as an fp16 are 256 times smaller, subnormals included. NaN counts as zero.
    return _e2m1(
        join4(a, b, a >> 4, b >> 4) & 0x0F0F0F0F, tl.where(e4m3 == 127, 0.0, as_half((e4m3 & 127) << 7) * 128.0)
    )
