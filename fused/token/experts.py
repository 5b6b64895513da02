"""One token through the experts that its scores choose, in torch. The choice never leaves the device."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..quant.decode import decode
from ..runtime.arguments import Scratch, Written

MOST_CHOSEN = 32  # by the Triton kernels, for whose list of them the scratch has room


class Mixture(NamedTuple):
    """The op's arguments. Each packed matrix holds the rows of one expert after another."""

    out: Written  # float32 [1, K], to which the result is added
    x: Tensor  # float32 [1, K]
    scores: Tensor  # float32 [1, experts]
    gate: Tensor
    up: Tensor
    down: Tensor
    gate_type: str
    up_type: str
    down_type: str
    chosen: int
    scratch: Scratch  # float32 [sum(scratch_sizes(...))]

    @property
    def matrices(self) -> tuple[tuple[Tensor, str], ...]:
        return (self.gate, self.gate_type), (self.up, self.up_type), (self.down, self.down_type)


def scratch_sizes(chosen: int, width: int, inner: int) -> list[int]:
    """For the experts' numbers and shares; their inputs, gates, values and products; and int8 digits."""
    return [MOST_CHOSEN, MOST_CHOSEN, chosen * width, *[chosen * inner] * 3, chosen * max(width, inner)]


def route(scores: Tensor, chosen: int) -> tuple[Tensor, Tensor]:
    """Each row's experts, the first among equals, and their shares."""
    best, experts = scores.sort(dim=1, descending=True, stable=True)
    return experts[:, :chosen], best[:, :chosen].softmax(1)


def mixed(call: Mixture, dtype: torch.dtype) -> Tensor:
    """What is added to `out`, computed in `dtype`."""
    (experts,), (shares,) = route(call.scores.to(dtype), call.chosen)

    def through(x: Tensor, raw: Tensor, type_name: str) -> Tensor:
        rows = raw.unflatten(0, (call.scores.shape[1], -1))[experts].flatten(0, 1)
        return (decode(rows, type_name, dtype).unflatten(0, (call.chosen, -1)) * x[:, None]).sum(2)

    gate, up = (through(call.x.to(dtype), *matrix) for matrix in call.matrices[:2])
    return (through(F.silu(gate) * up, *call.matrices[2]) * shares[:, None]).sum(0, keepdim=True)


def mix_(call: Mixture) -> None:
    call.out.add_(mixed(call, torch.float32))
