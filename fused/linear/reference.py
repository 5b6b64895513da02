"""A linear layer on a packed weight, composed from a decoder or a kernel.

    y = x W^T + bias + (x down^T) up^T

The last term is any number of LoRAs, stacked along their rank. W is never quantised again with them, which would
round most of their effect away.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...gguf.types.blocks import BLOCK_TYPES, BlockType

SCRATCH_BYTES = 256 << 20
SPAN = 256  # weights of a row that the fused GEMM fetches at once; every block size divides it

Decoder = Callable[[Tensor, str, torch.dtype], Tensor]
Rows = Callable[[slice], Tensor]  # makes these rows of a dense weight
ALL = slice(None)
# (out [M, N] with any row stride, contiguous x [M, K], raw, type name, bias)
Kernel = Callable[..., object]


class Linear(NamedTuple):
    """The op's arguments. The result is a contiguous [..., N]."""

    x: Tensor  # [..., K]
    raw: Tensor  # uint8 [N, row bytes]
    type_name: str
    bias: Tensor | None = None  # [N]
    down: Tensor | None = None  # [R, K]
    up: Tensor | None = None  # [N, R]
    sparse: bool = False  # whether W is known to be 2:4 sparse

    def empty_output(self) -> Tensor:
        return self.x.new_empty((*self.x.shape[:-1], self.raw.shape[0]))


class Int8Linear(NamedTuple):
    """The arguments of the op of that name: those of `Linear`, and an activation that is applied to x first."""

    x: Tensor
    raw: Tensor
    type_name: str
    bias: Tensor | None = None
    down: Tensor | None = None
    up: Tensor | None = None
    function: str = ""

    def empty_output(self) -> Tensor:
        return Linear(*self[:6]).empty_output()


def with_dense(x: Tensor, weight: Tensor, bias: Tensor | None) -> Linear:
    name = next(name for name, kind in BLOCK_TYPES.items() if kind.plain_dtype is weight.dtype)
    return Linear(x, weight.contiguous().view(torch.uint8), name, bias)


class GemmPlan(NamedTuple):
    """For the fused GEMM: tiles of `block_m + more_m` tokens by `block_n` weight rows."""

    block_m: int
    block_k: int
    stages: int
    per_sm: int = 1  # programs on each multiprocessor in a full wave
    tma: bool = False
    overlap: bool = False  # whether one step's decoding starts while the last one's product runs; needs sm_90 exactly
    more_m: int = 0  # a second accumulator, since each must be a power of two wide
    block_n: int = 64

    @property
    def tokens(self) -> int:
        return self.block_m + self.more_m

    @property
    def k_multiple(self) -> int:
        """The widest tiles leave no room for rows that end inside a span, whose spans are padded."""
        return SPAN if self.tma else self.block_k

    @property
    def shared_memory(self) -> int:
        """An upper bound, for the type with the largest blocks."""
        staged = 2 * self.block_n * staging_pitch(BLOCK_TYPES["Q8_0"], self.k_multiple == SPAN)
        return (
            staged
            + 2 * self.stages * self.tokens * self.block_k
            + (64 if self.tma else 2 * self.block_n * self.block_k)
        )


def staging_pitch(kind: BlockType, aligned: bool) -> int:
    """The room in shared memory for one span of a row, with the bytes before it unless it starts `aligned` to 16."""
    lead = 0 if aligned else 14 + kind.block_bytes % 2
    return 16 * (-(-(lead + kind.nbytes(SPAN)) // 16) | 1)  # an odd multiple spreads the rows over the banks


class Int8Plan(NamedTuple):
    """For the int8 GEMM. With `tma`, each multiprocessor runs one program, which takes tile after tile."""

    block_m: int
    block_n: int
    block_k: int
    warps: int
    stages: int
    tma: bool = False
    cuda: bool = False  # gemm.cu takes its place wherever the copy engine can store the result

    @property
    def adds(self) -> bool:
        """Whether a gate and a residual are cheap in its epilogue."""
        return self.cuda or not self.tma


class Codes(NamedTuple):
    """An operand of the int8 GEMM."""

    values: Tensor  # int8 [rows, K rounded up to 512]
    terms: Tensor  # float32 [3, rows]: each row's scale, its part along the balance's direction, and for W the bias

    @classmethod
    def empty(cls, rows: int, k: int, device: torch.device) -> "Codes":
        values = torch.empty((rows, -(-k // 512) * 512), dtype=torch.int8, device=device)
        return cls(values, torch.empty((3, rows), dtype=torch.float32, device=device))


def _in_chunks(dense: Rows, n: int, rows: Tensor, bias: Tensor | None) -> Tensor:
    """torch's GEMM on the weight rows that `dense` decodes, no more of them at once than fit the scratch."""
    step = max(1, SCRATCH_BYTES // (rows.shape[1] * rows.element_size()))
    if n <= step:
        return F.linear(rows, dense(ALL), bias)
    step = step // 128 * 128 or step  # whole GEMM tiles, and every chunk as aligned as the first
    y = rows.new_empty((rows.shape[0], n))
    for start in range(0, n, step):
        part = slice(start, start + step)
        y[:, part] = F.linear(rows, dense(part), None if bias is None else bias[part])
    return y


def in_one_call(x: Tensor, raw: Tensor) -> bool:
    """Whether torch can take x as it is and W whole. Each view that this saves costs a few microseconds."""
    return x.is_contiguous() and raw.shape[0] * x.shape[-1] * x.itemsize <= SCRATCH_BYTES


def _with_side_branch(y: Tensor, x: Tensor, rows: Tensor, down: Tensor | None, up: Tensor | None) -> Tensor:
    if down is not None and up is not None:
        low = F.linear(rows, down)
        if not low.dtype == up.dtype == y.dtype:  # under autocast
            low, up = low.to(y.dtype), up.to(y.dtype)
        y.addmm_(low, up.t())
    return y if x.dim() == 2 else y.view(*x.shape[:-1], y.shape[1])


def _as_rows(x: Tensor) -> Tensor:
    return (x if x.dim() == 2 else x.reshape(-1, x.shape[-1])).contiguous()


def linear(decode: Decoder, call: Linear) -> Tensor:
    """Decode into scratch, then torch's GEMM."""
    x, raw, type_name, bias, down, up = call[:6]
    dense = BLOCK_TYPES[type_name].plain_dtype is x.dtype
    if down is None and not dense and in_one_call(x, raw):
        return F.linear(x, decode(raw, type_name, x.dtype), bias)
    rows = x.reshape(-1, x.shape[-1])
    if dense:
        y = F.linear(rows, raw.view(x.dtype), bias)
    else:
        y = _in_chunks(lambda part: decode(raw[part], type_name, x.dtype), len(raw), rows, bias)
    return _with_side_branch(y, x, rows, down, up)


def linear_in_bf16(decode: Decoder, call: Linear) -> Tensor:
    """Lossy: float32 activations, and the product, are rounded to bf16."""
    x, raw, type_name, bias, down, up = call[:6]
    y = linear(decode, Linear(x.bfloat16(), raw, type_name))
    y = y.float() if bias is None else y + bias
    return y if down is None else _with_side_branch(y.view(-1, len(raw)), x, x.reshape(-1, x.shape[-1]), down, up)


def linear_merged(decode_merged: Callable[..., Tensor], call: Linear) -> Tensor:
    """Add the LoRAs inside the decode pass: with many tokens, cheaper than a side branch's extra pass over y."""
    x, raw, type_name, bias, down, up = call[:6]
    assert up is not None
    if in_one_call(x, raw):
        return F.linear(x, decode_merged(raw, type_name, down, up), bias)
    rows = _as_rows(x)  # or torch adds the bias apart, with a rounding of its own
    y = _in_chunks(lambda part: decode_merged(raw[part], type_name, down, up[part]), len(raw), rows, bias)
    return y.view(*x.shape[:-1], len(raw))


def linear_direct(kernel: Kernel, call: Linear) -> Tensor:
    """One of our own matrix kernels, with no dense copy of W."""
    x, raw, type_name, bias, down, up = call[:6]
    rows = _as_rows(x)
    y = torch.empty(rows.shape[0], raw.shape[0], dtype=rows.dtype, device=rows.device)
    kernel(y, rows, raw, type_name, bias)
    return _with_side_branch(y, x, rows, down, up)
