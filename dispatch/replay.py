"""Owns the CUDA graph of a diffusion model's step or a language model's token, and knows when it is out of date."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, Protocol

import torch

from . import graphs
from .dispatcher import DISPATCHER


class Counted(Protocol):
    calls: int


def _set_up_cublas(device: torch.device) -> None:
    """Its two workspaces outlive a call, so they must not be made in the graph's memory."""
    square = torch.zeros((16, 16), dtype=torch.float16, device=device)
    torch.addmm(square[0], square @ square, square)


class Replay:
    def __init__(
        self,
        device: torch.device,
        work: Callable[[], Any],
        addresses: Callable[[], Any],
        more: Iterable[Counted] = (),
        allocates: bool = True,
    ) -> None:
        """Records `work`, which has run before, without running it. Work that allocates nothing cannot use cuBLAS.

        `addresses` says where all that it reads lies. A replay adds to the calls of its kernel choices, and of `more`.
        """
        warm_up = functools.partial(_set_up_cublas, device) if allocates else lambda: None
        before = [(each, each.calls) for each in (*DISPATCHER.choices(), *more)]
        try:
            with DISPATCHER.unrecorded(device):
                self._graph = graphs.capture(device, work, warm_up=warm_up)
        finally:
            self._counts = [(each, each.calls - calls) for each, calls in before if each.calls != calls]
            for each, calls in before:
                each.calls = calls
        self._addresses, self._allocates = addresses, allocates
        self._recorded = self._state()

    def _state(self) -> Any:
        return self._addresses(), DISPATCHER.clearings, self._allocates and graphs.releases

    def is_valid(self) -> bool:
        return bool(self._state() == self._recorded)

    def launch(self) -> None:
        """For a result that may be thrown away. `count` follows if it is not."""
        self._graph.replay()

    def count(self) -> None:
        for each, calls in self._counts:
            each.calls += calls
