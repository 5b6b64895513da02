"""The calls of the network in one sampling run: each is made as it is, or rehearsed and recorded, or replayed."""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import comfy.model_management
import torch
from torch.utils._pytree import tree_leaves

from ....dispatch import DISPATCHER, environment, graphs
from ....dispatch.each_layer import Layer
from ....dispatch.tuning.selection import summary
from ....fused.linear import ahead
from ... import compat, spare
from ...int8.run import Run as Int8Run
from ...packed.decoded import Decoded
from ..attention.run import Run as AttentionRun
from .inputs import Inputs
from .recording import Recording
from .rehearsal import WAITS, Rehearsal
from .residence import Residence
from .verdict import LONGEST_S, Verdict, timed

MOST_KINDS, MOST_REHEARSALS = 4, 3
SPARE_BYTES = 512 << 20


@dataclasses.dataclass
class _Kind:
    """The calls that one graph could serve."""

    calls: int = 0
    rehearsals: int = 0
    obstacle: str | None = None
    lossy: list[Layer] = dataclasses.field(default_factory=list)  # their attention layers that are checked
    recording: Recording | None = None
    repeated: bool = False  # whether one came after a recording

    @property
    def is_due(self) -> bool:
        return any(layer.is_due for layer in self.lossy)

    def eagerly(self, call: "Call") -> Any:
        """The first one checks the lossy layers."""
        layers = call.attention.layers if call.attention is not None and self.calls == 1 else ()
        before = {id(layer): layer.calls for layer in layers}
        result = call.eagerly()
        self.lossy += [layer for layer in layers if layer.calls != before.get(id(layer))]
        return result


@dataclasses.dataclass
class Call:
    network: Callable[..., Any]
    inputs: Inputs
    attention: AttentionRun | None
    int8: Int8Run | None
    sigmas: object  # one object for all calls of a step
    steps: int  # of the run

    def begin(self) -> None:
        if self.attention is not None:
            self.attention.begin_forward()

    def eagerly(self) -> Any:
        return self.network(*self.inputs.args, **self.inputs.kwargs)


class Run:
    def __init__(self, patcher: Any, verdicts: dict[Hashable, Verdict], decoded: Decoded | None) -> None:
        self._model, self._device, self._loaded_bytes = patcher.model, patcher.load_device, patcher.loaded_size
        self._verdicts, self._decoded = verdicts, decoded
        self._kinds: dict[Hashable, _Kind] = {}
        self._recorded: list[tuple[_Kind, Verdict]] = []
        self._step, self._sigmas = 0, object()
        self.calls = self.replays = 0
        self.obstacle: str | None = None  # that has kept a call which waits for the CPU from being replayed

    @functools.cached_property
    def _residence(self) -> Residence:
        return Residence(self._model, self._model.diffusion_model, self._device)

    def close(self) -> None:
        if self._recorded:
            with timed(self._device) as clock:
                for kind, _ in self._recorded:
                    kind.recording = None
                graphs.give_back(self._device)
            for kind, verdict in self._recorded:
                verdict.release_s, verdict.may_not_recur = clock.total, verdict.may_not_recur or not kind.repeated

    def _follow(self, sigmas: object) -> None:
        self._step, self._sigmas = self._step + (sigmas is not self._sigmas), sigmas

    def unreplayed(self, latent: Sequence[int], sigmas: object) -> contextlib.AbstractContextManager[object]:
        """Around a call that no graph could hold. The first step may choose kernels, which takes more memory."""
        self._follow(sigmas)
        return self._mostly_held(latent) if self._step > 1 else contextlib.nullcontext()

    def result_of(self, call: Call) -> Any:
        self.calls += 1
        self._follow(call.sigmas)
        call.begin()
        key = call.inputs.key, environment.host_flags()
        if key not in self._kinds and len(self._kinds) < MOST_KINDS and call.inputs.tensors:
            self._kinds[key] = _Kind()
        kind, verdict = self._kinds.get(key), self._verdicts.get(call.inputs.size)
        if kind is None or (verdict is not None and not verdict.is_short):
            return call.eagerly()
        kind.calls += 1
        if kind.calls == 1 and (verdict is None or verdict.may_not_recur):  # it may choose kernels, too
            return kind.eagerly(call)
        if kind.recording is None and not self._has_room(call):
            with self._mostly_held(call.inputs.tensors[0].shape):
                return kind.eagerly(call)
        return self._repeated(kind, verdict, call)

    def _repeated(self, kind: _Kind, verdict: Verdict | None, call: Call) -> Any:
        """In this run or an earlier one."""
        with self._residence.held() as held:
            if not held or (kind.calls > 1 and (kind.is_due or (call.int8 and call.int8.is_due))):
                return kind.eagerly(call)
            if verdict is not None and (result := self._replayed(kind, verdict, call)) is not None:
                return result
            next_is_due = any(layer.kernels and (layer.calls + 1) % layer.interval == 0 for layer in kind.lossy)
            if not next_is_due and (verdict is None or self._may_pay(kind, verdict, call)):
                return self._rehearsed(kind, call)
            return kind.eagerly(call)

    def _mostly_held(self, latent: Sequence[int]) -> contextlib.AbstractContextManager[bool]:
        """For a call on a full card. Dynamic VRAM can still evict as much as it may need."""
        needed = self._model.memory_required(latent) + ahead.SCRATCH_BYTES
        return self._residence.held(self._loaded_bytes() - needed)

    def _has_room(self, call: Call) -> bool:
        """A graph's activations are beside those of the other calls, and dynamic VRAM evicts nothing for them."""
        free = torch.cuda.mem_get_info(self._device)[0] - compat.reserved_bytes()
        needed = 2 * self._model.memory_required(call.inputs.tensors[0].shape)
        return bool(free >= needed + ahead.SCRATCH_BYTES + SPARE_BYTES)

    def _may_pay(self, kind: _Kind, verdict: Verdict, call: Call) -> bool:
        if obstacle := call.inputs.obstacle or verdict.obstacle or kind.obstacle:
            self.obstacle = obstacle if verdict.waits_for_cpu else self.obstacle
            return False
        return verdict.pays(call.steps - self._step)

    def _rehearsed(self, kind: _Kind, call: Call) -> Any:
        inputs, choices, verdict = call.inputs, len(DISPATCHER.choices()), self._verdicts.get(call.inputs.size)
        rehearsal, recording, earlier = Rehearsal(self._residence.modules), None, torch.cuda.Event()
        if inputs.obstacle is None:
            recording = Recording(inputs)
        earlier.record()
        with (
            timed(self._device) if verdict is None else contextlib.nullcontext() as clock,
            rehearsal.watching(self._device),
        ):
            result = kind.eagerly(call)
        if len(DISPATCHER.choices()) != choices:  # so this call was like no other
            return result
        checked = kind.calls == 1 and bool(kind.lossy or (call.int8 and call.int8.outcome))
        obstacle, kind.rehearsals = rehearsal.obstacle(may_read=checked), kind.rehearsals + 1
        if checked and obstacle:  # which may be of the checks alone
            return result
        if not self._residence.patches_are_on_the_card():
            obstacle = obstacle or "a patch to its weights is copied or merged on each step"
        if obstacle == WAITS and kind.rehearsals < MOST_REHEARSALS and (clock is None or clock.total <= LONGEST_S):
            return result  # perhaps only for weights that are there from now on
        if verdict is None:
            assert clock is not None
            verdict = self._verdicts[inputs.size] = Verdict(clock)
        if obstacle == WAITS and verdict.gain_s is None:  # as it will in the next run
            verdict.obstacle = obstacle
        kind.obstacle = obstacle
        if recording is not None and verdict.is_short and not kind.is_due and self._may_pay(kind, verdict, call):
            # Dynamic VRAM waits for the GPU whenever it is short of memory, which no capture survives.
            earlier.synchronize()
            with self._residence.held() as still_held:
                if still_held and self._has_room(call):
                    self._record(kind, verdict, call, recording, rehearsal, result)
        return result

    def _record(
        self, kind: _Kind, verdict: Verdict, call: Call, recording: Recording, rehearsal: Rehearsal, like: Any
    ) -> None:
        residence, network, lossy, keepers = self._residence, call.network, kind.lossy, (call.int8, self._decoded)
        start = time.perf_counter()

        def decoding_ahead(*args: Any, **kwargs: Any) -> Any:
            with ahead.decoding(residence.device, residence.settled()), spare.recording():
                return network(*args, **kwargs)

        def addresses() -> Any:
            changes = [keeper.changes for keeper in keepers if keeper is not None]
            return residence.addresses(), [len(layer.kernels) for layer in lossy], changes

        self._recorded.append((kind, verdict))
        call.begin()
        try:
            recording.record(decoding_ahead, like, rehearsal, addresses, lossy)
        except Exception as error:
            kind.obstacle = f"it could not be recorded ({summary(error)})"
        else:
            kind.recording, verdict.recording_s = recording, time.perf_counter() - start

    def _replayed(self, kind: _Kind, verdict: Verdict, call: Call) -> Any:
        """None if the call is yet to be made."""
        if (recording := kind.recording) is None:
            return None
        comfy.model_management.throw_exception_if_processing_interrupted()
        kind.recording, kind.repeated = None, True
        try:
            with timed(self._device) if verdict.gain_s is None else contextlib.nullcontext() as first:
                result = recording.result_for(call.inputs)
        except RuntimeError as error:  # under cudaMallocAsync, a graph gets its memory as it is launched
            kind.obstacle = f"it could not be replayed ({summary(error)})"
            return None
        if result is None:
            if kind.rehearsals >= MOST_REHEARSALS:
                kind.obstacle = "its weights or patches change during the run"
            return None
        if first is None:
            kind.recording, self.replays = recording, self.replays + 1
            recording.replay.count()
            return result
        # The trial, on other inputs than the recorded call's.
        with timed(self._device) as eager:
            expected = call.eagerly()
        with timed(self._device) as again:
            recording.replay.launch()
        if not all(map(torch.equal, tree_leaves(result), tree_leaves(expected))):
            verdict.obstacle = "a replay does not give the same bytes"
        else:
            verdict.settle(first, eager, again)
            kind.recording = recording if again.total < eager.total else None
        return expected
