"""y = x W^T for one token, straight from PTQ1_0's or PQ2_0's blocks. The floor is W's bytes over the bandwidth.

A thread decodes whole blocks of 128 weights, and multiplies four at a time by x's int8 digits, which have one scale for
each block. Eight lanes share a row, and a program's warps take turns along it. A block's sum is an exact integer, and
the order of the float32 sums depends only on the number of warps. So neither the row tile nor the type changes a bit.
"""

import functools

import triton
import triton.language as tl
from torch import Tensor

from ...gguf.types.blocks import BLOCK_TYPES
from ..linear.gemv_triton import dot16
from ..runtime.bytes_triton import Several, as_half, constant, join4, one_per_thread, pick_bytes, quad, short, word
from ..runtime.launch_triton import Launch, await_inputs, prefetch


@triton.jit
def store_block_digits(
    out: tl.tensor, values: tl.tensor, first: tl.tensor, K: tl.constexpr, DIGITS: tl.constexpr, ORDER: tl.constexpr
) -> None:
    """Quantise blocks [B, 128]. Writes a plane for each digit, highest first, then each block's scale and sum.

    A plane is [8, blocks, 16], so that neighbouring lanes read neighbouring bytes. Within 16, values ORDER apart follow
    each other, as the type's decoder leaves its codes.
    """
    LIMIT: tl.constexpr = 127.0 * 256 if DIGITS == 2 else 63.0 * 65536  # the rounding below holds 22 bits
    block, e = first + tl.arange(0, values.shape[0])[:, None], tl.arange(0, 128)[None, :]
    scale = tl.maximum(tl.max(tl.abs(values), 1, keep_dims=True), 1e-30) * (1 / LIMIT)
    # Adding 1.5 * 2 ** 23 rounds to the nearest integer, and leaves it in the low bits.
    rounded = (values * tl.div_rn(1.0, scale) + 12582912.0).to(tl.int32, bitcast=True) - 0x4B400000
    pairs = (out + DIGITS * K).to(tl.pointer_type(tl.int32)) + 2 * block
    # The maximum ignores NaN. Multiplying by zero carries it, and any infinity, into the scale.
    scale += tl.sum(values * 0.0, 1, keep_dims=True)
    terms = tl.where(e == 0, scale.to(tl.int32, bitcast=True), tl.sum(rounded, 1, keep_dims=True))
    tl.store(pairs + e, terms, mask=(e < 2) & (block < K // 128))  # in the values' own layout, which saves two barriers
    at = e // 16 * (K // 8) + block * 16 + (e % 16 if ORDER == 1 else e % 4 * 4 + e % 16 // 4)
    for digit in tl.static_range(DIGITS):
        tl.store(out + (DIGITS - 1 - digit) * K + at, rounded.to(tl.uint8), mask=block < K // 128)
        rounded = (rounded + 128) >> 8


@triton.jit
def _five_trits(four: tl.tensor) -> "Several":
    """Each byte is a base-3 fraction of 256. In 16 bits, tripling it carries the next digit into the upper byte."""
    low, high = pick_bytes(four, constant(0), constant(0x4140)), pick_bytes(four, constant(0), constant(0x4342))
    codes = ()  # type: Several
    for _ in tl.static_range(5):
        low, high = low * 3, high * 3
        codes += (pick_bytes(low, high, constant(0x7531)),)
        low, high = low & 0xFF00FF, high & 0xFF00FF
    return codes


@triton.jit
def ptq1_0(raw: tl.tensor, block: tl.tensor) -> tuple["Several", tl.tensor]:
    """A block's codes as eight [T, 4], and its scale."""
    at = raw + block * 28
    a, b, c = _five_trits(word(at, 0)), _five_trits(word(at, 4)), _five_trits(word(at, 8))
    d, e, f = _five_trits(word(at, 12)), _five_trits(word(at, 16)), _five_trits(word(at, 20))
    last = word(at, 24)
    # The last two bytes hold four digits each, and a word takes two from both.
    first = pick_bytes(last, constant(0), constant(0x4140)) * 3
    second = (first & 0xFF00FF) * 3
    third = (second & 0xFF00FF) * 3
    fourth = (third & 0xFF00FF) * 3
    g, h = pick_bytes(first, second, constant(0x7531)), pick_bytes(third, fourth, constant(0x7531))
    codes = ()  # type: Several
    for p in tl.static_range(5):
        codes += (join4(a[p], b[p], c[p], d[p]),)
    codes += (join4(e[0], f[0], e[1], f[1]), join4(e[2], f[2], e[3], f[3]), join4(e[4], f[4], g, h))
    return codes, as_half(last >> 16)


@triton.jit
def pq2_0(raw: tl.tensor, block: tl.tensor) -> tuple["Several", tl.tensor]:
    """The same, with the codes of each 16 weights transposed. Every other block starts in the middle of a word."""
    at, odd = raw + (block * 34 & ~3), block % 2 * 16
    words = ()  # type: Several
    for i in tl.static_range(8):
        words += (word(at, 4 * i),)
    words += (short(at, 32) | short(at + odd // 8, 32) << 16,)  # the tensor can end in the middle of this one
    codes = ()  # type: Several
    for i in tl.static_range(8):
        sixteen = pick_bytes(words[i], words[i + 1], tl.where(odd == 0, 0x5432, 0x7654))
        codes += (join4(sixteen, sixteen >> 2, sixteen >> 4, sixteen >> 6) & 0x03030303,)
    return codes, as_half(words[0] >> odd)


@triton.jit(do_not_specialize=["N"])
def ternary_kernel(
    out: tl.tensor,
    digits: tl.tensor,
    bias: tl.tensor,
    N: tl.tensor,
    raw: tl.tensor,
    DECODE: tl.constexpr,
    BYTES: tl.constexpr,
    K: tl.constexpr,
    DIGITS: tl.constexpr,
    ADD: tl.constexpr,
    ROWS: tl.constexpr,
    WARPS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """A thread takes ROWS rows, so one fetch of x serves them all, and a program four times as many."""
    BLOCKS: tl.constexpr = K // 128
    THREADS: tl.constexpr = 32 * WARPS
    first_n = tl.program_id(0) * (4 * ROWS)
    t, s = one_per_thread(raw, ROWS * THREADS), one_per_thread(raw, THREADS)
    first = tl.minimum(first_n + t // THREADS * 4 + t // 8 % 4, N - 1) * BLOCKS
    # On an H100 this takes a Bonsai 27B layer from 83 us to 76. The same in gemv_triton.py slows Qwen3-8B by 7%.
    prefetch(raw, first_n * (BLOCKS * BYTES), 4 * ROWS * BLOCKS * BYTES, N * (BLOCKS * BYTES), CHAINED)
    ready = await_inputs(CHAINED)
    raw, digits = raw + ready, digits + ready

    acc = tl.zeros((1, ROWS, THREADS), tl.float32)
    for start in range(0, BLOCKS, 8 * WARPS):
        codes, d = DECODE(raw, first + tl.minimum(start + t % THREADS // 32 * 8 + t % 8, BLOCKS - 1))
        wanted = start + s // 32 * 8 + s % 8
        block = tl.minimum(wanted, BLOCKS - 1)
        total = tl.zeros(acc.shape, tl.int32)
        for digit in tl.static_range(DIGITS):
            part = tl.zeros(acc.shape, tl.int32)
            for i in tl.static_range(8):
                part = dot16(codes[i], quad(digits + digit * K + i * (K // 8), 16 * block, 16), part)
            total = (total << 8) + part
        scale = word(digits + DIGITS * K, 8 * block).to(tl.float32, bitcast=True)
        total -= tl.reshape(word(digits + DIGITS * K, 8 * block + 4), (1, 1, THREADS))  # a weight is its code less 1
        scale = tl.reshape(tl.where(wanted < BLOCKS, scale, 0.0), (1, 1, THREADS))
        acc = tl.fma(total.to(tl.float32), scale * tl.reshape(d, acc.shape), acc)

    y = tl.sum(tl.sum(tl.reshape(acc, (ROWS, WARPS, 4, 8)), 3), 1)
    n = first_n + tl.arange(0, ROWS)[:, None] * 4 + tl.arange(0, 4)[None, :]
    if bias is not None:
        y += tl.load(bias + n, mask=n < N).to(tl.float32)
    if ADD:
        y += tl.load(out + n, mask=n < N).to(tl.float32)
    tl.store(out + n, y, mask=n < N)


# Each type's decoder, and the order in which it wants x.
TYPES = {"PTQ1_0": (ptq1_0, 1), "PQ2_0": (pq2_0, 4)}


@functools.cache
def _ternary(type_name: str, n: int, k: int, digits: int, add: bool, rows: int) -> Launch:
    turns = -(-k // 1024)
    warps = 1 if n > 8192 or turns < 2 else 2 if turns < 12 else 4
    return Launch(
        ternary_kernel, DECODE=TYPES[type_name][0], BYTES=BLOCK_TYPES[type_name].block_bytes, K=k, DIGITS=digits,
        ADD=add, ROWS=rows, WARPS=warps, num_warps=warps, num_stages=1,
    )  # fmt: skip


def multiply(
    out: Tensor, digits: Tensor, count: int, raw: Tensor, type_name: str, bias: Tensor | None, add: bool, rows: int
) -> None:
    """`digits` holds the `count` planes that `store_block_digits` wrote."""
    n, k = raw.shape[0], BLOCK_TYPES[type_name].weights(raw.shape[1])
    _ternary(type_name, n, k, count, add, rows)((-(-n // (4 * rows)), 1), out, digits, bias, n, raw)
