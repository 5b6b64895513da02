"""A step after SearFuseModel, dense and from a Q4_K file, against stock ComfyUI on the same weights, dense."""

import dataclasses
from collections.abc import Iterator

from ..dispatch import PRECISIONS, Settings
from ..gguf import GGUFFile
from ..host.fusion import dit
from ..host.load import diffusion
from . import measure, models, weights
from .comparison import Comparison, Contender, Work
from .sampling import Sampler, in_float32

MAX_FLUX_RATIOS = {"dense, fused": 0.96, "Q4_K, strict, fused": 0.95, "Q4_K, fast, fused": 0.80}


def _rows(job: measure.Job, work: Work, shapes: weights.Shapes) -> Iterator[measure.Row]:
    with weights.temporary(job.scratch / f"{work.name.split()[0]}.gguf") as path:
        comparison = Comparison(job, GGUFFile(weights.write_gguf(path, shapes, "Q4_K", device=job.device)), [work])
        reference = work.checked.predict(in_float32(comparison.stock))
        yield comparison.row(work, Contender("dense, fused", dit.fuse(comparison.stock), fused=True), reference)
        for precision in PRECISIONS:
            model = dit.fuse(diffusion.load(str(path), Settings(precision)))
            yield comparison.row(work, Contender(f"Q4_K, {precision}, fused", model, precision, fused=True))


def run(job: measure.Job) -> Iterator[measure.Row]:
    flux, side = models.flux(job.miniature), 8 if job.miniature else 128
    image = Sampler((1, 16, side, side), flux["txt_in.weight"][1], 1 if job.miniature else 4)
    frame = (8, 8) if job.miniature else (60, 104)
    short, clip = Sampler((1, 16, 2, *frame), 4096), Sampler((1, 16, 9, *frame), 4096, timed_steps=1)
    for work, shapes in (
        (Work("Flux.1 step, 1024x1024", image, max_ratios=MAX_FLUX_RATIOS), flux),
        (Work("Wan 14B step, 33x480x832", clip, short), models.wan(job.miniature)),
    ):
        measure.release_models()
        yield from (dataclasses.replace(row, baseline="stock") for row in _rows(job, work, shapes))
