"""The attention calls of one sampling run: which kernel each takes, and which layer it belongs to."""

import collections
import math
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ....dispatch import DISPATCHER, Settings
from ....dispatch.each_layer import Kernel, Layers, worth_trying
from ....dispatch.records import Choice
from ....dispatch.signatures import Signatures
from ....fused.attention.arguments import Attention
from ....ops import attention
from ....ops.attention import OP
from . import calls

# What the host says of the block that is running. Calls that agree in all of it are told apart by their order.
_PLACE = ("block_type", "block", "block_index", "transformer_index")
MOST_UNCHECKED_CALLS = 10


class _Exact(NamedTuple):
    choice: Choice
    kernel: Callable[[Attention], Tensor]


class _Lossy(NamedTuple):
    choice: Choice
    kernels: list[Kernel]
    interval: int
    exact: _Exact | None  # if an exact kernel has won among the lossy ones, too


class Run:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._strict = settings, settings._replace(precision="strict")
        self._exact: Signatures[_Exact] = Signatures()
        self._lossy: Signatures[_Lossy] = Signatures()
        self._seen: collections.Counter[Hashable] = collections.Counter()
        self.layers = Layers(attention.BOUND, attention.sampled_errors)
        self._checks_layers = settings.precision == "fast"

    def begin_forward(self) -> None:
        self._seen.clear()

    def attend(self, call: Attention, options: Mapping[str, Any], may_be_lossy: bool) -> Tensor | None:
        """None where the host's own function is the one to run."""
        baseline, exact = call.baseline, None
        if self._checks_layers and may_be_lossy:
            lossy = self._lossy.find((), call) or self._choose_lossy(call, options)
            if lossy.kernels:
                out: Tensor | None = self.layers.run(self._layer(call, options), lossy.kernels, lossy.interval, call)
                if out is not None:
                    lossy.choice.calls += 1
                    return out
                may_be_lossy = False
            exact = lossy.exact
        if calls.LOSSY[baseline] and not may_be_lossy:
            call = call._replace(baseline=calls.EXACT)
        exact = exact or self._exact.find((), call) or self._choose_exact(call)
        exact.choice.calls += 1
        return None if exact.choice.chosen == OP.baseline.name and call.baseline == baseline else exact.kernel(call)

    def _choose(self, settings: Settings, call: Attention) -> Choice:
        choice = DISPATCHER.choose(OP, settings, call)
        choice.calls -= 1  # they are counted as they run
        return choice

    def _choose_exact(self, call: Attention) -> _Exact:
        choice = self._choose(self._strict, call)
        self._exact.add((), call, route := _Exact(choice, DISPATCHER.kernel(OP, choice.chosen, call.q.device)))
        return route

    def _choose_lossy(self, call: Attention, options: Mapping[str, Any]) -> _Lossy:
        choice = self._choose(self._settings, call)
        kernels = worth_trying(OP, choice, call.q.device, calls.LOSSY[call.baseline])
        exact = None
        if not (kernels or calls.LOSSY[call.baseline] or OP.named(choice.chosen).lossy):
            exact = _Exact(choice, DISPATCHER.kernel(OP, choice.chosen, call.q.device))
        self._lossy.add((), call, route := _Lossy(choice, kernels, _interval(call, options), exact))
        return route

    def _layer(self, call: Attention, options: Mapping[str, Any]) -> Hashable:
        prompts = tuple(options.get("cond_or_uncond", ()))
        place = (*(repr(options.get(key)) for key in _PLACE), prompts, call.q.shape, call.k.shape, call.q.stride())
        self._seen[place] += 1
        return place, self._seen[place]


def _interval(call: Attention, options: Mapping[str, Any]) -> int:
    """A check waits for the GPU, which a long layer hardly feels. A short run is still checked in its middle."""
    by_size = min(round(math.sqrt(1e14 / call.operations)), MOST_UNCHECKED_CALLS)
    sigmas = options.get("sample_sigmas")
    return max(min(by_size, len(sigmas) // 2 if isinstance(sigmas, torch.Tensor) else by_size), 1)
