"""Single ops by CUDA-graph replay with a cold L2: the chosen kernel against the torch path."""

import functools
from collections.abc import Iterator
from typing import Any

import torch

from ..dispatch import DISPATCHER, Settings
from ..dispatch.op import Op
from ..dispatch.ops import conv3d, decode, norm_pad, rms_rope
from ..dispatch.timing import compare
from ..fused.conv3d import channels_last
from ..gguf import BLOCK_TYPES
from . import measure, weights


def _cases(device: torch.device, miniature: bool) -> Iterator[tuple[str, Op, tuple[Any, ...]]]:
    dtype = torch.float16 if device.type == "cuda" else torch.float32
    shrink = 16 if miniature else 1

    def noise(name: str, *shape: int) -> torch.Tensor:
        return weights.random_dense(name, shape, device).to(dtype)

    n, k = 12288 // shrink, 256 if miniature else 3072
    for name in BLOCK_TYPES:
        raw = weights.random_packed(".weight", (n, k), name, device)
        yield f"decode {name}, {n}x{k} to bf16", decode.OP, (raw, name, torch.bfloat16)

    for c, t, side in ((128, 17, 256 // shrink), (256, 9, 128 // shrink)):
        size, bias = f"{c} ch, {t}x{side}x{side}", noise("bias", c)
        x = channels_last(noise("x", 1, c, t, side, side))
        yield f"norm + SiLU + pad, {size}", norm_pad.OP, (x, noise(".weight", c), bias, 32, 1e-6, (1, 1, 1, 1, 2))
        padded = channels_last(noise("padded", 1, c, t + 2, side + 2, side + 2))
        yield f"conv3d + residual, {size}", conv3d.OP, (padded, noise(".weight", c, c, 3, 3, 3), bias, x, (1, 1, 1))

    tokens = 1797 // shrink
    q, key, _ = noise("qkv", 4, tokens, 32, 3, 64).unbind(3)
    angles = noise("angles", 1, tokens, 1, 24) * 10
    table = torch.stack([angles.cos(), -angles.sin(), angles.sin(), angles.cos()], -1).unflatten(-1, (2, 2))
    yield f"RMSNorm + RoPE, 4x{tokens} tokens", rms_rope.OP, (q, key, table, 1e-5)


def _row(work: str, op: Op, args: tuple[Any, ...], device: torch.device) -> measure.Row:
    DISPATCHER.forget()
    DISPATCHER.call(op, Settings(), *args)  # verifies every candidate against float64
    ops = measure.ops_used(device)
    runs = {
        "ours": lambda args: DISPATCHER.call(op, Settings(), *args),
        "torch": lambda args: op.established.run(*args),
    }
    with measure.graph_clock(device) as clock:
        us = compare({name: clock(run, [args]) for name, run in runs.items()}, 15)
    ours_peak, torch_peak = (measure.with_peak(functools.partial(run, args))[1] for run in runs.values())
    return measure.Row(
        work, "torch", us["ours"] / 1e3, us["torch"] / 1e3, *measure.verified_errors(ops), ours_peak, torch_peak,
        ops=ops,
    )  # fmt: skip


def run(job: measure.Job) -> Iterator[measure.Row]:
    for work, op, args in _cases(job.device, job.miniature):
        yield _row(work, op, args, job.device)
