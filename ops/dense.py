"""A linear layer on a dense weight, with the GELU or the gated residual that follows it in the GEMM's epilogue."""

import torch
import torch.nn.functional as F

from ..dispatch.entry import expose
from ..dispatch.op import HALVES, Candidate, Needs, Op, Probe, Traits
from ..dispatch.policy import Settings
from ..fused.linear.dense import Dense, gelu_by_cublas
from ..fused.runtime import launcher
from ..fused.transformer.activate import FUNCTIONS
from . import activate, gated_add
from .common import ALIGNED, DENSE_VECTORS, HOPPER, ceiling, contiguous, expect, holding, in_aligned_rows, sample_points
from .examples import Inputs

WHOLE = "a GELU with a bias, and a contiguous result"
REHEARSED_TOKENS = 8192


def _in_two_passes(call: Dense) -> None:
    """The second is its own op's choice."""
    out, x, weight, bias, gelu, gate, residual = call
    if gate is not None:
        stream = None if residual is None else residual[None]
        gated_add.run(Settings(), out[None], stream, F.linear(x, weight, bias)[None], gate[None, None])
    elif gelu and bias is not None and out.is_contiguous():
        activate.run(Settings(), torch.addmm(bias, x, weight.t(), out=out), None, None, "gelu_tanh")
    elif gelu:
        activate.run(Settings(), out, F.linear(x, weight, bias), None, "gelu_tanh")
    else:
        out.copy_(F.linear(x, weight, bias))


def _describe(call: Dense) -> Traits:
    out, x, weight, bias, gelu, gate, residual = call
    (m, n), k = out.shape, x.shape[1]
    for name, shape in {"x": (m, k), "weight": (n, k), "bias": (n,), "gate": (n,), "residual": (m, n)}.items():
        expect(name, getattr(call, name), shape, out.dtype)
    if (gelu and gate is not None) or (residual is not None and gate is None):
        raise ValueError("a dense layer ends in a GELU, or in a gate with its residual")
    properties = {
        ALIGNED: in_aligned_rows(out, x, weight, residual),
        DENSE_VECTORS: contiguous(bias, gate),
        WHOLE: gelu and bias is not None and out.is_contiguous(),
    }
    epilogues = holding({"bias": bias is not None, "GELU": gelu, "gate": gate is not None})
    return Traits(f"{n}x{k}, M up to {ceiling(m)}", out.dtype, {}, holding(properties), epilogues, m * n * out.itemsize)


def _probe(call: Dense) -> Probe:
    (rows,), (columns,) = (
        sample_points([size], count, call.x.device) for size, count in zip(call.out.shape, (59, 251), strict=True)
    )
    y = call.x[rows].double() @ call.weight[columns].double().T
    y = y if call.bias is None else y + call.bias[columns]
    if call.gate is not None and call.added_to is not None:
        y = call.added_to[rows][:, columns] + y * call.gate[columns]
    return Probe(FUNCTIONS["gelu_tanh"](y) if call.gelu else y, lambda out: out[rows][:, columns])


def _rehearsal(_: bool, call: Dense) -> tuple[Dense, float]:
    rows = slice(REHEARSED_TOKENS)
    residual = None if call.residual is None else call.residual[rows]
    return call._replace(out=call.out[rows], x=call.x[rows], residual=residual), len(call.x[rows]) / len(call.x)


def example(make: Inputs, dtype: torch.dtype = torch.float16) -> Dense:
    out, residual, x, weight = (make.noise(48, 48, dtype=dtype, seed=seed) for seed in range(4))
    bias, gate = make.noise(2, 48, dtype=dtype)
    return Dense(out, x, weight / 7, bias, False, gate, residual)


EPILOGUES = "bias", "GELU", "gate"
OP = Op(
    "dense",
    Dense,
    Candidate("torch", _in_two_passes),
    (
        Candidate(
            "cuda.wgmma",
            launcher("linear.gemm_cuda", "dense"),
            Needs(**HOPPER, dtypes=HALVES, layout=(ALIGNED, DENSE_VECTORS), epilogues=EPILOGUES),
            allocates=False,
        ),
        Candidate(
            "cublas.gelu", gelu_by_cublas, Needs(dtypes=HALVES, layout=(WHOLE,), epilogues=EPILOGUES), workspace=0
        ),
    ),
    _describe,
    _probe,
    rehearsal=_rehearsal,
    example=example,
    variants=lambda make, size: {"gated": example(make)},
)
run = expose(OP)
