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

# Added to each channel's mean square, in units of the typical one. Without it, a channel that is idle in the sample
# would be magnified until it is the outlier of the tokens that do use it.
FLOOR = 0.25
MOST_OCTAVES = 7
IDLE = 1e-4  # of the mean: what a channel of zeros counts as in the typical one, which is their geometric mean


@functools.cache
def neutral(k: int, device: torch.device) -> Tensor:
    table = torch.ones((3, k), dtype=torch.float16, device=device)
    table[2] = 0
    return table


def moments(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Each channel's variance and mean. A row has a scale of its own, so a large one counts no more than the rest."""
    lengths = torch.linalg.vector_norm(rows, dim=1, keepdim=True, dtype=torch.float32).clamp_min_(1e-30)
    return torch.var_mean(rows / lengths, 0, correction=0)


def _relative(squares: Tensor) -> Tensor:
    return squares / (squares + (IDLE * squares.mean() + 1e-30)).log2().mean().exp2() + FLOOR


def balanced(rows: Tensor, column_squares: Tensor) -> Tensor:
    """From some rows of x, and the sum of squares of each of W's columns."""
    variances, means = moments(rows)
    ratios = _relative(variances + means.square()) / _relative(column_squares)
    factors = (ratios.log2() / 4).clamp(-MOST_OCTAVES, MOST_OCTAVES).exp2()
    return torch.stack([factors, 1 / factors, F.normalize(means / factors, dim=0)]).half()
