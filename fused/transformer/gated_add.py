"""Adds a gated branch to the stream, in torch, whose kernel for a broadcast gate loads one element at a time."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..runtime.arguments import Written


class GatedAdd(NamedTuple):
    """The op's arguments."""

    out: Written  # [B, S, C], often some tokens of a longer stream
    x: Tensor | None  # None adds to `out` in place
    branch: Tensor
    gate: Tensor  # [B or 1, S or 1, C]


def gated_add_(call: GatedAdd) -> None:
    out, x, branch, gate = call
    if x is None:
        out.addcmul_(branch, gate)
    elif torch.is_grad_enabled():  # which takes no `out`
        out.copy_(torch.addcmul(x, branch, gate))
    else:
        torch.addcmul(x, branch, gate, out=out)
