"""Plain torch decoders for the types whose codes are numbers. Those that index a codebook are in codebooks.py.

A decoder maps uint8 [blocks, block_bytes] to float32 [blocks, block_size]. These are the fallback and the
reference for the Triton decoders, and equal ggml's values exactly.
"""

import torch
from torch import Tensor


def floats(blocks: Tensor, offset: int, dtype: torch.dtype = torch.float16) -> Tensor:
    """The field at `offset` of each block, as float32 [blocks, 1]."""
    # The copy aligns the field, which the view needs.
    field = blocks[:, offset : offset + dtype.itemsize].flatten().clone()
    return field.view(dtype).float()[:, None]


def fields(data: Tensor, bits: int) -> Tensor:
    """Split each byte of [..., n] into `bits`-wide fields, lowest first: [..., 8 // bits, n]."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=data.device)
    return (data.unsqueeze(-2) >> shifts[:, None]) & ((1 << bits) - 1)


def packed_fields(data: Tensor, bits: int) -> Tensor:
    """The `bits`-wide fields of [..., n] in the order of a little-endian bit stream: [..., n * 8 // bits]."""
    return fields(data, bits).transpose(-1, -2).flatten(-2)


def scaled(scales: Tensor, codes: Tensor) -> Tensor:
    """Multiply each block's codes, in order, by its [blocks, n] scales, each of which covers an equal run."""
    return (scales[..., None] * codes.reshape(*scales.shape, -1)).flatten(1)


def codes4(qs: Tensor) -> Tensor:
    return fields(qs, 4).flatten(1)


def _codes5(qh: Tensor, qs: Tensor) -> Tensor:
    return codes4(qs) + 16 * packed_fields(qh, 1)


def q4_0(b: Tensor) -> Tensor:
    return floats(b, 0) * (codes4(b[:, 2:]).float() - 8)


def q4_1(b: Tensor) -> Tensor:
    return floats(b, 0) * codes4(b[:, 4:]) + floats(b, 2)


def q5_0(b: Tensor) -> Tensor:
    return floats(b, 0) * (_codes5(b[:, 2:6], b[:, 6:]).float() - 16)


def q5_1(b: Tensor) -> Tensor:
    return floats(b, 0) * _codes5(b[:, 4:8], b[:, 8:]) + floats(b, 2)


def q8_0(b: Tensor) -> Tensor:
    return floats(b, 0) * b[:, 2:].view(torch.int8)


def _k_nibbles(qs: Tensor) -> Tensor:
    return fields(qs.unflatten(1, (4, 32)), 4).flatten(1, 2)


def _k_affine(b: Tensor, codes: Tensor) -> Tensor:
    """Q4_K and Q5_K: eight groups of 32 codes, each with a 6-bit scale and minimum packed into bytes 4 to 15."""
    first, second, third = b[:, 4:8], b[:, 8:12], b[:, 12:16]
    scales = torch.cat([first % 64, third % 16 + first // 64 * 16], dim=1)
    minima = torch.cat([second % 64, third // 16 + second // 64 * 16], dim=1)
    return ((floats(b, 0) * scales)[..., None] * codes - (floats(b, 2) * minima)[..., None]).flatten(1)


def q4_k(b: Tensor) -> Tensor:
    return _k_affine(b, _k_nibbles(b[:, 16:]))


def q5_k(b: Tensor) -> Tensor:
    return _k_affine(b, _k_nibbles(b[:, 48:]) + 16 * fields(b[:, 16:48], 1))


def q6_k(b: Tensor) -> Tensor:
    low = fields(b[:, :128].unflatten(1, (2, 64)), 4).reshape(-1, 16, 16)
    high = fields(b[:, 128:192].unflatten(1, (2, 32)), 2).reshape(-1, 16, 16)
    return scaled(floats(b, 208) * b[:, 192:208].view(torch.int8), (low + 16 * high).float() - 32)


def _crumbs(qs: Tensor) -> Tensor:
    """64 bytes of 2-bit codes: each run of 32 bytes holds four runs of 32 weights."""
    return fields(qs.unflatten(1, (2, 32)), 2).reshape(-1, 256)


def q2_k(b: Tensor) -> Tensor:
    scales, minima = fields(b[:, :16], 4).unbind(1)
    return scaled(floats(b, 80) * scales, _crumbs(b[:, 16:80])) - (floats(b, 82) * minima).repeat_interleave(16, dim=1)


def q3_k(b: Tensor) -> Tensor:
    scales = fields(b[:, 96:104], 4).flatten(1) + 16 * fields(b[:, 104:108], 2).flatten(1)
    codes = _crumbs(b[:, 32:96]) + 4 * fields(b[:, :32], 1).flatten(1)
    return scaled(floats(b, 108) * (scales.float() - 32), codes.float() - 4)


def _trits(b: Tensor, *runs: tuple[int, int]) -> Tensor:
    """Runs of (bytes, digits in each). A byte is a base-3 fraction of 256, so tripling it carries out a digit."""
    digits, at = [], 0
    for size, count in runs:
        rest = b[:, at : (at := at + size)].short()
        for _ in range(count):
            digits.append(rest * 3 // 256)
            rest = rest * 3 % 256
    return torch.cat(digits, dim=1).float() - 1


def tq1_0(b: Tensor) -> Tensor:
    return floats(b, 52) * _trits(b, (32, 5), (16, 5), (4, 4))


def ptq1_0(b: Tensor) -> Tensor:
    return floats(b, 26) * _trits(b, (16, 5), (8, 5), (2, 4))


def tq2_0(b: Tensor) -> Tensor:
    return floats(b, 64) * (_crumbs(b[:, :64]).float() - 1)


def q1_0(b: Tensor) -> Tensor:
    return floats(b, 0) * (2 * packed_fields(b[:, 2:], 1).float() - 1)


def q2_0(b: Tensor) -> Tensor:
    """Also PQ2_0, whose blocks are twice as long."""
    return floats(b, 0) * (packed_fields(b[:, 2:], 2).float() - 1)


def _small_float(bits: Tensor, mantissa_bits: int) -> Tensor:
    """An unsigned float's value, in units of its smallest subnormal."""
    exponent, mantissa = bits.int() >> mantissa_bits, bits.int() % (1 << mantissa_bits)
    return torch.where(exponent == 0, mantissa, (mantissa + (1 << mantissa_bits)) << (exponent - 1).clamp(min=0))


def _doubled_e2m1(codes: Tensor) -> Tensor:
    magnitude = _small_float(codes % 8, 1)
    return torch.where(codes < 8, magnitude, -magnitude)


def mxfp4(b: Tensor) -> Tensor:
    exponent = b[:, :1].int()
    # Half of the scale, 2 ** (exponent - 128), built from its bits because the first two are subnormal.
    half_scale = torch.where(exponent < 2, (exponent + 1) << 21, (exponent - 1) << 23).view(torch.float32)
    return half_scale * _doubled_e2m1(codes4(b[:, 1:]))


def nvfp4(b: Tensor) -> Tensor:
    e4m3 = b[:, :4]
    half_scales = torch.where(e4m3 == 0x7F, 0, _small_float(e4m3 % 128, 3)).float() / 1024  # NaN counts as zero
    return scaled(half_scales, _doubled_e2m1(fields(b[:, 4:].unflatten(1, (4, 8)), 4)))
