"""Triton decoders for the IQ types. `table` is the int8 codebook; decoders_triton.py has the contract."""

import triton
import triton.language as tl

from .decoders_triton import bits, byte, codes4, half, halves, lanes


@triton.jit
def _word(at: tl.tensor) -> tl.tensor:
    return tl.load(at.to(tl.pointer_type(tl.uint16))).to(tl.int32)


@triton.jit
def _eights() -> tl.tensor:
    """Which run of 8 weights a lane is in."""
    return lanes() // 8


@triton.jit
def _entry(table: tl.tensor, index: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.load(table + index * WIDTH + lanes() % WIDTH).to(tl.int32)


@triton.jit
def _even_signs(seven: tl.tensor) -> tl.tensor:
    """Each lane's sign bit. The eighth of a run is the parity of the other seven."""
    parity = (0x6996 >> ((seven ^ (seven >> 4)) & 15)) & 1
    return ((seven | parity << 7) >> (lanes() % 8)) & 1


@triton.jit
def _signed(d: tl.tensor, scale: tl.tensor, values: tl.tensor, negative: tl.tensor) -> tl.tensor:
    return d * ((2 * scale + 1) * tl.where(negative == 1, -values, values)).to(tl.float32)


@triton.jit
def _with_control_word(d: tl.tensor, at: tl.tensor, values: tl.tensor) -> tl.tensor:
    """32 bits: four times seven signs, then the scale."""
    control = _word(at) | _word(at + 2) << 16
    return _signed(d, (control >> 28) & 15, values, _even_signs((control >> (7 * _eights())) & 127))


@triton.jit
def _scale_per_half(at: tl.tensor) -> tl.tensor:
    return halves(byte(at) & 15, byte(at) >> 4)


@triton.jit
def iq4_nl(raw: tl.tensor, g: tl.tensor, table: tl.tensor) -> tl.tensor:
    block = raw + g * 18
    return half(block) * tl.load(table + codes4(block + 2)).to(tl.float32)


@triton.jit
def iq4_xs(raw: tl.tensor, g: tl.tensor, table: tl.tensor) -> tl.tensor:
    block, j = raw + g // 8 * 136, g % 8
    scale = ((byte(block + 4 + j // 2) >> (j % 2 * 4)) & 15 | ((_word(block + 2) >> (2 * j)) & 3) << 4) - 32
    return half(block) * scale.to(tl.float32) * tl.load(table + codes4(block + 8 + 16 * j)).to(tl.float32)


@triton.jit
def iq2_xxs(raw: tl.tensor, g: tl.tensor, table: tl.tensor) -> tl.tensor:
    block = raw + g // 8 * 66
    group = block + 2 + g % 8 * 8
    return _with_control_word(half(block) * 0.125, group + 4, _entry(table, byte(group + _eights()), 8))


@triton.jit
def iq2_xs(raw: tl.tensor, g: tl.tensor, table: tl.tensor) -> tl.tensor:
    block, j = raw + g // 8 * 74, g % 8
    word = _word(block + 2 + 8 * j + 2 * _eights())
    return _signed(
        half(block) * 0.125, _scale_per_half(block + 66 + j), _entry(table, word & 511, 8), _even_signs(word >> 9)
    )


@triton.jit
def iq2_s(raw: tl.tensor, g: tl.tensor, table: tl.tensor) -> tl.tensor:
    block, j = raw + g // 8 * 82, g % 8
    index = byte(block + 2 + 4 * j + _eights()) | ((byte(block + 66 + j) >> (2 * _eights())) & 3) << 8
    return _signed(
        half(block) * 0.125, _scale_per_half(block + 74 + j), _entry(table, index, 8), bits(block + 34 + 4 * j)
    )


@triton.jit
def iq3_xxs(raw: tl.tensor, g: tl.tensor, table: tl.tensor) -> tl.tensor:
    block, j = raw + g // 8 * 98, g % 8
    values = _entry(table, byte(block + 2 + 8 * j + lanes() // 4), 4)
    return _with_control_word(half(block) * 0.25, block + 66 + 4 * j, values)


@triton.jit
def iq3_s(raw: tl.tensor, g: tl.tensor, table: tl.tensor) -> tl.tensor:
    block, j = raw + g // 8 * 110, g % 8
    index = byte(block + 2 + 8 * j + lanes() // 4) | ((byte(block + 66 + j) >> (lanes() // 4)) & 1) << 8
    scale = (byte(block + 106 + j // 2) >> (j % 2 * 4)) & 15
    return _signed(half(block), scale, _entry(table, index, 4), bits(block + 74 + 4 * j))


@triton.jit
def _shifted_trits(d: tl.tensor, scale: tl.tensor, trits: tl.tensor, downward: tl.tensor) -> tl.tensor:
    return d * 0.125 * ((2 * scale + 1) * (8 * trits + 1 - 2 * downward)).to(tl.float32)


@triton.jit
def iq1_s(raw: tl.tensor, g: tl.tensor, table: tl.tensor) -> tl.tensor:
    block, j = raw + g // 8 * 50, g % 8
    word = _word(block + 34 + 2 * j)
    index = byte(block + 2 + 4 * j + _eights()) | ((word >> (3 * _eights())) & 7) << 8
    return _shifted_trits(half(block), (word >> 12) & 7, _entry(table, index, 8), word >> 15)


@triton.jit
def iq1_m(raw: tl.tensor, g: tl.tensor, table: tl.tensor) -> tl.tensor:
    block, j = raw + g // 8 * 56, g % 8
    nibble = (byte(block + 32 + 2 * j + lanes() // 16) >> (_eights() % 2 * 4)) & 15
    index = byte(block + 4 * j + _eights()) | (nibble & 7) << 8
    scale = (_word(block + 48 + j // 2 * 2) >> (j % 2 * 6 + lanes() // 16 * 3)) & 7
    d = byte(block + 49) >> 4 | byte(block + 51) & 240 | (byte(block + 53) & 240) << 4 | (byte(block + 55) & 240) << 8
    d = d.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    return _shifted_trits(d, scale, _entry(table, index, 8), nibble >> 3)
