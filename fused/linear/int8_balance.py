"""What is done to both operands of an int8 layer before they are rounded, which leaves their product as it was.

Rounding adds an error in proportion to the norm of a row of x, times that of W. A few large channels of x that W
nearly ignores, as trained models have, swamp the result. So each channel is scaled down in x and up in W until the two
are equally large. Then each row of x loses its part along the mean of all rows, which the GEMM adds back exactly.

A table is float16 [3, K]: the factors for W, those for x, and the mean's direction after them.
"""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

# Added to each channel's mean square, in units of the median. Without it, a channel that is idle in the sample would
# be magnified until it is the outlier of the tokens that do use it.
FLOOR = 0.25
MOST_OCTAVES = 7


@functools.cache
def neutral(k: int, device: torch.device) -> Tensor:
    table = torch.ones((3, k), dtype=torch.float16, device=device)
    table[2] = 0
    return table


def _log_sizes(squares: Tensor) -> Tensor:
    """Relative to the median's. The mean stands in for that where most channels are zero."""
    return (squares / (squares.median() + 1e-6 * squares.mean()) + FLOOR).log2_()


def balanced(rows: Tensor, column_squares: Tensor) -> Tensor:
    """From some rows of x, and the sum of squares of each of W's columns."""
    rows = F.normalize(rows.float(), dim=1)  # each has a scale of its own, so a large one counts no more than the rest
    octaves = (_log_sizes(rows.square().mean(0)) - _log_sizes(column_squares)).nan_to_num_(0.0) / 4
    factors = octaves.clamp_(-MOST_OCTAVES, MOST_OCTAVES).exp2_()
    inverse = factors.reciprocal()
    return torch.stack([factors, inverse, F.normalize(rows.mean(0) * inverse, dim=0)]).half()
