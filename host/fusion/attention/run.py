"""The attention calls of one sampling run: which kernel each takes, and which layer it belongs to."""

import collections
import functools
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
from ....fused.attention.norm_rope import NormRope
from ....ops import attention
from ....ops.attention import OP
from . import calls

# What the host says of the block that is running. Calls that agree in all of it are told apart by their order.
_PLACE = ("block_type", "block", "block_index", "transformer_index")
MOST_UNCHECKED_CALLS = 10
PENDING_GAIN_US = 20  # the least that doing without the norm's own pass saves


class _Exact(NamedTuple):
    choice: Choice
    kernel: Callable[[Attention], Tensor]


class _Lossy(NamedTuple):
    choice: Choice
    kernels: list[Kernel]
    interval: int
    exact: _Exact | None  # if an exact kernel has won among the lossy ones, too


class Pending:
    """A norm and RoPE that q and k have yet to get. Sear's kernels take it along. For any other it is applied."""

    def __init__(self, wanted: NormRope, apply: Callable[[], None]) -> None:
        self.wanted: NormRope | None = wanted
        self._apply = apply

    def apply(self) -> None:
        if self.wanted is not None:
            self._apply()
            self.wanted = None


class Run:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._strict = settings, settings._replace(precision="strict")
        self._exact: Signatures[_Exact] = Signatures()
        self._lossy: Signatures[_Lossy] = Signatures()
        self._seen: collections.Counter[Hashable] = collections.Counter()
        self._pending: Pending | None = None  # during a call
        self.layers = Layers(attention.BOUND, self._errors)
        self.checks_layers = settings.precision == "fast"

    def begin_forward(self) -> None:
        self._seen.clear()

    def attend(self, call: Attention, options: Mapping[str, Any], may_be_lossy: bool) -> Tensor | None:
        """None where the host's own function is the one to run."""
        baseline, exact = call.baseline, None
        if self.checks_layers and may_be_lossy:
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

    def takes_pending(self, call: Attention, options: Mapping[str, Any]) -> bool:
        if not self.checks_layers:
            return False
        lossy = self._lossy.find((True,), call) or self._choose_lossy(call, options, pending=True)
        return bool(lossy.kernels) and lossy.kernels[0].name in attention.PLANS

    def attend_pending(self, call: Attention, options: Mapping[str, Any], pending: Pending) -> Tensor:
        """For a call that `takes_pending`."""
        lossy, self._pending = self._lossy.find((True,), call), pending
        assert lossy is not None
        try:
            out: Tensor | None = self.layers.run(self._layer(call, options), lossy.kernels, lossy.interval, call)
        finally:
            self._pending = None
        if out is not None:
            lossy.choice.calls += 1
            return out
        pending.apply()
        out = self.attend(
            call := call._replace(baseline=calls.EXACT) if calls.LOSSY[call.baseline] else call, options, False
        )
        return OP.baseline.kernel(call) if out is None else out

    def _with_pending(self, kernel: Kernel, call: Attention) -> Any:
        pending = self._pending
        if pending is not None and kernel.name in attention.PLANS:
            return kernel.run(call, pending.wanted)
        if pending is not None:
            pending.apply()
        return kernel.run(call)

    def _errors(self, call: Attention, out: Tensor, turn: int) -> tuple[float, float]:
        if self._pending is not None:
            self._pending.apply()
        return attention.sampled_errors(call, out, turn)

    def _choose(self, settings: Settings, call: Attention) -> Choice:
        choice = DISPATCHER.choose(OP, settings, call)
        choice.calls -= 1  # they are counted as they run
        return choice

    def _choose_exact(self, call: Attention) -> _Exact:
        choice = self._choose(self._strict, call)
        self._exact.add((), call, route := _Exact(choice, DISPATCHER.kernel(OP, choice.chosen, call.q.device)))
        return route

    def _choose_lossy(self, call: Attention, options: Mapping[str, Any], pending: bool = False) -> _Lossy:
        choice = self._choose(self._settings, call)
        kernels = worth_trying(OP, choice, call.q.device, calls.LOSSY[call.baseline], PENDING_GAIN_US * pending)
        if pending:
            kernels = [Kernel(each.name, functools.partial(self._with_pending, each)) for each in kernels]
        exact = None
        if not (kernels or calls.LOSSY[call.baseline] or OP.named(choice.chosen).lossy):
            exact = _Exact(choice, DISPATCHER.kernel(OP, choice.chosen, call.q.device))
        self._lossy.add((True,) * pending, call, route := _Lossy(choice, kernels, _interval(call, options), exact))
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
