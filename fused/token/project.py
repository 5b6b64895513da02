"""One token through a packed linear layer, from the layer's feed to its place in a given buffer, in torch.

Unlike the linear op's, these kernels allocate nothing, so a CUDA graph can hold them under any of ComfyUI's allocators.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..linear.reference import Linear, linear
from ..quant.decode import decode
from ..runtime.arguments import Scratch, Written
from .feed import UNGROUPED, Feed, Grouped, fed

TERNARY_TYPES = ("PTQ1_0", "PQ2_0")
MOST_PARTS, PART_STEP = 3, 8  # the rows of each part but the last are a multiple of that


class Projection(NamedTuple):
    """The op's arguments, with Feed's among them. out is [1, N], and x, gate and staged are [1, K] of its dtype."""

    out: Written
    x: Tensor
    raw: Tensor
    type_name: str
    staged: Scratch  # for the feed's values
    digits: Scratch  # or for their int8 digits: uint8 [4 K]
    bias: Tensor | None = None  # float32
    add: bool = False  # to what out holds
    weight: Tensor | None = None
    eps: float = 0.0
    gate: Tensor | None = None
    signs: Tensor | None = None
    block: int = 0
    grouped: Grouped = UNGROUPED
    gelu: bool = False
    second: Tensor | None = None  # further rows, of layers that lie apart from the first. None has a bias then
    third: Tensor | None = None

    @property
    def parts(self) -> list[Tensor]:
        return [part for part in (self.raw, self.second, self.third) if part is not None]

    @property
    def feed(self) -> Feed:
        steps = self.weight, self.eps, self.gate, self.signs, self.block, self.grouped
        return Feed(self.staged, self.x, *steps, gelu=self.gelu)

    @property
    def after_feed(self) -> "Projection":
        """What is left to do once the feed has run on its own."""
        return self._replace(x=self.staged, weight=None, gate=None, signs=None, block=0, grouped=UNGROUPED)


class TokenPlan(NamedTuple):
    ternary: bool  # whether it takes ternary_triton.py's kernel, or gemv_triton.py's
    digits: int  # of x in int8; 0 leaves x as it is
    rows: int = 2  # that a thread takes
    cuda: bool = False  # whether gemv.cu multiplies in that kernel's place, on the same digits


def project_(call: Projection) -> None:
    x = fed(call.feed, torch.float32).to(call.x.dtype)
    y = torch.cat([linear(decode, Linear(x, part, call.type_name)) for part in call.parts], 1)
    y = y if call.bias is None else y + call.bias
    call.out.copy_(y + call.out if call.add else y)
