"""The calls of the network in one sampling run: each is made as it is, or rehearsed and recorded, or replayed."""

import contextlib
import dataclasses
import functools
import math
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import comfy.model_management
import torch
from torch.utils._pytree import tree_leaves

from ....dispatch import DISPATCHER, environment, graphs
from ....dispatch.each_layer import Layer
from ....dispatch.tuning.selection import summary
from ....fused.linear import ahead
from ... import spare
from ...int8.run import Run as Int8Run
from ...packed.decoded import Decoded
from ..attention.run import Run as AttentionRun
from ..dit.schedule import Schedule
from .inputs import Inputs
from .recording import Recording
from .rehearsal import WAITS, Rehearsal
from .residence import Residence
from .room import Room
from .verdict import LONGEST_S, Verdict, timed

MOST_KINDS, MOST_REHEARSALS = 4, 3
FREE_TURNS, REPLAYS_PER_TURN = 2, 4  # on a full card


@dataclasses.dataclass
class _Kind:
    """The calls that one graph could serve."""

    calls: int = 0
    rehearsals: int = 0
    obstacle: str | None = None
    lossy: list[Layer] = dataclasses.field(default_factory=list)  # their attention layers that are checked
    recording: Recording | None = None
    pinned_bytes: float = math.inf  # of the weights, for it
    repeated: bool = False  # whether one came after a recording

    @property
    def is_due(self) -> bool:
        return any(layer.is_due for layer in self.lossy)

    def note_change(self) -> None:
        if self.rehearsals >= MOST_REHEARSALS:
            self.obstacle = "its weights or patches change during the run"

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
    schedule: Schedule
    sigmas: object  # one object for all calls of a step
    steps: int  # of the run

    @property
    def latent(self) -> Sequence[int]:
        return self.inputs.tensors[0].shape

    def begin(self) -> None:
        if self.attention is not None:
            self.attention.begin_forward()

    def eagerly(self) -> Any:
        return self.network(*self.inputs.args, **self.inputs.kwargs)


class Run:
    def __init__(self, patcher: Any, verdicts: dict[Hashable, Verdict], decoded: Decoded | None) -> None:
        self._model, self._device, self._loaded_bytes = patcher.model, patcher.load_device, patcher.loaded_size
        self._verdicts, self._decoded, self._room = verdicts, decoded, Room(patcher)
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

    def result_of(self, call: Call) -> Any:
        self.calls += 1
        self._step, self._sigmas = self._step + (call.sigmas is not self._sigmas), call.sigmas
        call.begin()
        key = call.inputs.key, environment.host_flags()
        if key not in self._kinds and len(self._kinds) < MOST_KINDS and call.inputs.tensors:
            self._kinds[key] = _Kind()
        kind, verdict = self._kinds.get(key), self._verdicts.get(call.inputs.size)
        if kind is None or (verdict is not None and not verdict.is_short):
            self._room.for_call()
            return call.eagerly()
        kind.calls += 1
        checks = kind.calls > 1 and (kind.is_due or bool(call.int8 and call.int8.is_due))
        if verdict is not None and kind.recording is not None and not checks and call.schedule.prepare():
            with self._residence.held(kind.pinned_bytes) as held:
                if held and (result := self._replayed(kind, verdict, call)) is not None:
                    return result
        self._room.for_call()
        if kind.calls == 1 and (verdict is None or verdict.may_not_recur):  # it may choose kernels, too
            return kind.eagerly(call)
        return self._repeated(kind, verdict, call, checks)

    def _repeated(self, kind: _Kind, verdict: Verdict | None, call: Call, checks: bool) -> Any:
        """In this run or an earlier one."""
        ample = self._room.is_ample(call.latent)
        next_checks = any(layer.kernels and (layer.calls + 1) % layer.interval == 0 for layer in kind.lossy)
        with self._residence.held() if ample else self._mostly_held(call.latent) as held:
            usual = held and not (checks or next_checks) and (ample or self._may_share(verdict, call))
            if usual and (verdict is None or self._may_pay(kind, verdict, call)) and call.schedule.prepare():
                return self._rehearsed(kind, call, ample)
            return kind.eagerly(call)

    def _mostly_held(self, latent: Sequence[int]) -> contextlib.AbstractContextManager[bool]:
        """For a call on a full card. Dynamic VRAM can still evict as much as it may need."""
        needed = self._model.memory_required(latent) + ahead.SCRATCH_BYTES
        return self._residence.held(self._loaded_bytes() - needed)

    def _may_share(self, verdict: Verdict | None, call: Call) -> bool:
        """Which weights fit shows only after the first step."""
        if self._step == 1 or (verdict is not None and verdict.cannot_share):
            return False
        return self._room.may_be_shared(call.latent) and self._residence.extent(call.schedule.unused) is not None

    def _may_pay(self, kind: _Kind, verdict: Verdict, call: Call) -> bool:
        if obstacle := call.inputs.obstacle or verdict.obstacle or kind.obstacle:
            self.obstacle = obstacle if verdict.waits_for_cpu else self.obstacle
            return False
        return verdict.pays(call.steps - self._step)

    def _rehearsed(self, kind: _Kind, call: Call, ample: bool) -> Any:
        inputs, choices, verdict = call.inputs, len(DISPATCHER.choices()), self._verdicts.get(call.inputs.size)
        rehearsal, recording, earlier = Rehearsal(self._residence.modules), None, torch.cuda.Event()
        if inputs.obstacle is None:
            recording = Recording(inputs)
        earlier.record()
        with (
            contextlib.nullcontext() if ample else self._room.sharing(),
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
            with self._held_to_record(kind, call, ample) as held:
                if held:
                    self._record(kind, verdict, call, recording, rehearsal, result)
        return result

    @contextlib.contextmanager
    def _held_to_record(self, kind: _Kind, call: Call, ample: bool) -> Iterator[bool]:
        """Gives whether the memory and the weights are still there after the rehearsal."""
        pinned = math.inf if ample else self._residence.extent(call.schedule.served)
        if pinned is None or (ample and not self._room.is_ample(call.latent)):
            yield False
            return
        with self._residence.held(pinned) as held:
            if held:
                kind.recording, kind.pinned_bytes = None, pinned
            yield held

    def _record(
        self, kind: _Kind, verdict: Verdict, call: Call, recording: Recording, rehearsal: Rehearsal, like: Any
    ) -> None:
        residence, network, lossy, keepers = self._residence, call.network, kind.lossy, (call.int8, self._decoded)
        schedule, ample, start = call.schedule, kind.pinned_bytes == math.inf, time.perf_counter()

        def decoding_ahead(*args: Any, **kwargs: Any) -> Any:
            with ahead.decoding(residence.device, residence.settled() if ample else ()), spare.recording():
                return network(*args, **kwargs)

        def addresses() -> Any:
            changes = [keeper.changes for keeper in keepers if keeper is not None]
            return residence.addresses(), [len(layer.kernels) for layer in lossy], changes, schedule.prepared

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
        comfy.model_management.throw_exception_if_processing_interrupted()
        recording, kind.recording, kind.repeated = kind.recording, None, True
        assert recording is not None
        if self._room.turns > FREE_TURNS + self.replays // REPLAYS_PER_TURN:
            kind.obstacle, verdict.cannot_share = "the card is full, and other calls need its memory in between", True
            return None
        if not recording.take(call.inputs):
            kind.note_change()
            return None
        if verdict.gain_s is None:
            return self._tried(kind, verdict, call, recording)
        if (result := self._launched(kind, recording)) is not None:
            kind.recording, self.replays = recording, self.replays + 1
            recording.replay.count()
        return result

    def _launched(self, kind: _Kind, recording: Recording) -> Any:
        with self._room.for_graph():
            try:
                result = recording.result()
            except RuntimeError as error:  # under cudaMallocAsync, a graph gets its memory as it is launched
                kind.obstacle = f"it could not be replayed ({summary(error)})"
                return None
        if result is None:
            kind.note_change()
        return result

    def _tried(self, kind: _Kind, verdict: Verdict, call: Call, recording: Recording) -> Any:
        """On other inputs than the recorded call's."""
        self._room.for_call()
        with timed(self._device) as eager:
            expected = call.eagerly()
        with timed(self._device) as first:
            result = self._launched(kind, recording) if recording.replay.is_valid() else None
        if result is None:
            return expected
        with timed(self._device) as again, self._room.for_graph():
            recording.replay.launch()
        if not all(map(torch.equal, tree_leaves(result), tree_leaves(expected))):
            verdict.obstacle = "a replay does not give the same bytes"
        else:
            verdict.settle(first, eager, again)
            kind.recording = recording if again.total < eager.total else None
        return expected
