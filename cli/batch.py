"""A run's jobs and how they fared. Saved paths go to standard output, and everything else to standard error."""

import contextlib
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..headless.companion.folder import Folder
from . import records
from .common import emit, escaped, fail, note
from .inputs import InputFiles
from .plan import Job, Plan

MOST_LABELS = 20
MOST_REJECTIONS = 5  # in a row and for one cause, which then lies in the workflow, as a missing model does


class Batch:
    """The jobs wait in a file, so that any number take the same memory, and each runs as it was checked."""

    def __init__(self, plan: Plan, out: Path, scratch: Path, resume: bool) -> None:
        self.plan, self.out, self._scratch, self._resume, self._paths = plan, out, scratch, resume, sys.stdout
        self._queue = (scratch / "jobs").open("w+", encoding="utf-8")
        self.total = self.waiting = self.finished = self._failures = 0
        self._failed: list[str] = []
        self._rejections: list[tuple[int, str]] = []
        self._given_up: set[int] = set()

    def close(self) -> None:
        self._queue.close()

    def check(self, object_info: Mapping[str, Any], files: InputFiles) -> None:
        """Queues every job that is to run, or raises BadInput with the faults of them all."""
        self._queue.truncate(self._queue.seek(0))
        total = skipped = 0
        with contextlib.closing(records.Finished(self.out if self._resume else None)) as finished:
            for job in self.plan.jobs(object_info, files):
                if finished.take(job.record["fingerprint"]):
                    skipped += 1
                else:
                    print(self.plan.pack(job), file=self._queue)
                    total += 1
        self._queue.seek(0)
        self.total = self.waiting = total
        if self._resume:
            note(f"Already finished in {self.out}: {skipped} of {skipped + total}.")

    def next_job(self) -> Job | None:
        while self.waiting:
            self.waiting -= 1
            if (job := self.plan.unpack(self._queue.readline())).source not in self._given_up:
                return job
        return None

    def announce(self, job: Job) -> None:
        note(f"[{self.finished + 1}/{self.total}] {job.label}")
        for file in job.files:
            note(f"  {file.node}.{file.input} is {file.path}")

    def begin(self, job: Job) -> Folder:
        folder = Folder(self.out, job.name, self._scratch)
        records.write(folder, job.record, "started")
        return folder

    def print_paths(self, folder: Folder) -> None:
        for path in map(str, [*folder.saved, folder.make() / records.RECORD]):
            emit((escaped(path) if self._paths.isatty() else path) + "\n", self._paths)

    def finish(self, job: Job, folder: Folder, faults: Sequence[str]) -> None:
        """Once all that the job has made is in its folder."""
        self.finished += 1
        for fault in faults:
            fail(f"{job.label}: {fault}")
        try:
            records.write(folder, job.record, "failed" if faults else "finished", faults)
        finally:
            self.print_paths(folder)
        if faults:
            self._failures += 1
            self._failed = [*self._failed, job.label][:MOST_LABELS]
        self._count_rejections(job, faults)

    def _count_rejections(self, job: Job, faults: Sequence[str]) -> None:
        from ..headless.client import REJECTED  # aiohttp would slow --help

        if not faults or not faults[0].startswith(REJECTED):
            self._rejections = []
            return
        cause = job.source, faults[0]
        self._rejections = [*(each for each in self._rejections if each == cause), cause]
        if len(self._rejections) == MOST_REJECTIONS and self.waiting:
            self._given_up.add(job.source)
            fail(f"{job.record['workflow']} was rejected {MOST_REJECTIONS} times for this, so mend it first")

    def remainder(self) -> str:
        return f"{self.total - self.finished} of {self.total} {self.plan.noun}s did not run: add --resume to carry on"

    def status(self) -> int:
        if self._failures and self.total > 1:
            labels = ", ".join(self._failed) + (", ..." if self._failures > MOST_LABELS else "")
            fail(f"{self._failures} of {self.total} {self.plan.noun}s failed: {labels}")
        if self.finished < self.total:
            fail(self.remainder())
        return 1 if self._failures else 0
