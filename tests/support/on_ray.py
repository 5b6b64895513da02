"""Driving `comfy-sear run --ray` on the cluster of ray_cluster.py."""

import contextlib
import importlib.util
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from comfy_sear.headless.scratch_install import copy_pack
from support import ROOT
from support.running import command, environment, installation

OFFLINE = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "disabled",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, keeps Ray from looking for an outside address
}
needs_ray = pytest.mark.skipif(importlib.util.find_spec("ray") is None, reason="needs ray")


@contextlib.contextmanager
def cluster(tmp_path, *gpus, machines=None, callers=None):
    """Gives a way to start the command on it, and the folder that the workers use for scratch."""
    copy_pack(tmp_path / "site/comfy_sear")
    flags = installation(tmp_path / "base")
    # Not in tmp_path, which is too long for the path of a socket.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temp:
        settings = {
            "PYTHONPATH": os.pathsep.join(filter(None, [str(tmp_path / "site"), os.environ.get("PYTHONPATH")])),
            "TMPDIR": temp,
            "RAY_TMPDIR": temp,
            **OFFLINE,
            "RAY_memory_monitor_refresh_ms": "0",  # other tests' memory is no reason to kill a worker
        }
        script = [sys.executable, "-c", (ROOT / "tests/support/ray_cluster.py").read_text(), *map(str, gpus)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(script, cwd=tmp_path, env=environment(**settings, **machines or {}), **pipes) as ray:
            address = ray.stdout.readline().strip()
            assert address.startswith("127.0.0.1:")
            settings |= callers or {}

            def run(*options):
                return command(tmp_path, "?.json", *options, "--ray", address, "--out", "out", "--", *flags, **settings)

            yield run, Path(temp)
