"""A linear layer on a packed weight, with bias and stacked LoRAs."""

import dataclasses
import functools
import math
from typing import Any

import torch
from torch import Tensor

from ...fused.decode import decode
from ...fused.linear import SCRATCH_BYTES, GemmPlan, Kernel, linear, linear_direct, linear_in_bf16, linear_merged
from ...gguf import BLOCK_TYPES
from ..entry import expose
from ..op import HALVES, Candidate, Needs, Op, Probe, Traits
from .common import (
    INT32_MAX,
    REFERENCE_CHUNK,
    TENSOR_CORES,
    ceiling,
    contiguous,
    expect,
    holding,
    present,
    sample_points,
    triton_launcher,
)
from .decode import TRITON_NEEDS, packed_layout, row_weights, torch_temporaries, triton_decode

QUANTISED = "a quantised type"
DENSE_EXTRAS = "a contiguous bias and LoRA factors"

# Our own matrix kernels, by candidate name, for whoever needs to give them an output buffer.
KERNELS: dict[str, Kernel] = {}


def _needs(*layout: str, **more: Any) -> Needs:
    return dataclasses.replace(TRITON_NEEDS, layout=(*TRITON_NEEDS.layout, *layout), epilogues=("bias", "lora"), **more)


def _direct(name: str, kernel: Kernel, needs: Needs) -> Candidate:
    KERNELS[name] = kernel
    return Candidate(name, functools.partial(linear_direct, kernel), needs)


def _fused(plan: GemmPlan, least: int, most: int) -> Candidate:
    needs = _needs(
        QUANTISED,
        DENSE_EXTRAS,
        capability=TENSOR_CORES,
        shared_memory=(plan.block_m + plan.block_n) * plan.block_k * 2,
        dtypes=HALVES,
        multiples={"K": plan.block_k},
        at_least={"M": least},
        at_most={"M": most, "packed bytes": INT32_MAX},
    )
    return _direct(
        f"triton.fused_{plan.block_m}", functools.partial(triton_launcher("gemm_triton", "gemm"), plan), needs
    )


# The ranges of M only save compiling and timing a kernel where it cannot win. All end on a bucket's edge.
CHALLENGERS = (
    _direct(
        "triton.gemv",
        triton_launcher("gemv_triton", "gemv"),
        _needs(QUANTISED, DENSE_EXTRAS, at_most={"M": 8, "packed bytes": INT32_MAX}),
    ),
    _fused(GemmPlan(32, 64, 128, warps=4, stages=1, per_sm=4), 2, 32),
    _fused(GemmPlan(64, 64, 128, warps=4, stages=1, per_sm=4), 33, 64),
    Candidate(
        "triton.bf16+cublas",
        functools.partial(linear_in_bf16, triton_decode),
        _needs(capability=TENSOR_CORES, dtypes=(torch.float32,), lossy=True),
    ),
    Candidate(
        "triton.merge+cublas",
        functools.partial(linear_merged, triton_launcher("decode_triton", "decode_merged")),
        _needs(
            DENSE_EXTRAS,
            capability=TENSOR_CORES,
            shared_memory=64 << 10,
            dtypes=HALVES,
            multiples={"K": 128, "N": 8},  # on other widths cuBLAS rounds more often, here on the LoRA's part too
            at_most={"packed bytes": INT32_MAX},
            at_least={"LoRA rank": 1, "M": 129},
        ),
    ),
    Candidate("triton.decode+cublas", functools.partial(linear, triton_decode), _needs()),
    _fused(GemmPlan(128, 64, 128, warps=4, stages=1, per_sm=2), 65, 512),
)


def _describe(
    x: Tensor, raw: Tensor, type_name: str, bias: Tensor | None, down: Tensor | None, up: Tensor | None
) -> Traits:
    m, n, k = math.prod(x.shape[:-1]), raw.shape[0], row_weights(raw, type_name)
    if x.shape[-1] != k:
        raise ValueError(f"a linear layer with {k} inputs got a tensor of shape {list(x.shape)}")
    if (down is None) != (up is None):
        raise ValueError("a LoRA needs both of its factors")
    rank = 0 if down is None else down.shape[0]
    expect("bias", bias, (n,), x.dtype)
    expect("the LoRA's down factor", down, (rank, k), x.dtype)
    expect("the LoRA's up factor", up, (n, rank), x.dtype)
    size = x.element_size()
    scratch = min(n * k * size, SCRATCH_BYTES) + m * (n + k) * size + torch_temporaries(n * k)
    bucket = f"{type_name} {n}x{k}, M up to {ceiling(m)}" + (f", rank up to {ceiling(rank)}" if rank else "")
    sizes = {"M": m, "N": n, "K": k, "packed bytes": raw.numel(), "LoRA rank": rank}
    more = holding({QUANTISED: BLOCK_TYPES[type_name].plain_dtype is None, DENSE_EXTRAS: contiguous(bias, down, up)})
    return Traits(bucket, x.dtype, sizes, packed_layout(raw) + more, present(bias=bias, lora=down), scratch)


def _probe(
    x: Tensor, raw: Tensor, type_name: str, bias: Tensor | None, down: Tensor | None, up: Tensor | None
) -> Probe:
    x = x[None]
    at = torch.unravel_index(sample_points((math.prod(x.shape[:-1]),), 59, x.device)[0], x.shape[:-1])
    (columns,) = sample_points(raw.shape[:1], 507, x.device)
    rows = x[at].double()
    chunks = columns.split(max(1, REFERENCE_CHUNK // x.shape[-1]))
    reference = torch.cat([rows @ decode(raw[chunk], type_name, torch.float64).T for chunk in chunks], dim=1)
    if bias is not None:
        reference += bias[columns].double()
    if down is not None and up is not None:
        reference += rows @ down.double().T @ up[columns].double().T
    return Probe(reference, lambda y: y[None][at][:, columns])


OP = Op("linear", Candidate("torch", functools.partial(linear, decode)), CHALLENGERS, _describe, _probe)
run = expose(
    OP,
    "Tensor x, Tensor raw, str type_name, Tensor? bias, Tensor? down, Tensor? up",
    "Tensor",
    lambda x, raw, *_: x.new_empty((*x.shape[:-1], raw.shape[0])),
)
