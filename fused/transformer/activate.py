"""An MLP's activation, times its gate's partner if it has one, written into a given place, in torch."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..runtime.arguments import Written

FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "sigmoid": torch.sigmoid,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
}


class Activate(NamedTuple):
    """The op's arguments. The tensors are [rows, columns], often slices of wider ones."""

    out: Written
    x: Tensor | None  # None activates `out` in place
    factor: Tensor | None
    function: str


def activate_(call: Activate) -> None:
    x = call.out if call.x is None else call.x
    if call.x is None and call.function == "silu" and not x.requires_grad:
        y = F.silu(x, inplace=True)
    else:
        x = x.clone() if call.x is None and x.requires_grad else x  # autograd needs it as it was
        y = FUNCTIONS[call.function](x)
    call.out.copy_(y if call.factor is None else y * call.factor if y.requires_grad else y.mul_(call.factor))
