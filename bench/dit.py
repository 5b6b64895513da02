"""A step of a dense diffusion model after SearFuseModel, against the same model without it."""

import functools
from collections.abc import Iterator

import torch

from ..dispatch import DISPATCHER
from ..dispatch.timing import compare
from ..host import dit
from . import measure, models, weights
from .sampling import Sampler, dense_model, in_float32

MAX_FLUX_RATIO = 0.96
ROUNDS = 3


def _row(job: measure.Job, work: str, shapes: weights.Shapes, checked: Sampler, timed: Sampler) -> measure.Row:
    dtype = torch.bfloat16 if job.device.type == "cuda" else torch.float32
    stock = dense_model(shapes, lambda name: weights.random_dense(name, shapes[name], job.device), dtype, job.device)
    DISPATCHER.forget()
    ours = dit.fuse(stock)
    errors = measure.checked_errors(
        work, checked.sample(ours), checked.sample(stock), checked.sample(in_float32(stock))
    )
    measure.require_fused(work, job.device)
    first_peak, peak, stock_peak = (
        measure.with_peak(functools.partial(timed.sample, model))[1] for model in (ours, ours, stock)
    )
    times = compare({"ours": lambda: timed.step_ms(ours), "stock": lambda: timed.step_ms(stock)}, ROUNDS)
    return measure.Row(
        work, "stock", times["ours"], times["stock"], *errors, peak, stock_peak, first_peak,
        ops=measure.ops_used(job.device),
    )  # fmt: skip


def run(job: measure.Job) -> Iterator[measure.Row]:
    shapes, side = models.flux(job.miniature), 8 if job.miniature else 128
    sampler = Sampler((1, 16, side, side), shapes["txt_in.weight"][1])
    row = _row(job, "Flux.1 step, 1024x1024, dense, fused", shapes, sampler, sampler)
    row.max_ratio = MAX_FLUX_RATIO
    yield row
    measure.release_models()

    frame = (8, 8) if job.miniature else (60, 104)
    # The float32 reference of the whole clip would take longer than the rest of the suite.
    checked, timed = Sampler((1, 16, 2, *frame), 4096), Sampler((1, 16, 9, *frame), 4096, timed_steps=1)
    yield _row(job, "Wan 14B step, 33x480x832, dense, fused", models.wan(job.miniature), checked, timed)
