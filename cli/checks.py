"""The doctor's checks that load torch. Each imports what it needs itself, since any import may be what is broken."""

import asyncio
import functools
import json
import sys
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from ..dispatch.backends import TABLE, TORCH, shown
from ..dispatch.backends.record import Backend, gpu_problem

if TYPE_CHECKING:
    import torch

NO_COMFYUI = "ComfyUI's code was not found", "Set COMFYUI_PATH to the folder with its main.py"
UPDATE = "Update Sear, or go back to an earlier ComfyUI"


@dataclass(frozen=True)
class Finding:
    name: str
    status: Literal["works", "fails", "found", "not run"]  # only what was really run works
    detail: str
    remedy: str | None = None
    families: dict[str, str] = field(default_factory=dict)  # whether each is fused, or why not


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


def _self_test(backend: Backend, device: "torch.device") -> Finding:
    from ..dispatch.environment import describe_device

    name, label = backend.name, str(backend.version())
    if backend.interpreted():
        label += ", interpreted on the CPU"
    elif not backend.needs_gpu:
        label += f" on {describe_device(device).name}"
    try:
        error = backend.self_test(device)
    except Exception as failure:
        return Finding(name, "fails", f"{label}: its kernel raised {_summary(failure)}", backend.remedy())
    if not error <= backend.tolerance:
        detail = f"{label}: its kernel gave a wrong result, with an error of {error:.1e}"
        return Finding(name, "fails", detail, backend.remedy())
    return Finding(name, "works", f"{label}: its kernel ran, with an error of {error:.1e}")


def _backend(backend: Backend, place: Place) -> Finding:
    name, device = backend.name, _device()
    if backend.needs_gpu and not backend.interpreted() and (problem := gpu_problem(device.type)):
        first = next(each for each in TABLE.values() if each.needs_gpu)  # the others would repeat its remedy
        return Finding(name, "not run", problem.reason, problem.remedy if backend is first else None)
    backend.set_up(lambda: _import_comfyui(place))
    if problem := backend.problem():
        return Finding(name, "not run" if problem.expected else "fails", problem.reason, problem.remedy)
    finding = _self_test(backend, device)
    if problem := backend.compiler_problem() or backend.mismatch():
        return Finding(name, finding.status, f"{finding.detail}. It {problem.reason}", problem.remedy)
    if finding.status == "works" and (problem := backend.problem(*backend.functions)):
        return Finding(name, "works", f"{finding.detail}. For its other kernels Sear {problem.reason}", problem.remedy)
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
        return Finding("nodes", "not run", *NO_COMFYUI)
    import comfyui_version

    for node in asyncio.run(comfy_entrypoint().get_node_list()):
        node.GET_SCHEMA()
    return Finding("nodes", "works", f"Sear's nodes load in ComfyUI {comfyui_version.__version__}")


def _names(place: Place) -> Finding:
    if not _import_comfyui(place):
        return Finding("names", "not run", *NO_COMFYUI)
    from ..host import names

    if missing := names.missing():
        return Finding("names", "fails", f"this ComfyUI lacks {', '.join(missing)}", UPDATE)
    return Finding("names", "found", "this ComfyUI has all that Sear uses or overrides")


def _fusion(place: Place) -> Finding:
    if not _import_comfyui(place):
        return Finding("fusion", "not run", *NO_COMFYUI)
    from ..bench import fusion_check

    outcomes = list(fusion_check.outcomes())
    families, fused = {each.family: each.text for each in outcomes}, sum(each.fused for each in outcomes)
    if wrong := [each.family for each in outcomes if each.wrong]:
        remedy = (
            f"{UPDATE}. Until then, bypass Sear's fuse nodes for those, and load their VAEs with ComfyUI's own node"
        )
        return Finding("fusion", "fails", f"fusing goes wrong for {', '.join(wrong)}", remedy, families)
    detail = f"{fused} of {len(outcomes)} families are fused, and give ComfyUI's own result"
    remedy = "The others run at ComfyUI's own speed. A later Sear may fuse them"
    return Finding("fusion", "works", detail, remedy if fused < len(outcomes) else None, families)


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
    # torch comes first, since the others rest on it.
    **{backend.name: functools.partial(_backend, backend) for backend in (TORCH, *shown().values())},
    "nodes": _nodes,
    "choices": _choices,
    "names": _names,
    "fusion": _fusion,
}
