"""A run's workflows and how they fared. Saved paths go to standard output, and everything else to standard error."""

import contextlib
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from ..headless.companion.folder import Folder
from . import overrides
from .common import emit, escaped, fail
from .workflows import BadInput, Job, expand, read

Item = TypeVar("Item")


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """Treats as Ctrl-C the signals of job schedulers, containers and a closed terminal, unless `nohup` ignores them."""
    stops = [number for number in signal.Signals if number.name in ("SIGTERM", "SIGHUP", "SIGBREAK")]
    heeded = [number for number in stops if signal.getsignal(number) != signal.SIG_IGN]
    previous = {number: signal.signal(number, signal.default_int_handler) for number in heeded}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


class Batch:
    def __init__(self, files: Sequence[str], settings: Sequence[str], out: Path) -> None:
        self._settings, self.out, self._paths = settings, out, sys.stdout
        self.jobs = _check_all([(path, path) for path in expand(files)], self._read)
        self.classes = overrides.classes(self.jobs, settings)
        self._failed: list[Job] = []
        self.finished = 0

    def _read(self, path: Path) -> Job:
        job = read(path)
        for setting in self._settings:
            overrides.resolve(job.workflow, setting)
        return job

    def apply_settings(self, object_info: dict[str, Any]) -> None:
        named = [(job.path, job) for job in self.jobs]
        self.jobs = _check_all(named, lambda job: overrides.apply(job, self._settings, object_info))

    def folder(self, job: Job, drafts: Path) -> Folder:
        return Folder(self.out, job.path.stem, drafts)

    def print_paths(self, folder: Folder) -> None:
        for path in map(str, folder.saved):
            emit((escaped(path) if self._paths.isatty() else path) + "\n", self._paths)

    def finish(self, job: Job, folder: Folder, faults: Sequence[str]) -> None:
        self.finished += 1
        self.print_paths(folder)
        for fault in faults:
            fail(f"{job.path}: {fault}")
        if faults:
            self._failed.append(job)

    def status(self) -> int:
        if self._failed and len(self.jobs) > 1:
            names = ", ".join(str(job.path) for job in self._failed)
            fail(f"{len(self._failed)} of {len(self.jobs)} workflows failed: {names}")
        return 1 if self._failed else 0


def _check_all(items: Sequence[tuple[Path, Item]], check: Callable[[Item], Job]) -> list[Job]:
    jobs, faults = [], []
    for path, item in items:
        try:
            jobs.append(check(item))
        except BadInput as error:
            faults.append(f"{path} {error}")
    if faults:
        raise BadInput(*faults)
    return jobs
