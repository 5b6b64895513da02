"""Decodes a layer's weight on a second stream, while the layer before it still multiplies.

A large GEMM leaves multiprocessors idle in its last wave, and the decoder's programs take those. The kernels and their
inputs are the same as without this, and so are the bytes.
"""

import contextlib
from collections.abc import Callable, Collection, Iterator
from contextvars import ContextVar

import torch
import torch.nn.functional as F
from torch import Tensor

from ...gguf.types.blocks import BLOCK_TYPES
from .reference import Linear, linear

LEAST_ROWS = 256
_CURRENT: ContextVar["DecodeAhead | None"] = ContextVar("sear_ahead", default=None)


class DecodeAhead:
    """Holds two decoded weights of up to `nbytes`: one that is multiplied, and the next."""

    def __init__(self, device: torch.device, nbytes: int) -> None:
        self._slots = [torch.empty(nbytes, dtype=torch.uint8, device=device) for _ in range(2)]
        self._side, self._main = torch.cuda.Stream(device), torch.cuda.current_stream(device)
        self._may_start, self._decoded = torch.cuda.Event(), torch.cuda.Event()
        self._settled: Collection[int] = ()

    @contextlib.contextmanager
    def active(self, settled: Collection[int]) -> Iterator[None]:
        """`settled` has the addresses of the packed weights that nothing writes to or frees meanwhile."""
        self._main, self._settled = torch.cuda.current_stream(self._side.device), settled
        self._may_start.record(self._main)
        token = _CURRENT.set(self)
        try:
            yield
        finally:
            _CURRENT.reset(token)

    def product(self, decode: Callable[..., Tensor], call: Linear) -> Tensor | None:
        x, raw, type_name, bias = call[:4]
        n, k = len(raw), x.shape[-1]
        nbytes, slot = n * k * x.element_size(), self._slots[0]
        fits = nbytes <= len(slot) and x.numel() >= LEAST_ROWS * k and x.is_contiguous()
        if not (fits and raw.data_ptr() in self._settled and torch.cuda.current_stream(x.device) == self._main):
            return None
        weight = slot[:nbytes].view(x.dtype).view(n, k)
        # The last GEMM is about to start then, and the one before it, which read this slot, has ended.
        self._side.wait_event(self._may_start)
        torch.cuda.set_stream(self._side)
        try:
            decode(raw, type_name, x.dtype, weight)
        finally:
            torch.cuda.set_stream(self._main)
        self._decoded.record(self._side)
        self._main.wait_event(self._decoded)
        self._may_start.record(self._main)
        self._slots.reverse()
        return F.linear(x, weight, bias)


def linear_ahead(decode: Callable[..., Tensor], call: Linear) -> Tensor:
    """`decode` takes its output as a fourth argument."""
    ahead = _CURRENT.get()
    plain = call.down is None and BLOCK_TYPES[call.type_name].plain_dtype is None
    y = None if ahead is None or not plain else ahead.product(decode, call)
    return linear(decode, call) if y is None else y
