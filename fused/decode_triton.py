"""One-pass decode of GGUF blocks, read in the file's own layout.

The unit of work is a group of 32 consecutive weights, which every type's scales respect. A type's decoder takes
the address of a block and group numbers g [G, 1] counted from there, and returns float32 [G, 32].
Each product of a scale and a code fits float32's 24 bits, so results equal the torch reference bit for bit
whether or not the compiler contracts them into FMAs.

The pass is bound by memory: for Q4_K to bf16 it reads 0.56 bytes per weight and writes 2.
"""

import torch
import triton
import triton.language as tl

from ..gguf import BLOCK_TYPES

GROUP = 32


@triton.jit
def _lanes() -> tl.tensor:
    return tl.arange(0, 32)[None, :]


@triton.jit
def _byte(at: tl.tensor) -> tl.tensor:
    return tl.load(at).to(tl.int32)


@triton.jit
def _signed_byte(at: tl.tensor) -> tl.tensor:
    return tl.load(at).to(tl.int8, bitcast=True).to(tl.float32)


@triton.jit
def _half(at: tl.tensor) -> tl.tensor:
    return tl.load(at.to(tl.pointer_type(tl.float16))).to(tl.float32)


@triton.jit
def _codes4(qs: tl.tensor) -> tl.tensor:
    """16 bytes: low nibbles are weights 0 to 15, high nibbles 16 to 31."""
    return (_byte(qs + _lanes() % 16) >> (_lanes() // 16 * 4)) & 15


@triton.jit
def _codes5(qh: tl.tensor) -> tl.tensor:
    """4 bytes of fifth bits, one per weight, then the nibbles."""
    return _codes4(qh + 4) | ((_byte(qh + _lanes() // 8) >> (_lanes() % 8)) & 1) << 4


@triton.jit
def _k_affine(block: tl.tensor, j: tl.tensor, codes: tl.tensor) -> tl.tensor:
    """Apply the 6-bit scale and minimum of group j. Groups 4 to 7 borrow the top bits of the first four's bytes."""
    a, b, c = _byte(block + 4 + j % 4), _byte(block + 8 + j % 4), _byte(block + 12 + j % 4)
    scale = tl.where(j < 4, a & 63, (c & 15) | (a >> 6) << 4)
    minimum = tl.where(j < 4, b & 63, (c >> 4) | (b >> 6) << 4)
    return _half(block) * scale.to(tl.float32) * codes.to(tl.float32) - _half(block + 2) * minimum.to(tl.float32)


@triton.jit
def _k_nibbles(qs: tl.tensor, j: tl.tensor) -> tl.tensor:
    return (_byte(qs + j // 2 * 32 + _lanes()) >> (j % 2 * 4)) & 15


@triton.jit
def f32(raw: tl.tensor, g: tl.tensor) -> tl.tensor:
    return tl.load(raw.to(tl.pointer_type(tl.float32)) + g * 32 + _lanes())


@triton.jit
def f16(raw: tl.tensor, g: tl.tensor) -> tl.tensor:
    return tl.load(raw.to(tl.pointer_type(tl.float16)) + g * 32 + _lanes()).to(tl.float32)


@triton.jit
def bf16(raw: tl.tensor, g: tl.tensor) -> tl.tensor:
    bits = tl.load(raw.to(tl.pointer_type(tl.uint16)) + g * 32 + _lanes())
    return (bits.to(tl.uint32) << 16).to(tl.float32, bitcast=True)


@triton.jit
def q4_0(raw: tl.tensor, g: tl.tensor) -> tl.tensor:
    block = raw + g * 18
    return _half(block) * (_codes4(block + 2) - 8).to(tl.float32)


@triton.jit
def q4_1(raw: tl.tensor, g: tl.tensor) -> tl.tensor:
    block = raw + g * 20
    return _half(block) * _codes4(block + 4).to(tl.float32) + _half(block + 2)


@triton.jit
def q5_0(raw: tl.tensor, g: tl.tensor) -> tl.tensor:
    block = raw + g * 22
    return _half(block) * (_codes5(block + 2) - 16).to(tl.float32)


@triton.jit
def q5_1(raw: tl.tensor, g: tl.tensor) -> tl.tensor:
    block = raw + g * 24
    return _half(block) * _codes5(block + 4).to(tl.float32) + _half(block + 2)


@triton.jit
def q8_0(raw: tl.tensor, g: tl.tensor) -> tl.tensor:
    block = raw + g * 34
    return _half(block) * _signed_byte(block + 2 + _lanes())


@triton.jit
def q4_k(raw: tl.tensor, g: tl.tensor) -> tl.tensor:
    block, j = raw + g // 8 * 144, g % 8
    return _k_affine(block, j, _k_nibbles(block + 16, j))


@triton.jit
def q5_k(raw: tl.tensor, g: tl.tensor) -> tl.tensor:
    block, j = raw + g // 8 * 176, g % 8
    fifth = (_byte(block + 16 + _lanes()) >> j) & 1
    return _k_affine(block, j, _k_nibbles(block + 48, j) | fifth << 4)


@triton.jit
def q6_k(raw: tl.tensor, g: tl.tensor) -> tl.tensor:
    block, j = raw + g // 8 * 210, g % 8
    low = (_byte(block + j // 4 * 64 + j % 2 * 32 + _lanes()) >> (j % 4 // 2 * 4)) & 15
    high = (_byte(block + 128 + j // 4 * 32 + _lanes()) >> (j % 4 * 2)) & 3
    d = _half(block + 208)
    scale = tl.where(_lanes() < 16, d * _signed_byte(block + 192 + 2 * j), d * _signed_byte(block + 193 + 2 * j))
    return scale * ((low | high << 4) - 32).to(tl.float32)


DECODERS = {
    decoder.fn.__name__.upper(): decoder for decoder in (f32, f16, bf16, q4_0, q4_1, q5_0, q5_1, q8_0, q4_k, q5_k, q6_k)
}


@triton.jit(do_not_specialize=["groups"])
def decode_kernel(
    raw: tl.tensor,
    out: tl.tensor,
    groups: tl.tensor,
    DECODE: tl.constexpr,
    TILE_GROUPS: tl.constexpr,
    TILE_BYTES: tl.constexpr,
) -> None:
    tile = tl.program_id(0).to(tl.int64)
    g = tl.arange(0, TILE_GROUPS)[:, None]
    present = tl.minimum(groups - tile * TILE_GROUPS, TILE_GROUPS).to(tl.int32)
    # Groups past the end decode the last one again, so no decoder needs a mask.
    weights = DECODE(raw + tile * TILE_BYTES, tl.minimum(g, present - 1))
    tl.store(out + tile * (TILE_GROUPS * 32) + g * 32 + _lanes(), weights, mask=g < present)


# On an H100, 12288x3072 in Q4_K takes 36, 35 and 33 us with 32, 64 and 128 groups; its bytes alone take 32.
TILE_GROUPS = 128


def decode(raw: torch.Tensor, type_name: str, dtype: torch.dtype) -> torch.Tensor:
    """Contiguous uint8 [rows, row bytes] to [rows, K], with K a multiple of 32."""
    kind = BLOCK_TYPES[type_name]
    out = torch.empty((raw.shape[0], kind.weights(raw.shape[1])), dtype=dtype, device=raw.device)
    groups = out.numel() // GROUP
    decode_kernel[(-(-groups // TILE_GROUPS),)](
        raw, out, groups, DECODERS[type_name], TILE_GROUPS, kind.nbytes(TILE_GROUPS * GROUP)
    )
    return out
