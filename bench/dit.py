"""A step of a dense model after SearFuseModel, against the same model without it."""

import dataclasses
from collections.abc import Iterator

from ..gguf import GGUFFile
from ..host.fusion import dit
from . import measure, models, weights
from .comparison import Comparison, Contender, Work
from .sampling import Sampler, in_float32
from .workloads import IMAGE_STEPS

NAME = "dense, fused"


def _rows(job: measure.Job, work: Work, shapes: weights.Shapes) -> Iterator[measure.Row]:
    with weights.temporary(job.scratch / f"{work.name.split()[0]}.gguf") as path:
        comparison = Comparison(job, GGUFFile(weights.write_gguf(path, shapes, "Q4_K", device=job.device)), [work])
        reference = work.checked.predict(in_float32(comparison.stock))
        for name, precision in ((NAME, "strict"), (f"{NAME}, fast", "fast")):
            contender = Contender(name, dit.fuse(comparison.stock, precision=precision), precision, fused=True)
            yield dataclasses.replace(comparison.row(work, contender, reference), baseline="stock")


def run(job: measure.Job) -> Iterator[measure.Row]:
    flux, side = models.flux(job.miniature), 8 if job.miniature else 128
    image = Sampler(
        (1, 16, side, side), flux["txt_in.weight"][1], 1 if job.miniature else 4, planned_steps=IMAGE_STEPS + 1
    )
    frame = (8, 8) if job.miniature else (60, 104)
    short, clip = Sampler((1, 16, 2, *frame), 4096), Sampler((1, 16, 9, *frame), 4096, timed_steps=1)
    for work, shapes in (
        (Work("Flux.1 step, 1024x1024", image, max_ratios={NAME: 0.96}), flux),
        (Work("Wan 14B step, 33x480x832", clip, short, 1), models.wan(job.miniature)),
    ):
        measure.release_models()
        yield from _rows(job, work, shapes)
