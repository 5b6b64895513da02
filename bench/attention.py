"""The attention op by CUDA-graph replay, with its quantising, against each of its peers."""

import functools
from collections.abc import Iterator

import torch

from ..dispatch import DISPATCHER, Settings, policy
from ..dispatch.tuning.timing import compare
from ..fused.attention.arguments import Attention
from ..fused.attention.made_up import trained_like
from ..ops.attention import BOUND, OP
from . import ceiling, measure

SIZES = ((24, 4608), (40, 32768))  # heads and tokens: Flux.1 at 1024x1024, and a Wan 14B clip
PEERS = {"cudnn": "cuDNN", "sdpa.flash": "torch's flash", "kitchen.int8": "kitchen's int8"}
MAX_RATIOS = {(32768, "cudnn"): 1 / 1.3}


def _checked(work: str, name: str, call: Attention) -> float:
    """The tuner has seen only a part of the call."""
    assert OP.probe is not None
    probe = OP.probe(call)
    error = policy.measure(probe.sample(OP.named(name).kernel(call)), probe.reference)
    if fault := policy.violation(error, error, BOUND):
        raise measure.WrongResult(f"{work}: {name}: {fault}")
    return error.l2


def _rows(job: measure.Job, heads: int, tokens: int) -> Iterator[measure.Row]:
    work, on_gpu = f"Attention, {heads} heads, {tokens} tokens", job.device.type == "cuda"
    shape = (1, tokens // 64, 1, 128) if job.miniature and not on_gpu else (1, tokens, heads, 128)
    call = Attention(*trained_like(shape, shape, torch.bfloat16, job.device), None, 128**-0.5)
    DISPATCHER.forget()
    passed = {each.name for each in DISPATCHER.choose(OP, Settings("fast"), call).candidates if each.us is not None}
    ours = DISPATCHER.choose(OP, Settings("fast", "triton"), call).chosen
    peers = {name: label for name, label in PEERS.items() if name in passed} or {OP.baseline.name: "torch"}
    kernels = {name: OP.named(name).kernel for name in (ours, *peers)}
    errors = {name: _checked(work, name, call) for name in kernels}
    with measure.graph_clock(job.device) as clock:
        us = compare({name: clock(kernel, [call]) for name, kernel in kernels.items()}, 1 if job.miniature else 7)
    peaks = {name: measure.with_peak(functools.partial(run, call))[1] for name, run in kernels.items()}
    least = call.operations / ceiling.gemm_rate(job.device, torch.bfloat16) / ceiling.INT8_SPEEDUP
    for name, label in peers.items():
        yield measure.Row(
            f"{work} / {label}", label, us[ours] / 1e3, us[name] / 1e3, errors[ours], errors[name], peaks[ours],
            peaks[name], max_ratio=MAX_RATIOS.get((tokens, name)), ops=measure.ops_used(job.device), ceiling_ms=least,
        )  # fmt: skip


def run(job: measure.Job) -> Iterator[measure.Row]:
    for heads, tokens in SIZES:
        yield from _rows(job, 2 if job.miniature else heads, tokens)
