"""Q4_K layers at the two ends of M against dense cuBLAS, and one with offset channels under `fast` against `strict`."""

import functools
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from ..dispatch import DISPATCHER, policy
from ..dispatch.tuning.timing import compare
from ..fused.linear.int8_balance import balanced
from ..fused.linear.reference import Int8Linear
from ..fused.quant.decode import decode
from ..fused.runtime import triton_launcher
from ..ops import int8_linear, linear
from ..ops.quantize import quantize
from . import measure, outliers
from .layers import Layer, settings

# (N, K, M): the largest ratio wanted for each precision
CASES = {
    (13824, 5120, 32760): {"strict": 1.03, "fast": 0.72},  # a Wan 14B layer
    (17408, 5120, 1): {"strict": 0.5, "fast": 0.4},
}
WITH_OFFSETS = 12288, 3072, 4608


def _dispatched(layer: Layer, precision: str, x: Tensor, raw: Tensor) -> Tensor:
    op = int8_linear if precision == "fast" and len(x) >= int8_linear.LEAST_TOKENS else linear
    y: Tensor = op.run(settings(precision), *layer.arguments(x, raw))
    return y


def _with_offsets(job: measure.Job) -> Iterator[measure.Row]:
    """Its weight is quantised on each call, as on a card with no VRAM to spare."""
    n, k, m = (32, 256, 130) if job.miniature else WITH_OFFSETS
    work = f"{n}x{k}, M={m}, Q4_K, offset channels, fast"
    x, values = outliers.layer(outliers.FAMILIES["offsets"], m, n, k, job.device)
    layer = Layer("Q4_K", n, k, job.device)
    call = Int8Linear(x.to(layer.dtype), quantize(values, "Q4_K"), "Q4_K")
    DISPATCHER.forget()
    choice, weight = DISPATCHER.choose(int8_linear.OP, settings("fast"), call), decode(call.raw, "Q4_K", torch.float32)
    if choice.chosen not in int8_linear.PLANS:
        print("No int8 kernel wins here, so the row with offset channels is left out.")
        return
    kernel = functools.partial(triton_launcher("linear.int8_triton", "int8_linear"), int8_linear.PLANS[choice.chosen])
    balance = balanced(call.x[1 :: max(m // 128, 2)], weight.square().sum(0))
    runs = {
        "fast": lambda raw: kernel(call._replace(raw=raw), balance),
        "strict": lambda raw: layer.dispatched("strict", call.x, raw),
    }
    reference = call.x.double() @ weight.double().T
    error, exact = (policy.measure(run(call.raw), reference) for run in runs.values())
    if fault := policy.violation(error, exact, int8_linear.bound_for("Q4_K")):
        raise measure.WrongResult(f"{work}: {fault}")
    with measure.graph_clock(job.device) as clock:
        us = compare({name: clock(run, measure.cold_copies(call.raw)) for name, run in runs.items()})
    yield measure.Row(
        work, "strict", us["fast"] / 1e3, us["strict"] / 1e3, error.l2, exact.l2, max_ratio=0.9,
        ops=measure.ops_used(job.device), ceiling_ms=layer.least_ms("fast", call.x),
    )  # fmt: skip


def run(job: measure.Job) -> Iterator[measure.Row]:
    for (n, k, m), targets in CASES.items():
        n, k, m = (32, 256, min(m, 130)) if job.miniature else (n, k, m)
        layer = Layer("Q4_K", n, k, job.device)
        x = layer.activations(m)
        theirs = layer.incumbent_us(job.incumbent, x)
        for precision, max_ratio in targets.items():
            DISPATCHER.forget()
            ours, stock = functools.partial(_dispatched, layer, precision, x), functools.partial(F.linear, x)
            ours(layer.raw)  # verifies every candidate against float64
            ops = measure.ops_used(job.device)
            verified = measure.verified_errors([op for op in ops if op["op"] == int8_linear.OP.name] or ops)
            with measure.graph_clock(job.device) as clock:
                us = compare({"ours": clock(ours, layer.packed * 2), "dense": clock(stock, layer.dense * 2)})
            peak = measure.with_peak(functools.partial(ours, layer.raw))[1]
            dense_peak = measure.with_peak(functools.partial(stock, layer.dense[0]))[1]
            yield measure.Row(
                f"{n}x{k}, M={m}, Q4_K, {precision}", "dense", us["ours"] / 1e3, us["dense"] / 1e3,
                *verified, peak, dense_peak, max_ratio=max_ratio, ops=ops,
                incumbent_ms=theirs and theirs / 1e3, ceiling_ms=layer.least_ms(precision, x),
            )  # fmt: skip
    yield from _with_offsets(job)
