"""What users run: a KSampler step of each family from the loader node alone, against stock ComfyUI's, dense."""

import asyncio
import dataclasses
import math
import statistics
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import folder_paths
import nodes
from torch import Tensor

from .. import comfy_entrypoint
from ..dispatch import DISPATCHER, PRECISIONS
from ..dispatch.each_layer import Layer
from ..dispatch.policy import Bound
from ..gguf import GGUFFile
from ..host import int8
from ..host.fusion.dit import chunks
from ..ops import int8_linear
from . import incumbent, measure, peers, weights
from .comparison import Comparison, Contender, first_run, in_turn
from .sampling import Run, Sampler, adapted, exact_twin
from .workloads import WORKLOADS, Workload

Rows = Iterator[measure.Row]
ADAPTERS = ("LoKr", "LoHa", "DoRA")
with ThreadPoolExecutor(1) as _thread:  # in a server, this one has an event loop running
    NODES = {node.__name__: node for node in _thread.submit(asyncio.run, comfy_entrypoint().get_node_list()).result()}


class _Suite:
    """One family's file, and its dense twin."""

    def __init__(self, job: measure.Job, workload: Workload, path: Path, precisions: Sequence[str]) -> None:
        self._job, self._workload, self._path, self._precisions = job, workload, path, precisions
        self._work = workload.works[0]
        self._comparison = Comparison(job, GGUFFile(workload.write(path, job.device)), workload.works)

    def _rows(self, contender: Contender, sizes: int | None = None) -> Rows:
        for work in self._workload.works[:sizes]:
            with self._job.attempt(f"{work.name}, {contender.name}"):
                yield self._comparison.row(work, contender)

    def _loaded(self, precision: str) -> Any:
        return NODES["SearLoadDiffusionModel"].execute(self._path.name, precision)[0]

    def _incumbent_ms(self) -> dict[str, float]:
        if self._job.incumbent is None or self._workload.architecture is None:
            return {}
        model, times = self._job.incumbent.diffusion_model(self._path), {}
        for work in self._workload.works:
            measure.check_incumbent(
                work.name, work.checked.predict(model), self._comparison.baselines[work.name].reference
            )
            times[work.name] = work.first.step_ms(model)
        return times

    def packed(self) -> Rows:
        theirs: dict[str, float] = {}
        with self._job.attempt(f"{self._work.name}, {incumbent.NAME}"):
            theirs = self._incumbent_ms()
        for precision in self._precisions:
            name = f"Q4_K, {precision}"
            for row in self._rows(Contender(name, self._loaded(precision), precision, fused=True)):
                yield dataclasses.replace(row, incumbent_ms=theirs.get(row.work.removesuffix(f", {name}")))

    def _checked(self, precision: str) -> tuple[Any, measure.Row]:
        """For a row that compares two ways of Sear's own."""
        contender = Contender(f"Q4_K, {precision}", self._loaded(precision), precision, fused=True)
        return contender.model, self._comparison.row(self._work._replace(rounds=0), contender)

    def _without(
        self, sampler: Sampler, model: Any, target: Any, name: str, value: Any, rounds: int = 1
    ) -> tuple[list[Run], list[Run]]:
        """Runs as Sear is, and in turn with this attribute replaced. A short one of each goes first, which may tune."""
        own = vars(target)[name]
        for each in (own, value):
            with mock.patch.object(target, name, each):
                sampler.sample(model, 2)

        def run(each: Any) -> Run:
            with mock.patch.object(target, name, each):
                return sampler.run(model)

        runs = in_turn(run, {"ours": own, "without": value}, rounds)
        return runs["ours"], runs["without"]

    def checks(self) -> Rows:
        (model, row), steps = self._checked("fast"), 2 if self._job.miniature else 20
        if row.share_in_8_bits is None and not self._job.miniature:
            print(f"{row.work} has no 8-bit attention on this card, so the row for its checks is left out.")
            return
        sampler = dataclasses.replace(self._work.sampler, timed_steps=steps - 1)
        ours, without = (run.whole_ms for (run,) in self._without(sampler, model, Layer, "is_due", False))
        yield dataclasses.replace(
            row, work=f"{row.work}, {steps} steps", baseline="no layer checks", ours_ms=ours, baseline_ms=without,
            max_ratio=1.02, ceiling_ms=steps * (row.ceiling_ms or 0), baseline_peak_gib=None,
        )  # fmt: skip

    def misses(self) -> Rows:
        (model, row), sampler = self._checked("fast"), self._work.sampler

        def run(setting: tuple[str, Any]) -> Run:
            with mock.patch.object(int8_linear, *setting):
                done = sampler.run(model)
            if int8.share_in_8_bits(model):
                raise measure.WrongResult(f"{row.work}: layers ran in int8 although none may")
            return done

        sides = {"ours": ("bound_for", lambda _: Bound(1e-9, 1e-9)), "without": ("LEAST_TOKENS", math.inf)}
        in_turn(run, sides, 1)  # which tunes the exact layers. A shorter run would try fewer of them
        runs = in_turn(run, sides, 1 if self._job.miniature else 3)
        ours, without = (statistics.median(each.whole_ms for each in own) for own in runs.values())
        step_ms = statistics.median(each.step_ms for each in runs["without"])
        yield dataclasses.replace(
            row, work=f"{row.work}, every layer misses", baseline="no layer tried", ours_ms=ours, baseline_ms=without,
            max_ratio=None, max_added_s=step_ms / 1e3, share_in_int8=0.0, baseline_peak_gib=None,
            ceiling_ms=(sampler.timed_steps + 1) * (row.ceiling_ms or 0),
        )  # fmt: skip

    def in_chunks(self) -> Rows:
        """The peak is compared with stock's."""
        model, row = self._checked("strict")
        sampler = dataclasses.replace(self._work.sampler, timed_steps=1 if self._job.miniature else 4)
        # At its power limit, an H100 varies by 3% from one step to the next.
        runs = self._without(sampler, model, chunks, "is_long", lambda *_: False, 1 if self._job.miniature else 4)
        ours, whole = (statistics.mean(run.step_ms for run in each) for each in runs)
        yield dataclasses.replace(
            row, work=f"{row.work}, in chunks", baseline="whole blocks", ours_ms=ours, baseline_ms=whole,
            max_ratio=1.02, max_peak_gib=row.baseline_peak_gib and 0.55 * row.baseline_peak_gib,
        )  # fmt: skip

    def patches(self) -> Rows:
        shapes, device = self._workload.shapes, self._job.device
        sets = ((f"one {kind}", [weights.random_adapter(kind, shapes, weights.RANK, device)]) for kind in ADAPTERS)
        return self._patched("strict", sets, 1.1)

    def loras(self) -> Rows:
        loras = weights.random_loras(self._workload.shapes, self._job.device)
        return self._patched("fast", [(f"{len(loras)} LoRAs", loras)], 1.05)

    def _patched(self, precision: str, sets: Iterable[tuple[str, list[dict[str, Tensor]]]], max_ratio: float) -> Rows:
        (plain, row), file, sampler = self._checked(precision), GGUFFile(self._path), self._work.sampler
        for name, patches in sets:
            work = f"{row.work}, {name}"
            # Stock rounds its merged weights, so the reference adds the patch in float32 to the decoded ones.
            with measure.exact_float32():
                reference = sampler.predict(adapted(exact_twin(file), patches))
            stock = sampler.predict(adapted(self._comparison.stock, patches))
            DISPATCHER.forget()
            run = first_run(sampler, model := adapted(plain, patches))
            errors = measure.checked_errors(work, run.prediction, stock, reference, precision)
            ops, share = measure.ops_used(model.load_device), int8.share_in_8_bits(model)
            # Switching between the two reloads the model, so each is timed in one go.
            without = statistics.mean([row.ours_ms, sampler.step_ms(plain)])
            yield measure.Row(
                work, "no patch", run.step_ms, without, *errors, run.peak_gib, max_ratio=max_ratio, ops=ops,
                ceiling_ms=row.ceiling_ms, spare_peak_gib=run.spare_gib, share_in_int8=share,
            )  # fmt: skip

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


# What follows a family's name. These are at its first size.
VARIANTS = {
    "int8": _Suite.int8, "compiled": _Suite.compiled, "checks": _Suite.checks, "chunks": _Suite.in_chunks,
    "patches": _Suite.patches, "loras": _Suite.loras, "misses": _Suite.misses,
}  # fmt: skip
IN_A_SERVER = (*WORKLOADS, "flux-int8")


def _parts(name: str) -> tuple[str, str]:
    family, _, variant = name.rpartition("-")
    return (family, variant) if variant in VARIANTS else (name, "")


def _family(job: measure.Job, family: str, names: Sequence[str], folder: Path, precisions: Sequence[str]) -> Rows:
    measure.release_models()
    with weights.temporary(folder / f"{family}.gguf") as path:
        suite = _Suite(job, WORKLOADS[family](job.miniature), path, precisions)
        for name in names:
            with job.attempt(name):
                yield from VARIANTS.get(_parts(name)[1], _Suite.packed)(suite)


def run(job: measure.Job, precisions: Sequence[str] = PRECISIONS) -> Rows:
    (folder := job.scratch / "steps").mkdir(exist_ok=True)
    folder_paths.add_model_folder_path("diffusion_models", str(folder), is_default=True)
    families: dict[str, list[str]] = {}
    for name in dict.fromkeys(job.sweep.models):
        families.setdefault(_parts(name)[0], []).append(name)
    for family, names in families.items():
        with job.attempt(" and ".join(names)):
            yield from _family(job, family, names, folder, precisions)
