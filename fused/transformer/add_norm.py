"""In torch: add a gated branch to the stream, then normalise and modulate the sum.

Returns [normed], or [normed, sum] if there is a branch. Both are contiguous, and no argument changes.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class AddNorm(NamedTuple):
    """The op's arguments. The gate, scale and shift are [B or 1, S or 1, C]."""

    x: Tensor  # [B, S, C]
    branch: Tensor | None = None  # the same shape
    gate: Tensor | None = None  # multiplies the branch
    scale: Tensor | None = None
    shift: Tensor | None = None
    eps: float = 1e-6
    centred: bool = True  # LayerNorm, not RMSNorm
    plus_one: bool = False  # multiply by 1 + scale
    weight: Tensor | None = None  # [C], of an RMSNorm that is then modulated. One in float32 makes the norm float32

    def empty_outputs(self) -> list[Tensor]:
        return [self.x.new_empty(self.x.shape) for _ in range(1 if self.branch is None else 2)]


def summed(x: Tensor, branch: Tensor, gate: Tensor | None) -> Tensor:
    return (x + branch if gate is None else torch.addcmul(x, branch, gate)).contiguous()


def add_norm(call: AddNorm) -> list[Tensor]:
    x, branch, gate, scale, shift = call[:5]
    if branch is not None:
        x = summed(x, branch, gate)
    if scale is not None and call.plus_one:
        scale = 1 + scale
    if call.weight is not None:
        y = F.rms_norm(x.to(call.weight.dtype), x.shape[2:], call.weight, call.eps).to(x.dtype)
    elif not call.centred and scale is not None and scale.numel() == x.shape[2]:
        y, scale = F.rms_norm(x, x.shape[2:], scale.flatten(), call.eps), None
    else:
        y = (F.layer_norm if call.centred else F.rms_norm)(x, x.shape[2:], eps=call.eps)
    if scale is not None and shift is not None and call.weight is None:
        y = torch.addcmul(shift, y, scale)
    else:  # the models that have a weight round the product too, and a block's trial compares with them
        y = y if scale is None else y * scale
        y = y if shift is None else y + shift
    return [y.contiguous()] if branch is None else [y.contiguous(), x]
