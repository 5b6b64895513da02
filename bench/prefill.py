"""Every linear kernel at prefill sizes: each output checked, then timed against dense cuBLAS with a cold L2."""

import dataclasses
import functools
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..dispatch import DISPATCHER, PRECISIONS, gates, policy
from ..dispatch.environment import describe_device
from ..dispatch.op import Candidate
from ..dispatch.tuning.timing import compare
from ..fused.linear import int8_reference
from ..ops import linear
from . import incumbent, measure
from .layers import Layer, settings

GUARD, GUARD_COLUMNS = 0xA5, 16
INT8_FLOOR, INT8_FACTOR = 1e-4, 2e-6  # the second times the sum of the products' magnitudes
SMALL_M, MAX_RATIOS = 64, (0.95, 1.35)
_COLUMNS = "  {:<8}{:>12}{:>6}  {:<22}{:>9}{:>10}{:>10}{:>8}"


def _guarded(name: str, write: Callable[[Tensor], object], layer: Layer, m: int, dtype: torch.dtype) -> Tensor:
    """Run a kernel into a buffer with guard bytes behind each row, and a row of them behind the last."""
    shape = (m + 1, (layer.n + GUARD_COLUMNS) * dtype.itemsize)
    buffer = torch.full(shape, GUARD, dtype=torch.uint8, device=layer.raw.device)
    out = buffer.view(dtype)[:-1, : layer.n].fill_(torch.nan)
    write(out)
    if not ((buffer[-1] == GUARD).all() and (buffer[:, layer.n * dtype.itemsize :] == GUARD).all()):
        raise measure.WrongResult(f"{name}: it wrote outside its output")
    return out


def _own_kernel(name: str, layer: Layer, x: Tensor, dtype: torch.dtype) -> Tensor:
    return _guarded(
        name, lambda out: linear.KERNELS[name](out, x, layer.raw, layer.type_name, None), layer, len(x), dtype
    )


def _int8_share(name: str, layer: Layer, x: Tensor) -> float:
    """An int8 kernel's float32 output against float64 on the same quantised input, as a share of the budget."""
    out, weight, rows = _own_kernel(name, layer, x, torch.float32), layer.exact, int8_reference.in_groups(x)
    budget = INT8_FLOOR + INT8_FACTOR * (rows.abs() @ weight.abs().T)
    return float(((out - rows @ weight.T).abs() / budget).max())


def check(candidate: Candidate, layer: Layer, x: Tensor) -> tuple[float, float]:
    """The worst element's error, and the largest share of any limit that the result uses. Raises above 1."""
    name, reference = candidate.name, x.double() @ layer.exact.T
    own = name in linear.KERNELS
    out = _own_kernel(name, layer, x, x.dtype) if own else candidate.kernel(layer.arguments(x, layer.raw))
    error, stock = (policy.measure(result, reference) for result in (out, F.linear(x, layer.dense[0])))
    shares = [value / limit for _, value, limit in policy.limits(error, stock, candidate.bound)]
    if own and candidate.lossy:
        shares.append(_int8_share(name, layer, x))
    if not all(share <= 1 for share in shares):
        raise measure.WrongResult(f"{name} at M={len(x)} in {layer.type_name}: it uses {shares} of its error limits")
    return (out - reference).abs().max().item(), max(shares)


def _variants(layer: Layer, x: Tensor) -> list[Candidate]:
    """Those that the dispatcher would try, and the lossy ones at any size."""
    candidates = tuple(gates.at_any_size(c) if c.lossy else c for c in linear.OP.candidates)
    op = dataclasses.replace(linear.OP, candidates=candidates)
    return gates.admit(op, settings("fast"), layer.arguments(x, layer.raw), describe_device(x.device)).eligible


def _case(layer: Layer, m: int, job: measure.Job) -> dict[str, Any]:
    x = layer.activations(m)
    variants = _variants(layer, x)
    checks = {candidate.name: check(candidate, layer, x) for candidate in variants}
    DISPATCHER.forget()
    for precision in PRECISIONS:
        layer.dispatched(precision, x, layer.raw)
    ops = {op["precision"]: op for op in measure.ops_used(x.device)}
    if any(op["chosen"] == "torch" for op in ops.values()):
        variants.append(linear.OP.baseline)

    def call(candidate: Candidate, raw: Tensor) -> None:
        candidate.kernel(layer.arguments(x, raw))

    with measure.graph_clock(x.device) as clock:
        timers = {candidate.name: clock(functools.partial(call, candidate), layer.packed) for candidate in variants}
        times = compare({**timers, "dense": clock(functools.partial(F.linear, x), layer.dense)}, job.sweep.samples)
    if theirs := layer.incumbent_us(job.incumbent, x):
        times[incumbent.NAME] = theirs
    kernels = {}
    for name, us in times.items():
        gops, (worst, share) = 2e-3 * m * layer.n * layer.k / us, checks.get(name, (None, None))
        kernels[name] = {"us": us, "gops": gops, "worst_error": worst, "budget_used": share}
        figures = (f"{worst:.1e}", f"{share:.0%}") if name in checks else ("-", "-")
        print(_COLUMNS.format(layer.type_name, f"{layer.n}x{layer.k}", m, name, f"{us:.1f}", f"{gops:.0f}", *figures))
    sizes = {"type": layer.type_name, "n": layer.n, "k": layer.k, "m": m}
    ceilings = {precision: layer.least_ms(precision, x) for precision in PRECISIONS}
    return {**sizes, "ceiling_ms": ceilings, "kernels": kernels, "ops": ops}


def _mean_ms(cases: list[dict[str, Any]], name: str) -> float:
    """The geometric mean for one kernel or, given a precision, for those that the dispatcher chose under it."""
    times = (case["kernels"][case["ops"][name]["chosen"] if name in PRECISIONS else name]["us"] for case in cases)
    return statistics.geometric_mean(times) / 1e3


def run(job: measure.Job) -> Iterator[measure.Row]:
    sweep, cases = job.sweep, []
    print(_COLUMNS.format("type", "N x K", "M", "kernel", "us", "GOPS", "worst", "budget"))
    for type_name in sweep.types:
        for n, k in sweep.shapes:
            layer = Layer(type_name, n, k, job.device)
            cases += [_case(layer, m, job) for m in sweep.tokens]
    for small, max_ratio in zip((True, False), MAX_RATIOS, strict=True):
        group = [case for case in cases if (case["m"] <= SMALL_M) == small]
        tokens = "/".join(str(m) for m in sweep.tokens if (m <= SMALL_M) == small)
        for precision in PRECISIONS if group else ():
            ops, dense = [case["ops"][precision] for case in group], _mean_ms(group, "dense")
            compared = all(incumbent.NAME in case["kernels"] for case in group)
            yield measure.Row(
                f"Prefill, M={tokens}, {precision}", "dense", _mean_ms(group, precision), dense,
                *measure.verified_errors(ops),
                max_ratio=max_ratio if precision == "strict" else _mean_ms(group, "strict") / dense,
                incumbent_ms=_mean_ms(group, incumbent.NAME) if compared else None,
                ceiling_ms=statistics.geometric_mean(case["ceiling_ms"][precision] for case in group),
                ops=ops, cases=[{key: value for key, value in case.items() if key != "ops"} for case in group],
            )  # fmt: skip
