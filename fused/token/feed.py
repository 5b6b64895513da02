"""What a language model does to a linear layer's input, in torch. Each step is optional, and they round once.

    out = H(signs * regrouped(rms_norm(x) * weight * activation(gate)))

H is Sylvester's Hadamard matrix over each `block` channels, scaled to be its own inverse.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..runtime.arguments import Written

Grouped = tuple[int, int, int]
UNGROUPED = (0, 0, 0)


class Feed(NamedTuple):
    """The op's arguments. out is a contiguous [M, K]; x and gate have its shape, and any float dtype."""

    out: Written
    x: Tensor
    weight: Tensor | None = None  # float32; the norm is over each run of as many channels
    eps: float = 0.0
    gate: Tensor | None = None
    signs: Tensor | None = None  # float32 [K]; None leaves out the rotation
    block: int = 0
    grouped: Grouped = UNGROUPED  # key heads, value heads for each, head size: x has its value heads tiled
    inverse: bool = False  # the signs come after H
    gelu: bool = False  # the activation, in its tanh form; otherwise SiLU
    add: bool = False  # to what out holds


def hadamard(x: Tensor, block: int) -> Tensor:
    """Scaling first and then the narrowest butterflies first gives ggml's bits."""
    y = x * block**-0.5
    for level in range(block.bit_length() - 1):
        a, b = y.reshape(-1, 2, 1 << level).unbind(1)
        y = torch.stack((a + b, a - b), 1)
    return y.reshape(x.shape)


def fed(call: Feed, dtype: torch.dtype) -> Tensor:
    """The result, computed in `dtype`."""
    y = call.x.to(dtype)
    if call.weight is not None:
        heads = y.unflatten(1, (-1, len(call.weight)))
        y = F.rms_norm(heads, call.weight.shape, call.weight.to(dtype), call.eps).flatten(1)
    if call.gate is not None:
        y = y * (F.gelu(call.gate.to(dtype), approximate="tanh") if call.gelu else F.silu(call.gate.to(dtype)))
    if call.signs is None:
        return y
    key_heads, repeats, size = call.grouped
    if repeats:
        y = y.unflatten(1, (repeats, key_heads, size)).transpose(1, 2).flatten(1)
    return hadamard(y, call.block) * call.signs if call.inverse else hadamard(y * call.signs, call.block)


def feed_(call: Feed) -> None:
    y = fed(call, torch.promote_types(call.out.dtype, torch.float32))
    (call.out.add_ if call.add else call.out.copy_)(y)
