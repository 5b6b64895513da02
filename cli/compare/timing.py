"""Runs one variant twice on a ComfyUI of its own: once to load and tune, and once for the figures."""

import contextlib
import json
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...headless.client import ServerError
from ...headless.companion.folder import Folder
from ...headless.process import StartError
from ..common import note
from ..progress import Progress
from ..runner import PrivateRunner
from ..workflows import is_link
from .variants import Json, Variant

MODELS = {"MODEL", "CLIP", "VAE"}
RESULTS = {"CONDITIONING", "LATENT", "IMAGE", "MASK", "AUDIO", "VIDEO"}
# Sear measures each prompt that has one of its nodes, even one that is connected to nothing and never runs.
METER = {"sear-compare": {"class_type": "SearFuseVAE", "inputs": {}, "_meta": {"title": "Added by comfy-sear compare"}}}


@dataclass(frozen=True)
class Run:
    variant: Variant
    folder: Path
    faults: list[str]
    seconds: float | None = None
    seconds_per_step: float | None = None
    peak_vram: int | None = None
    lines: list[str] = field(default_factory=list)  # what each Sear node says of its model


def _does_work(node: Json, classes: Json) -> bool:
    """As opposed to loading or patching a model, or computing a value that such a node may take."""
    schema = classes.get(node["class_type"], {})
    outputs = {kind for kind in schema.get("output", ()) if isinstance(kind, str)}
    if outputs & MODELS or not any(map(is_link, node["inputs"].values())):
        return False
    return bool(outputs & RESULTS or "clip" in node["inputs"] or schema.get("output_node"))


def warm_up(workflow: Json, classes: Json) -> Json:
    """ComfyUI ignores an unknown input, but caches by it. So of this run, the next one reuses only the models."""
    return {
        key: node | {"inputs": node["inputs"] | {"sear_warm_up": True}} if _does_work(node, classes) else node
        for key, node in workflow.items()
    }


def measure(runner: PrivateRunner, variant: Variant, classes: Json, folder: Folder, scratch: Path) -> Run:
    """The runner is stopped afterwards, so that no variant inherits another's memory or patches."""
    first = Folder(folder.make().parent, f"{folder.make().name}-warm-up", scratch)
    try:
        note("  Warming up.")
        faults, _ = _once(runner, variant, warm_up(variant.workflow, classes), first)
        if faults:
            folder.make().rmdir()
            return Run(variant, first.make(), faults)
        shutil.rmtree(first.make())
        note("  Timing.")
        faults, stamps = _once(runner, variant, {**variant.workflow, **METER}, folder)
    finally:
        runner.stop()
    if faults:
        return Run(variant, folder.make(), faults)
    prompt = json.loads((folder.make() / "report.json").read_bytes())["prompt"]
    start, end = stamps["execution_start"], stamps["execution_success"]
    seconds = (end["timestamp"] - start["timestamp"]) / 1000
    if prompt is None or prompt["id"] != start["prompt_id"]:  # Sear could not follow it, and its log says why
        return Run(variant, folder.make(), [], seconds)
    lines = [f"{model['title']}: {model['line']}" for model in prompt["models"]]
    return Run(variant, folder.make(), [], seconds, _step(prompt), prompt["peak_vram"], lines)


def _once(runner: PrivateRunner, variant: Variant, workflow: Json, folder: Folder) -> tuple[list[str], dict[str, Any]]:
    """The faults, and the last event of each kind."""
    events: dict[str, Any] = {}
    with contextlib.closing(Progress(workflow)) as progress:

        def hear(event: str, data: dict[str, Any]) -> None:
            events[event] = data
            progress(event, data)

        try:
            return runner.run(workflow, variant.job.uploads(), folder, hear), events
        except (ServerError, StartError) as error:
            return [str(error)], events


def _step(prompt: Mapping[str, Any]) -> float | None:
    """The mean over all samplers' steps. Without a sampler, a step is a token."""
    timed = [node for node in prompt["nodes"] if node["seconds_per_step"] and not node["cached"]]
    nodes = [node for node in timed if node["work"] == "sample"] or timed
    weights = [node["steps"] or 1 for node in nodes]
    total = sum(weight * node["seconds_per_step"] for weight, node in zip(weights, nodes, strict=True))
    return total / sum(weights) if nodes else None
