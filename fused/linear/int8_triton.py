"""The int8 GEMM, on what int8_quantize_triton.py makes, and a reading of how much its rounding matters."""

import functools
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ..runtime import launcher
from ..runtime.card import multiprocessors
from ..runtime.launch_triton import Launch, Tiles, await_inputs
from .int8_balance import neutral
from .int8_inputs import Activated
from .int8_quantize_triton import quantize_input, quantize_weight
from .reference import Codes, Int8Linear, Int8Plan, Linear

BAND = tl.constexpr(16)  # tiles go down each column of this many, so that both operands stay in L2
_by_cuda = launcher("linear.gemm_cuda", "int8")


@triton.jit(do_not_specialize=["M"])
def int8_gemm_kernel(
    out: tl.tensor,
    x_codes: tl.tensor,
    w_codes: tl.tensor,
    x_terms: tl.tensor,
    w_terms: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    width: tl.tensor,
    stride_out: tl.tensor,
    residual: tl.tensor,
    gate: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    TMA: tl.constexpr,
    TMA_STORE: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    m_tiles, n_tiles = tl.cdiv(M, BLOCK_M), tl.cdiv(N, BLOCK_N)
    await_inputs(CHAINED)
    tl.assume(width >= BLOCK_K)
    # Flattened, the next tile loads during the epilogue. A plain store needs that shared memory.
    for tile in tl.range(tl.program_id(0), m_tiles * n_tiles, tl.num_programs(0), flatten=TMA_STORE):
        band, within = tile // (n_tiles * BAND) * BAND, tile % (n_tiles * BAND)
        height = tl.minimum(m_tiles - band, BAND)
        first_m, first_n = (band + within % height) * BLOCK_M, within // height * BLOCK_N
        m, n, k = first_m + tl.arange(0, BLOCK_M), first_n + tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_K)
        # Rows past the end repeat the last one and are dropped on the store.
        x_row, w_row = tl.minimum(m, M - 1).to(tl.int64), tl.minimum(n, N - 1)

        total = tl.zeros((BLOCK_M, BLOCK_N), tl.int32)
        for step in range(width // BLOCK_K):
            if TMA:
                a, b = x_codes.load([first_m, step * BLOCK_K]), w_codes.load([first_n, step * BLOCK_K]).T
            else:
                a = tl.load(x_codes + x_row[:, None] * width + k[None, :] + step * BLOCK_K)
                # Loaded already transposed, Triton 3.8 would spill the sums in every step.
                b = tl.load(w_codes + w_row[:, None] * width + k[None, :] + step * BLOCK_K).T
            total = tl.dot(a, b, total, out_dtype=tl.int32)

        # Whole, each of W's terms is one load a thread. In halves, Triton would have each thread load all that it uses.
        y = total.to(tl.float32) * tl.load(x_terms + x_row)[:, None] * tl.load(w_terms + w_row)[None, :]
        y += tl.load(x_terms + M + x_row)[:, None] * tl.load(w_terms + N + w_row)[None, :]
        y += tl.load(w_terms + 2 * N + w_row)[None, :]
        if residual is not None:
            norms = tl.sqrt(tl.sum(tl.where((n < N)[None, :], y * y, 0.0), 1))
            tl.store(x_terms + 2 * M + m, norms, mask=(m < M) & (first_n == 0))
            before = tl.load(residual + x_row[:, None] * stride_out + n[None, :], mask=(n < N)[None, :])
            y = y * tl.load(gate + w_row).to(tl.float32)[None, :] + before.to(tl.float32)
        if TMA_STORE:  # in halves, which leaves room for a fourth stage
            left, right = tl.split(tl.permute(tl.reshape(y.to(out.dtype), (BLOCK_M, 2, BLOCK_N // 2)), (0, 2, 1)))
            out.store([first_m, first_n], left)
            out.store([first_m, first_n + BLOCK_N // 2], right)
        else:
            at = m[:, None].to(tl.int64) * stride_out + n[None, :]
            tl.store(out + at, y, mask=(m < M)[:, None] & (n < N)[None, :])


@triton.jit(do_not_specialize=["M", "every"])
def int8_reading_kernel(
    readings: tl.tensor,
    y: tl.tensor,
    x_terms: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    every: tl.tensor,
    stride_y: tl.tensor,
    CHAINED: tl.constexpr,
) -> None:
    m, squares = tl.program_id(0) * every % M, tl.zeros((4096,), tl.float32)
    await_inputs(CHAINED)
    for start in range(0, N, 4096):
        n = start + tl.arange(0, 4096)
        values = tl.load(y + m.to(tl.int64) * stride_y + n, n < N, 0).to(tl.float32)
        squares += values * values
    size = tl.sqrt(tl.sum(squares))
    ratio = tl.where(size < float("inf"), tl.load(x_terms + m) / (size + 1e-20), float("inf"))
    tl.store(readings + tl.program_id(0), tl.maximum(tl.load(readings + tl.program_id(0)), ratio))


@functools.cache
def _gemm(plan: Int8Plan, tma_store: bool) -> Launch:
    return Launch(
        int8_gemm_kernel, BLOCK_M=plan.block_m, BLOCK_N=plan.block_n, BLOCK_K=plan.block_k, TMA=plan.tma,
        TMA_STORE=tma_store, num_warps=plan.warps, num_stages=plan.stages,
    )  # fmt: skip


_reading = Launch(int8_reading_kernel, num_warps=8)


def multiply(
    plan: Int8Plan, out: Tensor, x: Codes, weight: Codes, residual: Tensor | None = None, gate: Tensor | None = None
) -> None:
    """`out` is [M, N], with any row stride. It gets residual + y * gate if those are given, and may be that residual.

    y is then never stored, so the last of x's terms gets the norm of each row of its first tile, for `read_noise`.
    """
    (m, n), stride, width = out.shape, out.stride(0), x.values.shape[1]
    programs = -(-m // plan.block_m) * -(-n // plan.block_n)
    tma_store = plan.tma and out.element_size() == 2 and n % 8 == stride % 8 == out.data_ptr() % 16 == 0
    if plan.cuda and tma_store and (residual is None or residual.data_ptr() % 16 == 0):
        _by_cuda(out, x, weight, residual, gate)
        return
    tma_store &= residual is None
    target: Any = Tiles(out, [m, n], [stride, 1], [plan.block_m, plan.block_n // 2]) if tma_store else out
    operands: list[Any] = [x.values, weight.values]
    if plan.tma:
        sizes = (x.values, m, plan.block_m), (weight.values, n, plan.block_n)
        operands = [Tiles(values, [rows, width], [width, 1], [tile, plan.block_k]) for values, rows, tile in sizes]
        programs = min(programs, multiprocessors(out.device))
    _gemm(plan, tma_store)((programs, 1), target, *operands, x.terms, weight.terms, m, n, width, stride, residual, gate)


def read_noise(readings: Tensor, y: Tensor, x: Codes) -> None:
    """Raises each reading to x's step over y's norm in one row. For one weight, that row's error is in proportion."""
    (m, n), count = y.shape, readings.shape[0]
    _reading((count, 1), readings, y, x.terms, m, n, (m // count - 1) | 1 if m >= count else 1, y.stride(0))


def int8_linear(plan: Int8Plan, call: Int8Linear, balance: Tensor | None = None) -> Tensor:
    """All the stages in one call."""
    out, n, k = call.empty_output(), len(call.raw), call.x.shape[-1]
    balance, weight = neutral(k, out.device) if balance is None else balance, Codes.empty(n, k, out.device)
    quantize_weight(weight, balance, Linear(*call[:6]))
    codes, _ = quantize_input(Activated(call.x.reshape(1, -1, k), None, call.function), balance)
    multiply(plan, out.view(-1, n), codes, weight)
    return out
