"""A linear layer on a dense weight, with the GELU or SwiGLU that follows it in the GEMM's epilogue."""

import torch
import torch.nn.functional as F

from ..dispatch.entry import expose
from ..dispatch.op import HALVES, Candidate, Needs, Op, Probe, Traits
from ..dispatch.policy import Settings
from ..fused.linear.dense import Dense, gelu_by_cublas
from ..fused.runtime import launcher
from ..fused.transformer.activate import FUNCTIONS
from . import activate
from .common import (
    ALIGNED,
    DENSE_VECTORS,
    HOPPER,
    ceiling,
    contiguous,
    expect,
    holding,
    in_aligned_rows,
    present,
    sample_points,
)
from .examples import Inputs

WHOLE = "a bias, and a contiguous result"
REHEARSED_TOKENS = 8192


def _in_two_passes(call: Dense) -> None:
    """The second is its own op's choice."""
    out, x, weight, bias, value_weight, value_bias = call
    values, y = None if value_weight is None else F.linear(x, value_weight, value_bias), None
    if not out.is_contiguous():
        y = F.linear(x, weight, bias)
    elif bias is None:
        torch.mm(x, weight.t(), out=out)
    else:
        torch.addmm(bias, x, weight.t(), out=out)
    activate.run(Settings(), out, y, values, "gelu_tanh" if values is None else "silu")


def _describe(call: Dense) -> Traits:
    (m, n), k, paired = call.out.shape, call.x.shape[1], call.value_weight is not None
    for name, shape in zip(call._fields[1:], ((m, k), (n, k), (n,), (n, k), (n,)), strict=True):
        expect(name, getattr(call, name), shape, call.out.dtype)
    properties = {
        ALIGNED: in_aligned_rows(call.out, call.x, call.weight, call.value_weight),
        DENSE_VECTORS: contiguous(call.bias, call.value_bias),
        WHOLE: call.bias is not None and call.out.is_contiguous(),
    }
    epilogues = *present(bias=call.bias), "SwiGLU" if paired else "GELU"
    return Traits(f"{n}x{k}, M up to {ceiling(m)}", call.out.dtype, {}, holding(properties), epilogues, call.out.nbytes)


def _probe(call: Dense) -> Probe:
    (rows,), (columns,) = (
        sample_points(call.out.shape[:1], 59, call.x.device),
        sample_points(call.out.shape[1:], 251, call.x.device),
    )

    def layer(weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        return F.linear(
            call.x[rows].double(), weight[columns].double(), None if bias is None else bias[columns].double()
        )

    y = layer(call.weight, call.bias)
    y = (
        FUNCTIONS["gelu_tanh"](y)
        if call.value_weight is None
        else F.silu(y) * layer(call.value_weight, call.value_bias)
    )
    return Probe(y, lambda out: out[rows][:, columns])


def _rehearsal(_: bool, call: Dense) -> tuple[Dense, float]:
    x = call.x[:REHEARSED_TOKENS]
    return call._replace(out=call.out[: len(x)], x=x), len(x) / len(call.x)


def example(make: Inputs, dtype: torch.dtype = torch.float16) -> Dense:
    (x, weight, value_weight), biases = make.noise(3, 48, 48, dtype=dtype), make.noise(2, 48, dtype=dtype)
    return Dense(make.unwritten(48, 48, dtype=dtype), x / 7, weight, biases[0], value_weight, biases[1])


OP = Op(
    "dense",
    Dense,
    Candidate("torch", _in_two_passes),
    (
        Candidate(
            "cuda.wgmma",
            launcher("linear.gemm_cuda", "dense"),
            Needs(**HOPPER, dtypes=HALVES, layout=(ALIGNED, DENSE_VECTORS), epilogues=("bias", "GELU", "SwiGLU")),
            allocates=False,
        ),
        Candidate(
            "cublas.gelu",
            gelu_by_cublas,
            Needs(dtypes=HALVES, layout=(WHOLE,), epilogues=("bias", "GELU")),
            workspace=0,
        ),
    ),
    _describe,
    _probe,
    rehearsal=_rehearsal,
    example=example,
    variants=lambda make, size: {"SwiGLU": example(make)},
)
run = expose(OP)
