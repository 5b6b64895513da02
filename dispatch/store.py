"""Saved choices: one small JSON file each, in a folder per device and set of versions.

A file per choice, replaced atomically, lets processes share the folder without a lock and confines any damage.
"""

import contextlib
import hashlib
import json
import logging
import math
import os
import uuid
from collections.abc import Collection
from dataclasses import asdict
from pathlib import Path
from typing import Any, get_args

from .records import Choice, Status, Verdict

FORMAT = 1
log = logging.getLogger("sear")


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def _verdict(saved: dict[str, Any]) -> Verdict:
    verdict = Verdict(**saved)
    numbers = all(n is None or math.isfinite(n) for n in (verdict.error, verdict.us))
    if not (numbers and verdict.status in get_args(Status) and isinstance(verdict.reason, str)):
        raise ValueError(f"bad record for {verdict.name!r}")
    return verdict


class Store:
    def __init__(self, root: Path, environment: dict[str, Any]) -> None:
        self.folder, self.environment = root / _digest(environment), environment
        self._warned = False

    def _path(self, key: dict[str, Any]) -> Path:
        return self.folder / f"{key['op']}-{_digest(key)}.json"

    def load(self, key: dict[str, Any], names: Collection[str]) -> list[Verdict] | None:
        """The saved verdicts, if they cover exactly `names` and choose one of them."""
        path = self._path(key)
        try:
            saved = json.loads(path.read_text(encoding="utf-8"))
            if (saved["format"], saved["environment"], saved["key"]) != (FORMAT, self.environment, key):
                raise ValueError("it is for another version or device")
            verdicts = [_verdict(entry) for entry in saved["candidates"]]
            chosen = sum(verdict.status == "chosen" for verdict in verdicts)
            if chosen != 1 or sorted(verdict.name for verdict in verdicts) != sorted(names):
                raise ValueError("it does not choose among this version's kernels")
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (OSError, ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
            log.warning("Sear: ignoring the saved choice %s (%s); it will be measured again.", path, error)
            return None
        return verdicts

    def save(self, key: dict[str, Any], choice: Choice) -> None:
        candidates = [asdict(verdict) for verdict in choice.candidates if verdict.status != "refused"]
        saved = {"format": FORMAT, "environment": self.environment, "key": key, "candidates": candidates}
        draft = self.folder / f"{uuid.uuid4().hex}.tmp"
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            draft.write_text(json.dumps(saved, indent=1), encoding="utf-8")
            os.replace(draft, self._path(key))
        except OSError as error:
            with contextlib.suppress(OSError):
                draft.unlink()
            if not self._warned:
                self._warned = True
                log.warning(
                    "Sear: cannot save kernel choices in %s (%s), so every start will measure them again. "
                    "Set SEAR_CACHE_DIR to a writable folder.", self.folder, error,
                )  # fmt: skip
