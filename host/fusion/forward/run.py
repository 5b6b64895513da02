"""The calls of the network in one sampling run: each is made as it is, rehearsed, recorded or replayed."""

import contextlib
import dataclasses
import functools
import math
import time
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import comfy.model_management
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ....dispatch import DISPATCHER, environment, graphs
from ....dispatch.each_layer import Layer
from ....dispatch.tuning.selection import MARGIN, summary
from ....fused.linear.ahead import DecodeAhead
from ....fused.linear.reference import SCRATCH_BYTES
from ..attention.run import Run as AttentionRun
from .inputs import Inputs
from .recording import Recording
from .rehearsal import WAITS, Rehearsal
from .residence import Residence

LONGEST_S = 1.0  # Python's share of a longer call is small, and so is that of the decoding
KEEPS_UP = 0.25  # if the GPU has this share of a call left when Python is done, it has not been waiting
MOST_KINDS, MOST_REHEARSALS, LEAST_CALLS = 4, 3, 2
SPARE_BYTES = 512 << 20
AHEAD = True


@dataclasses.dataclass
class Verdict:
    """On calls of one size, for as long as the model is loaded."""

    waits_for_cpu: bool
    short: bool = True
    obstacle: str | None = None
    gain_s: float | None = None  # of a replay, once one has given the same bytes as the call
    cost_s: float = 0.0  # of recording

    def pays(self, replays: int) -> bool:
        return replays >= LEAST_CALLS if self.gain_s is None else replays * self.gain_s > self.cost_s


@dataclasses.dataclass
class _Kind:
    """The calls that one graph could serve."""

    roomy: bool
    calls: int = 0
    rehearsals: int = 0
    obstacle: str | None = None
    rehearsed: tuple[Rehearsal, Any] | None = None  # with its result
    lossy: list[Layer] = dataclasses.field(default_factory=list)
    recording: Recording | None = None


class Run:
    def __init__(self, model: Any, device: torch.device, verdicts: dict[Hashable, Verdict]) -> None:
        self._model, self._device, self._verdicts = model, device, verdicts
        self._kinds: dict[Hashable, _Kind] = {}
        self._ahead: DecodeAhead | None = None
        self._recorded = False
        self.calls = self.replays = 0
        self.obstacle: str | None = None  # that has kept a call which waits for the CPU from being replayed

    @functools.cached_property
    def _residence(self) -> Residence:
        return Residence(self._model, self._device)

    def close(self) -> None:
        self._kinds, self._ahead = {}, None
        if self._recorded:
            graphs.give_back(self._device)

    def call(self, network: Callable[..., Any], inputs: Inputs, attention: AttentionRun | None, steps: int) -> Any:
        """`steps` is how many the run has."""
        self.calls += 1
        if attention is not None:
            attention.begin_forward()
        key = inputs.key, environment.host_flags()
        if key not in self._kinds and len(self._kinds) < MOST_KINDS and inputs.tensors:
            self._kinds[key] = _Kind(self._has_room(inputs.tensors[0]))
        kind, verdict = self._kinds.get(key), self._verdicts.get(inputs.size)
        if kind is None or not kind.roomy or (verdict is not None and not verdict.short):
            return network(*inputs.args, **inputs.kwargs)
        kind.calls += 1
        if kind.calls == 1 and (verdict is None or (attention is not None and attention.checks_layers)):
            return network(*inputs.args, **inputs.kwargs)  # which may choose kernels
        with self._residence.held() as held:
            if not held or any(layer.is_due for layer in kind.lossy):
                return network(*inputs.args, **inputs.kwargs)
            if verdict is not None and not verdict.waits_for_cpu:
                return self._decoding_ahead(network, inputs)(*inputs.args, **inputs.kwargs)
            if (result := self._replayed(kind, inputs)) is not None:
                return result
            if verdict is None or self._may_pay(kind, verdict, inputs, steps - kind.calls + 1):
                if kind.rehearsed is None or verdict is None:
                    return self._rehearse(kind, network, inputs, attention)
                return self._record(kind, verdict, network, inputs, attention)
            return network(*inputs.args, **inputs.kwargs)

    def _has_room(self, latent: Tensor) -> bool:
        """A graph's activations are beside those of the other calls, and dynamic VRAM evicts nothing for them."""
        needed = 2 * self._model.memory_required(latent.shape) + 2 * SCRATCH_BYTES + SPARE_BYTES
        return bool(torch.cuda.mem_get_info(self._device)[0] - comfy.model_management.extra_reserved_memory() >= needed)

    def _decoding_ahead(self, network: Callable[..., Any], inputs: Inputs) -> Callable[..., Any]:
        linears = [layer for layer in self._residence.packed if isinstance(layer, torch.nn.Linear)]
        if not (linears and AHEAD):
            return network
        if self._ahead is None:
            largest = max(layer.in_features * layer.out_features for layer in linears) * inputs.tensors[0].itemsize
            with DISPATCHER.unrecorded(self._device):
                self._ahead = DecodeAhead(self._device, min(largest, SCRATCH_BYTES))
        ahead, settled = self._ahead, self._residence.settled()

        def run(*args: Any, **kwargs: Any) -> Any:
            with ahead.active(settled):
                return network(*args, **kwargs)

        return run

    def _replayed(self, kind: _Kind, inputs: Inputs) -> Any:
        if kind.recording is None:
            return None
        comfy.model_management.throw_exception_if_processing_interrupted()
        if (result := kind.recording.result_for(inputs)) is None:
            kind.recording, self.obstacle = None, "its weights or patches change during the run"
            return None
        kind.recording.replay.count()
        self.replays += 1
        return result

    def _may_pay(self, kind: _Kind, verdict: Verdict, inputs: Inputs, calls_left: int) -> bool:
        if obstacle := inputs.obstacle or verdict.obstacle or kind.obstacle:
            self.obstacle = obstacle
            return False
        replays = calls_left - (kind.rehearsed is None)
        if kind.rehearsed is None and kind.rehearsals >= MOST_REHEARSALS:
            return False
        return verdict.pays(replays)

    def _rehearse(
        self, kind: _Kind, network: Callable[..., Any], inputs: Inputs, attention: AttentionRun | None
    ) -> Any:
        rehearsal, choices = Rehearsal(self._residence.modules), len(DISPATCHER.choices())
        before = {id(layer): layer.calls for layer in attention.layers} if attention else {}
        with _timed(self._device) as clock, rehearsal.watching(self._device):
            result = network(*inputs.args, **inputs.kwargs)
        kind.rehearsals += 1
        kind.lossy = [layer for layer in attention.layers if layer.calls != before.get(id(layer))] if attention else []
        obstacle = rehearsal.obstacle()
        if not self._residence.patches_are_on_the_card():
            obstacle = obstacle or "a patch to its weights is copied or merged on each step"
        if len(DISPATCHER.choices()) != choices:  # so this call was like no other
            return result
        last = obstacle != WAITS or kind.rehearsals >= MOST_REHEARSALS or clock.total > LONGEST_S
        if last and inputs.size not in self._verdicts:
            short = clock.total <= LONGEST_S
            self._verdicts[inputs.size] = Verdict(short and clock.python > (1 - KEEPS_UP) * clock.total, short)
        if obstacle is None:
            kind.rehearsed = rehearsal, result
        elif last and obstacle == WAITS:  # as it will in the next run
            self._verdicts[inputs.size].obstacle = obstacle
        elif last:
            kind.obstacle = obstacle
        return result

    def _record(
        self, kind: _Kind, verdict: Verdict, network: Callable[..., Any], inputs: Inputs, attention: AttentionRun | None
    ) -> Any:
        assert kind.rehearsed is not None
        (rehearsal, like), kind.rehearsed = kind.rehearsed, None
        residence, lossy, self._recorded = self._residence, kind.lossy, True

        def addresses() -> Any:
            return residence.addresses(), [len(layer.kernels) for layer in lossy]

        try:
            with _timed(self._device) as first:
                recording = Recording(self._decoding_ahead(network, inputs), inputs, like, rehearsal, addresses, lossy)
                result = recording.result_for(inputs)
        except Exception as error:
            kind.obstacle, result = f"it could not be recorded ({summary(error)})", None
        if attention is not None:
            attention.begin_forward()
        if result is None:
            return network(*inputs.args, **inputs.kwargs)
        if verdict.gain_s is not None:
            kind.recording, self.replays = recording, self.replays + 1
            recording.replay.count()
            return result
        with _timed(self._device) as replayed:
            recording.result_for(inputs)
        with _timed(self._device) as eager:
            expected = network(*inputs.args, **inputs.kwargs)
        if not all(map(torch.equal, tree_leaves(result), tree_leaves(expected))):
            verdict.obstacle = "a replay does not give the same bytes"
        elif replayed.total > (1 - MARGIN) * eager.total:
            verdict.waits_for_cpu = False
        else:
            verdict.gain_s, verdict.cost_s = eager.total - replayed.total, first.total - replayed.total
            kind.recording = recording
        return expected


@dataclasses.dataclass
class _Clock:
    python: float = math.inf  # seconds until the last launch
    total: float = math.inf


@contextlib.contextmanager
def _timed(device: torch.device) -> Iterator[_Clock]:
    torch.cuda.synchronize(device)
    clock, start = _Clock(), time.perf_counter()
    yield clock
    clock.python = time.perf_counter() - start
    torch.cuda.synchronize(device)
    clock.total = time.perf_counter() - start
