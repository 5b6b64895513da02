"""Single layers: Q4_K at the two ends of M, one with offset channels under `fast`, and one that is 2:4 sparse."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..dispatch import DISPATCHER, policy
from ..dispatch.tuning.timing import compare
from ..fused.linear.int8_balance import balanced
from ..fused.linear.reference import Int8Linear, Linear
from ..fused.linear.sparse import is_sparse
from ..fused.quant.decode import decode
from ..fused.runtime import launcher
from ..ops import int8_linear, linear
from ..ops.quantize import quantize
from . import measure, outliers, weights
from .layers import Layer, settings

# (N, K, M): the largest ratio wanted for each precision
CASES = {
    (13824, 5120, 32760): {"strict": 1.03, "fast": 0.64},  # a Wan 14B layer
    (17408, 5120, 1): {"strict": 0.5, "fast": 0.4},
}
FLUX_LAYER = 12288, 3072, 4608


def _dispatched(layer: Layer, precision: str, x: Tensor, raw: Tensor) -> Tensor:
    op = int8_linear if precision == "fast" and len(x) >= int8_linear.LEAST_TOKENS else linear
    y: Tensor = op.run(settings(precision), *layer.arguments(x, raw))
    return y


def _with_offsets(job: measure.Job) -> Iterator[measure.Row]:
    """Its weight is quantised on each call, as on a card with no VRAM to spare."""
    n, k, m = (32, 256, 130) if job.miniature else FLUX_LAYER
    work = f"{n}x{k}, M={m}, Q4_K, offset channels, fast"
    x, values = outliers.layer(outliers.FAMILIES["offsets"], m, n, k, job.device)
    layer = Layer("Q4_K", n, k, job.device)
    call = Int8Linear(x.to(layer.dtype), quantize(values, "Q4_K"), "Q4_K")
    DISPATCHER.forget()
    choice, weight = DISPATCHER.choose(int8_linear.OP, settings("fast"), call), decode(call.raw, "Q4_K", torch.float32)
    if choice.chosen not in int8_linear.PLANS:
        print("No int8 kernel wins here, so the row with offset channels is left out.")
        return
    kernel = functools.partial(launcher("linear.int8_triton", "int8_linear"), int8_linear.PLANS[choice.chosen])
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


def _pruned(job: measure.Job) -> Iterator[measure.Row]:
    """Sear decodes and compresses the weight in each call. Torch's is compressed beforehand."""
    (n, k, m), device = (32, 256, 130) if job.miniature else FLUX_LAYER, job.device
    layer, fours = Layer("Q8_0", n, k, device), weights.random_dense("pruned.weight", (n, k), device).view(n, -1, 4)
    raw = quantize(fours.scatter(2, fours.abs().argsort(2)[..., :2], 0).flatten(1), "Q8_0")
    call, dense = (
        Linear(layer.activations(m), raw, "Q8_0", sparse=is_sparse(raw, "Q8_0")),
        decode(raw, "Q8_0", layer.dtype),
    )
    DISPATCHER.forget()
    linear.run(settings("strict"), *call)
    if (ops := measure.ops_used(device))[0]["chosen"] != "cuda.sparse":
        print("No kernel for 2:4 sparse weights wins here, so their rows are left out.")
        return
    peers: dict[str, list[Any]] = {
        "dense": measure.cold_copies(dense),
        "torch's 2:4": [torch.sparse.to_sparse_semi_structured(dense)],
    }
    with measure.graph_clock(device) as clock:
        ours = clock(lambda own: linear.run(settings("strict"), *call._replace(raw=own)), measure.cold_copies(raw))
        us = compare(
            {"ours": ours} | {name: clock(functools.partial(F.linear, call.x), each) for name, each in peers.items()}
        )
    for name in peers:
        yield measure.Row(
            f"{n}x{k}, M={m}, Q8_0, 2:4 sparse / {name}", name, us["ours"] / 1e3, us[name] / 1e3,
            *measure.verified_errors(ops), max_ratio=0.8 if name == "dense" else None, ops=ops,
            ceiling_ms=layer.least_ms("strict", call.x) / 2,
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
    yield from _pruned(job)
