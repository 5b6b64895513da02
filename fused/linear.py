"""A linear layer on a packed weight, composed from a decoder or a kernel.

    y = x W^T + bias + (x down^T) up^T

The last term is any number of LoRAs, stacked along their rank. W is never quantised again with them, which would
round most of their effect away. Each function here ends with the op's arguments: x [..., K], raw uint8
[N, row bytes], the type's name, bias [N], down [R, K] and up [N, R]. Each returns a contiguous [..., N].
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ..gguf import BLOCK_TYPES

SCRATCH_BYTES = 256 << 20

Decoder = Callable[[Tensor, str, torch.dtype], Tensor]
# (out [M, N] with any row stride, contiguous x [M, K], raw, type name, bias)
Kernel = Callable[[Tensor, Tensor, Tensor, str, Tensor | None], None]


@dataclass(frozen=True)
class GemmPlan:
    """A launch plan: tiles of `block_m` tokens by `block_n` weight rows."""

    block_m: int
    block_n: int
    block_k: int
    warps: int
    stages: int
    per_sm: int  # split K until there are this many programs for each multiprocessor


def _in_chunks(dense: Callable[[slice], Tensor], n: int, rows: Tensor, bias: Tensor | None) -> Tensor:
    """torch's GEMM on the weight rows that `dense` decodes, no more of them at once than fit the scratch."""
    step = max(1, SCRATCH_BYTES // (rows.shape[1] * rows.element_size()))
    if n <= step:
        return F.linear(rows, dense(slice(None)), bias)
    step = step // 128 * 128 or step  # whole GEMM tiles, and every chunk as aligned as the first
    y = rows.new_empty((rows.shape[0], n))
    for start in range(0, n, step):
        part = slice(start, start + step)
        y[:, part] = F.linear(rows, dense(part), None if bias is None else bias[part])
    return y


def _with_side_branch(y: Tensor, x: Tensor, rows: Tensor, down: Tensor | None, up: Tensor | None) -> Tensor:
    if down is not None and up is not None:
        y.addmm_(F.linear(rows, down).to(y.dtype), up.t().to(y.dtype))  # autocast may have changed y's dtype
    return y.view(*x.shape[:-1], y.shape[1])


def linear(
    decode: Decoder, x: Tensor, raw: Tensor, type_name: str, bias: Tensor | None, down: Tensor | None, up: Tensor | None
) -> Tensor:
    """Decode into scratch, then torch's GEMM."""
    rows = x.reshape(-1, x.shape[-1])
    if BLOCK_TYPES[type_name].plain_dtype == x.dtype:
        y = F.linear(rows, raw.view(x.dtype), bias)
    else:
        y = _in_chunks(lambda part: decode(raw[part], type_name, x.dtype), len(raw), rows, bias)
    return _with_side_branch(y, x, rows, down, up)


def linear_in_bf16(
    decode: Decoder, x: Tensor, raw: Tensor, type_name: str, bias: Tensor | None, down: Tensor | None, up: Tensor | None
) -> Tensor:
    """Lossy: float32 activations, and the product, are rounded to bf16."""
    rows = x.reshape(-1, x.shape[-1])
    y = linear(decode, rows.bfloat16(), raw, type_name, None, None, None)
    return _with_side_branch(y.float() if bias is None else y + bias, x, rows, down, up)


def linear_merged(
    decode_merged: Callable[[Tensor, str, Tensor, Tensor], Tensor],
    x: Tensor,
    raw: Tensor,
    type_name: str,
    bias: Tensor | None,
    down: Tensor,
    up: Tensor,
) -> Tensor:
    """Add the LoRAs inside the decode pass: with many tokens, cheaper than a side branch's extra pass over y."""
    rows = x.reshape(-1, x.shape[-1]).contiguous()  # or torch adds the bias apart, with a rounding of its own
    y = _in_chunks(lambda part: decode_merged(raw[part], type_name, down, up[part]), len(raw), rows, bias)
    return y.view(*x.shape[:-1], len(raw))


def linear_direct(
    kernel: Kernel,
    x: Tensor,
    raw: Tensor,
    type_name: str,
    bias: Tensor | None,
    down: Tensor | None,
    up: Tensor | None,
) -> Tensor:
    """One of our own matrix kernels, with no dense copy of W."""
    rows = x.reshape(-1, x.shape[-1]).contiguous()
    y = rows.new_empty((len(rows), len(raw)))
    kernel(y, rows, raw, type_name, bias)
    return _with_side_branch(y, x, rows, down, up)
