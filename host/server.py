"""Runs a private ComfyUI with this pack on loopback, and posts API workflows to it."""

import importlib.util
import json
import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from .locate import PACK, require_comfyui

START_TIMEOUT = 300
_NOT_INSTALLED = shutil.ignore_patterns(".*", "__pycache__", "tests", "build", "*.egg-info")


class WorkflowError(RuntimeError):
    def __init__(self, node: str, message: str) -> None:
        super().__init__(f"{node}: {message}")
        self.node, self.message = node, message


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
        shutil.copytree(PACK, custom_nodes / pack_name, ignore=_NOT_INSTALLED)  # a link needs privileges on Windows
        for file in extra_nodes:
            shutil.copy(file, custom_nodes)
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        self._command = [
            *(sys.executable, str(require_comfyui() / "main.py"), "--listen", "127.0.0.1", "--port", str(port)),
            *("--base-directory", str(self.base), "--database-url", "sqlite:///:memory:"),
            *("--disable-auto-launch", "--disable-api-nodes", "--disable-all-custom-nodes"),
            *("--whitelist-custom-nodes", pack_name, *(file.name for file in extra_nodes)),
            *flags,
        ]
        if importlib.util.find_spec("comfyui_frontend_package") is None:
            (self.base / "no-front-end").mkdir(exist_ok=True)
            self._command += ["--front-end-root", str(self.base / "no-front-end")]
        self._environment = {**os.environ, "PYTHONUTF8": "1", **(environment or {})}
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def __enter__(self) -> "Server":
        with self.log.open("wb") as log:
            self._process = subprocess.Popen(
                self._command, cwd=self.base, env=self._environment, stdout=log, stderr=subprocess.STDOUT
            )
        try:
            deadline = time.monotonic() + START_TIMEOUT
            while True:
                try:
                    self.request("/system_stats")
                    return self
                except OSError:
                    self._wait(deadline, "start")
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_: object) -> None:
        self._process.terminate()
        try:
            self._process.wait(20)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()

    def request(self, route: str, body: Any = None) -> Any:
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.url + route, data, {"Content-Type": "application/json"})
        with self._opener.open(request, timeout=120) as response:
            return json.loads(response.read() or "null")

    def run(self, workflow: Mapping[str, Any], timeout: float = 600) -> dict[str, Any]:
        """POST /prompt, wait, and return the outputs by node id."""
        try:
            prompt_id = self.request("/prompt", {"prompt": workflow})["prompt_id"]
        except urllib.error.HTTPError as error:
            raise WorkflowError("the workflow was rejected", error.read().decode(errors="replace")) from error
        deadline = time.monotonic() + timeout
        while not (history := self.request(f"/history/{prompt_id}")):
            self._wait(deadline, "finish the workflow")
        for event, details in history[prompt_id]["status"]["messages"]:
            if event in ("execution_error", "execution_interrupted"):
                raise WorkflowError(details["node_type"], details.get("exception_message", "cancelled"))
        outputs: dict[str, Any] = history[prompt_id]["outputs"]
        return outputs

    def _wait(self, deadline: float, goal: str) -> None:
        if self._process.poll() is not None or time.monotonic() > deadline:
            tail = self.log.read_text(encoding="utf-8", errors="replace")[-3000:]
            raise RuntimeError(f"ComfyUI did not {goal}. The end of its log:\n{tail}")
        time.sleep(0.1)
