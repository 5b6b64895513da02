"""Arguments for trying candidates on, such that one that works in place spoils nothing for the real call."""

import contextlib
from collections.abc import Iterator, Sequence

from torch import Tensor

from ..op import Call

# From this size, a second copy on the GPU would show in a workflow's peak.
LARGE_BYTES = 64 << 20


def _span(x: Tensor) -> Tensor:
    """All the memory from x's first element to its last."""
    return x.as_strided((1 + sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True)),), (1,))


def _twin(x: Tensor) -> Tensor:
    """A copy with the same strides and alignment, so that a kernel runs in the same configuration on it."""
    lead = x.data_ptr() % 16 // x.element_size()
    return x.new_empty(lead + len(_span(x))).as_strided(x.shape, x.stride(), lead).copy_(x)


class _Backup:
    """Copies in RAM, which cost the GPU no memory."""

    def __init__(self, spans: Sequence[Tensor]) -> None:
        self._pairs = [(span, span.to("cpu", copy=True)) for span in spans]

    def restore(self) -> None:
        for span, original in self._pairs:
            span.copy_(original)


@contextlib.contextmanager
def undone_on_error(tensors: Sequence[Tensor | None]) -> Iterator[None]:
    """For a kernel of several launches, whose first changes a state. The ops on large tensors have only one."""
    backup = _Backup([span for x in tensors if x is not None and (span := _span(x.detach())).nbytes < LARGE_BYTES])
    try:
        yield
    except Exception:
        backup.restore()
        raise


class TrialInputs:
    """Small tensors are copied for each trial. Large ones are worked on where they lie, and restored from RAM."""

    def __init__(self, call: Call, overwrites: Sequence[int], may_borrow: bool) -> None:
        self.call, self.overwritten = call, [i for i in overwrites if call[i] is not None]
        self._spans = [_span(call[i].detach()) for i in self.overwritten]
        size = sum(span.nbytes for span in self._spans)
        self._borrowed = may_borrow and size >= LARGE_BYTES
        self.nbytes = 0 if self._borrowed else size  # on the device, for each trial
        self._backup: _Backup | None = None

    def fresh(self) -> Call:
        if not self._borrowed:
            return self.call._make(_twin(arg) if i in self.overwritten else arg for i, arg in enumerate(self.call))
        self.restore()
        self._backup = self._backup or _Backup(self._spans)
        return self.call

    def restore(self) -> None:
        if self._backup is not None:
            self._backup.restore()
