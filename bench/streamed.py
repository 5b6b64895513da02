"""A Flux.1 step with VRAM for half of its Q4_K file, against ComfyUI's own fp8 model under the same limit.

Dynamic VRAM and the host's allocator exist only in a process that ComfyUI's main.py started, so each of the host's
two memory managers gets a server.
"""

import math
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import comfy.model_management
import comfy.sd
import safetensors.torch
import torch

from ..dispatch import DISPATCHER, Settings
from ..gguf import GGUFFile
from ..headless.scratch_install import Server
from ..host import spare
from ..host.fusion import dit
from ..host.load import diffusion
from . import measure, models, weights
from .sampling import Sampler
from .workloads import IMAGE_STEPS

NODES = Path(__file__).with_name("server_nodes.py")
MANAGERS = {"dynamic VRAM": (), "classic": ("--disable-dynamic-vram",)}
BASELINES = {"fp8": "fp8_e4m3fn", "fp8 fast": "fp8_e4m3fn_fast"}  # the second also multiplies in fp8
SHARE, SHARE_TOLERANCE = 0.5, 0.05
MOST_SHARE = 0.75  # which holds all but the modulation
# fp8 has no scales here, and rounds coarsely. Unrelated outputs differ by more than 1.
MAX_FP8_ERROR = 0.5
TIMED_STEPS = 8


@dataclass(frozen=True)
class Steps:
    result: torch.Tensor
    step_ms: float
    dynamic: bool
    model_bytes: int
    resident_bytes: int
    pinned_bytes: int
    peak_gib: float | None
    ops: list[dict[str, Any]]

    def memory(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("model_bytes", "resident_bytes", "pinned_bytes")}


def timed(model: Any, side: int, text_width: int, timed_steps: int) -> Steps:
    sampler = Sampler((1, 16, side, side), text_width, timed_steps)
    # Besides loading the model: on an H100, torch runs a process's first attention with another kernel than the rest.
    sampler.sample(model)
    run = sampler.run(model)
    return Steps(
        sampler.sample(model).cpu(), run.step_ms, model.is_dynamic(), model.model_size(), model.loaded_size(),
        comfy.model_management.TOTAL_PINNED_MEMORY,
        None if run.peak_gib is None else run.peak_gib + model.loaded_size() / measure.GIB,
        measure.ops_used(model.load_device),
    )  # fmt: skip


def steps(server: Server, chain: Sequence[dict[str, Any]], **sizes: int) -> Steps:
    """`timed` in the server, on the model that these nodes make, each from the one before."""
    workflow = {}
    for at, node in enumerate([*chain, {"class_type": "SearBenchSteps", "inputs": sizes}]):
        workflow[str(at)] = {**node, "inputs": node["inputs"] | ({"model": [str(at - 1), 0]} if at else {})}
    facts = server.run(workflow)[str(len(chain))]["facts"][0]
    return Steps(safetensors.torch.load(Path(facts.pop("path")).read_bytes())["result"], **facts)


def _write_fp8(file: GGUFFile, path: Path, device: torch.device) -> None:
    values = {name: weights.decoded(file, device, name).to(torch.float8_e4m3fn).cpu() for name in file.tensors}
    safetensors.torch.save_file(values, path)


def _check_ours(work: str, ours: Steps, resident: torch.Tensor, limit: float | None) -> None:
    if not torch.equal(ours.result, resident):
        raise measure.WrongResult(f"{work}: the result differs from that of the fully loaded model")
    if limit and abs((share := ours.resident_bytes / ours.model_bytes) - limit) > SHARE_TOLERANCE:
        raise measure.WrongResult(f"{work}: {share:.0%} of the weights stayed on the card, not {limit:.0%}")


def _check(work: str, ours: Steps, theirs: Steps, resident: torch.Tensor, limit: float | None) -> float:
    """The baseline's error."""
    _check_ours(work, ours, resident, limit)
    error = float((theirs.result - resident).norm() / resident.norm())
    if not error <= MAX_FP8_ERROR:
        raise measure.WrongResult(f"{work}: the baseline's error is {error:.3e}")
    return error


def _row(name: str, manager: str, ours: Steps, theirs: Steps, resident: Steps, limited: bool) -> measure.Row:
    work = f"Flux.1 step, half of Q4_K, {manager}, {name}"
    error = _check(work, ours, theirs, resident.result, SHARE if limited else None)
    return measure.Row(
        work, f"streamed {name}", ours.step_ms, theirs.step_ms, 0.0, error, ours.peak_gib, theirs.peak_gib,
        max_ratio=1.0, ops=ours.ops, cases=[ours.memory(), theirs.memory()], ceiling_ms=resident.step_ms,
    )  # fmt: skip


def _mostly_loaded(manager: str, ours: Steps, resident: Steps) -> measure.Row:
    work = f"Flux.1 step, {MOST_SHARE:.0%} of Q4_K, {manager}"
    _check_ours(work, ours, resident.result, MOST_SHARE)
    return measure.Row(
        work, "fully loaded", ours.step_ms, resident.step_ms, 0.0, None, ours.peak_gib, resident.peak_gib,
        max_ratio=1.05, ops=ours.ops, cases=[ours.memory()], ceiling_ms=resident.step_ms,
    )  # fmt: skip


def _served(job: measure.Job, base: Path, manager: str, resident: Steps, **sizes: int) -> Iterator[measure.Row]:
    loader = [{"class_type": "SearLoadDiffusionModel", "inputs": {"unet_name": "flux.gguf"}}]
    dynamic = manager == "dynamic VRAM"
    with Server(base, MANAGERS[manager], [NODES]) as server:
        reserve, half = 0, int(SHARE * resident.model_bytes)
        if not job.miniature:
            # The managers set aside different amounts for activations, so a first run finds the limit that leaves half.
            free, total = torch.cuda.mem_get_info(job.device)  # dynamic VRAM's limit ignores other processes
            reserve = max((total if dynamic else free) - half - measure.GIB, 0)
            trial = steps(server, loader, **sizes | {"timed_steps": 1, "reserve": reserve})
            reserve = max(reserve + trial.resident_bytes - half, 0)
        ours = steps(server, loader, reserve=reserve, **sizes)
        if ours.dynamic != dynamic:
            print("Dynamic VRAM is not available here, so its rows are left out.")
            return
        if not job.miniature:
            limit = max(reserve - int((MOST_SHARE - SHARE) * resident.model_bytes), 0)
            whole_run = sizes | {"timed_steps": IMAGE_STEPS}  # or recording a graph would not pay
            yield _mostly_loaded(manager, steps(server, loader, reserve=limit, **whole_run), resident)
        for name, dtype in BASELINES.items():
            stock = {"class_type": "UNETLoader", "inputs": {"unet_name": "flux.safetensors", "weight_dtype": dtype}}
            theirs = steps(server, [stock], reserve=reserve, **sizes)
            yield _row(name, manager, ours, theirs, resident, not job.miniature)


def run(job: measure.Job) -> Iterator[measure.Row]:
    base = job.scratch / "streamed"
    (folder := base / "models/diffusion_models").mkdir(parents=True)
    shapes, fp8 = models.flux(job.miniature), folder / "flux.safetensors"
    path = weights.write_gguf(folder / "flux.gguf", shapes, "Q4_K", "flux", job.device)
    _write_fp8(GGUFFile(path), fp8, job.device)
    side, timed_steps = (8, 1) if job.miniature else (128, TIMED_STEPS)
    sizes = {"side": side, "text_width": shapes["txt_in.weight"][1], "timed_steps": timed_steps}

    # The servers find this run's choices in the cache, so streaming has to give the same bytes.
    DISPATCHER.forget()
    with mock.patch.object(spare, "SPARE_BYTES", math.inf):  # it keeps no weights, but may replay
        resident = timed(dit.fuse_loaded(diffusion.load(str(path), Settings())), **sizes)
    measure.release_models()
    if job.device.type == "cuda":
        for manager in MANAGERS:
            yield from _served(job, base, manager, resident, **sizes)
    else:  # a CPU has nothing to stream from, and needs no server
        theirs = timed(comfy.sd.load_diffusion_model(str(fp8), {"dtype": torch.float8_e4m3fn}), **sizes)
        yield _row("fp8", "on the CPU", resident, theirs, resident, False)
    shutil.rmtree(base, ignore_errors=True)  # Windows keeps a file for as long as it is mapped
