"""Q4_K layers at the two ends of M, against dense cuBLAS."""

import functools
from collections.abc import Iterator

import torch.nn.functional as F

from ..dispatch import DISPATCHER
from ..dispatch.tuning.timing import compare
from . import measure
from .layers import Layer

# (N, K, M): the largest ratio wanted for each precision
CASES = {
    (13824, 5120, 32760): {"strict": 1.03, "fast": 0.72},  # a Wan 14B layer
    (17408, 5120, 1): {"strict": 0.5, "fast": 0.4},
}


def run(job: measure.Job) -> Iterator[measure.Row]:
    for (n, k, m), targets in CASES.items():
        n, k, m = (32, 256, min(m, 130)) if job.miniature else (n, k, m)
        layer = Layer("Q4_K", n, k, job.device)
        x = layer.activations(m)
        theirs = layer.incumbent_us(job.incumbent, x)
        for precision, max_ratio in targets.items():
            DISPATCHER.forget()
            ours, stock = functools.partial(layer.dispatched, precision, x), functools.partial(F.linear, x)
            ours(layer.raw)  # verifies every candidate against float64
            ops = measure.ops_used(job.device)
            with measure.graph_clock(job.device) as clock:
                us = compare({"ours": clock(ours, layer.packed * 2), "dense": clock(stock, layer.dense * 2)})
            peak = measure.with_peak(functools.partial(ours, layer.raw))[1]
            dense_peak = measure.with_peak(functools.partial(stock, layer.dense[0]))[1]
            yield measure.Row(
                f"{n}x{k}, M={m}, Q4_K, {precision}", "dense", us["ours"] / 1e3, us["dense"] / 1e3,
                *measure.verified_errors(ops), peak, dense_peak, max_ratio=max_ratio, ops=ops,
                incumbent_ms=theirs and theirs / 1e3, ceiling_ms=layer.least_ms(precision, x),
            )  # fmt: skip
