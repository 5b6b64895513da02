"""What replaying gains and costs on this machine, and the clock that finds out."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Iterator

import torch

# A call that is longer, or after whose last launch the GPU has this much left to do, gains too little to try.
LONGEST_S, LONGEST_QUEUE_S = 1.5, 0.25
LEAST_REPLAYS = 2


@dataclasses.dataclass
class Clock:
    python: float = math.inf  # seconds until the last launch
    total: float = math.inf


@contextlib.contextmanager
def timed(device: torch.device) -> Iterator[Clock]:
    torch.cuda.synchronize(device)
    clock, start = Clock(), time.perf_counter()
    yield clock
    clock.python = time.perf_counter() - start
    torch.cuda.synchronize(device)
    clock.total = time.perf_counter() - start


@dataclasses.dataclass
class Verdict:
    """On calls of one size, for as long as the model is loaded."""

    rehearsal: Clock
    obstacle: str | None = None
    may_not_recur: bool = False  # a recording went unused, so from then on a kind of call must come twice first
    cannot_share: bool = False  # on a full card, ordinary calls took the graph's memory too often
    recording_s: float = 0.0
    release_s: float = 0.0
    gain_s: float | None = None  # of one replay, once one has given the same bytes as the call
    delay_s: float = 0.0  # until a run's first replay has ended, beyond the time of ordinary calls

    @property
    def is_short(self) -> bool:
        return self.rehearsal.total <= LONGEST_S and self.rehearsal.total - self.rehearsal.python <= LONGEST_QUEUE_S

    @property
    def waits_for_cpu(self) -> bool:
        return self.rehearsal.python > 0.9 * self.rehearsal.total

    def settle(self, first_replay: Clock, call: Clock, replay: Clock) -> None:
        """The GPU is still busy with the rehearsal while the graph is recorded."""
        self.gain_s = call.total - replay.total
        exposed = self.rehearsal.python + self.recording_s - call.total
        self.delay_s = max(exposed, 0) + max(first_replay.total - replay.total, 0)

    def pays(self, replays: int) -> bool:
        if self.gain_s is None:
            return replays >= LEAST_REPLAYS
        return replays * self.gain_s > self.delay_s + self.release_s
