"""RMSNorm, then RoPE, in place on q and k, in torch."""

from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from ..runtime.arguments import Written


class RmsRope(NamedTuple):
    """The op's arguments."""

    q: Written  # [B, S, heads, D], often a view of one fused qkv
    k: Written | None  # the same shape
    table: Tensor | None  # [B or 1, S, heads or 1, P, 2, 2]: each pair's rotation. Dimensions from 2P on have none
    q_scale: Tensor | None = None  # as wide as the norm. One in float32 makes the norm float32
    k_scale: Tensor | None = None
    eps: float = 1e-6
    across_heads: bool = False  # one norm over heads x D, not one a head
    interleaved: bool = False  # pairs are (2i, 2i + 1), not (i, i + P)

    def parts(self) -> list[tuple[Tensor, Tensor | None]]:
        return [(x, scale) for x, scale in ((self.q, self.q_scale), (self.k, self.k_scale)) if x is not None]


def halves(x: Tensor, pairs: int, interleaved: bool) -> tuple[Tensor, Tensor]:
    """Views of the first and the second member of each pair."""
    if interleaved:
        return x[..., : 2 * pairs : 2], x[..., 1 : 2 * pairs : 2]
    return x[..., :pairs], x[..., pairs : 2 * pairs]


def rms_rope_(call: RmsRope) -> None:
    table, pairs = call.table, 0 if call.table is None else call.table.shape[3]
    for x, scale in call.parts():
        rows = x.flatten(2) if call.across_heads else x
        rows = rows.to(x.dtype if scale is None else scale.dtype, copy=x.requires_grad)  # autograd needs it as it was
        normed = F.rms_norm(rows, rows.shape[-1:], scale, call.eps).to(x.dtype).view(x.shape)
        x[..., 2 * pairs :] = normed[..., 2 * pairs :]
        if table is not None:
            first, second = halves(normed, pairs, call.interleaved)
            for i in (0, 1):
                halves(x, pairs, call.interleaved)[i].copy_(
                    (table[..., i, 0] * first).addcmul_(table[..., i, 1], second)
                )
