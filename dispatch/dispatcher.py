"""Routes each call to its kernel, and remembers: per exact signature, per bucket, and on disk."""

import contextlib
import logging
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from . import environment, gates, selection, timing
from .environment import Device
from .hooks import HostHooks
from .op import Candidate, Op
from .policy import Settings
from .records import BlockNote, Choice, Source, Verdict
from .store import Store

REPORT_SCHEMA = 1
# Prompt lengths and resolutions make new signatures for as long as a server runs.
MAX_SIGNATURES = 1 << 14
log = logging.getLogger("sear")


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
        self._routes: dict[Any, tuple[Callable[..., Any], Choice]] = {}
        self._choices: dict[Any, Choice] = {}
        self._blocks: dict[tuple[str, str], BlockNote] = {}
        self._stores: dict[tuple[Path, Device], Store] = {}
        self._lock = threading.RLock()
        self._thread = threading.local()

    def call(self, op: Op, settings: Settings, *args: Any) -> Any:
        signature = (
            op,
            settings,
            environment.host_flags(),
            torch.is_grad_enabled(),
            args[0].device,
            *[
                (a.shape, a.stride(), a.dtype, a.data_ptr() & 15, a.requires_grad) if isinstance(a, Tensor) else a
                for a in args
            ],
        )
        route = self._routes.get(signature)
        if route is None:
            with self._lock:
                return _on_device(args[0].device, self._first_call)(signature, op, settings, args)
        route[1].calls += 1
        return route[0](*args)

    @contextlib.contextmanager
    def frozen(self) -> Iterator[None]:
        """On this thread, use known choices or the established path, and neither tune nor save."""
        before = getattr(self._thread, "frozen", False)
        self._thread.frozen = True
        try:
            yield
        finally:
            self._thread.frozen = before

    def note(self, note: BlockNote) -> None:
        self._blocks[note.model, note.block] = note

    def forget(self) -> None:
        """Drop what this process knows. Saved choices stay on disk."""
        with self._lock:
            for known in (self._routes, self._choices, self._blocks):
                known.clear()

    def report(self, device: torch.device) -> dict[str, Any]:
        card = self._describe_device(device)
        return {
            "schema": REPORT_SCHEMA,
            "device": environment.device_report(card),
            "backends": environment.backends_report(card),
            "ops": [asdict(choice) for choice in list(self._choices.values())],
            "blocks": [asdict(note) for note in list(self._blocks.values())],
        }

    def _first_call(self, signature: Any, op: Op, settings: Settings, args: Sequence[Any]) -> Any:
        settings.check()
        device = args[0].device
        tensors = [arg for arg in args if isinstance(arg, Tensor)]
        if any(tensor.device != device for tensor in tensors):
            raise ValueError(f"{op.name} got tensors on {sorted({str(tensor.device) for tensor in tensors})}")
        traits, card = op.describe(*args), self._describe_device(device)

        eligible: list[Candidate] = []
        refused: list[Verdict] = []
        for candidate in op.challengers:
            if reason := gates.refusal(candidate, tensors, traits, card, settings):
                refused.append(Verdict(candidate.name, "refused", reason))
            else:
                eligible.append(candidate)
        runs = {candidate.name: candidate.run for candidate in (op.established, *eligible)}

        # Two signatures of one bucket share a choice only if the same candidates can serve both.
        key = {
            "op": op.name,
            "bucket": ", ".join((traits.bucket, gates.dtype_name(traits.dtype), *traits.epilogues)),
            "layout": list(traits.layout),
            "candidates": list(runs),
            "flags": dict(zip(environment.FLAG_NAMES, environment.host_flags(), strict=True)),
            **settings._asdict(),
        }
        slot = (card, repr(key))
        tune = os.environ.get("SEAR_TUNE", "").lower() != "off"
        store = self._store(card) if tune and eligible else None

        def record(source: Source, verdicts: list[Verdict]) -> Choice:
            chosen = next(verdict.name for verdict in verdicts if verdict.status == "chosen")
            calls = self._choices[slot].calls if slot in self._choices else 0
            choice = Choice(op.name, str(key["bucket"]), *settings, chosen, source, calls, verdicts + refused)
            self._choices[slot] = choice
            return choice

        def select() -> Choice:
            if getattr(self._thread, "frozen", False) or self._capturing(device):
                reason = "nothing is tuned during tracing or CUDA-graph capture"
                return record("undecided", selection.undecided(op, eligible, reason))
            with torch.no_grad():
                trial = selection.Selection(op, args, traits, self.hooks)
                choice = record(*trial.run(eligible, settings.backend, self._open_clock if tune else None))
            log.debug("Sear: %s (%s) runs on %s, %s", op.name, choice.key, choice.chosen, choice.source)
            if store and choice.source == "timed":
                store.save(key, choice)
            return choice

        def finish(choice: Choice) -> Any:
            result = runs[choice.chosen](*args)
            choice.calls += 1
            if choice.source != "undecided":
                if len(self._routes) >= MAX_SIGNATURES:
                    self._routes.clear()
                self._routes[signature] = (_on_device(device, runs[choice.chosen]), choice)
            return result

        known = self._choices.get(slot)
        if known is None or known.source == "undecided":
            if not eligible:
                only = Verdict(op.established.name, "chosen", "no other candidate can serve this call")
                known = record("only candidate", [only])
            elif store and (saved := store.load(key, runs)):
                known = record("saved", saved)
            else:
                return finish(select())
        try:
            return finish(known)
        except Exception as error:
            if known.chosen == op.established.name or self.hooks.is_out_of_memory(error):
                raise
        # The remembered kernel does not run here and now, as when Triton has lost its compiler.
        self._routes = {seen: route for seen, route in self._routes.items() if route[1] is not known}
        return finish(select())

    def _store(self, card: Device) -> Store | None:
        root = Path(folder) if (folder := os.environ.get("SEAR_CACHE_DIR")) else self.hooks.cache_dir()
        if root is not None and (root, card) not in self._stores:
            self._stores[root, card] = Store(root, environment.fingerprint(card))
        return None if root is None else self._stores[root, card]


DISPATCHER = Dispatcher()
