"""Weights that are known to stay on the card for a while, so that their layers need not ask the host for them."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Fetched(NamedTuple):
    dtype: torch.dtype  # of the input that it is for
    weight: Any  # packed, or dense with every patch merged
    bias: Tensor | None


# By layer. One that has None enters what the host gives it on its next call.
Weights = dict[Any, Fetched | None]
CURRENT: ContextVar[Weights | None] = ContextVar("sear_at_hand", default=None)


@contextlib.contextmanager
def using(weights: Weights) -> Iterator[None]:
    token = CURRENT.set(weights)
    try:
        yield
    finally:
        CURRENT.reset(token)


def kept(layers: list[Any], x: Tensor, decoded: bool) -> contextlib.AbstractContextManager[None]:
    """For layers that are called many times in a row on inputs like `x`. Sear's are fetched once for all the calls."""
    own = {layer: layer.fetched_copy(x, decoded) for layer in layers if hasattr(layer, "fetched_copy")}
    return using({layer: found for layer, found in own.items() if found is not None})
