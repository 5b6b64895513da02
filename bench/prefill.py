"""Every linear kernel at prefill sizes: each output checked, then timed against dense cuBLAS with a cold L2."""

import functools
import statistics
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..dispatch import DISPATCHER, PRECISIONS, gates, policy
from ..dispatch.environment import describe_device
from ..dispatch.op import Candidate
from ..dispatch.ops import linear
from ..dispatch.timing import compare
from . import measure
from .layers import Layer, settings

GUARD, GUARD_COLUMNS = 0xA5, 16
SMALL_M, MAX_RATIOS = 64, (0.95, 1.35)
_COLUMNS = "  {:<8}{:>12}{:>6}  {:<22}{:>9}{:>10}{:>10}{:>8}"


def _guarded(name: str, layer: Layer, x: Tensor) -> Tensor:
    """Run a kernel into a buffer with guard bytes behind each row, and a row of them behind the last."""
    buffer = torch.full(
        (len(x) + 1, (layer.n + GUARD_COLUMNS) * x.element_size()), GUARD, dtype=torch.uint8, device=x.device
    )
    out = buffer.view(x.dtype)[:-1, : layer.n].fill_(torch.nan)
    linear.KERNELS[name](out, x, layer.raw, layer.type_name, None)
    if not ((buffer[-1] == GUARD).all() and (buffer[:, layer.n * x.element_size() :] == GUARD).all()):
        raise measure.WrongResult(f"{name}: it wrote outside its output")
    return out


def check(candidate: Candidate, layer: Layer, x: Tensor) -> tuple[float, float]:
    """The worst element's error, and the largest share of any limit that the result uses. Raises above 1."""
    name, reference = candidate.name, x.double() @ layer.exact.T
    out = _guarded(name, layer, x) if name in linear.KERNELS else candidate.run(*layer.arguments(x, layer.raw))
    error, stock = (policy.measure(result, reference) for result in (out, F.linear(x, layer.dense[0])))
    shares = [value / limit for _, value, limit in policy.limits(error, stock, candidate.needs.lossy)]
    if not all(share <= 1 for share in shares):
        raise measure.WrongResult(f"{name} at M={len(x)} in {layer.type_name}: it uses {shares} of its error limits")
    return (out - reference).abs().max().item(), max(shares)


def _case(layer: Layer, m: int, samples: int) -> dict[str, Any]:
    x = layer.activations(m)
    variants = gates.admit(
        linear.OP, settings("fast"), layer.arguments(x, layer.raw), describe_device(x.device)
    ).eligible
    checks = {candidate.name: check(candidate, layer, x) for candidate in variants}
    DISPATCHER.forget()
    for precision in PRECISIONS:
        layer.dispatched(precision, x, layer.raw)
    ops = {op["precision"]: op for op in measure.ops_used(x.device)}
    if any(op["chosen"] == "torch" for op in ops.values()):
        variants.append(linear.OP.established)

    def call(candidate: Candidate, raw: Tensor) -> None:
        candidate.run(*layer.arguments(x, raw))

    with measure.graph_clock(x.device) as clock:
        timers = {candidate.name: clock(functools.partial(call, candidate), layer.packed) for candidate in variants}
        times = compare({**timers, "dense": clock(functools.partial(F.linear, x), layer.dense)}, samples)
    kernels = {}
    for name, us in times.items():
        gops, (worst, share) = 2e-3 * m * layer.n * layer.k / us, checks.get(name, (None, None))
        kernels[name] = {"us": us, "gops": gops, "worst_error": worst, "budget_used": share}
        figures = (f"{worst:.1e}", f"{share:.0%}") if name in checks else ("-", "-")
        print(_COLUMNS.format(layer.type_name, f"{layer.n}x{layer.k}", m, name, f"{us:.1f}", f"{gops:.0f}", *figures))
    return {"type": layer.type_name, "n": layer.n, "k": layer.k, "m": m, "kernels": kernels, "ops": ops}


def _mean_ms(cases: list[dict[str, Any]], precision: str | None) -> float:
    """The geometric mean for the kernels that the dispatcher chose or, given None, for dense."""
    times = (case["kernels"][case["ops"][precision]["chosen"] if precision else "dense"]["us"] for case in cases)
    return statistics.geometric_mean(times) / 1e3


def run(job: measure.Job) -> Iterator[measure.Row]:
    sweep, cases = job.sweep, []
    print(_COLUMNS.format("type", "N x K", "M", "kernel", "us", "GOPS", "worst", "budget"))
    for type_name in sweep.types:
        for n, k in sweep.shapes:
            layer = Layer(type_name, n, k, job.device)
            cases += [_case(layer, m, sweep.samples) for m in sweep.tokens]
    for small, max_ratio in zip((True, False), MAX_RATIOS, strict=True):
        group = [case for case in cases if (case["m"] <= SMALL_M) == small]
        tokens = "/".join(str(m) for m in sweep.tokens if (m <= SMALL_M) == small)
        for precision in PRECISIONS if group else ():
            ops, dense = [case["ops"][precision] for case in group], _mean_ms(group, None)
            yield measure.Row(
                f"Prefill, M={tokens}, {precision}", "dense", _mean_ms(group, precision), dense,
                *measure.verified_errors(ops),
                max_ratio=max_ratio if precision == "strict" else _mean_ms(group, "strict") / dense,
                ops=ops, cases=[{key: value for key, value in case.items() if key != "ops"} for case in group],
            )  # fmt: skip
