"""A Flux.1 step with VRAM for half of its Q4_K file, against ComfyUI's own fp8 model under the same limit.

Dynamic VRAM and the host's allocator exist only in a process that ComfyUI's main.py started, so each of the host's
two memory managers gets a server.
"""

import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from ..dispatch import DISPATCHER, Settings
from ..gguf import GGUFFile
from ..host import diffusion
from ..host.server import Server
from . import measure, models, weights
from .sampling import Sampler

NODE = Path(__file__).with_name("streamed_node.py")
MANAGERS = {"dynamic VRAM": (), "classic": ("--disable-dynamic-vram",)}
BASELINES = {"fp8": "fp8_e4m3fn", "fp8 fast": "fp8_e4m3fn_fast"}  # the second also multiplies in fp8
SHARE, SHARE_TOLERANCE = 0.5, 0.05
# fp8 has no scales here, and rounds coarsely. Unrelated outputs differ by more than 1.
MAX_FP8_ERROR = 0.5
TIMED_STEPS = 8


@dataclass(frozen=True)
class Steps:
    """What streamed_node.py measured."""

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


def steps(server: Server, chain: Sequence[dict[str, Any]], **sizes: int) -> Steps:
    """Measure the model that these nodes make, each from the one before."""
    workflow = {}
    for at, node in enumerate([*chain, {"class_type": "SearBenchSteps", "inputs": sizes}]):
        workflow[str(at)] = {**node, "inputs": node["inputs"] | ({"model": [str(at - 1), 0]} if at else {})}
    facts = server.run(workflow)[str(len(chain))]["facts"][0]
    return Steps(safetensors.torch.load(Path(facts.pop("path")).read_bytes())["result"], **facts)


def _write_fp8(file: GGUFFile, path: Path, device: torch.device) -> None:
    values = {name: weights.decoded(file, device, name).to(torch.float8_e4m3fn).cpu() for name in file.tensors}
    safetensors.torch.save_file(values, path)


def _check(work: str, ours: Steps, theirs: Steps, resident: torch.Tensor, limited: bool) -> float:
    """The baseline's error."""
    if not torch.equal(ours.result, resident):
        raise measure.WrongResult(f"{work}: the result differs from that of the fully loaded model")
    if limited and abs((share := ours.resident_bytes / ours.model_bytes) - SHARE) > SHARE_TOLERANCE:
        raise measure.WrongResult(f"{work}: {share:.0%} of the weights stayed on the card, not {SHARE:.0%}")
    error = float((theirs.result - resident).norm() / resident.norm())
    if not error <= MAX_FP8_ERROR:
        raise measure.WrongResult(f"{work}: the baseline's error is {error:.3e}")
    return error


def _rows(job: measure.Job, base: Path, manager: str, resident: torch.Tensor, **sizes: int) -> Iterator[measure.Row]:
    gpu = job.device.type == "cuda"
    limited = gpu and not job.miniature
    loader = [{"class_type": "SearLoadDiffusionModel", "inputs": {"unet_name": "flux.gguf"}}]
    with Server(base, MANAGERS[manager] if gpu else ["--cpu"], [NODE]) as server:
        reserve = 0
        if limited:
            # The managers set aside different amounts for activations, so a first run finds the limit that leaves half.
            half = SHARE * (base / "models/diffusion_models/flux.gguf").stat().st_size
            reserve = max(int(torch.cuda.mem_get_info(job.device)[0] - half - measure.GIB), 0)
            trial = steps(server, loader, timed_steps=1, reserve=reserve, **sizes)
            reserve = max(int(reserve + trial.resident_bytes - half), 0)
        sizes |= {"timed_steps": 1 if job.miniature else TIMED_STEPS, "reserve": reserve}
        ours = steps(server, loader, **sizes)
        if ours.dynamic != (manager == "dynamic VRAM"):
            print("Dynamic VRAM is not available here, so its rows are left out.")
            return
        for name, dtype in list(BASELINES.items())[: 2 if gpu else 1]:
            stock = {"class_type": "UNETLoader", "inputs": {"unet_name": "flux.safetensors", "weight_dtype": dtype}}
            theirs, work = steps(server, [stock], **sizes), f"Flux.1 step, half of Q4_K, {manager}, {name}"
            error = _check(work, ours, theirs, resident, limited)
            yield measure.Row(
                work, f"streamed {name}", ours.step_ms, theirs.step_ms, 0.0, error, ours.peak_gib, theirs.peak_gib,
                max_ratio=1.0, ops=ours.ops, cases=[ours.memory(), theirs.memory()],
            )  # fmt: skip


def run(job: measure.Job) -> Iterator[measure.Row]:
    base = job.scratch / "streamed"
    (folder := base / "models/diffusion_models").mkdir(parents=True)
    shapes = models.flux(job.miniature)
    path = weights.write_gguf(folder / "flux.gguf", shapes, "Q4_K", "flux", job.device)
    _write_fp8(GGUFFile(path), path.with_suffix(".safetensors"), job.device)

    # The servers find this run's choices in the cache, so streaming has to give the same bytes.
    DISPATCHER.forget()
    side, text_width = 8 if job.miniature else 128, shapes["txt_in.weight"][1]
    resident = Sampler((1, 16, side, side), text_width).sample(diffusion.load(str(path), Settings())).cpu()
    measure.release_models()
    for manager in MANAGERS if job.device.type == "cuda" else ["classic"]:
        yield from _rows(job, base, manager, resident, side=side, text_width=text_width)
    shutil.rmtree(base, ignore_errors=True)  # Windows keeps a file for as long as it is mapped
