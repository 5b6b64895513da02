"""What users run: a KSampler step of each family from the loader node alone, against stock ComfyUI's, dense."""

import asyncio
from collections.abc import Iterator, Sequence
from pathlib import Path

import folder_paths
import nodes

from .. import comfy_entrypoint
from ..dispatch import PRECISIONS
from ..gguf import GGUFFile
from . import measure, peers, weights
from .comparison import Comparison, Contender
from .workloads import WORKLOADS, Workload

Rows = Iterator[measure.Row]
NODES = {node.__name__: node for node in asyncio.run(comfy_entrypoint().get_node_list())}  # as ComfyUI gets them


class _Suite:
    """One family's file, and its dense twin."""

    def __init__(self, job: measure.Job, workload: Workload, path: Path) -> None:
        self._job, self._workload, self._path = job, workload, path
        self._comparison = Comparison(job, GGUFFile(workload.write(path, job.device)), workload.works)

    def _rows(self, contender: Contender, sizes: int | None = None) -> Rows:
        for work in self._workload.works[:sizes]:
            with self._job.attempt(f"{work.name}, {contender.name}"):
                yield self._comparison.row(work, contender)

    def packed(self) -> Rows:
        for precision in PRECISIONS:
            model = NODES["SearLoadDiffusionModel"].execute(self._path.name, precision)[0]
            yield from self._rows(Contender(f"Q4_K, {precision}", model, precision, self._workload.fused))

    def int8(self) -> Rows:
        with weights.temporary(self._path.with_suffix(".safetensors")) as path:
            peers.write_int8(GGUFFile(self._path), path, self._job.device)
            model = nodes.UNETLoader().load_unet(path.name, "default")[0]
            yield from self._rows(Contender("ComfyUI's int8 file", model, "fast", peer=True), sizes=1)
            fused = NODES["SearFuseModel"].execute(model)[0]
            yield from self._rows(
                Contender("ComfyUI's int8 file, fused", fused, "fast", fused=True, peer=True), sizes=1
            )

    def compiled(self) -> Rows:
        with peers.compiled_blocks(self._comparison.stock) as model:
            rows = list(self._rows(Contender("dense, blocks compiled", model, peer=True), sizes=1))
        yield from rows


PEERS = {"flux-int8": _Suite.int8, "flux-compiled": _Suite.compiled}  # at the first size of the family that they name


def _family(job: measure.Job, family: str, names: Sequence[str], folder: Path) -> Rows:
    measure.release_models()
    with weights.temporary(folder / f"{family}.gguf") as path:
        suite = _Suite(job, WORKLOADS[family](job.miniature), path)
        for name in names:
            with job.attempt(name):
                yield from PEERS.get(name, _Suite.packed)(suite)


def run(job: measure.Job) -> Rows:
    (folder := job.scratch / "steps").mkdir(exist_ok=True)
    folder_paths.add_model_folder_path("diffusion_models", str(folder), is_default=True)
    families: dict[str, list[str]] = {}
    for name in dict.fromkeys(job.sweep.models):
        families.setdefault(name.partition("-")[0] if name in PEERS else name, []).append(name)
    for family, names in families.items():
        with job.attempt(" and ".join(names)):
            yield from _family(job, family, names, folder)
