"""Folders for work in progress. One that a killed run has left is deleted by the next run beside it."""

import contextlib
import shutil
import sqlite3
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

SUFFIX = ".tmp"
SECONDS_TO_LOCK = 60


@contextlib.contextmanager
def scratch_in(parent: Path, prefix: str) -> Iterator[Path]:
    for other in parent.glob(f"{prefix}*{SUFFIX}"):
        if _is_abandoned(other):
            shutil.rmtree(other, ignore_errors=True)
    with tempfile.TemporaryDirectory(SUFFIX, prefix, parent, ignore_cleanup_errors=True) as name:
        folder = Path(name).resolve()
        with _lock(folder):
            (folder / "locked").touch()
            yield folder


def _is_abandoned(folder: Path) -> bool:
    try:
        if not (folder / "locked").exists() and time.time() - folder.stat().st_mtime < SECONDS_TO_LOCK:
            return False
    except OSError:
        return False
    with _lock(folder) as held:
        return held


@contextlib.contextmanager
def _lock(folder: Path) -> Iterator[bool]:
    """Whether it is ours. SQLite's is the standard library's one lock that ends with its process on every system."""
    with contextlib.ExitStack() as stack:
        try:
            lock = sqlite3.connect(folder / "lock", timeout=0, check_same_thread=False)
            stack.enter_context(contextlib.closing(lock)).execute("BEGIN EXCLUSIVE")
            held = True
        except sqlite3.Error:
            held = False
        yield held
