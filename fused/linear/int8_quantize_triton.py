"""Balances, rotates and quantises the operands of the int8 GEMM, a row to a program.

W comes straight from its packed form. x comes from its norm's or its activation's inputs, and is never stored.
"""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...gguf.types.blocks import BLOCK_TYPES
from ..quant.decode_triton import DECODERS, MERGE_TILE, decode, decode_merged, table_for
from ..runtime.bytes_triton import Several, one_per_thread, sixteen, unit_weights
from ..runtime.launch_triton import Launch, await_inputs
from ..transformer.activate_triton import activated
from ..transformer.add_norm import AddNorm
from ..transformer.add_norm_triton import broadcast
from .int8_inputs import Input, width
from .int8_rotate_triton import columns, present, store_row
from .reference import Codes, Linear

# Columns that one warp holds, of W and of x.
WEIGHT_SPAN, INPUT_SPAN = 3072, 2048
MERGED_WEIGHTS = 1 << 26  # that are dense at once


@triton.jit
def _floats(row: tl.tensor, j: tl.tensor) -> tl.tensor:
    return sixteen(row + 16 * j).to(tl.float32)


@triton.jit(do_not_specialize=["N"])
def int8_weight_kernel(
    codes: tl.tensor,
    terms: tl.tensor,
    balance: tl.tensor,
    bias: tl.tensor,
    N: tl.tensor,
    raw: tl.tensor,
    table: tl.tensor,
    DECODE: tl.constexpr,
    BLOCK: tl.constexpr,
    K: tl.constexpr,
    THREADS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """With no DECODE, `raw` points to the values themselves."""
    n, t = tl.program_id(0), one_per_thread(codes.to(tl.pointer_type(tl.uint8)), THREADS)
    raw += await_inputs(CHAINED)
    row = ()  # type: Several
    along = tl.zeros(t.shape, tl.float32)
    for i in tl.static_range((K + 16 * THREADS - 1) // (16 * THREADS)):
        j = columns(t, i, K)
        if DECODE is None:
            units = _floats(raw + n.to(tl.int64) * K, j)
        else:
            units = unit_weights(raw, tl.full(t.shape, n * (K // BLOCK), tl.int32), j, table, DECODE, None, False)
        row += (units * _floats(balance, j),)
        along += tl.sum(present(row[i], t, i, K) * _floats(balance + 2 * K, j), 1)
    tl.store(terms + n, store_row(row, codes + n.to(tl.int64) * ((K + 511) // 512 * 512), t, K))
    tl.store(terms + N + n, tl.sum(along))
    tl.store(terms + 2 * N + n, 0.0 if bias is None else tl.load(bias + n).to(tl.float32))


@triton.jit
def _store_input(
    row: "Several", codes: tl.tensor, terms: tl.tensor, balance: tl.tensor, m: tl.tensor, t: tl.tensor, K: tl.constexpr
) -> None:
    scaled = ()  # type: Several
    parts = tl.zeros(t.shape, tl.float32)
    for i in tl.static_range(len(row)):
        scaled += (row[i] * _floats(balance + K, columns(t, i, K)),)
        parts += tl.sum(present(scaled[i], t, i, K) * _floats(balance + 2 * K, columns(t, i, K)), 1)
    along = tl.sum(parts)
    # Adding an unknown zero has it loaded again. Kept, it would cost a long row a second program on its multiprocessor.
    again = balance + (2 * K + (16 * (tl.num_programs(2) - 1) if len(row) > 3 else 0))
    rest = ()  # type: Several
    for i in tl.static_range(len(row)):
        rest += (scaled[i] - along * _floats(again, columns(t, i, K)),)
    tl.store(terms + m, store_row(rest, codes + m.to(tl.int64) * ((K + 511) // 512 * 512), t, K))
    tl.store(terms + tl.num_programs(0) + m, along)


@triton.jit
def _token(S: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Its row, and its place in the batch. The last comes first, since it is the likeliest to be in L2."""
    m = tl.num_programs(0) - 1 - tl.program_id(0)
    return m, (m // S).to(tl.int64), (m % S).to(tl.int64)


@triton.jit(do_not_specialize=["S"])
def int8_activated_kernel(
    codes: tl.tensor,
    terms: tl.tensor,
    balance: tl.tensor,
    x: tl.tensor,
    x_b: tl.tensor,
    x_s: tl.tensor,
    factor: tl.tensor,
    factor_b: tl.tensor,
    factor_s: tl.tensor,
    before: tl.tensor,
    before_b: tl.tensor,
    before_s: tl.tensor,
    S: tl.tensor,
    FUNCTION: tl.constexpr,
    FIRST: tl.constexpr,
    K: tl.constexpr,
    THREADS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """The units before FIRST come from `before`."""
    t = one_per_thread(codes.to(tl.pointer_type(tl.uint8)), THREADS)
    m, b, s = _token(S)
    await_inputs(CHAINED)
    row = ()  # type: Several
    for i in tl.static_range((K + 16 * THREADS - 1) // (16 * THREADS)):
        j = columns(t, i, K)
        if (i + 1) * THREADS <= FIRST:
            units = _floats(before + (b * before_b + s * before_s), j)
        else:
            own = tl.maximum(j - FIRST, 0)
            units = activated(_floats(x + (b * x_b + s * x_s), own), FUNCTION)
            if factor is not None:
                units *= _floats(factor + (b * factor_b + s * factor_s), own)
            if i * THREADS < FIRST:
                earlier = _floats(before + (b * before_b + s * before_s), tl.minimum(j, FIRST - 1))
                units = tl.where((j < FIRST)[:, None], earlier, units)
        row += (units,)
    _store_input(row, codes, terms, balance, m, t, K)


@triton.jit
def _store_sixteen(at: tl.tensor, values: tl.tensor) -> None:
    """16 bytes at a time, so that each thread stores its own."""
    PIECE: tl.constexpr = 128 // values.dtype.primitive_bitwidth
    halves = tl.split(tl.permute(tl.reshape(values, (values.shape[0], 2, 8)), (0, 2, 1)))
    for i in tl.static_range(2):
        if PIECE == 8:
            tl.store(at[:, None] + (8 * i + tl.arange(0, 8))[None, :], halves[i])
        else:
            quarters = tl.split(tl.permute(tl.reshape(halves[i], (values.shape[0], 2, 4)), (0, 2, 1)))
            for part in tl.static_range(2):
                tl.store(at[:, None] + (8 * i + 4 * part + tl.arange(0, 4))[None, :], quarters[part])


@triton.jit(do_not_specialize=["S"])
def int8_normed_kernel(
    codes: tl.tensor,
    terms: tl.tensor,
    balance: tl.tensor,
    x: tl.tensor,
    x_b: tl.tensor,
    x_s: tl.tensor,
    branch: tl.tensor,
    branch_b: tl.tensor,
    branch_s: tl.tensor,
    gate: tl.tensor,
    gate_b: tl.tensor,
    gate_s: tl.tensor,
    scale: tl.tensor,
    scale_b: tl.tensor,
    scale_s: tl.tensor,
    shift: tl.tensor,
    shift_b: tl.tensor,
    shift_s: tl.tensor,
    weight: tl.tensor,
    total: tl.tensor,
    eps: tl.tensor,
    S: tl.tensor,
    CENTRED: tl.constexpr,
    PLUS_ONE: tl.constexpr,
    K: tl.constexpr,
    THREADS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """The maths of add_norm_triton.py."""
    t = one_per_thread(codes.to(tl.pointer_type(tl.uint8)), THREADS)
    m, b, s = _token(S)
    await_inputs(CHAINED)
    stream = ()  # type: Several
    sums, squares = tl.zeros(t.shape, tl.float32), tl.zeros(t.shape, tl.float32)
    for i in tl.static_range((K + 16 * THREADS - 1) // (16 * THREADS)):
        j = columns(t, i, K)
        units = _floats(x + (b * x_b + s * x_s), j)
        if branch is not None:
            added = _floats(branch + (b * branch_b + s * branch_s), j)
            if gate is not None:
                added *= _floats(gate + (b * gate_b + s * gate_s), j)
            units = (units + added).to(total.dtype.element_ty).to(tl.float32)
        stream += (units,)
        sums += tl.sum(present(units, t, i, K), 1)
    mean = tl.sum(sums) / K if CENTRED else 0.0
    for i in tl.static_range(len(stream)):
        if branch is not None:  # only now, since no later load could start before a store
            _store_sixteen(total + m.to(tl.int64) * K + 16 * columns(t, i, K), stream[i].to(total.dtype.element_ty))
        centred = present(stream[i] - mean, t, i, K)
        squares += tl.sum(centred * centred, 1)
    inverse = tl.rsqrt(tl.sum(squares) / K + eps)
    row = ()  # type: Several
    for i in tl.static_range(len(stream)):
        j, units = columns(t, i, K), (stream[i] - mean) * inverse
        if weight is not None:
            units *= _floats(weight, j)
        if scale is not None:
            units *= _floats(scale + (b * scale_b + s * scale_s), j) + (1.0 if PLUS_ONE else 0.0)
        if shift is not None:
            units += _floats(shift + (b * shift_b + s * shift_s), j)
        row += (units,)
    _store_input(row, codes, terms, balance, m, t, K)


@functools.cache
def _launch(kernel: Any, k: int, span: int, **constants: Any) -> Launch:
    warps = min(1 << ((k - 1) // span).bit_length(), 16)
    return Launch(kernel, **constants, K=k, THREADS=32 * warps, num_warps=warps)


def _aligned(x: Tensor | None) -> Tensor | None:
    """The kernels count on a thread loading its 16 values itself, which it does only from such rows."""
    if x is None:
        return None
    rows = x.dim() < 3 or not any(stride % 16 for stride in broadcast(x)[1:])
    return (
        x if rows and x.stride(-1) == 1 and x.data_ptr() % 16 == 0 else x.clone(memory_format=torch.contiguous_format)
    )


def _merged(raw: Tensor, type_name: str, down: Tensor, up: Tensor) -> Tensor:
    if down.shape[1] % MERGE_TILE["BLOCK_K"]:
        return decode(raw, type_name, up.dtype).addmm_(up, down)
    return decode_merged(raw, type_name, down, up)


def quantize_weight(codes: Codes, balance: Tensor, call: Linear) -> None:
    """LoRAs are merged first. The rotated weights lie on no grid, so rounding keeps even a faint one on average."""
    _, raw, type_name, bias, down, up = call[:6]
    kind, n, k = BLOCK_TYPES[type_name], len(raw), balance.shape[1]
    if (n, kind.weights(raw.shape[1])) != (len(codes.values), k):
        raise ValueError(f"a layer of {len(codes.values)}x{k} has a weight of {n}x{kind.weights(raw.shape[1])}")
    dense = _launch(int8_weight_kernel, k, WEIGHT_SPAN, DECODE=None, BLOCK=1)
    if down is not None and up is not None:
        step = MERGED_WEIGHTS // k // 64 * 64
        for part in (slice(start, start + step) for start in range(0, n, step)):
            values, own = _merged(raw[part], type_name, down, up[part]), None if bias is None else bias[part]
            dense((len(values), 1), codes.values[part], codes.terms[:, part], balance, own, n, values, None)
    elif kind.plain_dtype:
        dense((n, 1), *codes, balance, bias, n, _aligned(raw.view(kind.plain_dtype)), None)
    else:
        packed = _launch(int8_weight_kernel, k, WEIGHT_SPAN, DECODE=DECODERS[type_name], BLOCK=kind.block_size)
        packed((n, 1), *codes, balance, bias, n, raw, table_for(raw, type_name))


def quantize_input(given: Input, balance: Tensor) -> tuple[Codes, Tensor | None]:
    """Also gives the sum, of a norm with a branch."""
    (b, s, own), k = given.x.shape, width(given)
    codes, total = Codes.empty(b * s, k, given.x.device), None
    if isinstance(given, AddNorm):
        total = None if given.branch is None else given.x.new_empty(given.x.shape)
        inputs = [part for tensor in given[:5] for part in broadcast(_aligned(tensor))]
        launch = _launch(int8_normed_kernel, k, INPUT_SPAN, CENTRED=given.centred, PLUS_ONE=given.plus_one)
        launch((b * s, 1), *codes, balance, *inputs, _aligned(given.weight), total, float(given.eps), s)
    else:
        inputs = [part for tensor in (given.x, given.factor, given.before) for part in broadcast(_aligned(tensor))]
        launch = _launch(int8_activated_kernel, k, INPUT_SPAN, FUNCTION=given.function, FIRST=(k - own) // 16)
        launch((b * s, 1), *codes, balance, *inputs, s)
    return codes, total
