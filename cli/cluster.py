"""Spreads a batch over a Ray cluster, with one actor for each ComfyUI.

An actor returns a workflow's files, and only the caller writes them. So however often Ray runs a workflow, it is
delivered once, and the machines need no shared disk.
"""

import contextlib
import logging
import os
import shutil
import socket
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import ray

from ..headless.client import ServerError, Workflow
from ..headless.companion.folder import Folder, files_in
from ..headless.process import StartError
from . import threads
from .arrivals import Arrivals
from .batch import Batch
from .common import fail, interruptible, note
from .inputs import InputFiles, Upload
from .plan import Job
from .runner import PrivateRunner
from .scratch import scratch_in
from .workflows import BadInput

CRASH_RETRIES = 2
# Ray spends a task's retries by the second while it finds out that a machine is gone, so they have no limit. This ends
# a workflow that kills its actor every time.
RESTARTS = 5
CONNECT_SECONDS = 30
CLOSE_SECONDS = 10
ASK_SECONDS = 0.25
SEVERAL_MACHINES = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"  # without it, Ray on those systems keeps to loopback


class Worker:
    def __init__(self, flags: Sequence[str], callers_threads: str | None) -> None:
        self._cleanup = contextlib.ExitStack()
        self._scratch = self._cleanup.enter_context(scratch_in(Path(tempfile.gettempdir()), "sear-run-"))
        self._out = self._scratch / "results"
        self._flags, self._environment = flags, {threads.VARIABLE: threads.threads_for_worker(callers_threads)}
        self._runner: PrivateRunner | None = None
        self._folders: dict[int, Folder] = {}
        self._crashes: Counter[int] = Counter()
        self._closed = False

    def _started(self) -> PrivateRunner:
        self._runner = self._runner or PrivateRunner(self._out, self._scratch, self._flags, self._environment)
        self._runner.start()
        return self._runner

    def prepare(self) -> None:
        self._started()

    def object_info(self) -> dict[str, Any]:
        return self._started().object_info()

    def input_digest(self, name: str) -> str | None:
        return self._started().input_digest(name)

    def run(self, number: int, workflow: Workflow, uploads: Sequence[Upload]) -> tuple[dict[str, bytes], list[str]]:
        """Ray retries what this raises, so the workflow's own faults are part of the result."""
        folder = self._folders[number] = Folder(self._out, str(number), self._scratch)
        root = folder.make()
        try:
            try:
                faults = self._started().run(workflow, uploads, folder, lambda event, data: None)
            except (ServerError, StartError) as error:
                self._crashes[number] += 1
                if self._crashes[number] <= CRASH_RETRIES and not self._closed:
                    raise ServerError(str(error)) from None
                faults = [f"after {self._crashes[number]} tries: {error}"]
            except OSError as error:
                faults = [f"its worker cannot write to {self._scratch} ({error.strerror}): make room, or set TMPDIR"]
            return _read(root, folder.saved), faults
        finally:
            del self._folders[number]
            shutil.rmtree(root, ignore_errors=True)

    def finished(self, number: int, known: Collection[str]) -> dict[str, bytes]:
        """The files that a workflow has finished so far, but for those that the caller has."""
        if (folder := self._folders.get(number)) is None or (root := folder.path) is None:
            return {}
        return _read(root, [path for path in files_in(root) if path.relative_to(root).as_posix() not in known])

    def close(self) -> None:
        """May come in the middle of another call."""
        self._closed = True
        if self._runner is not None:
            self._runner.stop()
        self._cleanup.close()


def _read(root: Path, paths: Sequence[Path]) -> dict[str, bytes]:
    return {path.relative_to(root).as_posix(): path.read_bytes() for path in paths}


def run(batch: Batch, address: str, flags: Sequence[str]) -> int:
    if address in ("", "local"):
        return fail("--ray joins a cluster that is running: start one with `ray start --head`, and give --ray auto")
    note(f"Connecting to Ray at {address}.")
    try:
        head = urlsplit(address if "://" in address else f"//{address}")
        if head.hostname and head.port:  # Ray would try an address where nothing listens for over ten minutes
            socket.create_connection((head.hostname, head.port), CONNECT_SECONDS).close()
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (OSError, ValueError, RuntimeError, ImportError, ray.exceptions.RayError) as error:
        return fail(f"cannot join the Ray cluster at {address} ({error}): {_joining_remedy()}")
    try:
        room, new_worker = _plan(flags)
        if not room:
            return fail("the Ray cluster has no worker with a GPU or a CPU: add one with `ray start --address`")
        # ray.init took SIGTERM for itself.
        with interruptible(), contextlib.closing(Crew(batch, new_worker)) as crew:
            return crew.work(min(room, batch.plan.size or room))
    except (ConnectionError, ray.exceptions.RayError) as error:
        return fail(f"lost the Ray cluster after {batch.finished} of {batch.total} {batch.plan.noun}s: {error}")
    finally:
        ray.shutdown()


def _joining_remedy() -> str:
    """Ray reads the variable when it is imported. Setting it here would hide a head that was started without it."""
    remedy = "give --ray the address of its head"
    if sys.platform in ("win32", "darwin") and os.environ.get(SEVERAL_MACHINES, "").lower() not in ("1", "true"):
        remedy += f", and for a cluster of several machines set {SEVERAL_MACHINES}=1 here and before each `ray start`"
    return remedy


def _plan(flags: Sequence[str]) -> tuple[int, Callable[[], Any]]:
    """How many ComfyUIs the cluster has room for, and how to make the actor of one."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    if gpus := int(sum(node.get("GPU", 0) for node in nodes)):
        count, needs = gpus, {"num_gpus": 1, "num_cpus": 0}
    else:
        cores = [node["CPU"] for node in nodes if node.get("CPU")]
        count, needs, flags = len(cores), {"num_cpus": min(cores, default=0)}, [*flags, "--cpu"]
    policy = {"max_restarts": RESTARTS, "max_task_retries": -1, "max_concurrency": 3}
    actor: Any = ray.remote(Worker).options(scheduling_strategy="SPREAD", **policy, **needs)
    return count, lambda: actor.remote(flags, os.environ.get(threads.VARIABLE))


@dataclass
class Task:
    worker: Any
    job: Job
    arrivals: Arrivals
    question: Any = None  # the call in flight that asks for the files finished so far


class Crew:
    """Gives each actor one workflow at a time, and only once its ComfyUI is up."""

    def __init__(self, batch: Batch, new_worker: Callable[[], Any]) -> None:
        self._batch, self._new_worker = batch, new_worker
        self._checked = False
        # Each maps a call in flight to its actor.
        self._starting: dict[Any, Any] = {}
        self._running: dict[Any, Task] = {}
        self._closing: dict[Any, Any] = {}

    def work(self, count: int) -> int:
        note(f"Starting ComfyUI on {count} {'worker' if count == 1 else 'workers'}, as Ray has room.")
        for _ in range(count):
            self._hire()
        while self._running or (self._starting and self._has_work()):
            # Windows delivers Ctrl-C only between waits.
            for call in ray.wait([*self._closing, *self._starting, *self._running], timeout=ASK_SECONDS)[0]:
                if call in self._closing:
                    ray.kill(self._closing.pop(call))
                elif call in self._starting:
                    self._started(call, self._starting.pop(call))
                else:
                    self._finished(call)
            self._collect(ASK_SECONDS / 5)
        if self._has_work():
            remedy = "Each worker needs Sear installed with pip, and COMFYUI_PATH set where `ray start` runs"
            fail(f"no worker could start ComfyUI. {remedy}")
            return fail(self._batch.remainder()) if self._checked else 1
        return self._batch.status()

    def _has_work(self) -> bool:
        return not self._checked or self._batch.waiting > 0

    def close(self) -> None:
        """Workflows that are cut short keep what they have finished."""
        try:
            with contextlib.suppress(ConnectionError, ray.exceptions.RayError):  # the cluster may be gone
                for _ in range(2):  # the first answers may be to old questions
                    self._collect(CLOSE_SECONDS / 2)
                for call in ray.wait(list(self._running), num_returns=len(self._running), timeout=0)[0]:
                    self._running[call].arrivals.complete(ray.get(call)[0], failed=True)
        finally:
            for task in self._running.values():
                self._batch.print_paths(task.arrivals.folder)
            for worker in (*self._starting.values(), *(task.worker for task in self._running.values())):
                self._dismiss(worker)
            ray.wait(list(self._closing), num_returns=len(self._closing), timeout=CLOSE_SECONDS)

    def _collect(self, seconds: float) -> None:
        """Saves what the running workflows have finished, so that it is there if this process is killed."""
        for task in self._running.values():
            task.question = task.question or task.worker.finished.remote(task.job.number, task.arrivals.names())
        asked = {task.question: task for task in self._running.values()}
        for question in ray.wait(list(asked), num_returns=len(asked), timeout=seconds)[0]:
            asked[question].question = None
            with contextlib.suppress(ray.exceptions.RayError):  # the workflow's own call tells of a worker's faults
                asked[question].arrivals.add(ray.get(question))

    def _hire(self) -> None:
        worker = self._new_worker()
        self._starting[worker.prepare.remote()] = worker

    def _dismiss(self, worker: Any) -> None:
        self._closing[worker.close.remote()] = worker

    def _started(self, call: Any, worker: Any) -> None:
        try:
            ray.get(call)
            if not self._checked:
                files = InputFiles(lambda name: ray.get(worker.input_digest.remote(name)), "ray")
                self._batch.check(ray.get(worker.object_info.remote()), files)
                self._checked = True
        except ray.exceptions.RayError as error:
            fail(f"a worker is left out: {_cause(error)}")
            self._dismiss(worker)
        except BaseException:
            self._dismiss(worker)
            raise
        else:
            self._assign(worker)

    def _assign(self, worker: Any) -> None:
        while (job := self._batch.next_job()) is not None:
            folder = self._batch.begin(job)
            try:
                call = worker.run.options(retry_exceptions=[ServerError]).remote(
                    job.number, job.workflow, job.uploads()
                )
            except BadInput as error:
                self._batch.announce(job)
                self._batch.finish(job, folder, [str(error)])
            else:
                self._running[call] = Task(worker, job, Arrivals(folder))
                return
        # At once, since Ray may be waiting for room to restart the actor of a machine that is gone.
        self._dismiss(worker)

    def _finished(self, call: Any) -> None:
        task, lost = self._running[call], False
        try:
            files, faults = ray.get(call)
        except ray.exceptions.RayError as error:
            files, faults = {}, [f"Ray gave up on it: {_cause(error)}"]
            lost = isinstance(error, ray.exceptions.RayActorError)
        self._batch.announce(task.job)
        task.arrivals.complete(files, bool(faults))
        del self._running[call]
        self._batch.finish(task.job, task.arrivals.folder, faults)
        if not lost:
            self._assign(task.worker)
        elif self._has_work():
            self._hire()


def _cause(error: Exception) -> str:
    return str(error.cause if isinstance(error, ray.exceptions.RayTaskError) else error)
