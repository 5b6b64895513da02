"""Selection for a large call, on which the torch path would need several times the memory of the kernel that wins.

All candidates first run on a strip of the input. Its winner and those close behind are then verified and
timed on the whole, so that tuning peaks little higher than the real call.
"""

import math
from collections.abc import Sequence

from .. import policy
from ..op import Candidate, Op, Probe, Traits
from .selection import Selection, Undecided
from .timing import OpenClock

# What a strip may allocate in any case. On smaller ones, a kernel's last wave of programs would decide the race.
LEAST_BYTES = 256 << 20
COPIES = 2  # of the part's input and residual, in units of its scratch
CLOSE = 1.15


def share_for_strip(op: Op, traits: Traits) -> float | None:
    """None if the call is small enough to be tried whole."""
    allowed = max(traits.scratch, LEAST_BYTES)
    if op.part is None or op.baseline.workspace * traits.scratch <= allowed:
        return None
    return allowed / ((op.baseline.workspace + COPIES) * traits.scratch)


class StripSelection(Selection):
    def _pick(self, candidates: Sequence[Candidate], open_clock: OpenClock, timed: bool) -> Candidate:
        call, traits = self._inputs.call, self._traits
        self._steps += len(candidates) + 1
        try:
            leader, excess, share = self._on_strip(candidates, open_clock, timed)
        except Undecided:
            leader = None
        finally:
            self._aim(call, traits)
        winner = leader and self._final(leader, candidates, excess, share, open_clock)
        if winner is not None:
            return winner
        # The part was no guide to the whole, which is rare enough to pay for with memory.
        self._verdicts.clear()
        self._untimed = False
        self._steps += len(candidates) + 3
        return super()._pick(candidates, open_clock, timed)

    def _on_strip(
        self, candidates: Sequence[Candidate], open_clock: OpenClock, timed: bool
    ) -> tuple[Candidate, policy.Excess, float]:
        whole, share = self._traits, share_for_strip(self._op, self._traits)
        assert self._op.part is not None and share is not None
        cut = self._op.part
        part = self._attempt(self._op.baseline, lambda: cut(share, self._inputs.call))
        if part is None:
            raise Undecided("there is no memory for a part of the call")
        self._aim(part, self._op.describe(part))
        probe = self._probe()
        stock = self._baseline_error(probe)
        leader = self._contest(candidates, probe, stock, open_clock, timed)
        return leader, policy.excess(stock, self._rounding(probe)), self._traits.scratch / whole.scratch

    def _final(
        self,
        leader: Candidate,
        candidates: Sequence[Candidate],
        excess: policy.Excess,
        share: float,
        open_clock: OpenClock,
    ) -> Candidate | None:
        on_strip = {name: verdict.us for name, verdict in self._verdicts.items() if verdict.us is not None}
        if leader is self._op.baseline:
            self._record_times({name: us / share for name, us in on_strip.items()})
            return leader
        finalists = [leader] + [
            c
            for c in candidates
            if c is not leader
            and (c.backend, c.workspace) == (leader.backend, leader.workspace)
            and on_strip.get(c.name, math.inf) < CLOSE * on_strip.get(leader.name, 0)
        ]
        probe: Probe = self._probe()
        passed = self._verify(finalists, probe, policy.carried(excess, self._rounding(probe)), first_only=False)
        if leader not in passed:
            return None
        times = self._time(passed, open_clock) if leader.name in on_strip else {}
        if times.get(leader.name, math.inf) == math.inf:
            return leader if self._status(leader) == "passed" else None
        scale = times[leader.name] / on_strip[leader.name]
        standing = {name: us * scale for name, us in on_strip.items() if self._verdicts[name].status == "passed"}
        self._record_times(standing | times)
        return min(passed, key=lambda candidate: times[candidate.name])
