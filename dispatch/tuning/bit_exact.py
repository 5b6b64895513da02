"""Selection for an op whose candidates must give the baseline's very bits, so that the choice changes nothing.

They allocate nothing, so they are checked and timed as CUDA graphs whatever the allocator.
"""

import logging
import math
from collections.abc import Sequence

import torch

from .. import policy
from ..op import Candidate
from ..records import Verdict
from .selection import MARGIN, Selection, Undecided
from .timing import Clock, OpenClock, Timer, compare, wall_clock

log = logging.getLogger("sear")


class ExactSelection(Selection):
    def _pick(self, candidates: Sequence[Candidate], open_clock: OpenClock, timed: bool) -> Candidate:
        baseline = self._op.baseline
        expected = self._attempt(baseline, self._expected)
        if expected is None or not all(map(policy.decidable, expected)):
            raise Undecided("the baseline fails, or gives only zeros or no finite result")
        self._compile(candidates)

        def race() -> dict[str, float]:
            with open_clock(self._device, math.inf, True) as clock:
                timers = {c: self._checked_timer(c, clock, expected) for c in (baseline, *candidates)}
                passed = {c.name: self._guarded(c, timer) for c, timer in timers.items() if timer is not None}
                self._show("timing")
                return compare(passed) if timed and passed else dict.fromkeys(passed, math.nan)

        times = self._attempt(baseline, race) or {}
        if times.get(baseline.name, math.inf) == math.inf:
            raise Undecided("the baseline could not be replayed")
        self._record_times(times)
        passed = [candidate for candidate in candidates if self._status(candidate) == "passed"]
        winner = min(passed, key=lambda candidate: times[candidate.name], default=baseline)
        before = times[baseline.name]
        imposed = self._traits.imposed or winner.backend == self._backend
        if timed and not imposed and not times[winner.name] < before * (1 - MARGIN):
            winner = baseline
        gain = f", {before:.1f} us before and {times[winner.name]:.1f} us after" if timed else ""
        log.info("Sear: %s (%s) runs on %s%s", self._op.name, self._traits.bucket, winner.name, gain)
        return winner

    def _expected(self) -> list[torch.Tensor]:
        call = self._inputs.fresh()
        self._op.baseline.kernel(call)
        return [call[i] for i in self._inputs.overwritten]

    def _checked_timer(self, candidate: Candidate, clock: Clock, expected: list[torch.Tensor]) -> Timer | None:
        """A timer that replays the candidate, if it gives the expected bits both eagerly and in that replay."""

        def check() -> Timer | None:
            call = self._inputs.fresh()

            def run() -> None:
                candidate.kernel(call)

            def agrees(action: Timer, when: str) -> bool:
                for i in self._inputs.overwritten:
                    call[i].copy_(self._inputs.call[i])
                for i in self._op.scratch:  # what an earlier run left there must not stand in for a missing step
                    call[i].view(torch.uint8).fill_(255)
                action()
                pairs = zip(self._inputs.overwritten, expected, strict=True)
                if all(torch.equal(call[i].view(torch.uint8), bits.view(torch.uint8)) for i, bits in pairs):
                    return True
                reason = f"differs from {self._op.baseline.name} {when}"
                self._verdicts[candidate.name] = Verdict(candidate.name, "wrong", reason)
                log.warning("Sear: %s (%s) %s, and is left out.", candidate.name, self._traits.bucket, reason)
                return False

            if not agrees(wall_clock(run), "when run eagerly"):
                return None
            timer = clock(run)
            if not agrees(timer, "after CUDA-graph replay"):
                return None
            self._verdicts[candidate.name] = Verdict(candidate.name, "passed", "", 0.0)
            return timer

        self._show(f"checking {candidate.name}")
        return self._attempt(candidate, check)
