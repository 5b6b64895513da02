"""Starts ComfyUI on a free loopback port, and stops it."""

import asyncio
import importlib.util
import os
import re
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from .client import Client, ServerError
from .locate import require_comfyui

START_SECONDS = 600
STOP_SECONDS = 20
LOG_LINES = 30
COLOUR = re.compile(rb"\x1b\[[0-9;]*m")  # ComfyUI writes these to a file too
READABLE_LOG = {"PYTHONUTF8": "1", "PYTHONIOENCODING": "utf-8", "PYTHONUNBUFFERED": "1"}


class StartError(RuntimeError):
    pass


class Process:
    def __init__(
        self, flags: Sequence[str], environment: Mapping[str, str], log: Path, cwd: Path | None = None
    ) -> None:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        self.url, self.log, self._cwd = f"http://127.0.0.1:{port}", log, cwd
        self.client = Client(self.url)
        # The database is in memory because a ComfyUI that is already running holds a lock on the installation's.
        self._command = [
            *(sys.executable, str(require_comfyui() / "main.py"), "--database-url", "sqlite:///:memory:", *flags),
            *("--listen", "127.0.0.1", "--port", str(port), "--disable-auto-launch"),
        ]
        if importlib.util.find_spec("comfyui_frontend_package") is None:
            (log.parent / "no-front-end").mkdir(exist_ok=True)
            self._command += ["--front-end-root", str(log.parent / "no-front-end")]
        self._environment = {**os.environ, **READABLE_LOG, **environment}
        self._child: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        with self.log.open("wb") as log:
            self._child = subprocess.Popen(
                self._command, cwd=self._cwd, env=self._environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )

    async def ready(self) -> None:
        deadline = time.monotonic() + START_SECONDS
        while self.is_running() and time.monotonic() < deadline:
            try:
                await self.client.request("/prompt")
                return
            except ServerError:
                await asyncio.sleep(0.2)
        raise StartError(f"ComfyUI did not start. {self.log_end()}")

    def is_running(self) -> bool:
        return self._child is not None and self._child.poll() is None

    def exit_status(self, wait: float) -> int | None:
        try:
            return None if self._child is None else self._child.wait(wait)
        except subprocess.TimeoutExpired:
            return None

    def stop(self) -> None:
        if self._child is None:
            return
        try:
            self._child.terminate()
            self.exit_status(STOP_SECONDS)
        finally:  # also after a second Ctrl-C
            self._child.kill()
            self._child.wait()

    def log_end(self) -> str:
        lines = COLOUR.sub(b"", self.log.read_bytes()).decode(errors="replace").splitlines()
        return "\n  ".join(["The end of its log:", *lines[-LOG_LINES:]])
