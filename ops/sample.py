"""The next token, from the logits."""

import torch
from torch import Tensor

from ..dispatch.entry import expose
from ..dispatch.op import Candidate, Needs, Op, Probe, Traits
from ..fused.runtime import triton_launcher
from ..fused.token.sample import Sample, Sampling, drawn, sample_, scratch_size
from .common import contiguous, expect, spread


def _describe(call: Sample) -> Traits:
    token, position, seen, logits, settings, uniforms, scratch = call
    size = len(logits)
    for name, tensor, length, dtype in (
        ("the token", token, 1, torch.int32),
        ("the position", position, 1, torch.int32),
        ("the seen tokens", seen, size, torch.uint8),
        ("the logits", logits, size, torch.float32),
        ("the settings", settings, len(Sampling()), torch.float32),
        ("the uniform numbers", uniforms, len(uniforms), torch.float32),
        ("the scratch", scratch, scratch_size(size), torch.float32),
    ):
        expect(name, tensor, (length,), dtype)
    if not contiguous(*call):
        raise ValueError("sampling needs contiguous tensors")
    return Traits(f"{size} tokens", logits.dtype, {"tokens": size}, scratch=64 * size)


def _probe(call: Sample) -> Probe:
    def sample(token: Tensor, position: Tensor, seen: Tensor) -> Tensor:
        """Small numbers, beside which a neighbouring token is far off."""
        return torch.cat([token % 512, token // 512, position - call.position, seen[token.clamp_min(0)]])[None].double()

    token = drawn(call, torch.float64)
    return Probe(sample(token, call.position + 1, torch.ones_like(call.seen)), sample)


_NEEDS = Needs(at_most={"tokens": 1 << 19})
OP = Op(
    "sample",
    Candidate("torch", spread(Sample, sample_)),
    (Candidate("triton", spread(Sample, triton_launcher("token.sample_triton", "sample_")), _NEEDS, workspace=0),),
    spread(Sample, _describe),
    spread(Sample, _probe),
    overwrites=(0, 1, 2),
    scratch=(6,),
)
run = expose(
    OP,
    "Tensor(a!) token, Tensor(b!) position, Tensor(c!) seen, Tensor logits, Tensor settings, Tensor uniforms, "
    "Tensor(d!) scratch",
    "()",
    lambda *_: None,
)
