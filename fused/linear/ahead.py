"""Within a CUDA graph, decodes a layer's weight on a second stream while the layer before it still multiplies.

A GEMM leaves multiprocessors idle in its last wave, and the decoder's programs take those. The kernels and their inputs
are the same as without this, and so are the bytes. Outside a graph, its events cost the CPU more than it saves.
"""

import contextlib
from collections.abc import Callable, Collection, Iterator
from contextvars import ContextVar

import torch
import torch.nn.functional as F
from torch import Tensor

from ...gguf.types.blocks import BLOCK_TYPES
from .reference import Linear, linear

# With more rows, the card is at its power limit and nothing is hidden. A smaller weight takes less than the hand-over.
ROWS, WEIGHT_BYTES = range(256, 2049), range(16 << 20, (160 << 20) + 1)
SCRATCH_BYTES = 2 * WEIGHT_BYTES[-1]


class _Decoder:
    """Holds two decoded weights: the one that is multiplied, and the next."""

    def __init__(self, device: torch.device, settled: Collection[int]) -> None:
        self._settled, self._slots = settled, [torch.empty(0, dtype=torch.uint8)] * 2
        self._side, self._main = torch.cuda.Stream(device), torch.cuda.current_stream(device)
        self._may_start = torch.cuda.Event()

    def takes(self, call: Linear) -> bool:
        x, raw, k = call.x, call.raw, call.x.shape[-1]
        plain = call.down is None and BLOCK_TYPES[call.type_name].plain_dtype is None and x.is_contiguous()
        sized = x.numel() // k in ROWS and len(raw) * k * x.element_size() in WEIGHT_BYTES
        return plain and sized and raw.data_ptr() in self._settled

    def product(self, decode: Callable[..., Tensor], call: Linear) -> Tensor:
        x, raw, type_name, bias = call[:4]
        nbytes = len(raw) * x.shape[-1] * x.element_size()
        if len(self._slots[0]) < nbytes:
            self._slots[0] = raw.new_empty(nbytes)
            self._may_start.record(self._main)
        weight = self._slots[0][:nbytes].view(x.dtype).view(len(raw), -1)
        # The last GEMM is about to start then, and the one before it, which read this slot, has ended.
        self._side.wait_event(self._may_start)
        try:
            with torch.cuda.stream(self._side):
                decode(raw, type_name, x.dtype, weight)
        finally:
            self._main.wait_stream(self._side)
        self._may_start.record(self._main)
        self._slots.reverse()
        return F.linear(x, weight, bias)


_CURRENT: ContextVar[_Decoder | None] = ContextVar("sear_ahead", default=None)


@contextlib.contextmanager
def decoding(device: torch.device, settled: Collection[int]) -> Iterator[None]:
    """For work on one stream. `settled` has the addresses of the packed weights that nothing writes to meanwhile."""
    token = _CURRENT.set(_Decoder(device, settled))
    try:
        yield
    finally:
        _CURRENT.reset(token)


def linear_ahead(decode: Callable[..., Tensor], call: Linear) -> Tensor:
    """`decode` takes its output as a fourth argument."""
    ahead = _CURRENT.get()
    return ahead.product(decode, call) if ahead is not None and ahead.takes(call) else linear(decode, call)
