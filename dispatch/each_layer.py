"""Lossy kernels whose error depends on the layer, held to their bound on a sampling run's own activations.

The tuner only says which of them work on this card, and how fast. Each layer then takes the fastest that is within the
bound on its own input, and is checked again as the run goes on. A kernel that has missed in a layer stays out of it for
the rest of the run. Nothing is kept from one run to the next, so a seed gives the same bytes.
"""

import collections
import functools
import logging
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from .dispatcher import DISPATCHER
from .op import Call, Op
from .policy import Bound
from .records import Choice
from .tuning.selection import MARGIN, summary

# What a lossy kernel must save in a call, since its checks cost about as much.
LEAST_GAIN_US = 100
EXACT = "exact"
# Takes a call, its result and a count that varies the sample. Gives the relative error, and that of the worst row.
Errors = Callable[[Call, Any, int], tuple[float, float]]


class Kernel(NamedTuple):
    name: str
    run: Callable[[Call], Any]


def worth_trying(op: Op, choice: Choice, device: torch.device, lossy_baseline: bool) -> list[Kernel]:
    """The lossy kernels that passed and beat every exact one, fastest first. Of those that round alike, only one."""

    def lossy(name: str) -> bool:
        return op.named(name).lossy or (lossy_baseline and name == op.baseline.name)

    passed = [verdict for verdict in choice.candidates if verdict.status in ("chosen", "passed")]
    timed = sorted((verdict.us, verdict.name) for verdict in passed if verdict.us is not None)
    exact = min((us for us, name in timed if not lossy(name)), default=float("inf"))
    faster = [name for us, name in timed if lossy(name) and us < min(exact * (1 - MARGIN), exact - LEAST_GAIN_US)]
    imposed = [choice.chosen] * (lossy(choice.chosen) and (not timed or choice.chosen.startswith(choice.backend)))
    kinds: dict[str, str] = {}
    for name in (*imposed, *faster):
        kinds.setdefault(op.named(name).rounding or name, name)
    return [Kernel(name, DISPATCHER.kernel(op, name, device)) for name in kinds.values()]


@functools.cache
def _warn_once(name: str, error: str) -> None:
    logging.getLogger("sear").warning("Sear: %s failed and is left out: %s", name, error)


def left_out(name: str, error: Exception) -> None:
    """For a kernel that raised in a check, as when Triton has lost its compiler since the choice was saved."""
    if DISPATCHER.hooks.is_out_of_memory(error):  # or the result would depend on what memory is free
        raise error
    _warn_once(name, summary(error))


@dataclass
class Layer:
    kernels: list[Kernel]  # that have not missed
    interval: int
    calls: int = 0

    @property
    def is_due(self) -> bool:
        """Whether its next call is checked."""
        return bool(self.kernels) and self.calls % self.interval == 0


class Layers:
    """Of one sampling run."""

    def __init__(self, bound: Bound, errors: Errors) -> None:
        self._bound, self._errors = bound, errors
        self._layers: dict[Hashable, Layer] = {}

    def __iter__(self) -> Iterator[Layer]:
        return iter(self._layers.values())

    def run(self, key: Hashable, kernels: Sequence[Kernel], interval: int, call: Call) -> Any:
        """None if this layer has to run exactly. It is checked on its first call, and on each `interval`th."""
        layer = self._layers.get(key) or self._layers.setdefault(key, Layer(list(kernels), interval))
        due, turn, layer.calls = layer.is_due, layer.calls, layer.calls + 1
        if layer.kernels and not due:
            return layer.kernels[0].run(call)
        while layer.kernels:
            if (result := self._checked(layer.kernels[0], call, turn)) is not None:
                return result
            del layer.kernels[0]
        return None

    def _checked(self, kernel: Kernel, call: Call, turn: int) -> Any:
        try:
            result = kernel.run(call)
            with DISPATCHER.unrecorded(result.device):
                overall, worst_row = self._errors(call, result, turn)
        except Exception as error:
            left_out(kernel.name, error)
            return None
        return result if overall <= (self._bound.overall or overall) and worst_row <= self._bound.row else None

    def outcome(self) -> collections.Counter[str]:
        """How many layers each kernel has kept."""
        return collections.Counter(layer.kernels[0].name if layer.kernels else EXACT for layer in self._layers.values())
