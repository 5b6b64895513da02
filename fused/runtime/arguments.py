"""Marks for the named tuple in which an op states its arguments. It only reads a plain Tensor."""

import enum
from typing import Annotated

from torch import Tensor


class Role(enum.Enum):
    WRITTEN = "holds a result, and perhaps an input before"
    SCRATCH = "is left with no meaning"


Written = Annotated[Tensor, Role.WRITTEN]
Scratch = Annotated[Tensor, Role.SCRATCH]
