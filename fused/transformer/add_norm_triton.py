"""Gated residual + norm + modulation, one row to a program. See add_norm.py for the contract.

Arithmetic is float32. The sum is rounded before it is normalised, as it is when the two are separate kernels.
"""

import functools

import triton
import triton.language as tl
from torch import Tensor

from ..runtime.launch_triton import Launch, await_inputs
from .add_norm import AddNorm

PER_THREAD = 16


@triton.jit
def load_row(
    tensor: tl.tensor, stride_b: tl.tensor, stride_s: tl.tensor, b: tl.tensor, s: tl.tensor, c: tl.tensor, C: tl.tensor
) -> tl.tensor:
    return tl.load(tensor + (b * stride_b + s * stride_s) + c, mask=c < C, other=0).to(tl.float32)


@triton.jit(do_not_specialize=["S"])
def add_norm_kernel(
    normed: tl.tensor,
    total: tl.tensor,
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
    eps: tl.tensor,
    S: tl.tensor,
    C: tl.tensor,
    BLOCK: tl.constexpr,
    CENTRED: tl.constexpr,
    PLUS_ONE: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    row, c = tl.program_id(0), tl.arange(0, BLOCK)
    b, s, at = (row // S).to(tl.int64), (row % S).to(tl.int64), row.to(tl.int64) * C + c
    await_inputs(CHAINED)
    y = load_row(x, x_b, x_s, b, s, c, C)
    if branch is not None:
        added = load_row(branch, branch_b, branch_s, b, s, c, C)
        if gate is not None:
            added *= load_row(gate, gate_b, gate_s, b, s, c, C)
        rounded = (y + added).to(total.dtype.element_ty)
        tl.store(total + at, rounded, mask=c < C)
        y = rounded.to(tl.float32)
    if CENTRED:
        y = tl.where(c < C, y - tl.sum(y) / C, 0.0)
    y *= tl.rsqrt(tl.sum(y * y) / C + eps)
    if weight is not None:
        y *= tl.load(weight + c, mask=c < C, other=0).to(tl.float32)
    if scale is not None:
        y *= load_row(scale, scale_b, scale_s, b, s, c, C) + (1.0 if PLUS_ONE else 0.0)
    if shift is not None:
        y += load_row(shift, shift_b, shift_s, b, s, c, C)
    tl.store(normed + at, y, mask=c < C)


@functools.cache
def _launch(width: int, centred: bool, plus_one: bool) -> Launch:
    block = triton.next_power_of_2(width)
    warps = min(max(block // (32 * PER_THREAD), 1), 16)
    return Launch(add_norm_kernel, BLOCK=block, CENTRED=centred, PLUS_ONE=plus_one, num_warps=warps)


def broadcast(tensor: Tensor | None) -> tuple[Tensor | None, int, int]:
    if tensor is None:
        return None, 0, 0
    (b, s, _), (stride_b, stride_s, _) = tensor.shape, tensor.stride()
    return tensor, stride_b if b > 1 else 0, stride_s if s > 1 else 0


def add_norm(call: AddNorm) -> list[Tensor]:
    """Every tensor's last stride is 1."""
    (b, s, c), outputs = call.x.shape, call.empty_outputs()
    inputs = [part for tensor in call[:5] for part in broadcast(tensor)]
    _launch(c, call.centred, call.plus_one)((b * s, 1), *[*outputs, None][:2], *inputs, call.weight, call.eps, s, c)
    return outputs
