"""The doctor's checks that load torch. Each imports what it needs itself, since any import may be what is broken."""

import asyncio
import functools
import json
import sys
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    import torch

# The kernels compute in fp16, which leaves them about 4e-4 from the reference.
TOLERANCE = 2e-3


@dataclass(frozen=True)
class Finding:
    name: str
    status: Literal["works", "fails", "found", "not run"]  # only what was really run works
    detail: str
    remedy: str | None = None


@dataclass(frozen=True)
class Place:
    base: Path | None  # ComfyUI's folder that holds custom_nodes
    scratch: Path


def run_checks(names: Sequence[str], base: Path | None, folder: Path) -> None:
    """Writes NAME.json for each, and stops after one that fails: a CUDA error spoils the whole process."""
    for name in names:
        try:
            finding = CHECKS[name](Place(base, folder))
        except Exception as error:
            remedy = f"With {sys.executable}, install ComfyUI's requirements.txt and Sear's"
            finding = Finding(name, "fails", _summary(error), remedy if isinstance(error, ImportError) else None)
        (folder / "draft").write_text(json.dumps(asdict(finding)), encoding="utf-8")
        (folder / "draft").replace(folder / f"{name}.json")
        if finding.status == "fails":
            return


def _summary(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"[:600]


def _device() -> "torch.device":
    import torch

    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


def _error_of(candidate: str) -> float:
    """Runs the one op that every back end has, RMSNorm and RoPE, and compares it with torch's float64 on the CPU."""
    import torch

    from ..fused.transformer.rms_rope import RmsRope, rms_rope_
    from ..ops.rms_rope import OP

    generator = torch.Generator().manual_seed(0)
    q, k = torch.randn(2, 1, 8, 2, 64, generator=generator).half()
    scales = (torch.rand(2, 64, generator=generator) + 0.5).half()
    angles = torch.randn(1, 8, 1, 32, generator=generator)
    table = torch.stack([angles.cos(), -angles.sin(), angles.sin(), angles.cos()], -1).unflatten(-1, (2, 2))
    q, k, table, q_scale, k_scale = (x.to(_device(), copy=True) for x in (q, k, table, *scales))
    call = RmsRope(q, k, table, q_scale, k_scale)
    reference = RmsRope._make([*(x.cpu().double() for x in (q, k, table, q_scale, k_scale)), *call[5:]])
    rms_rope_(reference)
    OP.named(candidate).run(*call)
    got, wanted = (torch.cat([x.cpu().double() for x, _ in each.parts()]) for each in (call, reference))
    return float((got - wanted).norm() / wanted.norm())


def _launch(candidate: str, label: str, remedy: Callable[[], str]) -> Finding:
    name = candidate.partition(".")[0]
    try:
        error = _error_of(candidate)
    except Exception as failure:
        if isinstance(failure, ImportError) and name == "torch":
            raise
        return Finding(name, "fails", f"{label}: its kernel raised {_summary(failure)}", remedy())
    if not error <= TOLERANCE:
        return Finding(
            name, "fails", f"{label}: its kernel gave a wrong result, with an error of {error:.1e}", remedy()
        )
    return Finding(name, "works", f"{label}: its kernel ran, with an error of {error:.1e}")


def _torch(_: Place) -> Finding:
    import torch

    from ..dispatch.environment import describe_device

    label = f"{torch.__version__} on {describe_device(_device()).name}"
    return _launch("torch", label, lambda: "Update the GPU's driver, and install a torch that is built for this GPU")


def _triton(_: Place) -> Finding:
    from ..dispatch import backends, environment

    interpreted = environment.interpreting()
    if problem := None if interpreted else backends.gpu_problem(_device().type):
        return Finding("triton", "not run", problem.reason, problem.remedy)
    if problem := backends.triton_problem():
        return Finding("triton", "fails", problem.reason, problem.remedy)
    label = environment.versions()["triton"] + (", interpreted on the CPU" if interpreted else "")
    finding = _launch("triton", label, backends.triton_remedy)
    if problem := backends.compiler_problem():
        return Finding("triton", finding.status, f"{finding.detail}. It {problem.reason}", problem.remedy)
    return finding


def _kitchen(place: Place) -> Finding:
    import torch

    from ..dispatch import backends

    if problem := backends.gpu_problem(_device().type):
        return Finding("kitchen", "not run", problem.reason)
    kitchen, _ = backends.load("comfy_kitchen")
    # ComfyUI switches the CUDA back end off for older builds of torch. Without ComfyUI, its rule is applied here.
    if kitchen and not _import_comfyui(place) and int((torch.version.cuda or "0").split(".")[0]) < 13:
        kitchen.registry.disable("cuda")
    if problem := backends.kitchen_problem():
        off = kitchen and kitchen.registry.list_backends()["cuda"]["disabled"]
        return Finding("kitchen", "not run" if off else "fails", problem.reason, problem.remedy)
    candidate = "kitchen.unfused" if backends.kitchen_problem("rms_rope_split_half_") else "kitchen"
    finding = _launch(candidate, str(backends.kitchen_version()), backends.kitchen_remedy)
    if finding.status == "works" and (problem := backends.kitchen_problem(*backends.KITCHEN_OPS)):
        return Finding(
            "kitchen", "works", f"{finding.detail}. For its other kernels Sear {problem.reason}", problem.remedy
        )
    return finding


@functools.cache
def _import_comfyui(place: Place) -> bool:
    from ..headless import locate

    if locate.find_comfyui() is None:
        return False
    locate.import_comfyui(place.scratch)
    import comfy.quant_ops  # noqa: F401

    return True


def _nodes(place: Place) -> Finding:
    import gguf  # noqa: F401 - the nodes load without it, and would fail only on a file that needs its tables

    from .. import comfy_entrypoint

    if not _import_comfyui(place):
        remedy = "Set COMFYUI_PATH to the folder with its main.py"
        return Finding("nodes", "not run", "ComfyUI's code was not found", remedy)
    import comfyui_version

    for node in asyncio.run(comfy_entrypoint().get_node_list()):
        node.GET_SCHEMA()
    return Finding("nodes", "works", f"Sear's nodes load in ComfyUI {comfyui_version.__version__}")


def _choices(place: Place) -> Finding:
    from ..dispatch import Dispatcher, HostHooks

    folder = place.base / "user" / "__sear" if place.base else None
    choices = Dispatcher(HostHooks(cache_dir=lambda: folder)).saved(_device())
    if not choices["tuning"]:
        return Finding("choices", "not run", "SEAR_TUNE is off, so none are saved or read")
    if choices["folder"] is None:
        return Finding("choices", "not run", "they are saved in ComfyUI's user folder, which was not found")
    if choices["problem"]:
        return Finding("choices", "fails", choices["problem"])
    counts = f"{len(choices['saved'])} for this machine, {choices['others']} for others, {choices['damaged']} damaged"
    return Finding("choices", "found", f"{choices['folder']} holds {counts}")


CHECKS: dict[str, Callable[[Place], Finding]] = {
    "torch": _torch,
    "triton": _triton,
    "kitchen": _kitchen,
    "nodes": _nodes,
    "choices": _choices,
}
