"""Triton decoders for the IQ types. `table` is the int8 codebook; formats_triton.py has the contract."""

import triton
import triton.language as tl

from ..runtime.bytes_triton import (
    TOP_BITS,
    Unit,
    as_half,
    byte,
    half,
    join4,
    look_up,
    loose_word,
    no_minimum,
    short,
    spread16,
    word,
)
from .formats_triton import nibbles


@triton.jit
def _iq4(codes: tl.tensor, table: tl.tensor, scale: tl.tensor) -> "Unit":
    return no_minimum(
        look_up(codes, word(table, 0), word(table, 4), word(table, 8), word(table, 12)) ^ TOP_BITS, 128, scale
    )


@triton.jit
def iq4_nl(raw: tl.tensor, first: tl.tensor, j: tl.tensor, table: tl.tensor) -> "Unit":
    block = (first + j // 2) * 18
    return _iq4(nibbles(raw, block + 2, j, 2), table, half(raw, block))


@triton.jit
def iq4_xs(raw: tl.tensor, first: tl.tensor, j: tl.tensor, table: tl.tensor) -> "Unit":
    block, g = (first + j // 16) * 136, j // 2 % 8
    scale = ((byte(raw, block + 4 + g // 2) >> (g % 2 * 4)) & 15 | ((short(raw, block + 2) >> (2 * g)) & 3) << 4) - 32
    return _iq4(nibbles(raw, block + 8 + 16 * g, j, 4), table, half(raw, block) * scale.to(tl.float32))


@triton.jit
def _eights(table: tl.tensor, a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Two entries of 8 weights."""
    return join4(word(table, 8 * a), word(table, 8 * a + 4), word(table, 8 * b), word(table, 8 * b + 4))


@triton.jit
def _fours(table: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Four entries of 4 weights, numbered by the bytes of `low` and the bits of `high`."""
    return join4(
        word(table, 4 * (low & 255 | (high & 1) << 8)),
        word(table, 4 * ((low >> 8) & 255 | (high & 2) << 7)),
        word(table, 4 * ((low >> 16) & 255 | (high & 4) << 6)),
        word(table, 4 * ((low >> 24) & 255 | (high & 8) << 5)),
    )


@triton.jit
def _even(seven: tl.tensor) -> tl.tensor:
    """Eight signs from seven bits: the last is the parity of the others."""
    seven &= 127
    return seven | ((0x6996 >> ((seven ^ (seven >> 4)) & 15)) & 1) << 7


@triton.jit
def _signed(magnitudes: tl.tensor, signs: tl.tensor, d: tl.tensor, scale: tl.tensor) -> "Unit":
    negative = magnitudes & (spread16(signs) * 255)
    # No magnitude passes 62. Codes that used all 8 bits would be converted less exactly.
    return no_minimum(magnitudes - 2 * negative + 0x40404040, 64, d * (2 * (scale & 15) + 1).to(tl.float32))


@triton.jit
def _with_control(magnitudes: tl.tensor, control: tl.tensor, u: tl.tensor, d: tl.tensor) -> "Unit":
    """`control` serves two units: four times seven signs, then the scale."""
    own = control >> (u % 2 * 14)
    return _signed(magnitudes, _even(own) | _even(own >> 7) << 8, d, control >> 28)


@triton.jit
def _nibble(raw: tl.tensor, at: tl.tensor, i: tl.tensor) -> tl.tensor:
    return byte(raw, at + i // 2) >> (i % 2 * 4)


@triton.jit
def iq2_xxs(raw: tl.tensor, first: tl.tensor, j: tl.tensor, table: tl.tensor) -> "Unit":
    block, u = (first + j // 16) * 66, j % 16
    group = block + 2 + u // 2 * 8
    both = short(raw, group + u % 2 * 2)
    return _with_control(_eights(table, both & 255, both >> 8), loose_word(raw, group + 4), u, half(raw, block) * 0.125)


@triton.jit
def iq2_xs(raw: tl.tensor, first: tl.tensor, j: tl.tensor, table: tl.tensor) -> "Unit":
    block, u = (first + j // 16) * 74, j % 16
    a, b = short(raw, block + 2 + 4 * u), short(raw, block + 4 + 4 * u)
    signs = _even(a >> 9) | _even(b >> 9) << 8
    return _signed(_eights(table, a & 511, b & 511), signs, half(raw, block) * 0.125, _nibble(raw, block + 66, u))


@triton.jit
def iq2_s(raw: tl.tensor, first: tl.tensor, j: tl.tensor, table: tl.tensor) -> "Unit":
    block, u = (first + j // 16) * 82, j % 16
    low, high = short(raw, block + 2 + 2 * u), _nibble(raw, block + 66, u)
    magnitudes = _eights(table, low & 255 | (high & 3) << 8, low >> 8 | (high & 12) << 6)
    return _signed(magnitudes, short(raw, block + 34 + 2 * u), half(raw, block) * 0.125, _nibble(raw, block + 74, u))


@triton.jit
def iq3_xxs(raw: tl.tensor, first: tl.tensor, j: tl.tensor, table: tl.tensor) -> "Unit":
    block, u = (first + j // 16) * 98, j % 16
    magnitudes = _fours(table, loose_word(raw, block + 2 + 4 * u), tl.zeros_like(u))
    return _with_control(magnitudes, loose_word(raw, block + 66 + u // 2 * 4), u, half(raw, block) * 0.25)


@triton.jit
def iq3_s(raw: tl.tensor, first: tl.tensor, j: tl.tensor, table: tl.tensor) -> "Unit":
    block, u = (first + j // 16) * 110, j % 16
    magnitudes = _fours(table, loose_word(raw, block + 2 + 4 * u), _nibble(raw, block + 66, u))
    return _signed(magnitudes, short(raw, block + 74 + 2 * u), half(raw, block), _nibble(raw, block + 106, u // 2))


@triton.jit
def _shifted_trits(
    table: tl.tensor,
    low: tl.tensor,
    high_a: tl.tensor,
    high_b: tl.tensor,
    down_a: tl.tensor,
    down_b: tl.tensor,
    d: tl.tensor,
    scale: tl.tensor,
) -> "Unit":
    """IQ1's values: a ternary entry, moved up or down by an eighth. The codes count eighths."""
    trits = _eights(table, low & 255 | (high_a & 7) << 8, low >> 8 | (high_b & 7) << 8)
    up = 1 - (join4(down_a, down_a, down_b, down_b) & 1)
    codes = (((trits & 0x03030303) + 0x01010101) & 0x03030303) * 8 + up * 0x02020202
    return no_minimum(codes, 9, d * 0.125 * (2 * (scale & 7) + 1).to(tl.float32))


@triton.jit
def iq1_s(raw: tl.tensor, first: tl.tensor, j: tl.tensor, table: tl.tensor) -> "Unit":
    block, u = (first + j // 16) * 50, j % 16
    low, control = short(raw, block + 2 + 2 * u), short(raw, block + 34 + u // 2 * 2)
    high = control >> (u % 2 * 6)
    return _shifted_trits(table, low, high, high >> 3, control >> 15, control >> 15, half(raw, block), control >> 12)


@triton.jit
def iq1_m(raw: tl.tensor, first: tl.tensor, j: tl.tensor, table: tl.tensor) -> "Unit":
    block, u = (first + j // 16) * 56, j % 16
    low, high, scale = short(raw, block + 2 * u), byte(raw, block + 32 + u), short(raw, block + 48 + u // 4 * 2)
    # The block's fp16 scale is spread over the top nibbles of its four scale words.
    a, b = word(raw, block + 48), word(raw, block + 52)
    d = as_half((a >> 12) & 15 | (a >> 24) & 0xF0 | (b >> 4) & 0xF00 | (b >> 16) & 0xF000)
    return _shifted_trits(table, low, high, high >> 4, high >> 3, high >> 7, d, scale >> (u % 4 * 3))
