"""A linear layer on a dense weight, together with the pass over its result that would follow it."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..runtime.arguments import Written


class Dense(NamedTuple):
    """The op's arguments. With y = x W^T + bias, `out` gets y, or GELU(y), or residual + y * gate."""

    out: Written  # [M, N], often some columns of a wider one
    x: Tensor  # [M, K]
    weight: Tensor  # [N, K]
    bias: Tensor | None = None
    gelu: bool = False  # its tanh form
    gate: Tensor | None = None  # [N]
    residual: Tensor | None = None  # like `out`. With a gate, None adds to `out` in place

    @property
    def added_to(self) -> Tensor | None:
        return None if self.gate is None else self.out if self.residual is None else self.residual


def gelu_by_cublas(call: Dense) -> None:
    """Needs a bias and a contiguous result, or torch activates in a second pass."""
    assert call.bias is not None
    torch._addmm_activation(call.bias, call.x, call.weight.t(), use_gelu=True, out=call.out)
