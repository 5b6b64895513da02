"""One selection: verify the candidates that passed the gates on a real call, time them, and pick one."""

import contextlib
import functools
import logging
import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

from .. import backends, graphs, policy
from ..gates import Admission
from ..hooks import HostHooks
from ..op import Call, Candidate, Op, Probe, Traits
from ..records import Source, Status, Verdict
from .timing import SHORT_US, OpenClock, Timer, compare, flush_bytes
from .trial_inputs import TrialInputs

MARGIN = 0.03
T = TypeVar("T")
log = logging.getLogger("sear")
_warned: set[tuple[str, str]] = set()


class Undecided(Exception):
    """This input cannot tell right from wrong."""


def _finite(x: torch.Tensor) -> bool:
    # Extremes carry any NaN or infinity, and need no temporary of x's size.
    return bool(x.amax().isfinite() & x.amin().isfinite())


def _spoil(outputs: Sequence[torch.Tensor], call: Call) -> None:
    """The next candidate may get this memory for its result, and would pass wherever it wrote nothing."""
    given = {arg.untyped_storage().data_ptr() for arg in call if isinstance(arg, torch.Tensor)}
    for output in outputs:
        if output.is_floating_point() and output.untyped_storage().data_ptr() not in given:
            output.fill_(math.nan)


def summary(error: Exception) -> str:
    lines = str(error).strip().splitlines() or [""]
    return f"{type(error).__name__}: {lines[0] if len(lines) == 1 else lines[0] + ' ... ' + lines[-1]}"[:400]


class Selection:
    def __init__(self, admission: Admission, call: Call, hooks: HostHooks) -> None:
        self._admission, self._op, self._hooks = admission, admission.op, hooks
        self._backend = admission.settings.backend
        self._done, self._steps = 0, len(admission.eligible) + 4  # the torch path, compiling, and up to two races
        self._verdicts: dict[str, Verdict] = {}
        self._untimed = False  # for want of memory
        self._mendable = False  # whether a candidate failed for a fault of the machine's
        self._aim(call, admission.traits)

    def run(self, open_clock: OpenClock, timed: bool) -> tuple[Source, list[Verdict]]:
        """Exactly one verdict comes back as chosen. Unless `timed`, the first candidate that passes wins."""
        candidates = self._admission.eligible
        try:
            winner = self._pick(candidates, open_clock, timed)
            return self._conclude(winner, candidates, timed and not self._untimed)
        except Undecided as cause:
            own = self._verdicts.get(self._op.baseline.name)
            reason = f"{cause}: {own.reason}" if own and own.reason else str(cause)
            return "undecided", undecided(self._op, candidates, reason)
        finally:
            self._inputs.restore()
            self._done = self._steps
            self._show("done")

    def _aim(self, call: Call, traits: Traits) -> None:
        # An exact selection compares with the arguments while it runs, so it must leave them alone.
        self._inputs, self._traits = TrialInputs(call, self._op.overwrites, self._op.probe is not None), traits
        self._device = call[0].device
        # A call that is larger than the cache empties it itself.
        self._flush = sum(arg.nbytes for arg in call if isinstance(arg, torch.Tensor)) < flush_bytes(self._device)
        self._budget = self._hooks.scratch_budget(self._device) - self._inputs.nbytes

    def _show(self, step: str) -> None:
        self._hooks.show_tuning(self._op.name, self._admission.key["bucket"], step, self._done, self._steps)
        self._done += 1

    def _pick(self, candidates: Sequence[Candidate], open_clock: OpenClock, timed: bool) -> Candidate:
        probe = self._probe()
        return self._contest(candidates, probe, self._baseline_error(probe), open_clock, timed)

    def _probe(self) -> Probe:
        self._inputs.restore()
        probe = self._attempt(self._op.baseline, lambda: self._op.probe and self._op.probe(self._inputs.call))
        if probe is None:
            raise Undecided("the reference could not be computed")
        if not policy.decidable(probe.reference):
            raise Undecided("the reference is all zero or not finite on this input")
        return probe

    def _rounding(self, probe: Probe) -> policy.Error:
        return policy.measure(probe.reference.to(self._traits.dtype), probe.reference)

    def _baseline_error(self, probe: Probe) -> policy.Error:
        baseline = self._op.baseline
        if (stock := self._measure(baseline, probe)) is not None:
            self._verdicts[baseline.name] = Verdict(baseline.name, "passed", "", stock.l2)
            return stock
        if self._status(baseline) != "skipped":
            raise Undecided("the torch path fails on this input")
        # No path can beat the correctly rounded reference, so this stand-in only makes the check harder.
        return self._rounding(probe)

    def _contest(
        self, candidates: Sequence[Candidate], probe: Probe, stock: policy.Error, open_clock: OpenClock, timed: bool
    ) -> Candidate:
        for imposed in (True, False):
            group = [candidate for candidate in candidates if (candidate.backend == self._backend) == imposed]
            if timed:
                self._compile(group)
            passed = self._verify(group, probe, stock, first_only=not timed)
            if passed and (winner := self._race(passed, open_clock, imposed) if timed else passed[0]):
                return winner
        return self._op.baseline

    def _compile(self, group: Sequence[Candidate]) -> None:
        """Only saves time: whatever fails here fails again when its candidate is checked."""
        kernels = [candidate for candidate in group if candidate.library.precompile and self._fits(candidate)]
        if len(kernels) < 2 or self._admission.card.type != "cuda":
            return
        self._hooks.check_cancel()
        self._show("compiling")
        for precompile in dict.fromkeys(filter(None, (candidate.library.precompile for candidate in kernels))):
            with contextlib.suppress(Exception):
                call = self._inputs.fresh()
                own = (candidate for candidate in kernels if candidate.library.precompile is precompile)
                precompile([functools.partial(candidate.kernel, call) for candidate in own])

    def _fits(self, candidate: Candidate) -> bool:
        """A candidate is also tried if it needs less than the torch path, which the real call would otherwise take."""
        needed, baseline = candidate.workspace * self._traits.scratch, self._op.baseline
        leaner = needed + self._inputs.nbytes <= baseline.workspace * self._traits.scratch
        return needed <= self._budget or (leaner and candidate is not baseline)

    def _verify(
        self, group: Sequence[Candidate], probe: Probe, stock: policy.Error, first_only: bool
    ) -> list[Candidate]:
        passed = []
        for candidate in group:
            error = self._measure(candidate, probe)
            if error is None:
                continue
            fault = policy.violation(error, stock, candidate.bound)
            self._verdicts[candidate.name] = Verdict(
                candidate.name, "wrong" if fault else "passed", fault or "", error.l2
            )
            if not fault:
                passed.append(candidate)
                if first_only:
                    break
        return passed

    def _measure(self, candidate: Candidate, probe: Probe) -> policy.Error | None:
        self._show(f"checking {candidate.name}")
        if not self._fits(candidate):
            needed = candidate.workspace * self._traits.scratch
            reason = f"needs {needed / 2**20:.0f} MiB to try, and {max(self._budget, 0) / 2**20:.0f} MiB are free"
            self._verdicts[candidate.name] = Verdict(candidate.name, "skipped", reason)
            return None

        def check() -> policy.Error | None:
            call = self._inputs.fresh()
            result = candidate.kernel(call)
            outputs = [call[i] for i in self._inputs.overwritten] or (result if isinstance(result, list) else [result])
            if not all(map(_finite, outputs)):
                self._verdicts[candidate.name] = Verdict(candidate.name, "wrong", "its result is not finite")
                return None
            error = policy.measure(probe.sample(*outputs), probe.reference)
            _spoil(outputs, call)
            return error

        return self._attempt(candidate, check)

    def _race(self, passed: list[Candidate], open_clock: OpenClock, imposed: bool) -> Candidate | None:
        baseline = self._op.baseline
        times = self._time([baseline, *passed] if self._status(baseline) == "passed" else passed, open_clock)
        if not times:
            return min(passed, key=lambda candidate: candidate.workspace)
        times |= {each.name: max(times[each.name] - each.hidden_us, 0) for each in passed if each.hidden_us}
        self._record_times(times)
        best = min(passed, key=lambda candidate: times[candidate.name])
        bar = math.inf if imposed else times.get(baseline.name, math.inf) * (1 - MARGIN)
        return best if times[best.name] < bar else None

    def _time(self, field: list[Candidate], open_clock: OpenClock) -> dict[str, float]:
        """Nothing, if memory is too short to time any candidate."""
        self._show("timing")
        short_us, times = SHORT_US if graphs.may_allocate(self._hooks) else 0, {}
        checked = {candidate.name: self._verdicts[candidate.name] for candidate in field}

        def timer(candidate: Candidate) -> Timer:
            return self._guarded(candidate, self._attempt(candidate, lambda: clock(lambda: candidate.kernel(call))))

        try:
            if self._flush * flush_bytes(self._device) <= self._budget:
                call = self._inputs.fresh()
                with open_clock(self._device, short_us, self._flush) as clock:
                    times = compare({candidate.name: timer(candidate) for candidate in field})
        except Exception as error:
            if not self._hooks.is_out_of_memory(error):
                raise
        candidates = [candidate for candidate in field if candidate is not self._op.baseline]
        if not times or all(self._status(candidate) == "skipped" for candidate in candidates):
            self._verdicts.update(checked)
            self._untimed = True
            return {}
        return times

    def _guarded(self, candidate: Candidate, timer: Timer | None) -> Timer:
        def once() -> float:
            us = None if timer is None else self._attempt(candidate, timer)
            return math.inf if us is None else us

        return once

    def _record_times(self, times: dict[str, float]) -> None:
        for name, us in times.items():
            self._verdicts[name].us = round(us, 2) if math.isfinite(us) else None

    def _attempt(self, candidate: Candidate, action: Callable[[], T]) -> T | None:
        self._hooks.check_cancel()
        try:
            return action()
        except Exception as error:
            self._record_failure(candidate, error)
            return None

    def _record_failure(self, candidate: Candidate, error: Exception) -> None:
        if self._hooks.is_out_of_memory(error):
            self._verdicts[candidate.name] = Verdict(candidate.name, "skipped", "ran out of memory while being tried")
            return
        self._verdicts[candidate.name] = Verdict(candidate.name, "raised", summary(error))
        no_compiler = candidate.library.compiler_problem() is not None
        compiler_failed = hasattr(error, "returncode")  # subprocess's error; nothing that the nodes load imports that
        self._mendable |= no_compiler or compiler_failed or isinstance(error, OSError)
        kind = (candidate.backend, type(error).__name__)
        if candidate is not self._op.baseline and kind not in _warned:
            _warned.add(kind)
            remedy = "" if candidate.library is backends.TORCH else f". {candidate.library.remedy()}"
            log.warning(
                "Sear: %s (%s) failed and is left out: %s%s", candidate.name, self._op.name, summary(error), remedy
            )

    def _status(self, candidate: Candidate) -> Status:
        return self._verdicts[candidate.name].status

    def _conclude(
        self, winner: Candidate, candidates: Sequence[Candidate], timed: bool
    ) -> tuple[Source, list[Verdict]]:
        baseline = self._op.baseline
        tried = [(c.backend, self._status(c)) for c in (baseline, *candidates) if c.name in self._verdicts]
        working = {name for name, status in tried if status != "raised"}
        # These can end without any version changing: memory comes free, and a back end gets its compiler.
        missing = any(status == "skipped" or name not in working for name, status in tried)
        provisional = missing or self._untimed or self._mendable
        if winner is baseline:
            won = f"no other candidate is correct and {MARGIN:.0%} faster"
            lost = f"is not {MARGIN:.0%} faster than {winner.name}"
        elif self._traits.imposed or winner.backend == self._backend:
            won = lost = self._traits.imposed or f"backend is set to {self._backend}"
        elif self._untimed:
            won, lost = (
                "is correct, and memory is too short to time it",
                "could not be timed for want of memory",
            )
        elif timed:
            won, lost = "is the fastest correct candidate", f"is slower than {winner.name}"
        else:
            won, lost = "is the first correct candidate in the fixed order", "comes later in the fixed order"

        verdicts = []
        for candidate in (baseline, *candidates):
            verdict = self._verdicts.get(candidate.name, Verdict(candidate.name, "skipped", lost))
            if candidate is winner:
                verdict.status, verdict.reason = "chosen", won
            elif verdict.status == "passed":
                verdict.reason = f"is slower than {winner.name}" if candidate.backend == winner.backend else lost
            verdicts.append(verdict)
        return "provisional" if provisional else "timed" if timed else "fixed order", verdicts


def undecided(op: Op, candidates: Sequence[Candidate], reason: str) -> list[Verdict]:
    skipped = [Verdict(candidate.name, "skipped", reason) for candidate in candidates]
    return [Verdict(op.baseline.name, "chosen", reason), *skipped]
