"""delta.py in two launches: all that tokens can do side by side, then the recurrence with the state in registers.

The state's rows do not depend on each other, so a warp takes a few of them through all the tokens.
"""

import functools

import triton
import triton.language as tl

from ..runtime.launch_triton import Launch, await_inputs, prefetch, release_next
from .delta import UNIT_EPS, Delta

STATE_ROWS = 4


@triton.jit
def _inputs(
    mixed: tl.tensor, history: tl.tensor, t: tl.tensor, M: tl.tensor, stride: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    """Rows t of `mixed`. Those before its start come from just before `history`, which points at that one's end."""
    new = tl.load(mixed + t.to(tl.int64) * stride, mask=(t >= 0) & (t < M), other=0).to(tl.float32)
    return tl.where(t < 0, tl.load(history + t * C, mask=t < 0, other=0), new)


@triton.jit
def _decay(step: tl.tensor, rate: tl.tensor) -> tl.tensor:
    """exp(rate * softplus(step)), by series near 1: a slow head multiplies hundreds of these, and their errors."""
    u = tl.exp(-tl.abs(step))
    g = rate * (tl.maximum(step, 0.0) + tl.where(u < 0.02, u * (1 - u * (0.5 - u * (1 / 3 - u / 4))), tl.log(1 + u)))
    return tl.where(g > -0.05, 1 + g * (1 + g * (0.5 + g * (1 / 6 + g / 24))), tl.exp(g))


@triton.jit(do_not_specialize=["M"])
def convolve_kernel(
    staged: tl.tensor,
    history: tl.tensor,
    mixed: tl.tensor,
    alpha: tl.tensor,
    beta: tl.tensor,
    taps: tl.tensor,
    dt_bias: tl.tensor,
    rate: tl.tensor,
    M: tl.tensor,
    stride: tl.tensor,
    stride_alpha: tl.tensor,
    stride_beta: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    D: tl.constexpr,
    TAPS: tl.constexpr,
    TOKENS: tl.constexpr,
    EPS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """A program takes TOKENS of one head of q, k or v. Only the first tokens' programs read the history."""
    C: tl.constexpr = (2 * KEY_HEADS + HEADS) * D
    head, row = tl.program_id(1), tl.arange(0, TOKENS)[:, None]
    t, c = tl.program_id(0) * TOKENS + row, head * D + tl.arange(0, D)[None, :]
    release_next(CHAINED)
    prefetch(taps, head * (D * TAPS * 4), D * TAPS * 4, C * TAPS * 4, CHAINED)
    await_inputs(CHAINED)
    mixed, history = mixed + c, history + (TAPS - 1) * C + c
    y = tl.zeros((TOKENS, D), tl.float32)
    for tap in tl.static_range(TAPS):
        y += _inputs(mixed, history, t + tap - (TAPS - 1), M, stride, C) * tl.load(taps + c * TAPS + tap)
    keep = (tl.program_id(0) == 0) & (row < TAPS - 1)
    last = _inputs(mixed, history, tl.where(keep, M - (TAPS - 1) + row, M), M, stride, C)
    y *= tl.sigmoid(y)
    staged += t.to(tl.int64) * (C + 4 * HEADS)
    if head < 2 * KEY_HEADS:
        y *= tl.rsqrt(tl.sum(y * y, 1, keep_dims=True) + EPS)
    else:
        h = head - 2 * KEY_HEADS
        step = tl.load(alpha + t * stride_alpha + h, mask=t < M, other=0).to(tl.float32) + tl.load(dt_bias + h)
        strength = tl.sigmoid(tl.load(beta + t * stride_beta + h, mask=t < M, other=0).to(tl.float32))
        tl.store(staged + C + 4 * h, _decay(step, tl.load(rate + h)), mask=t < M)
        tl.store(staged + C + 4 * h + 1, strength, mask=t < M)
    tl.store(staged + c, y, mask=t < M)
    tl.debug_barrier()
    tl.store(history + (row - (TAPS - 1)) * C, last, mask=keep)


@triton.jit
def _token(
    staged: tl.tensor, head: tl.tensor, rows: tl.tensor, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, D: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """q, k, v, the decay and beta."""
    key, gates = (
        staged + head % KEY_HEADS * D + tl.arange(0, D)[None, :],
        staged + (2 * KEY_HEADS + HEADS) * D + 4 * head,
    )
    v = tl.load(staged + (2 * KEY_HEADS + head) * D + rows)
    return tl.load(key), tl.load(key + KEY_HEADS * D), v, tl.load(gates), tl.load(gates + 1)


@triton.jit(do_not_specialize=["M"])
def recur_kernel(
    out: tl.tensor,
    state: tl.tensor,
    staged: tl.tensor,
    M: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    D: tl.constexpr,
    ROWS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    PITCH: tl.constexpr = (2 * KEY_HEADS + HEADS) * D + 4 * HEADS
    head, first = tl.program_id(1), tl.program_id(0) * ROWS
    rows = first + tl.arange(0, ROWS)[:, None]
    prefetch(state, (head * D + first) * (D * 4), ROWS * D * 4, HEADS * D * D * 4, CHAINED)
    await_inputs(CHAINED)
    state += (head * D + rows) * D + tl.arange(0, D)[None, :]
    s = tl.load(state)
    q, k, v, decay, beta = _token(staged, head, rows, KEY_HEADS, HEADS, D)
    for t in range(M):
        # The next token's loads are in flight during this one's sums.
        ahead = _token(staged + tl.minimum(t + 1, M - 1).to(tl.int64) * PITCH, head, rows, KEY_HEADS, HEADS, D)
        s *= decay
        s += (v - tl.sum(s * k, 1, keep_dims=True)) * beta * k
        tl.store(out + head * D + rows, tl.sum(s * q, 1, keep_dims=True) * D**-0.5)
        out += HEADS * D
        q, k, v, decay, beta = ahead
    tl.store(state, s)


@functools.cache
def _delta(key_heads: int, heads: int, size: int, taps: int) -> tuple[Launch, Launch, int]:
    sizes, tokens = {"KEY_HEADS": key_heads, "HEADS": heads, "D": size}, triton.next_power_of_2(taps)
    return (
        Launch(convolve_kernel, **sizes, TAPS=taps, TOKENS=tokens, EPS=UNIT_EPS, num_warps=4),
        Launch(recur_kernel, **sizes, ROWS=STATE_ROWS, num_warps=1, num_stages=1),
        tokens,
    )


def delta_(call: Delta) -> None:
    """Keys and values have one size, a power of two."""
    out, state, history, mixed, alpha, beta, taps, dt_bias, rate, staged = call
    (m, width), (heads, size, _) = mixed.shape, state.shape
    convolve, recur, tokens = _delta((width // size - heads) // 2, heads, size, taps.shape[1])
    strides = mixed.stride(0), alpha.stride(0), beta.stride(0)
    convolve((-(-m // tokens), width // size), staged, history, mixed, alpha, beta, taps, dt_bias, rate, m, *strides)
    recur((size // STATE_ROWS, heads), out, state, staged, m)
