"""The steps suite's `strict` rows under ComfyUI's default flags, which are dynamic VRAM and cudaMallocAsync.

Only a process that ComfyUI's main.py has started has those, so the suite runs inside a server.
"""

import dataclasses
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import comfy.memory_management
import comfy.model_management

from ..headless.scratch_install import Server
from . import Sweep, measure, steps
from .streamed import NODES

LONGEST_S = 3600


def in_server(scratch: str, miniature: bool, name: str) -> dict[str, Any]:
    device = comfy.model_management.get_torch_device()
    job = measure.Job(Path(scratch), device, miniature, Sweep(models=(name,)))
    rows = [dataclasses.asdict(row) for row in steps.run(job, precisions=("strict",))]
    return {"rows": rows, "failures": job.failures, "dynamic": comfy.memory_management.aimdo_enabled}


def run(job: measure.Job) -> Iterator[measure.Row]:
    if job.device.type != "cuda":
        print("A CPU has no dynamic VRAM, so the defaults suite is left out.")
        return
    with Server(job.scratch / "defaults", extra_nodes=[NODES]) as server:
        for name in (name for name in job.sweep.models if name in steps.IN_A_SERVER):
            given = json.dumps({"scratch": str(server.base), "miniature": job.miniature, "name": name})
            workflow = {"0": {"class_type": "SearBenchFamily", "inputs": {"given": given}}}
            facts = server.run(workflow, LONGEST_S)["0"]["facts"][0]
            if not facts["dynamic"]:
                print("Dynamic VRAM is not available here, so the defaults suite is left out.")
                return
            job.failures.extend(facts["failures"])
            yield from (measure.Row(**row | {"work": f"{row['work']}, default flags"}) for row in facts["rows"])
