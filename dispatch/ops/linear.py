"""A linear layer on a packed weight, with bias and stacked LoRAs."""

import dataclasses
import functools
import math

import torch
from torch import Tensor

from ...fused.decode import decode
from ...fused.linear import SCRATCH_BYTES, linear
from ..entry import expose
from ..op import Candidate, Op, Probe, Traits
from .common import REFERENCE_CHUNK, ceiling, expect, present, sample_points
from .decode import TRITON_NEEDS, packed_layout, row_weights, torch_temporaries, triton_decode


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
    bucket = f"{type_name} {n}x{k}, M up to {ceiling(m)}"
    return Traits(bucket, x.dtype, {"K": k}, packed_layout(raw), present(bias=bias, lora=down), scratch)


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


OP = Op(
    "linear",
    Candidate("torch", functools.partial(linear, decode)),
    (
        Candidate(
            "triton.decode+cublas",
            functools.partial(linear, triton_decode),
            dataclasses.replace(TRITON_NEEDS, epilogues=("bias", "lora")),
        ),
    ),
    _describe,
    _probe,
)
run = expose(
    OP,
    "Tensor x, Tensor raw, str type_name, Tensor? bias, Tensor? down, Tensor? up",
    "Tensor",
    lambda x, raw, *_: x.new_empty((*x.shape[:-1], raw.shape[0])),
)
