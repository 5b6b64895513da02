"""What the ops make their examples from. The tests supply it, and find every op by themselves.

`example(make)` gives one small call with every optional part, which the tests check, trace and run. Further parameters
let the op's own tests vary it. `variants(make, size)` names calls at real models' widths that between them reach all of
the op's kernels. Those are only compiled, for other cards, and another `size` must compile nothing anew.
"""

from typing import Protocol

import torch
from torch import Tensor


class Inputs(Protocol):
    def noise(self, *shape: int, dtype: torch.dtype = torch.float32, seed: int = 0) -> Tensor:
        """Standard normal values, the same for the same arguments."""

    def unwritten(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """NaN, or zeros in an integer type."""

    def packed(self, type_name: str, n: int, k: int) -> Tensor:
        """The rows of a weight that keeps activations near 1."""

    def integer(self, value: int) -> Tensor:
        """int32 [1]."""
