"""The `job.json` in each job's folder, which is all that `--resume` goes by."""

import contextlib
import hashlib
import json
import os
import sqlite3
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..headless.companion.folder import Folder

RECORD = "job.json"


def fingerprint(name: str, workflow: Mapping[str, Any]) -> str:
    """Titles and the order of nodes do not count, and 7.0 is 7, as it becomes in a spreadsheet."""
    nodes = {node_id: [node["class_type"], node["inputs"]] for node_id, node in workflow.items()}
    plain = json.loads(json.dumps(nodes), parse_float=lambda text: int(x) if (x := float(text)).is_integer() else x)
    return hashlib.sha256(json.dumps([name, plain], sort_keys=True).encode()).hexdigest()


def write(folder: Folder, record: Mapping[str, Any], status: str, errors: Sequence[str] = ()) -> None:
    text = json.dumps({"status": status, **record, "errors": errors}, indent=2, ensure_ascii=False)
    with folder.draft() as draft:
        draft.write_bytes(text.encode(errors="backslashreplace") + b"\n")
        draft.replace(folder.make() / RECORD)


class Finished:
    """The jobs that have finished in `out`. Each folder stands for one, so two equal rows need two."""

    def __init__(self, out: Path | None) -> None:
        self._index = sqlite3.connect("")  # which spills into a temporary file
        self._index.executescript("CREATE TABLE jobs (fingerprint); CREATE INDEX each ON jobs (fingerprint)")
        for entry in os.scandir(out) if out else ():
            with contextlib.suppress(OSError, ValueError, LookupError, TypeError):  # not a job's folder
                record = json.loads(Path(entry, RECORD).read_bytes())
                if record["status"] == "finished":
                    self._index.execute("INSERT INTO jobs VALUES (?)", [str(record["fingerprint"])])

    def take(self, fingerprint: str) -> bool:
        one = "SELECT rowid FROM jobs WHERE fingerprint = ? LIMIT 1"
        return self._index.execute(f"DELETE FROM jobs WHERE rowid = ({one})", [fingerprint]).rowcount == 1

    def close(self) -> None:
        self._index.close()
