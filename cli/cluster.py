"""Spreads a batch over a Ray cluster, with one actor for each ComfyUI.

An actor returns a workflow's files as its result, and only the caller writes them. So however often Ray runs a
workflow, it is delivered once, and the machines need no shared disk.
"""

import contextlib
import logging
import shutil
import socket
import tempfile
from collections import Counter, deque
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import ray

from ..host.client import ServerError, Workflow
from ..host.process import StartError
from .batch import Batch, interruptible
from .common import fail, note
from .outputs import Folder
from .runner import PrivateRunner
from .workflows import BadInput, Job

CRASH_RETRIES = 2
# Ray spends a task's retries by the second while it finds out that a machine is gone, so they have no limit. This ends
# a workflow that kills its actor every time.
RESTARTS = 5
CONNECT_SECONDS = 30
CLOSE_SECONDS = 10


class Worker:
    def __init__(self, flags: Sequence[str]) -> None:
        self._scratch = Path(tempfile.mkdtemp(prefix="sear-run-"))
        self._flags = flags
        self._runner: PrivateRunner | None = None
        self._crashes: Counter[int] = Counter()
        self._closed = False

    def _started(self) -> PrivateRunner:
        self._runner = self._runner or PrivateRunner(self._scratch, self._flags)
        self._runner.start()
        return self._runner

    def prepare(self, classes: Collection[str]) -> dict[str, Any]:
        return self._started().object_info(classes)

    def run(self, number: int, workflow: Workflow) -> tuple[dict[str, bytes], list[str]]:
        """Ray retries what this raises, so the workflow's own faults are part of the result."""
        with tempfile.TemporaryDirectory(dir=self._scratch) as parent:
            folder, root = Folder(Path(parent), "results"), Path(parent, "results")
            try:
                faults = self._started().run(workflow, folder, lambda event, data: None)
            except (ServerError, StartError) as error:
                self._crashes[number] += 1
                if self._crashes[number] <= CRASH_RETRIES and not self._closed:
                    raise ServerError(str(error)) from None
                faults = [f"after {self._crashes[number]} tries: {error}"]
            return {path.relative_to(root).as_posix(): path.read_bytes() for path in folder.saved}, faults

    def close(self) -> None:
        """May come in the middle of another call."""
        self._closed = True
        if self._runner is not None:
            self._runner.stop()
        shutil.rmtree(self._scratch, ignore_errors=True)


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
        return fail(f"cannot join the Ray cluster at {address} ({error}): give --ray the address of its head")
    try:
        room, new_worker = _plan(flags)
        if not room:
            return fail("the Ray cluster has no worker with a GPU or a CPU: add one with `ray start --address`")
        with interruptible(), contextlib.closing(Crew(batch, new_worker)) as crew:  # ray.init took SIGTERM for itself
            return crew.work(min(room, len(batch.jobs)))
    except (ConnectionError, ray.exceptions.RayError) as error:
        return fail(f"lost the Ray cluster after {batch.finished} of {len(batch.jobs)} workflows: {error}")
    finally:
        ray.shutdown()


def _plan(flags: Sequence[str]) -> tuple[int, Callable[[], Any]]:
    """How many ComfyUIs the cluster has room for, and how to make the actor of one."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    if gpus := int(sum(node.get("GPU", 0) for node in nodes)):
        count, needs = gpus, {"num_gpus": 1, "num_cpus": 0}
    else:
        cores = [node["CPU"] for node in nodes if node.get("CPU")]
        count, needs, flags = len(cores), {"num_cpus": min(cores, default=0)}, [*flags, "--cpu"]
    policy = {"max_restarts": RESTARTS, "max_task_retries": -1, "max_concurrency": 2}
    actor: Any = ray.remote(Worker).options(scheduling_strategy="SPREAD", **policy, **needs)
    return count, lambda: actor.remote(flags)


class Crew:
    """Gives each actor one workflow at a time, and only once its ComfyUI is up."""

    def __init__(self, batch: Batch, new_worker: Callable[[], Any]) -> None:
        self._batch, self._new_worker = batch, new_worker
        self._waiting = deque(range(len(batch.jobs)))
        self._settled = False  # whether --set has been applied
        # Each maps a call in flight to its actor.
        self._starting: dict[Any, Any] = {}
        self._running: dict[Any, tuple[Any, Job]] = {}
        self._closing: dict[Any, Any] = {}

    def work(self, count: int) -> int:
        note(f"Starting ComfyUI on {count} {'worker' if count == 1 else 'workers'}, as Ray has room.")
        for _ in range(count):
            self._hire()
        while self._running or (self._starting and self._waiting):
            # Windows delivers Ctrl-C only between waits.
            for call in ray.wait([*self._closing, *self._starting, *self._running], timeout=1)[0]:
                if call in self._closing:
                    ray.kill(self._closing.pop(call))
                elif call in self._starting:
                    self._started(call, self._starting.pop(call))
                else:
                    self._finished(call, *self._running.pop(call))
        if self._waiting:
            remedy = "Each worker needs Sear installed with pip, and COMFYUI_PATH set where `ray start` runs"
            left = f"{len(self._waiting)} of {len(self._batch.jobs)} workflows"
            return fail(f"no worker could start ComfyUI, so {left} did not run. {remedy}")
        return self._batch.status()

    def close(self) -> None:
        for worker in (*self._starting.values(), *(worker for worker, _ in self._running.values())):
            self._dismiss(worker)
        ray.wait(list(self._closing), num_returns=len(self._closing), timeout=CLOSE_SECONDS)

    def _hire(self) -> None:
        worker = self._new_worker()
        self._starting[worker.prepare.remote(self._batch.classes)] = worker

    def _dismiss(self, worker: Any) -> None:
        self._closing[worker.close.remote()] = worker

    def _started(self, call: Any, worker: Any) -> None:
        try:
            object_info = ray.get(call)
        except ray.exceptions.RayError as error:
            fail(f"a worker is left out: {_cause(error)}")
            self._dismiss(worker)
            return
        try:
            if not self._settled:
                self._batch.apply_settings(object_info)
                self._settled = True
        except BadInput:
            self._dismiss(worker)
            raise
        self._assign(worker)

    def _assign(self, worker: Any) -> None:
        if self._waiting:
            job = self._batch.jobs[number := self._waiting.popleft()]
            self._running[worker.run.options(retry_exceptions=[ServerError]).remote(number, job.workflow)] = worker, job
        else:  # at once, since Ray may be waiting for room to restart the actor of a machine that is gone
            self._dismiss(worker)

    def _finished(self, call: Any, worker: Any, job: Job) -> None:
        lost = False
        try:
            files, faults = ray.get(call)
        except ray.exceptions.RayError as error:
            files, faults = {}, [f"Ray gave up on it: {_cause(error)}"]
            lost = isinstance(error, ray.exceptions.RayActorError)
        if not lost:
            self._assign(worker)
        elif self._waiting:
            self._hire()
        note(f"[{self._batch.finished + 1}/{len(self._batch.jobs)}] {job.path}")
        folder = self._batch.folder(job)
        for name, content in files.items():
            folder.write(name, content)
        self._batch.finish(job, folder, faults)


def _cause(error: Exception) -> str:
    return str(error.cause if isinstance(error, ray.exceptions.RayTaskError) else error)
