"""A linear layer on a packed weight, with bias and stacked LoRAs."""

import dataclasses
import functools
import math
from typing import Any

import torch

from ..dispatch.dispatcher import DISPATCHER
from ..dispatch.entry import expose
from ..dispatch.op import HALVES, Candidate, Needs, Op, Probe, Traits
from ..dispatch.policy import Bound, Settings
from ..fused.linear.ahead import linear_ahead
from ..fused.linear.reference import (
    SCRATCH_BYTES,
    GemmPlan,
    Kernel,
    Linear,
    Rows,
    in_one_call,
    linear,
    linear_direct,
    linear_in_bf16,
    linear_merged,
)
from ..fused.quant.decode import decode
from ..fused.runtime import launcher
from ..gguf.types.blocks import BLOCK_TYPES
from .common import (
    HOPPER,
    INT32_MAX,
    REFERENCE_CHUNK,
    ROW_BOUND,
    TENSOR_CORES,
    ceiling,
    contiguous,
    expect,
    holding,
    present,
    sample_points,
)
from .decode import TRITON_NEEDS, packed_layout, row_weights, torch_temporaries, triton_decode
from .examples import Inputs

QUANTISED = "a quantised type"
DENSE_EXTRAS = "a contiguous bias and LoRA factors"
SPARSE = "a weight that is 2:4 sparse"
LEAST_SPARSE_TOKENS = 129
SMALL_OFFSETS = {"packed bytes": INT32_MAX}

# Our own matrix kernels, by candidate name, for whoever needs to give them an output buffer.
KERNELS: dict[str, Kernel] = {}
_decode_merged = launcher("quant.decode_triton", "decode_merged")


def _needs(*layout: str, **more: Any) -> Needs:
    return dataclasses.replace(TRITON_NEEDS, layout=(*TRITON_NEEDS.layout, *layout), epilogues=("bias", "lora"), **more)


def _direct(name: str, kernel: Kernel, needs: Needs, bound: Bound | None = None) -> Candidate:
    KERNELS[name] = kernel
    return Candidate(name, functools.partial(linear_direct, kernel), needs, bound)


def _fused(plan: GemmPlan, least: int, most: int) -> Candidate:
    needs = _needs(
        QUANTISED,
        DENSE_EXTRAS,
        capability=(9, 0) if plan.tma else TENSOR_CORES,
        only_that_generation=plan.overlap,
        shared_memory=plan.shared_memory,
        dtypes=HALVES,
        multiples={"K": plan.k_multiple, "packed bytes": 16},  # it copies whole aligned runs of 16
        at_most=SMALL_OFFSETS,
        worthwhile={"M": (least, most)},
    )
    name = f"triton.fused_{'tma_' * plan.tma}{plan.tokens}"
    return _direct(name, functools.partial(launcher("linear.gemm_triton", "gemm"), plan), needs)


# The ranges of M end on a bucket's edge, except that 320 makes one of its own.
_CANDIDATES = (
    Candidate(
        "cuda.sparse",
        functools.partial(linear_direct, launcher("linear.gemm_cuda", "sparse")),
        _needs(
            SPARSE,
            DENSE_EXTRAS,
            **HOPPER,
            dtypes=HALVES,
            multiples={"K": 64, "N": 8},
            at_most={"weights": SCRATCH_BYTES // 2},
            worthwhile={"M": (LEAST_SPARSE_TOKENS, math.inf)},
        ),
    ),
    _direct(
        "triton.gemv_int8",
        launcher("linear.gemv_triton", "gemv_int8"),
        # In a smaller layer, the launch that quantises x takes the CPU longer than the faster loop saves the GPU.
        _needs(QUANTISED, DENSE_EXTRAS, at_most=SMALL_OFFSETS, worthwhile={"M": (1, 8), "K": (4096, math.inf)}),
        ROW_BOUND,
    ),
    _direct(
        "triton.gemv",
        launcher("linear.gemv_triton", "gemv"),
        _needs(QUANTISED, DENSE_EXTRAS, at_most=SMALL_OFFSETS, worthwhile={"M": (1, 8)}),
    ),
    _fused(GemmPlan(32, 256, stages=2, tma=True), 2, 32),
    _fused(GemmPlan(64, 256, stages=2, tma=True), 33, 64),
    _fused(GemmPlan(32, 128, stages=2, per_sm=2), 2, 32),
    _fused(GemmPlan(64, 128, stages=2, per_sm=2), 33, 64),
    Candidate(
        "triton.bf16+cublas",
        functools.partial(linear_in_bf16, triton_decode),
        _needs(capability=TENSOR_CORES, dtypes=(torch.float32,)),
        ROW_BOUND,
    ),
    Candidate(
        "triton.merge+cublas",
        functools.partial(linear_merged, _decode_merged),
        _needs(
            DENSE_EXTRAS,
            capability=TENSOR_CORES,
            shared_memory=64 << 10,
            dtypes=HALVES,
            multiples={"K": 128, "N": 8},  # on other widths cuBLAS rounds more often, here on the LoRA's part too
            at_least={"LoRA rank": 1},
            at_most=SMALL_OFFSETS,
            worthwhile={"M": (129, math.inf)},
        ),
    ),
    Candidate("triton.decode+cublas", functools.partial(linear_ahead, triton_decode), _needs()),
    _fused(GemmPlan(128, 128, stages=4, tma=True, overlap=True), 65, 128),
    _fused(GemmPlan(256, 128, stages=3, tma=True, overlap=True), 129, 512),
    _fused(GemmPlan(256, 64, stages=4, tma=True, overlap=True, more_m=64), 257, 320),
    _fused(GemmPlan(128, 64, stages=3), 65, 512),
)


def _describe(call: Linear) -> Traits:
    x, raw, type_name, bias, down, up = call[:6]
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
    bucket += ", 2:4 sparse" * call.sparse
    sizes = {"M": m, "N": n, "K": k, "weights": n * k, "packed bytes": raw.numel(), "LoRA rank": rank}
    more = holding({QUANTISED: BLOCK_TYPES[type_name].plain_dtype is None, DENSE_EXTRAS: contiguous(bias, down, up)})
    more += (SPARSE,) * call.sparse
    return Traits(bucket, x.dtype, sizes, packed_layout(raw) + more, present(bias=bias, lora=down), scratch)


def _probe(call: Linear) -> Probe:
    x, raw, type_name, bias, down, up = call[:6]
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


def example(make: Inputs, dtype: torch.dtype = torch.float16) -> Linear:
    values = functools.partial(make.noise, dtype=dtype)
    bias, down, up = values(600, seed=1), 0.01 * values(8, 256, seed=2), values(600, 8, seed=3)
    return Linear(values(2, 90, 256), make.packed("Q4_K", 600, 256), "Q4_K", bias, down, up)


def _variants(make: Inputs, size: int) -> dict[str, Linear]:
    values = functools.partial(make.noise, dtype=torch.float16)

    def layer(type_name: str, m: int, k: int) -> Linear:
        raw = make.packed(type_name, 256, k)
        return Linear(values(m, k), raw, type_name, values(256), values(32, k), values(256, 32))

    tokens = size // 20 + 3, size + 30, size + 2000, size + 70, size + 260
    # Q8_0 has the largest blocks, and here rows that are not aligned.
    return {f"M={m}": layer("Q4_K", m, 4096) for m in tokens} | {"unaligned": layer("Q8_0", size + 70, 4160)}


OP = Op(
    "linear",
    Linear,
    Candidate("torch", functools.partial(linear, decode)),
    _CANDIDATES,
    _describe,
    _probe,
    empty_result=Linear.empty_output,
    example=example,
    variants=_variants,
)
run = expose(OP)


def whole_weight(settings: Settings, call: Linear) -> Rows | None:
    """Where this call's kernel is torch's GEMM on the whole of a decoded weight, what decodes that, LoRAs and all."""
    x, raw, type_name, _, down, up = call[:6]
    choice = DISPATCHER.settled(OP, settings, call) if in_one_call(x, raw) else None
    if choice and choice.chosen == "triton.merge+cublas" and up is not None:
        return lambda rows: _decode_merged(raw[rows], type_name, down, up[rows])
    decoder = {"torch": decode, "triton.decode+cublas": triton_decode}.get(choice.chosen) if choice else None
    return (lambda rows: decoder(raw[rows], type_name, x.dtype)) if decoder and down is None else None
