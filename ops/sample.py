"""The next token, from the logits."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..dispatch.entry import expose
from ..dispatch.op import Candidate, Needs, Op, Probe, Traits
from ..fused.runtime import launcher
from ..fused.token.sample import Sample, Sampling, drawn, sample_, scratch_size
from .common import contiguous, expect
from .examples import Inputs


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


def example(
    make: Inputs, logits: Tensor | None = None, sampling: Sampling | None = None, uniforms: Sequence[float] = (0.3,),
    seen: Sequence[int] = (),
) -> Sample:  # fmt: skip
    logits = make.noise(300) if logits is None else logits
    marks, scratch = make.unwritten(len(logits), dtype=torch.uint8), make.unwritten(scratch_size(len(logits)))
    marks[list(seen)] = 1
    settings, numbers = (scratch.new_tensor(values) for values in (sampling or Sampling(), uniforms))
    return Sample(make.integer(0), make.integer(0), marks, logits, settings, numbers, scratch)


def _variants(make: Inputs, size: int) -> dict[str, Sample]:
    return {"greedy": example(make, make.noise(size))}


_NEEDS = Needs(at_most={"tokens": 1 << 19})
OP = Op(
    "sample",
    Sample,
    Candidate("torch", sample_),
    (Candidate("triton", launcher("token.sample_triton", "sample_"), _NEEDS, allocates=False),),
    _describe,
    _probe,
    example=example,
    variants=_variants,
)
run = expose(OP)
