"""Routes each call to its kernel, and remembers: per exact signature, per bucket, and on disk."""

import contextlib
import logging
import os
import threading
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from ..fused.runtime import nvrtc
from . import environment, gates
from .environment import Device
from .gates import Admission
from .hooks import HostHooks
from .op import Call, Op
from .policy import Settings
from .records import BlockNote, Choice, Source, Verdict, winner
from .signatures import Signatures
from .store import Store
from .tuning import selection, selection_for, timing
from .tuning.trial_inputs import undone_on_error

REPORT_SCHEMA = 1
log = logging.getLogger("sear")


def tuning_enabled() -> bool:
    return os.environ.get("SEAR_TUNE", "").lower() != "off"


def _capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _on_device(device: torch.device, run: Callable[..., Any]) -> Callable[..., Any]:
    """Triton and CUDA events use the current device, whatever the tensors are on."""
    if device.type != "cuda" or torch.cuda.device_count() == 1:
        return run

    def guarded(*args: Any) -> Any:
        with torch.cuda.device(device):
            return run(*args)

    return guarded


class Dispatcher:
    def __init__(
        self,
        hooks: HostHooks | None = None,
        open_clock: timing.OpenClock = timing.open_clock,
        describe_device: Callable[[torch.device], Device] = environment.describe_device,
        capturing: Callable[[torch.device], bool] = _capturing,
    ) -> None:
        self.hooks = hooks or HostHooks()
        self._open_clock, self._describe_device, self._capturing = open_clock, describe_device, capturing
        self._routes: Signatures[tuple[Callable[..., Any], Choice]] = Signatures()
        self._choices: dict[Any, Choice] = {}
        self._blocks: dict[tuple[int, str, str], BlockNote] = {}
        self._stores: dict[tuple[Path, Device], Store] = {}
        self._lock = threading.RLock()
        self._thread = threading.local()
        self.clearings = 0  # whoever keeps choices in a CUDA graph watches this

    def call(self, op: Op, settings: Settings, call: Call) -> Any:
        context = op, settings, environment.host_flags(), torch.is_grad_enabled()
        route = self._routes.find(context, call)
        if route is None:
            # Tuning is here, and so is whatever a kernel or its library makes once and keeps, such as a codebook.
            with self._lock, self.unrecorded(call[0].device):
                return _on_device(call[0].device, self._first_call)(context, op, settings, call)
        route[1].calls += 1
        return route[0](call)

    def settled(self, op: Op, settings: Settings, call: Call) -> Choice | None:
        """The choice that has served such a call in this process. If there has been none, this one is made first."""
        context = op, settings, environment.host_flags(), torch.is_grad_enabled()
        if (route := self._routes.find(context, call)) is None:
            self.call(op, settings, call)
            route = self._routes.find(context, call)
        return route[1] if route else None

    def choose(self, op: Op, settings: Settings, call: Call) -> Choice:
        """What `call` would run, for a caller that runs it itself. The op's results are left as they are."""
        admission = self.admit(op, settings, call)
        with self._lock:
            if (choice := self._known(admission)) is None:
                with self.unrecorded(call[0].device):
                    choice = _on_device(call[0].device, self._select)(admission, call)
        choice.calls += 1
        return choice

    def admit(self, op: Op, settings: Settings, call: Call) -> Admission:
        return gates.admit(op, settings, call, self._describe_device(call[0].device))

    def needs_selection(self, admission: Admission) -> bool:
        """Asking makes and records no choice."""
        return self._decided(admission) is None and bool(admission.eligible) and not self._saved(admission)

    def kernel(self, op: Op, name: str, device: torch.device) -> Callable[[Call], Any]:
        """For a caller that has asked `choose`, and runs a candidate which passed."""
        return _on_device(device, op.named(name).kernel)

    def unrecorded(self, device: torch.device) -> contextlib.AbstractContextManager[object]:
        """For what outlives a layer. The host's pause waits for the GPU, which no capture would survive."""
        return contextlib.nullcontext() if self._capturing(device) else self.hooks.unrecorded()

    def choices(self) -> list[Choice]:
        return list(self._choices.values())

    def counts(self) -> dict[Any, int]:
        """Each choice's calls so far."""
        return {slot: choice.calls for slot, choice in list(self._choices.items())}

    def used_since(self, counts: dict[Any, int]) -> dict[Any, Choice]:
        return {slot: choice for slot, choice in list(self._choices.items()) if choice.calls > counts.get(slot, 0)}

    @contextlib.contextmanager
    def watching(self) -> Iterator[list[Choice]]:
        """Gives a list that, at the end, holds the choices that were used meanwhile."""
        before = self.counts()
        used: list[Choice] = []
        yield used
        used += self.used_since(before).values()

    @contextlib.contextmanager
    def frozen(self) -> Iterator[None]:
        """On this thread, use known choices or the baseline, and neither tune nor save."""
        before = getattr(self._thread, "frozen", False)
        self._thread.frozen = True
        try:
            yield
        finally:
            self._thread.frozen = before

    def note(self, note: BlockNote) -> None:
        self._blocks[note.instance, note.model, note.block] = note

    def notes(self) -> list[BlockNote]:
        return list(self._blocks.values())

    def drop_notes(self, instance: int) -> None:
        self._blocks = {key: note for key, note in self._blocks.items() if note.instance != instance}

    def store(self, device: torch.device) -> Store | None:
        """For a choice that is made above the ops. None if nothing is saved."""
        return self._store(self._describe_device(device))

    def forget(self) -> None:
        """Drop what this process knows. Saved choices stay on disk."""
        with self._lock:
            self._routes.clear()
            self._choices.clear()
            self._blocks.clear()

    def clear(self, device: torch.device) -> int:
        """Have every kernel chosen again, and count the saved choices that were deleted."""
        with self._lock:
            store = self._folder(self._describe_device(device))
            removed = store.clear() if store else 0
            self._routes.clear()
            self._choices.clear()
            self.clearings += 1
        return removed

    def saved(self, device: torch.device) -> dict[str, Any]:
        store = self._folder(self._describe_device(device))
        survey = store.survey() if store else {"problem": None, "others": 0, "damaged": 0, "saved": []}
        return {"folder": store and str(store.root), "tuning": tuning_enabled(), **survey}

    def report(self, device: torch.device) -> dict[str, Any]:
        card = self._describe_device(device)
        return {
            "schema": REPORT_SCHEMA,
            "device": environment.device_report(card),
            "backends": environment.backends_report(card),
            "ops": [choice.reported() for choice in self.choices()],
            "blocks": [asdict(note) for note in self.notes()],
            "forgotten": self.clearings,
        }

    def _first_call(self, context: Any, op: Op, settings: Settings, call: Call) -> Any:
        admission = self.admit(op, settings, call)
        if (known := self._known(admission)) is not None:
            settled = known.chosen == op.baseline.name or self._capturing(call[0].device)
            try:
                with undone_on_error([] if settled else [call[i] for i in op.overwrites]):
                    return self._run_and_route(context, admission, known, call)
            except Exception as error:
                if known.chosen == op.baseline.name or self.hooks.is_out_of_memory(error):
                    raise
            # The remembered kernel does not run here and now, as when Triton has lost its compiler.
            self._routes.drop(lambda route: route[1] is known)
        return self._run_and_route(context, admission, self._select(admission, call), call)

    def _known(self, admission: Admission) -> Choice | None:
        if (choice := self._decided(admission)) is not None:
            return choice
        if not admission.eligible:
            only = Verdict(admission.op.baseline.name, "chosen", "no other candidate can serve this call")
            return self._record(admission, "only candidate", [only])
        saved = self._saved(admission)
        return self._record(admission, "saved", saved) if saved else None

    def _decided(self, admission: Admission) -> Choice | None:
        choice = self._choices.get(admission.slot)
        return None if choice is None or choice.source == "undecided" else choice

    def _saved(self, admission: Admission) -> list[Verdict] | None:
        store = self._store(admission.card)
        return store.load(admission.key, admission.by_name) if store else None

    def _select(self, admission: Admission, call: Call) -> Choice:
        op, eligible = admission.op, admission.eligible
        if getattr(self._thread, "frozen", False) or self._capturing(call[0].device):
            reason = "nothing is tuned during tracing or CUDA-graph capture"
            return self._record(admission, "undecided", selection.undecided(op, eligible, reason))
        with torch.no_grad():
            source, verdicts = selection_for(admission, call, self.hooks).run(self._open_clock, tuning_enabled())
        if source == "timed" and (store := self._store(admission.card)):
            standing = store.save(admission.key, verdicts)
            if standing is not verdicts:
                source, verdicts = "saved", standing
        choice = self._record(admission, source, verdicts)
        log.debug("Sear: %s (%s) runs on %s, %s", op.name, choice.key, choice.chosen, choice.source)
        return choice

    def _record(self, admission: Admission, source: Source, verdicts: list[Verdict]) -> Choice:
        slot, key = admission.slot, admission.key
        chosen = winner(verdicts)
        calls = self._choices[slot].calls if slot in self._choices else 0
        candidates, allocates = verdicts + admission.refused, admission.by_name[chosen].allocates
        choice = Choice(key["op"], key["bucket"], *admission.settings, chosen, source, calls, candidates, allocates)
        self._choices[slot] = choice
        return choice

    def _run_and_route(self, context: Any, admission: Admission, choice: Choice, call: Call) -> Any:
        run = admission.by_name[choice.chosen].kernel
        result = run(call)
        choice.calls += 1
        if choice.source != "undecided":
            self._routes.add(context, call, (_on_device(call[0].device, run), choice))
        return result

    def _store(self, card: Device) -> Store | None:
        return self._folder(card) if tuning_enabled() else None

    def cache_dir(self) -> Path | None:
        return Path(folder) if (folder := os.environ.get("SEAR_CACHE_DIR")) else self.hooks.cache_dir()

    def _folder(self, card: Device) -> Store | None:
        if (root := self.cache_dir()) is None:
            return None
        if (root, card) not in self._stores:
            self._stores[root, card] = Store(root.absolute(), environment.fingerprint(card))
        return self._stores[root, card]


DISPATCHER = Dispatcher()
nvrtc.saved_in = DISPATCHER.cache_dir
