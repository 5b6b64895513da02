"""The RMSNorm and RoPE that a fused block leaves to the kernel which quantises q and k."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

# Each head reads the factors again, so they have to stay in L2. In a longer call the separate pass is 1% of the time.
MOST_TOKENS = 16384
HEAD_SIZES = 64, 128


class Stream(NamedTuple):
    """Tokens that have norms of their own, such as a prompt's. The scales are [D]."""

    length: int
    q_scale: Tensor
    k_scale: Tensor


class NormRope(NamedTuple):
    """A norm for each head, and then a rotation of neighbouring pairs."""

    table: Tensor  # [B or 1, tokens, 1, D / 2, 2, 2]
    streams: Sequence[Stream]  # one or two, which cover the tokens
    eps: float
