"""Checks and times diffusion models against stock ComfyUI on the same weights, dense."""

import dataclasses
import functools
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import comfy.model_management
import torch
from torch import Tensor

from ..dispatch import DISPATCHER
from ..dispatch.gates import dtype_name
from ..dispatch.tuning.timing import compare
from ..gguf import GGUFFile
from ..host import int8
from ..host.fusion import forward
from ..host.fusion.attention import share_in_8_bits
from . import ceiling, measure
from .sampling import Run, Sampler, dense_twin, exact_twin, nothing_to_spare


class Work(NamedTuple):
    """A model's step at one size."""

    name: str
    sampler: Sampler
    short: Sampler | None = None  # a clip to check on, where the whole one would take too long in float32
    rounds: int = 3  # of timing, in turn with stock. With none, the times are those of the runs that were checked
    max_ratios: Mapping[str, float] = {}  # by `Contender.name`

    @property
    def checked(self) -> Sampler:
        return self.short or self.sampler

    @property
    def first(self) -> Sampler:
        """If later runs give the times, it need only last until a replay has been tried."""
        steps = self.sampler.timed_steps
        planned = max(self.sampler.planned_steps, steps + 1)
        return dataclasses.replace(
            self.sampler, timed_steps=min(steps, 3 if self.rounds else steps), planned_steps=planned
        )


class Contender(NamedTuple):
    name: str
    model: Any
    precision: str = "strict"  # which sets its ceiling, and what error it may have
    fused: bool = False  # whether it must be
    peer: bool = False  # not Sear's work, so it has no policy to meet


class Baseline(NamedTuple):
    reference: Tensor  # in float32, and like `prediction` at the size that is checked
    prediction: Tensor
    run: Run
    products: ceiling.Products


def first_run(sampler: Sampler, model: Any) -> Run:
    """With the peaks of a run that has no VRAM to spare. If Sear would use some, the rest is from one that has."""
    comfy.model_management.load_models_gpu([model])  # peaks are counted above the weights
    with nothing_to_spare():
        tight = sampler.run(model)
    if not any(model.get_attachment(key) for key in (forward.KEY, int8.KEY)):
        return tight
    roomy = sampler.run(model)
    if not torch.equal(roomy.prediction, tight.prediction):
        raise measure.WrongResult("a run with VRAM to spare: its bytes differ from those of one without")
    return roomy._replace(first_peak_gib=tight.first_peak_gib, peak_gib=tight.peak_gib, spare_gib=roomy.peak_gib)


def in_turn(run: Callable[[Any], Run], sides: Mapping[str, Any], rounds: int) -> dict[str, list[Run]]:
    runs: dict[str, list[Run]] = {name: [] for name in sides}

    def timer(name: str) -> float:
        runs[name].append(run(sides[name]))
        return runs[name][-1].step_ms

    compare({name: functools.partial(timer, name) for name in sides}, rounds)
    return runs


class Comparison:
    """Keeps the stock model on the card, so that one contender after another can be timed in turn with it."""

    def __init__(self, job: measure.Job, file: GGUFFile, works: Sequence[Work]) -> None:
        self._job, exact = job, exact_twin(file)
        self.dtype = exact.model.get_dtype_inference()  # ComfyUI's choice, until the model is loaded for float32
        with measure.exact_float32():
            references = [work.checked.predict(exact) for work in works]
        del exact
        measure.release_models()
        self.stock = dense_twin(file, job.device, self.dtype)
        self.baselines = {work.name: self._baseline(work, each) for work, each in zip(works, references, strict=True)}
        DISPATCHER.forget()

    def _baseline(self, work: Work, reference: Tensor) -> Baseline:
        # Counted on stock, since torch does not see the products of Sear's kernels. Counting changes how ops round.
        products = ceiling.counted(lambda: work.sampler.predict(self.stock))[1]
        run = first_run(work.first, self.stock)
        return Baseline(reference, work.short.predict(self.stock) if work.short else run.prediction, run, products)

    def row(self, work: Work, contender: Contender, reference: Tensor | None = None) -> measure.Row:
        """`reference` is for a model whose weights are not exactly the file's."""
        try:
            measure.release_models()  # the last contender's
            return self._row(work, contender, self.baselines[work.name].reference if reference is None else reference)
        finally:
            DISPATCHER.forget()

    def _row(self, work: Work, contender: Contender, reference: Tensor) -> measure.Row:
        name, model, device = f"{work.name}, {contender.name}", contender.model, self._job.device
        stock, precision = self.baselines[work.name], "fast" if contender.peer else contender.precision

        def checked(prediction: Tensor) -> tuple[float, float]:
            return measure.checked_errors(name, prediction, stock.prediction, reference, precision)

        def ops_used() -> list[dict[str, Any]]:
            if contender.fused:
                measure.require_fused(name, device)
            return measure.ops_used(device)

        if work.short is None:
            run = first_run(work.first, model)
            errors = checked(run.prediction)
        else:
            errors = checked(work.short.predict(model))
            ops_used()
            DISPATCHER.forget()  # the row lists the kernels of the size that is timed
            run = first_run(work.sampler, model)
            measure.check_against_stock(name, run.prediction, stock.run.prediction, errors[1], precision)
        ops, times, run_ratio = ops_used(), {"ours": run.step_ms, "stock": stock.run.step_ms}, None
        if rounds := min(work.rounds, 1) if self._job.miniature else work.rounds:
            runs = in_turn(work.sampler.run, {"ours": model, "stock": self.stock}, rounds)
            times = {key: statistics.median(each.step_ms for each in own) for key, own in runs.items()}
            whole = (a.whole_ms / b.whole_ms for a, b in zip(*runs.values(), strict=True))
            run_ratio = None if work.sampler.planned_steps else statistics.median(whole)
        return measure.Row(
            name, f"dense {dtype_name(self.dtype)}", times["ours"], times["stock"], *errors, run.peak_gib,
            stock.run.peak_gib, run.first_peak_gib, work.max_ratios.get(contender.name), ops=ops,
            ceiling_ms=stock.products.least_ms(device, self.dtype, contender.precision),
            share_in_8_bits=share_in_8_bits(model), share_in_int8=int8.share_in_8_bits(model), run_ratio=run_ratio,
            replayed=forward.replays(model), spare_peak_gib=run.spare_gib,
        )  # fmt: skip
