"""A Flux.1 sampling step from a GGUF file, against stock ComfyUI on the same weights, dense."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import comfy.model_management
import comfy.sd
import torch

from ..dispatch import DISPATCHER, PRECISIONS, Settings
from ..dispatch.gates import dtype_name
from ..dispatch.tuning.timing import compare
from ..gguf import GGUFFile
from ..host.load import diffusion
from . import ceiling, measure, models, weights
from .sampling import Sampler, dense_twin, exact_twin

MAX_RATIO = {(1024, "strict"): 1.06, (1024, "fast"): 0.92, (512, "strict"): 1.25}
MAX_LORA_RATIO = {"strict": 1.06, "fast": 1.08}
MAX_EXTRA_GIB = 1.0
LORAS, RANK = 4, 32
ROUNDS = 3


def _adapted(model: Any, loras: list[dict[str, torch.Tensor]]) -> Any:
    for lora in loras:
        model = comfy.sd.load_lora_for_models(model, None, lora, 0.5, 0)[0]
    return model


class _Suite:
    """One file: our model under both precisions, and its dense twin."""

    def __init__(self, job: measure.Job, path: Path, type_name: str) -> None:
        self._job, self._type_name, self._file = job, type_name, GGUFFile(path)
        self._ours = {precision: diffusion.load(str(path), Settings(precision)) for precision in PRECISIONS}
        self._dtype = self._ours["strict"].model.get_dtype_inference()
        self._dense = dense_twin(self._file, job.device, self._dtype)
        self._theirs = job.incumbent and job.incumbent.diffusion_model(path)
        self._products: dict[int, ceiling.Products] = {}  # by pixels

    def _sampler(self, pixels: int) -> Sampler:
        side = pixels // (128 if self._job.miniature else 8)
        return Sampler(
            (1, 16, side, side), self._file.tensors["txt_in.weight"].shape[1], 1 if self._job.miniature else 4
        )

    def _peak(self, sampler: Sampler, model: Any) -> tuple[torch.Tensor, float | None]:
        """Of weights and activations: what the model holds on the card, and the most that sampling adds."""
        comfy.model_management.load_models_gpu([model])
        result, added = measure.with_peak(lambda: sampler.sample(model))
        return result, None if added is None else added + model.loaded_size() / measure.GIB

    def _checked(
        self, work: str, sampler: Sampler, model: Any, precision: str, stock: torch.Tensor, reference: torch.Tensor
    ) -> measure.Row:
        DISPATCHER.forget()
        result, first_peak = self._peak(sampler, model)
        errors = measure.checked_errors(work, result, stock, reference, precision)
        peak, ops = self._peak(sampler, model)[1], measure.ops_used(self._job.device)
        return measure.Row(work, "", 0, 0, *errors, peak, first_run_peak_gib=first_peak, ops=ops)

    def _least_ms(self, pixels: int, precision: str) -> float:
        return self._products[pixels].least_ms(self._job.device, self._dtype, precision)

    def _incumbent_ms(
        self, sampler: Sampler, loras: list[dict[str, torch.Tensor]], reference: torch.Tensor
    ) -> float | None:
        if self._theirs is None:
            return None
        model = _adapted(self._theirs, loras)
        measure.check_incumbent(f"Flux.1 step, {self._type_name}", sampler.sample(model), reference)
        return sampler.step_ms(model)

    def against_dense(self, pixels: int) -> Iterator[measure.Row]:
        sampler = self._sampler(pixels)
        reference = sampler.sample(exact_twin(self._file))
        stock, dense_peak = self._peak(sampler, self._dense)
        self._products[pixels] = ceiling.counted(lambda: sampler.sample(self._dense))[1]
        rows = {}
        for precision, model in self._ours.items():
            work = f"Flux.1 step, {pixels}x{pixels}, {self._type_name}, {precision}"
            rows[precision] = self._checked(work, sampler, model, precision, stock, reference)
        field = {**self._ours, "dense": self._dense}
        timers = {name: functools.partial(sampler.step_ms, model) for name, model in field.items()}
        times = compare(timers, 1 if self._job.miniature else ROUNDS)
        packed_gib = sum(info.nbytes for info in self._file.tensors.values()) / measure.GIB
        theirs = self._incumbent_ms(sampler, [], reference)
        for precision, row in rows.items():
            row.baseline, row.baseline_peak_gib = f"dense {dtype_name(self._dtype)}", dense_peak
            row.ours_ms, row.baseline_ms, row.incumbent_ms = times[precision], times["dense"], theirs
            row.max_ratio = MAX_RATIO.get((pixels, precision), times["strict"] / times["dense"])
            row.ceiling_ms = self._least_ms(pixels, precision)
            row.max_peak_gib = packed_gib + MAX_EXTRA_GIB
            yield row

    def with_loras(self) -> Iterator[measure.Row]:
        sampler, shapes = self._sampler(1024), weights.shapes_of(self._file)
        loras = [weights.random_lora(shapes, rank=RANK, seed=str(i), device=self._job.device) for i in range(LORAS)]
        merged = _adapted(self._dense, loras)
        stock = sampler.sample(merged)
        # Stock rounds its merged weights, so the reference adds the LoRAs in float32 beside the decoded ones.
        reference = sampler.sample(_adapted(exact_twin(self._file), loras))
        theirs = self._incumbent_ms(sampler, loras, reference)
        for precision, plain in self._ours.items():
            adapted, work = (
                _adapted(plain, loras),
                f"Flux.1 step, {LORAS} rank-{RANK} LoRAs, {self._type_name}, {precision}",
            )
            row = self._checked(work, sampler, adapted, precision, stock, reference)
            # Switching between the two reloads the model, so each is timed in one go, on both sides of the other.
            before, row.ours_ms, after = (sampler.step_ms(model) for model in (plain, adapted, plain))
            row.baseline, row.baseline_ms, row.max_ratio = "no LoRA", (before + after) / 2, MAX_LORA_RATIO[precision]
            row.incumbent_ms, row.ceiling_ms = theirs, self._least_ms(1024, precision)
            yield row


def run(job: measure.Job) -> Iterator[measure.Row]:
    for type_name in ("Q4_K", "Q8_0"):
        path = job.scratch / f"flux-{type_name}.gguf"
        suite = _Suite(
            job, weights.write_gguf(path, models.flux(job.miniature), type_name, "flux", job.device), type_name
        )
        yield from suite.against_dense(1024)
        if type_name == "Q4_K":
            yield from suite.against_dense(512)
            yield from suite.with_loras()
        del suite
        measure.release_models()
        with contextlib.suppress(OSError):  # Windows keeps a file for as long as it is mapped
            path.unlink()
