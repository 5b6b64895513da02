"""How far the work has come, and how long the rest will take."""

import time
from collections.abc import Callable
from typing import NamedTuple

SETTLING_SECONDS = 2  # before which the rate says little


class Status(NamedTuple):
    stage: str
    share: float
    seconds_left: float | None

    def __str__(self) -> str:
        left = self.seconds_left
        if left is None or self.share >= 1:
            return f"{self.stage}: {self.share:.0%}"
        span = f"{left:.0f} s" if left < 100 else f"{left / 60:.0f} min" if left < 6000 else f"{left / 3600:.1f} h"
        return f"{self.stage}: {self.share:.0%}, about {span} left"


class Meter:
    """`show` is called about once a second or more often, and may raise to cancel."""

    def __init__(self, show: Callable[[Status], None]) -> None:
        self._show, self._began = show, time.monotonic()
        self._stage, self._done, self._total = "", 0, 0
        self._first = 0  # the effort that is left out of the rate, since it also started the GPU

    def start(self, stage: str, effort_left: int) -> None:
        """`effort_left` counts the later stages too."""
        self._stage, self._total = stage, self._done + effort_left
        self.advance(0)

    def advance(self, effort: int) -> None:
        if effort and not self._done:
            self._first, self._began = effort, time.monotonic()
        self._done += effort
        spent, left = time.monotonic() - self._began, max(self._total - self._done, 0)
        timed = self._done - self._first
        estimate = spent * left / timed if timed and spent >= SETTLING_SECONDS else None
        self._show(Status(self._stage, self._done / max(self._done + left, 1), estimate))
