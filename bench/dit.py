"""A step after SearFuseModel, dense and from a Q4_K file, against stock ComfyUI on the same weights, dense."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any

from ..dispatch import DISPATCHER, PRECISIONS, Settings
from ..dispatch.tuning.timing import compare
from ..gguf import GGUFFile
from ..host.fusion import dit
from ..host.load import diffusion
from . import ceiling, measure, models, weights
from .sampling import Sampler, dense_twin, exact_twin, in_float32

MAX_FLUX_RATIOS = {"dense": 0.96, "Q4_K, strict": 0.95, "Q4_K, fast": 0.80}
ROUNDS = 3


def _rows(
    job: measure.Job, work: str, shapes: weights.Shapes, checked: Sampler, timed: Sampler, targets: Mapping[str, float]
) -> Iterator[measure.Row]:
    path = weights.write_gguf(job.scratch / f"{work.split()[0]}.gguf", shapes, "Q4_K", device=job.device)
    packed = {f"Q4_K, {precision}": diffusion.load(str(path), Settings(precision)) for precision in PRECISIONS}
    dtype = packed["Q4_K, strict"].model.get_dtype_inference()
    stock = dense_twin(GGUFFile(path), job.device, dtype)
    ours = {kind: dit.fuse(model) for kind, model in {"dense": stock, **packed}.items()}
    references = dict.fromkeys(packed, checked.sample(exact_twin(GGUFFile(path))))
    references["dense"], expected = checked.sample(in_float32(stock)), checked.sample(stock)

    def peak(model: Any) -> float | None:
        return measure.with_peak(functools.partial(timed.sample, model))[1]

    rows, stock_peak, products = {}, peak(stock), ceiling.counted(lambda: timed.sample(stock))[1]
    for kind, model in ours.items():
        DISPATCHER.forget()
        name, precision = f"{work}, {kind}, fused", "fast" if kind.endswith("fast") else "strict"
        errors = measure.checked_errors(name, checked.sample(model), expected, references[kind], precision)
        measure.require_fused(name, job.device)
        first_peak = peak(model)
        rows[kind] = measure.Row(
            name, "stock", 0, 0, *errors, peak(model), stock_peak, first_peak, targets.get(kind),
            ops=measure.ops_used(job.device), ceiling_ms=products.least_ms(job.device, dtype, precision),
        )  # fmt: skip
    timers = {kind: functools.partial(timed.step_ms, model) for kind, model in {**ours, "stock": stock}.items()}
    times = compare(timers, 1 if job.miniature else ROUNDS)
    for kind, row in rows.items():
        row.ours_ms, row.baseline_ms = times[kind], times["stock"]
        yield row
    with contextlib.suppress(OSError):  # Windows keeps a file for as long as it is mapped
        path.unlink()


def run(job: measure.Job) -> Iterator[measure.Row]:
    shapes, side = models.flux(job.miniature), 8 if job.miniature else 128
    sampler = Sampler((1, 16, side, side), shapes["txt_in.weight"][1], 1 if job.miniature else 4)
    yield from _rows(job, "Flux.1 step, 1024x1024", shapes, sampler, sampler, MAX_FLUX_RATIOS)
    measure.release_models()

    frame = (8, 8) if job.miniature else (60, 104)
    # The float32 reference of the whole clip would take longer than the rest of the suite.
    checked, timed = Sampler((1, 16, 2, *frame), 4096), Sampler((1, 16, 9, *frame), 4096, timed_steps=1)
    yield from _rows(job, "Wan 14B step, 33x480x832", models.wan(job.miniature), checked, timed, {})
