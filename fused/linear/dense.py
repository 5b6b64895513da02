"""A linear layer on a dense weight, together with the activation that follows it."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..runtime.arguments import Written


class Dense(NamedTuple):
    """The op's arguments. With y = x W^T + bias, `out` gets y's tanh GELU, or SiLU(y) times a second layer."""

    out: Written  # [M, N], often some columns of a wider one
    x: Tensor  # [M, K]
    weight: Tensor  # [N, K]
    bias: Tensor | None = None
    value_weight: Tensor | None = None  # the second layer's, of the same shapes
    value_bias: Tensor | None = None


def gelu_by_cublas(call: Dense) -> None:
    """Needs a bias and a contiguous result, or torch activates in a second pass."""
    assert call.bias is not None
    torch._addmm_activation(call.bias, call.x, call.weight.t(), use_gelu=True, out=call.out)
