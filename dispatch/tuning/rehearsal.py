"""Selection on a stand-in for the call, for an op whose real calls can take seconds and differ from layer to layer."""

from collections.abc import Sequence

from ..op import Candidate
from ..records import Verdict
from .selection import Selection, Undecided
from .timing import OpenClock

# The baseline is somebody else's function. Rounding, even to 8 bits, leaves it closer to the reference than this.
SAME_FUNCTION = 0.1


class Rehearsal(Selection):
    def _pick(self, candidates: Sequence[Candidate], open_clock: OpenClock, timed: bool) -> Candidate:
        rehearsal, lossy = self._op.rehearsal, any(candidate.lossy for candidate in candidates)
        assert rehearsal is not None
        made = self._attempt(self._op.baseline, lambda: rehearsal(lossy, self._inputs.call))
        if made is None:
            raise Undecided("there is no memory for a part of the call")
        part, share = made
        self._aim(part, self._op.describe(part))
        probe = self._probe()
        stock = self._baseline_error(probe)
        if not stock.l2 <= SAME_FUNCTION:
            reason = f"{self._op.baseline.name} computes something else than Sear knows"
            self._verdicts.update({each.name: Verdict(each.name, "refused", reason) for each in candidates})
            return self._op.baseline
        winner = self._contest(candidates, probe, stock, open_clock, timed)
        self._record_times({name: each.us / share for name, each in self._verdicts.items() if each.us is not None})
        return winner
