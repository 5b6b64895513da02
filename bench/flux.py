"""A Flux.1 sampling step from a GGUF file, with nothing fused, against stock ComfyUI on the same weights, dense."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from ..dispatch import DISPATCHER, PRECISIONS, Settings
from ..gguf import GGUFFile
from ..host.load import diffusion
from . import measure, models, weights
from .comparison import Comparison, Contender, Work, first_run
from .sampling import Sampler, adapted, exact_twin
from .workloads import IMAGE_STEPS

MAX_RATIO = {(1024, "strict"): 1.06, (1024, "fast"): 0.92, (512, "strict"): 1.25}
MAX_LORA_RATIO = {"strict": 1.06, "fast": 1.05}
MAX_EXTRA_GIB = 1.0


def _with_weights(model: Any, peak_gib: float | None) -> float | None:
    return None if peak_gib is None else peak_gib + model.loaded_size() / measure.GIB


class _Suite:
    """One file: our model under both precisions, and its dense twin."""

    def __init__(self, job: measure.Job, path: Path, type_name: str, sizes: tuple[int, ...]) -> None:
        self._job, self._type_name, self._file = job, type_name, GGUFFile(path)
        self._works = {pixels: Work(f"Flux.1 step, {pixels}x{pixels}", self._sampler(pixels)) for pixels in sizes}
        self._comparison = Comparison(job, self._file, list(self._works.values()))
        self._ours = {precision: diffusion.load(str(path), Settings(precision)) for precision in PRECISIONS}
        self._theirs = job.incumbent and job.incumbent.diffusion_model(path)

    def _sampler(self, pixels: int) -> Sampler:
        side = pixels // (128 if self._job.miniature else 8)
        width = self._file.tensors["txt_in.weight"].shape[1]
        return Sampler((1, 16, side, side), width, 1 if self._job.miniature else 4, planned_steps=IMAGE_STEPS + 1)

    def _incumbent_ms(
        self, sampler: Sampler, loras: list[dict[str, torch.Tensor]], reference: torch.Tensor
    ) -> float | None:
        if self._theirs is None:
            return None
        run = sampler.run(adapted(self._theirs, loras))
        measure.check_incumbent(f"Flux.1 step, {self._type_name}", run.prediction, reference)
        return run.step_ms

    def against_dense(self) -> Iterator[measure.Row]:
        packed_gib = sum(info.nbytes for info in self._file.tensors.values()) / measure.GIB
        for pixels, work in self._works.items():
            rows = {}
            theirs = self._incumbent_ms(work.sampler, [], self._comparison.baselines[work.name].reference)
            for precision, model in self._ours.items():
                contender = Contender(f"{self._type_name}, {precision}", model, precision)
                row = rows[precision] = self._comparison.row(work, contender)
                row.peak_gib = _with_weights(model, row.peak_gib)
                row.first_run_peak_gib = _with_weights(model, row.first_run_peak_gib)
                row.spare_peak_gib = _with_weights(model, row.spare_peak_gib)
                row.baseline_peak_gib = _with_weights(self._comparison.stock, row.baseline_peak_gib)
                row.max_ratio = MAX_RATIO.get((pixels, precision), rows["strict"].ratio)
                row.max_peak_gib, row.incumbent_ms = packed_gib + MAX_EXTRA_GIB, theirs
                yield row

    def with_loras(self) -> Iterator[measure.Row]:
        device = self._job.device
        loras = weights.random_loras(weights.shapes_of(self._file), device)
        name, sampler = f"{len(loras)} rank-{weights.RANK} LoRAs", self._works[1024].sampler
        products = self._comparison.baselines[self._works[1024].name].products
        stock = sampler.predict(adapted(self._comparison.stock, loras))
        # Stock rounds its merged weights, so the reference adds the LoRAs in float32 beside the decoded ones.
        reference = sampler.predict(adapted(exact_twin(self._file), loras))
        theirs = self._incumbent_ms(sampler, loras, reference)
        for precision, max_ratio in MAX_LORA_RATIO.items():
            work, plain = f"Flux.1 step, {name}, {self._type_name}, {precision}", self._ours[precision]
            DISPATCHER.forget()
            run = first_run(sampler, patched := adapted(plain, loras))
            errors = measure.checked_errors(work, run.prediction, stock, reference, precision)
            peak, first_peak = (_with_weights(patched, each) for each in (run.peak_gib, run.first_peak_gib))
            ops = measure.ops_used(device)
            # Switching between the two reloads the model, so each is timed in one go, on both sides of the other.
            before, ours_ms, after = (sampler.step_ms(model) for model in (plain, patched, plain))
            yield measure.Row(
                work, "no LoRA", ours_ms, (before + after) / 2, *errors, peak, first_run_peak_gib=first_peak,
                max_ratio=max_ratio, ops=ops, incumbent_ms=theirs,
                ceiling_ms=products.least_ms(device, self._comparison.dtype, precision),
            )  # fmt: skip


def run(job: measure.Job) -> Iterator[measure.Row]:
    for type_name, sizes in {"Q4_K": (1024, 512), "Q8_0": (1024,)}.items():
        with weights.temporary(job.scratch / f"flux-{type_name}.gguf") as path:
            weights.write_gguf(path, models.flux(job.miniature), type_name, "flux", job.device)
            suite = _Suite(job, path, type_name, sizes)
            yield from suite.against_dense()
            if type_name == "Q4_K":
                yield from suite.with_loras()
            del suite
            measure.release_models()
