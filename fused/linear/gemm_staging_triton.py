"""Copies packed rows into shared memory ahead of their use, for decoders to read there.

Triton pipelines only loads that form a tile, and a decoder gathers scattered words: without this, the fused GEMM
spends 40% of its time waiting for them. One buffer is read while the next SPAN weights of each row arrive in the
other. Copies are whole aligned 16 bytes, so a span keeps its alignment. ALIGNED says that every span starts
on 16 bytes, and PITCH is a row's room in a buffer. All of this needs sm_80.
"""

import triton
import triton.language as tl

from . import reference

SPAN = tl.constexpr(reference.SPAN)


@triton.jit
def _buffer(span: tl.tensor, BYTES: tl.constexpr) -> tl.tensor:
    """The buffers are the launch's `own_shared` bytes, which follow Triton's."""
    end = tl.inline_asm_elementwise(
        "{ .reg .b32 a, b; mov.u32 a, global_smem; mov.u32 b, %dynamic_smem_size; add.u32 $0, a, b; }",
        "=r",
        [],
        tl.int32,
        True,
        1,
    )
    return end - BYTES - (span & 1) * BYTES


@triton.jit
def start_copy(
    raw: tl.tensor,
    first_n: tl.tensor,
    span: tl.tensor,
    N: tl.tensor,
    row_bytes: tl.tensor,
    stop_bytes: tl.tensor,
    SPAN_BYTES: tl.constexpr,
    ALIGNED: tl.constexpr,
    PITCH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Nothing from `stop_bytes` on in a row is needed. Rows past the end repeat the last one."""
    t = tl.arange(0, 2 * ROWS)
    wanted = tl.minimum(stop_bytes - span * SPAN_BYTES, SPAN_BYTES)
    for half in tl.static_range(2):
        row = t // 32 * 16 + t // 4 % 8 + 8 * half
        at = tl.minimum(first_n + row, N - 1) * row_bytes + span * SPAN_BYTES
        lead = 0 if ALIGNED else at & 15
        left = tl.where(wanted > 0, wanted + lead, 0) - t % 4 * 16
        source, target = raw + (at - lead + t % 4 * 16), _buffer(span, ROWS * PITCH) + row * PITCH + t % 4 * 16
        for i in tl.static_range(0, SPAN_BYTES + (0 if ALIGNED else 15), 64):
            tl.inline_asm_elementwise(
                "{ .reg .pred p; setp.gt.s32 p, $3, $4; @p cp.async.cg.shared.global [$1], [$2], 16; } // $0",
                "=r,r,l,r,r",
                [target + i, source + i, left, tl.full(t.shape, i, tl.int32)],
                tl.int32,
                False,
                1,
            )
    tl.inline_asm_elementwise("cp.async.commit_group; // $0", "=r", [], tl.int32, False, 1)


@triton.jit
def await_copy(span: tl.tensor, PITCH: tl.constexpr, ROWS: tl.constexpr) -> tl.tensor:
    """Wait until the span has arrived and the other buffer is free.

    Read it through the address that this returns, so that no load can be moved ahead.
    """
    return tl.inline_asm_elementwise(
        "cp.async.wait_group 0; bar.sync 0; mov.b32 $0, $1;", "=r,r", [_buffer(span, ROWS * PITCH)], tl.int32, False, 1
    )
