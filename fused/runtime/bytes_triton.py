"""Working on four bytes at a time: the pieces that the Triton decoders and their users are built from.

Offsets and words are flat tensors [T], one element per thread, and four words are [T, 4] within that thread.
Triton gives all of those one register layout, so nothing passes through shared memory. `raw` is either a 16-byte
aligned pointer, or int32 [T] of addresses in shared memory, where gemm_staging_triton.py put the blocks.
"""

import os

import torch
import triton
import triton.language as tl

# Each use of inline PTX has a portable twin, for ROCm and for Triton's interpreter.
PTX = tl.constexpr(os.environ.get("TRITON_INTERPRET") != "1" and torch.version.hip is None)
TOP_BITS = tl.constexpr(0x80808080 - (1 << 32))

# What a decoder returns for 16 weights: codes, zero, scale, minimum. The codes are unsigned bytes in int32 [T, 4],
# and a weight is scale * (code - zero) - minimum.
Unit = tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]
# Like Unit, for strings and comments only: Triton refuses a kernel that names any other global than a constexpr.
Several = tuple[tl.tensor, ...]


@triton.jit
def one_per_thread(raw: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """0 to COUNT - 1, dealt to the threads in turn. Derive a decoder's arguments from this, outside any loop.

    Triton takes its register layouts from its own loads, so this holds one, which never runs and is shifted away.
    """
    t = tl.arange(0, COUNT)
    return t + (tl.load(raw + 3 * t, mask=tl.num_programs(2) > 1, other=0).to(tl.int32) >> 8)


@triton.jit
def _load(at: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """Declared pure, unlike Triton's own loads, so that the units in one thread share the bytes they have in common."""
    if at.dtype == tl.int32:
        value = tl.inline_asm_elementwise("ld.shared." + KIND + " $0, [$1];", "=r,r", [at], tl.int32, True, 1)
    else:
        value = tl.inline_asm_elementwise("ld.global." + KIND + " $0, [$1];", "=r,l", [at], tl.int32, True, 1)
    return value


@triton.jit
def byte(raw: tl.tensor, at: tl.tensor) -> tl.tensor:
    return _load(raw + at, "u8") if PTX else tl.load(raw + at).to(tl.int32)


@triton.jit
def short(raw: tl.tensor, at: tl.tensor) -> tl.tensor:
    return _load(raw + at, "u16") if PTX else tl.load((raw + at).to(tl.pointer_type(tl.uint16))).to(tl.int32)


@triton.jit
def as_half(bits: tl.tensor) -> tl.tensor:
    """The fp16 in the low 16 bits, as float32."""
    return bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def half(raw: tl.tensor, at: tl.tensor) -> tl.tensor:
    return as_half(short(raw, at))


@triton.jit
def word(raw: tl.tensor, at: tl.tensor) -> tl.tensor:
    return _load(raw + at, "b32") if PTX else tl.load((raw + at).to(tl.pointer_type(tl.int32)))


@triton.jit
def loose_word(raw: tl.tensor, at: tl.tensor) -> tl.tensor:
    """A word that is only 2-byte aligned."""
    return short(raw, at) | short(raw, at + 2) << 16


@triton.jit
def join4(a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor) -> tl.tensor:
    """Stack along a new last axis."""
    return tl.reshape(tl.join(tl.join(a, c), tl.join(b, d)), a.shape + (4,))  # noqa: RUF005


@triton.jit
def split4(x: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    even, odd = tl.split(tl.reshape(x, x.shape[:-1] + (2, 2)))  # noqa: RUF005
    a, c = tl.split(even)
    b, d = tl.split(odd)
    return a, b, c, d


@triton.jit
def _funnel(low: tl.tensor, high: tl.tensor, shift: tl.tensor) -> tl.tensor:
    return ((high.to(tl.int64) << 32 | low.to(tl.uint32, bitcast=True).to(tl.int64)) >> shift).to(tl.int32)


@triton.jit
def _up_to(raw: tl.tensor, last: tl.tensor, ALIGN: tl.constexpr) -> tl.tensor:
    """The bytes of its word up to `last`, unless they fill it. A tensor can end there, so nothing later is read."""
    if raw.dtype == tl.int32:  # a staging buffer ends on a word
        value = word(raw, last & ~3)
    elif ALIGN == 2:
        value = short(raw, last - 1)
    else:
        value = (byte(raw, last - 2) | byte(raw, last - 1) << 8 | byte(raw, last) << 16) >> 8 * (~(last + 1) & 3)
    return value


@triton.jit
def quad(raw: tl.tensor, at: tl.tensor, ALIGN: tl.constexpr) -> tl.tensor:
    """The 16 bytes at `at`, a multiple of ALIGN, as [T, 4]."""
    if raw.dtype == tl.int32:
        raw, at = tl.zeros_like(raw), raw + at
    if ALIGN == 16 and PTX:
        SPACE: tl.constexpr = "shared" if raw.dtype == tl.int32 else "global"
        a, b, c, d = tl.inline_asm_elementwise(
            "ld." + SPACE + ".v4.b32 {$0, $1, $2, $3}, [$4];",
            "=r,=r,=r,=r,r" if raw.dtype == tl.int32 else "=r,=r,=r,=r,l",
            [raw + at],
            (tl.int32, tl.int32, tl.int32, tl.int32),
            True,
            1,
        )
    else:
        p = raw + (at & ~3)
        a, b, c, d = word(p, 0), word(p, 4), word(p, 8), word(p, 12)
        if ALIGN < 4:
            # Five aligned loads in place of eight narrow ones.
            e, shift = _up_to(raw, at + 15, ALIGN), (at & 3) * 8
            a, b, c, d = _funnel(a, b, shift), _funnel(b, c, shift), _funnel(c, d, shift), _funnel(d, e, shift)
    return join4(a, b, c, d)


@triton.jit
def sixteen(at: tl.tensor) -> tl.tensor:
    """16 values from each address, as [T, 16] with each row in one thread."""
    if at.dtype.element_ty == tl.float32:
        at = at[:, None] + tl.arange(0, 4)[None, :]
        values = join4(tl.load(at), tl.load(at + 4), tl.load(at + 8), tl.load(at + 12))
    else:
        at = at[:, None] + tl.arange(0, 8)[None, :]
        values = tl.join(tl.load(at), tl.load(at + 8))
    return tl.reshape(tl.permute(values, (0, 2, 1)), (at.shape[0], 16))


@triton.jit
def field(words: tl.tensor, shift: tl.tensor, MASK: tl.constexpr) -> tl.tensor:
    """The same bits of every byte."""
    return (words >> shift[:, None]) & (MASK * 0x01010101)


@triton.jit
def spread(nibble: tl.tensor) -> tl.tensor:
    """Four bits to the low bits of four bytes."""
    return ((nibble & 15) * 0x204081) & 0x01010101


@triton.jit
def spread16(bits: tl.tensor) -> tl.tensor:
    return join4(spread(bits), spread(bits >> 4), spread(bits >> 8), spread(bits >> 12))


@triton.jit
def pick_bytes(a: tl.tensor, b: tl.tensor, selectors: tl.tensor) -> tl.tensor:
    """Byte i of the result is the byte of (a, b) that nibble i of `selectors` numbers, 0 to 7."""
    if PTX:
        picked = tl.inline_asm_elementwise("prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [a, b, selectors], tl.int32, True, 1)
    else:
        picked = _funnel(a, b, (selectors & 7) * 8) & 255
        for i in tl.static_range(1, 4):
            picked |= (_funnel(a, b, ((selectors >> 4 * i) & 7) * 8) & 255) << 8 * i
    return picked


@triton.jit
def look_up(codes: tl.tensor, a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor) -> tl.tensor:
    """Replace each 4-bit code by its entry in the table of 16 bytes (a, b, c, d)."""
    pairs = codes | codes >> 4
    nibbles = (pairs & 0xFF) | ((pairs >> 8) & 0xFF00)
    low, high = pick_bytes(a, b, nibbles & 0x7777), pick_bytes(c, d, nibbles & 0x7777)
    return pick_bytes(low, high, 0x3210 | (nibbles & 0x8888) >> 1)


@triton.jit
def constant(VALUE: tl.constexpr) -> tl.tensor:
    return tl.full((), VALUE, tl.int32)


@triton.jit
def _as_floats(codes: tl.tensor, wide: tl.tensor) -> tl.tensor:
    """float32 [T, 16]: 128 + code, or 32768 + code where codes are `wide` and use all 8 bits.

    Each byte is dropped into a float's mantissa, which has four times the rate of converting an integer.
    """
    # Always zero. Were the exponent a constant, ptxas would load a new selector register for every byte.
    unknown = tl.num_programs(2) - 1
    exponent, selector = tl.where(wide, 0x47000000, 0x43000000) + unknown, tl.where(wide, 0x7404, 0x7044)
    step = tl.where(wide, 0x10, 0x100)
    floats = join4(
        pick_bytes(codes, exponent, selector),
        pick_bytes(codes, exponent, selector + step),
        pick_bytes(codes, exponent, selector + 2 * step),
        pick_bytes(codes, exponent, selector + 3 * step),
    )
    return tl.reshape(floats, (codes.shape[0], 16)).to(tl.float32, bitcast=True)


@triton.jit
def code_values(codes: tl.tensor, zero: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """float32 [T, 16] and an offset, whose difference is exactly code - zero."""
    wide = zero == 128
    return _as_floats(codes, wide), tl.where(wide, 32768.0, 128.0) + zero


@triton.jit
def widened(values: tl.tensor) -> tl.tensor:
    """Plain weights as float32. bf16 is read as uint16, which Triton's interpreter can widen too."""
    if values.dtype == tl.uint16:
        values = (values.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    return values.to(tl.float32)


@triton.jit
def unit_weights(
    raw: tl.tensor,
    first: tl.tensor,
    j: tl.tensor,
    table: tl.tensor,
    DECODE: tl.constexpr,
    PLAIN: tl.constexpr,
    EXACT: tl.constexpr,
) -> tl.tensor:
    """float32 [T, 16]: unit j, counted from block `first`. PLAIN is the dtype of a type without blocks.

    Unless EXACT, the codes' offset is folded into the minimum. That saves an instruction a weight, and costs at most
    a tenth of fp16's rounding.
    """
    j &= 0x7FFFFFFF  # known not to be negative, its divisions become shifts
    if PLAIN is not None:
        weights = tl.load(raw.to(tl.pointer_type(PLAIN)) + (first + 16 * j)[:, None] + tl.arange(0, 16)[None, :])
        weights = widened(weights)
    else:
        codes, zero, scale, minimum = DECODE(raw, first, j, table)
        values, offset = code_values(codes, zero)
        if EXACT:
            values -= offset
        else:
            minimum += scale * offset
            if not PTX:  # that relies on a fused multiply-add, which the interpreter lacks
                values = values.to(tl.float64)
        weights = scale[:, None] * values - minimum[:, None]
    return weights.to(tl.float32)


@triton.jit
def no_minimum(codes: tl.tensor, ZERO: tl.constexpr, scale: tl.tensor) -> "Unit":
    return codes, constant(ZERO), scale, tl.zeros_like(scale)
