"""A ComfyUI with only this pack, in a folder of its own, for the tests and the benchmark."""

import asyncio
import shutil
from collections.abc import Coroutine, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from .client import ServerError, Workflow, WorkflowError
from .locate import PACK
from .process import Process

__all__ = ["Server", "WorkflowError", "copy_pack"]


def copy_pack(target: Path) -> Path:
    """With its bytecode, which shortens a start, but not any that another process is still writing."""
    skip = shutil.ignore_patterns(".*", "*.pyc.*", "tests", "build", "*.egg-info")
    return shutil.copytree(PACK, target, ignore=skip, dirs_exist_ok=True)


class Server:
    """Everything that ComfyUI writes goes under `base`, so the installation's models and settings stay as they are."""

    def __init__(
        self,
        base: Path,
        flags: Sequence[str] = (),
        extra_nodes: Sequence[Path] = (),
        environment: Mapping[str, str] | None = None,
        pack_name: str = "comfy-sear",
    ) -> None:
        self.base, self.log = base.absolute(), base.absolute() / "server.log"
        custom_nodes = self.base / "custom_nodes"
        shutil.rmtree(custom_nodes / pack_name, ignore_errors=True)
        copy_pack(custom_nodes / pack_name)  # a link needs privileges on Windows
        for file in extra_nodes:
            shutil.copy(file, custom_nodes)
        flags = [
            *("--base-directory", str(self.base), "--disable-api-nodes", "--disable-all-custom-nodes"),
            *("--whitelist-custom-nodes", pack_name, *(file.name for file in extra_nodes)),
            *flags,
        ]
        self._process = Process(flags, environment or {}, self.log, self.base)
        self.url = self._process.url

    def __enter__(self) -> "Server":
        self._process.start()
        try:
            _wait_for(self._process.ready())
        except BaseException:
            self._process.stop()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._process.stop()

    def request(self, route: str, body: Any = None) -> Any:
        return _wait_for(self._process.client.request(route, body))

    def free(self) -> None:
        """Unload every model and empty the cache of results, and wait until that is done."""
        self.request("/free", {"unload_models": True, "free_memory": True})
        # ComfyUI frees between prompts, at the latest after the first of these.
        nothing = {"class_type": "PrimitiveString", "inputs": {"value": ""}}
        for _ in range(2):
            self.run({"0": nothing, "1": {"class_type": "PreviewAny", "inputs": {"source": ["0", 0]}}})

    def run(self, workflow: Workflow, timeout: float = 600) -> dict[str, Any]:
        """The outputs by node id."""
        try:
            result = _wait_for(asyncio.wait_for(self._process.client.run(workflow), timeout))
        except (ServerError, asyncio.TimeoutError) as error:
            raise RuntimeError(f"ComfyUI did not finish the workflow. {self._process.log_end()}") from error
        if result.error:
            raise result.error
        outputs: dict[str, Any] = result.outputs
        return outputs


def _wait_for(work: Coroutine[Any, Any, Any]) -> Any:
    # The calling thread may have an event loop running already, as it does under Playwright.
    thread = ThreadPoolExecutor(1)
    outcome = thread.submit(asyncio.run, work)
    thread.shutdown(wait=False)  # an interrupted caller must get as far as stopping the server
    return outcome.result()
