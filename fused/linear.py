"""A linear layer on a packed weight: decode into scratch, then torch's GEMM.

    y = x W^T + bias + (x down^T) up^T

The last term is any number of LoRAs, stacked along their rank. It stays beside W because merging it and
quantising again would round most of it away.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ..gguf import BLOCK_TYPES

SCRATCH_BYTES = 256 << 20

Decoder = Callable[[Tensor, str, torch.dtype], Tensor]


def linear(
    decode: Decoder, x: Tensor, raw: Tensor, type_name: str, bias: Tensor | None, down: Tensor | None, up: Tensor | None
) -> Tensor:
    """x [..., K], raw uint8 [N, row bytes], bias [N], down [R, K], up [N, R]; returns contiguous [..., N]."""
    n, k = raw.shape[0], x.shape[-1]
    rows = x.reshape(-1, k)
    step = max(1, SCRATCH_BYTES // (k * x.element_size()))
    if BLOCK_TYPES[type_name].plain_dtype == x.dtype:
        y = F.linear(rows, raw.view(x.dtype), bias)
    elif n <= step:
        y = F.linear(rows, decode(raw, type_name, x.dtype), bias)
    else:
        step = step // 128 * 128 or step  # whole GEMM tiles, and every chunk as aligned as the first
        y = rows.new_empty((rows.shape[0], n))
        for start in range(0, n, step):
            part = slice(start, start + step)
            y[:, part] = F.linear(rows, decode(raw[part], type_name, x.dtype), None if bias is None else bias[part])
    if down is not None and up is not None:
        y.addmm_(F.linear(rows, down).to(y.dtype), up.t().to(y.dtype))  # autocast may have changed y's dtype
    return y.view(*x.shape[:-1], n)
