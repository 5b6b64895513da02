"""Triton decoders for the types whose codes are numbers, each named after its type.

The unit of work is a group of 32 consecutive weights, which every type's layout respects. A decoder takes the
address of a block, group numbers g [G, 1] counted from there, and the type's codebook if it has one, and returns
float32 [G, 32]. Each product of a scale and a code fits float32's 24 bits, so results equal the torch decoders
exactly, whether or not the compiler contracts them into FMAs.
"""

import triton
import triton.language as tl


@triton.jit
def lanes() -> tl.tensor:
    return tl.arange(0, 32)[None, :]


@triton.jit
def byte(at: tl.tensor) -> tl.tensor:
    return tl.load(at).to(tl.int32)


@triton.jit
def signed_byte(at: tl.tensor) -> tl.tensor:
    return tl.load(at).to(tl.int8, bitcast=True).to(tl.float32)


@triton.jit
def half(at: tl.tensor) -> tl.tensor:
    return tl.load(at.to(tl.pointer_type(tl.float16))).to(tl.float32)


@triton.jit
def codes4(qs: tl.tensor) -> tl.tensor:
    """16 bytes: low nibbles are weights 0 to 15, high nibbles 16 to 31."""
    return (byte(qs + lanes() % 16) >> (lanes() // 16 * 4)) & 15


@triton.jit
def _codes5(qh: tl.tensor) -> tl.tensor:
    """4 bytes of fifth bits, one per weight, then the nibbles."""
    return codes4(qh + 4) | bits(qh) << 4


@triton.jit
def _k_affine(block: tl.tensor, j: tl.tensor, codes: tl.tensor) -> tl.tensor:
    """Apply the 6-bit scale and minimum of group j. Groups 4 to 7 borrow the top bits of the first four's bytes."""
    a, b, c = byte(block + 4 + j % 4), byte(block + 8 + j % 4), byte(block + 12 + j % 4)
    scale = tl.where(j < 4, a & 63, (c & 15) | (a >> 6) << 4)
    minimum = tl.where(j < 4, b & 63, (c >> 4) | (b >> 6) << 4)
    return half(block) * scale.to(tl.float32) * codes.to(tl.float32) - half(block + 2) * minimum.to(tl.float32)


@triton.jit
def _k_nibbles(qs: tl.tensor, j: tl.tensor) -> tl.tensor:
    return (byte(qs + j // 2 * 32 + lanes()) >> (j % 2 * 4)) & 15


@triton.jit
def f32(raw: tl.tensor, g: tl.tensor, table: tl.tensor) -> tl.tensor:
    return tl.load(raw.to(tl.pointer_type(tl.float32)) + g * 32 + lanes())


@triton.jit
def f16(raw: tl.tensor, g: tl.tensor, table: tl.tensor) -> tl.tensor:
    return tl.load(raw.to(tl.pointer_type(tl.float16)) + g * 32 + lanes()).to(tl.float32)


@triton.jit
def bf16(raw: tl.tensor, g: tl.tensor, table: tl.tensor) -> tl.tensor:
    bits = tl.load(raw.to(tl.pointer_type(tl.uint16)) + g * 32 + lanes())
    return (bits.to(tl.uint32) << 16).to(tl.float32, bitcast=True)


@triton.jit
def q4_0(raw: tl.tensor, g: tl.tensor, table: tl.tensor) -> tl.tensor:
    block = raw + g * 18
    return half(block) * (codes4(block + 2) - 8).to(tl.float32)


@triton.jit
def q4_1(raw: tl.tensor, g: tl.tensor, table: tl.tensor) -> tl.tensor:
    block = raw + g * 20
    return half(block) * codes4(block + 4).to(tl.float32) + half(block + 2)


@triton.jit
def q5_0(raw: tl.tensor, g: tl.tensor, table: tl.tensor) -> tl.tensor:
    block = raw + g * 22
    return half(block) * (_codes5(block + 2) - 16).to(tl.float32)


@triton.jit
def q5_1(raw: tl.tensor, g: tl.tensor, table: tl.tensor) -> tl.tensor:
    block = raw + g * 24
    return half(block) * _codes5(block + 4).to(tl.float32) + half(block + 2)


@triton.jit
def q8_0(raw: tl.tensor, g: tl.tensor, table: tl.tensor) -> tl.tensor:
    block = raw + g * 34
    return half(block) * signed_byte(block + 2 + lanes())


@triton.jit
def q4_k(raw: tl.tensor, g: tl.tensor, table: tl.tensor) -> tl.tensor:
    block, j = raw + g // 8 * 144, g % 8
    return _k_affine(block, j, _k_nibbles(block + 16, j))


@triton.jit
def q5_k(raw: tl.tensor, g: tl.tensor, table: tl.tensor) -> tl.tensor:
    block, j = raw + g // 8 * 176, g % 8
    fifth = (byte(block + 16 + lanes()) >> j) & 1
    return _k_affine(block, j, _k_nibbles(block + 48, j) | fifth << 4)


@triton.jit
def q6_k(raw: tl.tensor, g: tl.tensor, table: tl.tensor) -> tl.tensor:
    block, j = raw + g // 8 * 210, g % 8
    low = (byte(block + j // 4 * 64 + j % 2 * 32 + lanes()) >> (j % 4 // 2 * 4)) & 15
    high = (byte(block + 128 + j // 4 * 32 + lanes()) >> (j % 4 * 2)) & 3
    d = half(block + 208)
    scale = halves(d * signed_byte(block + 192 + 2 * j), d * signed_byte(block + 193 + 2 * j))
    return scale * ((low | high << 4) - 32).to(tl.float32)


@triton.jit
def halves(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    """For types with a scale per 16 weights."""
    return tl.where(lanes() < 16, first, second)


@triton.jit
def _crumbs(qs: tl.tensor, j: tl.tensor) -> tl.tensor:
    return (byte(qs + j // 4 * 32 + lanes()) >> (j % 4 * 2)) & 3


@triton.jit
def q2_k(raw: tl.tensor, g: tl.tensor, table: tl.tensor) -> tl.tensor:
    block, j = raw + g // 8 * 84, g % 8
    both = halves(byte(block + 2 * j), byte(block + 2 * j + 1))
    codes = _crumbs(block + 16, j) * (both & 15)
    return half(block + 80) * codes.to(tl.float32) - half(block + 82) * (both >> 4).to(tl.float32)


@triton.jit
def _q3_k_scale(scales: tl.tensor, i: tl.tensor) -> tl.tensor:
    return ((byte(scales + i % 8) >> (i // 8 * 4)) & 15 | ((byte(scales + 8 + i % 4) >> (i // 4 * 2)) & 3) << 4) - 32


@triton.jit
def q3_k(raw: tl.tensor, g: tl.tensor, table: tl.tensor) -> tl.tensor:
    block, j = raw + g // 8 * 110, g % 8
    codes = (_crumbs(block + 32, j) | ((byte(block + lanes()) >> j) & 1) << 2) - 4
    scale = halves(_q3_k_scale(block + 96, 2 * j), _q3_k_scale(block + 96, 2 * j + 1))
    return half(block + 108) * (scale * codes).to(tl.float32)


@triton.jit
def _trits(block: tl.tensor, e: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    """Weight e of three runs of RUN, RUN / 2 and RUN / 8 bytes, in which digit p of byte i is weight p * run + i."""
    second, third = e - 5 * RUN, e - 15 * RUN // 2
    at = tl.where(third >= 0, 3 * RUN // 2 + e % (RUN // 8), tl.where(second >= 0, RUN + e % (RUN // 2), e % RUN))
    digit = tl.where(third >= 0, third // (RUN // 8), tl.where(second >= 0, second // (RUN // 2), e // RUN))
    power = tl.where(digit == 4, 81, (0x1B090301 >> (digit % 4 * 8)) & 255)
    return ((((byte(block + at) * power) & 255) * 3 >> 8) - 1).to(tl.float32)


@triton.jit
def tq1_0(raw: tl.tensor, g: tl.tensor, table: tl.tensor) -> tl.tensor:
    block = raw + g // 8 * 54
    return half(block + 52) * _trits(block, g % 8 * 32 + lanes(), 32)


@triton.jit
def ptq1_0(raw: tl.tensor, g: tl.tensor, table: tl.tensor) -> tl.tensor:
    block = raw + g // 4 * 28
    return half(block + 26) * _trits(block, g % 4 * 32 + lanes(), 16)


@triton.jit
def tq2_0(raw: tl.tensor, g: tl.tensor, table: tl.tensor) -> tl.tensor:
    block = raw + g // 8 * 66
    return half(block + 64) * (_crumbs(block, g % 8) - 1).to(tl.float32)


@triton.jit
def bits(at: tl.tensor) -> tl.tensor:
    """One per weight, from 4 bytes."""
    return (byte(at + lanes() // 8) >> (lanes() % 8)) & 1


@triton.jit
def q1_0(raw: tl.tensor, g: tl.tensor, table: tl.tensor) -> tl.tensor:
    block = raw + g // 4 * 18
    return tl.where(bits(block + 2 + g % 4 * 4) == 1, half(block), -half(block))


@triton.jit
def _q2(block: tl.tensor, j: tl.tensor) -> tl.tensor:
    return half(block) * (((byte(block + 2 + 8 * j + lanes() // 4) >> (lanes() % 4 * 2)) & 3) - 1).to(tl.float32)


@triton.jit
def q2_0(raw: tl.tensor, g: tl.tensor, table: tl.tensor) -> tl.tensor:
    return _q2(raw + g // 2 * 18, g % 2)


@triton.jit
def pq2_0(raw: tl.tensor, g: tl.tensor, table: tl.tensor) -> tl.tensor:
    return _q2(raw + g // 4 * 34, g % 4)


@triton.jit
def _doubled_e2m1(codes: tl.tensor) -> tl.tensor:
    """The magnitudes 0, 1, 2, 3, 4, 6, 8 and 12 are the constant's nibbles, the last four doubled."""
    magnitude = ((0x64323210 >> ((codes & 7) * 4)) & 15) << ((codes >> 2) & 1)
    return tl.where(codes < 8, magnitude, -magnitude).to(tl.float32)


@triton.jit
def mxfp4(raw: tl.tensor, g: tl.tensor, table: tl.tensor) -> tl.tensor:
    block = raw + g * 17
    e = byte(block)
    return tl.where(e < 2, 0x200000 << (e & 1), (e - 1) << 23).to(tl.float32, bitcast=True) * _doubled_e2m1(
        codes4(block + 1)
    )


@triton.jit
def _half_e4m3(at: tl.tensor) -> tl.tensor:
    e4m3 = byte(at)
    # The same bits as a float16 are 256 times smaller, subnormals included.
    value = ((e4m3 & 127) << 7).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32) * 128.0
    return tl.where(e4m3 == 127, 0.0, value)


@triton.jit
def nvfp4(raw: tl.tensor, g: tl.tensor, table: tl.tensor) -> tl.tensor:
    block, j = raw + g // 2 * 36, g % 2
    codes = (byte(block + 4 + 16 * j + lanes() // 16 * 8 + lanes() % 8) >> (lanes() // 8 % 2 * 4)) & 15
    return halves(_half_e4m3(block + 2 * j), _half_e4m3(block + 2 * j + 1)) * _doubled_e2m1(codes)
