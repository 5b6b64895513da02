"""Single ops by CUDA-graph replay with a cold L2: Sear's kernel against torch, or against its strongest peer."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..dispatch import DISPATCHER, Settings, gates
from ..dispatch.environment import describe_device
from ..dispatch.op import Call, Op
from ..dispatch.tuning.timing import compare
from ..fused.conv.channels_last import channels_last
from ..fused.conv.conv3d import Conv
from ..fused.conv.norm_pad import NormPad
from ..fused.quant.decode import Decode
from ..fused.transformer.rms_rope import RmsRope
from ..gguf import BLOCK_TYPES
from ..ops import conv3d, decode, norm_pad, rms_rope
from . import ceiling, measure, weights

COPY = "a copy"  # of q and k


class _Case(NamedTuple):
    work: str
    op: Op
    call: Call
    baseline: str = "torch"  # a candidate, or COPY
    max_ratio: float | None = None


def _cases(device: torch.device, miniature: bool) -> Iterator[_Case]:
    dtype = torch.float16 if device.type == "cuda" else torch.float32
    shrink = 32 if miniature else 1

    def noise(name: str, *shape: int) -> Tensor:
        return weights.random_dense(name, shape, device).to(dtype)

    def clip(c: int, t: int, h: int, w: int, border: int = 0) -> Tensor:
        return channels_last(noise("x", 1, c, t + border, h // shrink + border, w // shrink + border))

    def table(tokens: int, pairs: int) -> Tensor:
        angles = weights.random_dense("angles", (1, tokens, 1, pairs), device) * 10
        return torch.stack([angles.cos(), -angles.sin(), angles.sin(), angles.cos()], -1).unflatten(-1, (2, 2))

    n, k = 12288 // shrink, 256 if miniature else 3072
    for name in BLOCK_TYPES:
        raw = weights.random_packed(".weight", (n, k), name, device)
        yield _Case(f"decode {name}, {n}x{k} to bf16", decode.OP, Decode(raw, name, torch.bfloat16))

    for c, size in ((128, (17, 256, 256)), (256, (9, 128, 128))):
        norm = NormPad(
            clip(c, *size), noise(".weight", c), noise("bias", c), "frame", 32, 1e-6, True, (1,) * 4, "reflect"
        )
        yield _Case(f"group norm, {c} ch, {'x'.join(map(str, size))}", norm_pad.OP, norm, "kitchen", 1.05)
    for c, size, speedup in ((96, (4, 480, 832), 3.1), (128, (17, 256, 256), 1.25), (192, (4, 240, 416), 1.25)):
        conv = Conv(clip(c, *size, 2), noise(".weight", c, c, 3, 3, 3), noise("bias", c), clip(c, *size))
        yield _Case(f"conv3d, {c} ch, {'x'.join(map(str, size))}", conv3d.OP, conv, "cudnn.channels_last", 1 / speedup)

    tokens = 1797 // shrink
    q, key, _ = noise("qkv", 4, tokens, 32, 3, 64).unbind(3)
    rope = RmsRope(q, key, table(tokens, 24).to(dtype), eps=1e-5)
    yield _Case("RMSNorm + RoPE, H3, 4x1797", rms_rope.OP, rope, "kitchen", 1 / 2.5)
    tokens = 32760 // shrink**2
    q, key = noise("qk", 2, 1, tokens, 40, 128)
    for across, width in ((False, 128), (True, 5120)):
        rope = RmsRope(
            q, key, table(tokens, 64), noise("q.weight", width), noise("k.weight", width), 1e-6, across, True
        )
        yield _Case(f"RMSNorm + RoPE, {'all heads' if across else 'per head'}, 32760", rms_rope.OP, rope, COPY, 1.4)


def _baseline(case: _Case, device: torch.device) -> tuple[str, Callable[..., Any]]:
    """Torch stands in for a peer that cannot run here."""
    if case.baseline == COPY:
        return COPY, lambda call: (call.q.clone(), call.k.clone())
    admitted = gates.admit(case.op, Settings(), case.call, describe_device(device)).by_name
    name = case.baseline if case.baseline in admitted else "torch"
    return name, admitted[name].kernel


def _row(case: _Case, device: torch.device) -> measure.Row:
    DISPATCHER.forget()
    # A convolution has kernels on two of Sear's back ends, and the row is for the faster.
    settings = Settings(backend="triton" if device.type == "cuda" and case.op is not conv3d.OP else "auto")
    result = DISPATCHER.call(case.op, settings, case.call)  # verifies the candidates against float64
    products = ceiling.counted(lambda: case.op.baseline.kernel(case.call))[1].least_ms(device, torch.float16)
    traffic = ceiling.traffic_ms(device, (result, *case.call, *(case.call[i] for i in case.op.overwrites)))
    ops, (name, theirs) = measure.ops_used(device), _baseline(case, device)
    ours: Callable[[Call], Any] = functools.partial(DISPATCHER.call, case.op, settings)
    runs = {"ours": ours, "theirs": theirs}
    with measure.graph_clock(device) as clock:
        us = compare({name: clock(run, [case.call]) for name, run in runs.items()}, 15)
    peaks = [measure.with_peak(functools.partial(run, case.call))[1] for run in runs.values()]
    return measure.Row(
        case.work if name == "torch" else f"{case.work} / {name.partition('.')[0]}", name, us["ours"] / 1e3,
        us["theirs"] / 1e3, *measure.verified_errors(ops), peaks[0], peaks[1],
        max_ratio=case.max_ratio if name == case.baseline else None, ops=ops, ceiling_ms=max(products, traffic),
    )  # fmt: skip


def run(job: measure.Job) -> Iterator[measure.Row]:
    for case in _cases(job.device, job.miniature):
        yield _row(case, job.device)
