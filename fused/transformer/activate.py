"""An MLP's activation, times its gate's partner if it has one, written into a given place, in torch."""

from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from ..runtime.arguments import Written

FUNCTIONS = ("silu", "gelu_tanh")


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
        y = F.silu(x) if call.function == "silu" else F.gelu(x, approximate="tanh")
    call.out.copy_(y if call.factor is None else y.mul_(call.factor))
