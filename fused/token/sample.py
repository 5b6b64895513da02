"""Drawing the next token as ComfyUI's sampler does, without leaving the device, in torch.

Penalties, temperature, top-k, min-p and top-p apply in that order. Each filter is a threshold, so equal scores stay or
go together. A uniform number then picks among the remaining tokens in the order of their ids.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..runtime.arguments import Scratch, Written

NOT_FINITE = -1  # the token that stands for logits that are not all finite
LARGEST = 1e30  # scores are clamped to this, since a repetition penalty of 0 divides by it
TILE = 64


class Sampling(NamedTuple):
    """The defaults are greedy."""

    temperature: float = 1.0
    top_k: int = 1  # 0 keeps all
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0


class Sample(NamedTuple):
    """The op's arguments. It sets the token, marks it as seen and moves the position on."""

    token: Written  # int32 [1]
    position: Written  # int32 [1]
    seen: Written  # uint8 [V]: the tokens that the penalties apply to
    logits: Tensor  # float32 [V]
    settings: Tensor  # a Sampling, as float32
    uniforms: Tensor  # float32, one for each position. The last also serves those past it, which timing reaches
    scratch: Scratch  # float32 [scratch_size(V)]


def tiles(vocabulary: int) -> int:
    return max(TILE, 1 << ((vocabulary - 1) // TILE).bit_length())


def scratch_size(vocabulary: int) -> int:
    return tiles(vocabulary) * (TILE + 2)


def drawn(call: Sample, dtype: torch.dtype) -> Tensor:
    temperature, top_k, top_p, min_p, repetition, presence = call.settings.to(dtype)
    logits = call.logits.to(dtype)
    penalised = torch.where(logits <= 0, logits * repetition, logits / repetition) - presence
    scores = (torch.where(call.seen != 0, penalised, logits) / temperature).clamp(-LARGEST, LARGEST)
    ranked = scores.sort(descending=True).values
    last = torch.where(top_k > 0, top_k.clamp(max=len(ranked)), len(ranked)).long()[None] - 1
    floor = torch.maximum(ranked.gather(0, last), ranked[0] + min_p.log())
    mass = torch.where(ranked >= floor, (ranked - ranked[0]).exp(), 0).cumsum(0)
    beyond = torch.where((mass > top_p * mass[-1]) & (top_p < 1), ranked, -torch.inf).amax()
    kept = (scores >= floor) & ((scores > beyond) | (scores == ranked[0]))
    mass = torch.where(kept, (scores - ranked[0]).exp(), 0).cumsum(0)
    target = call.uniforms.gather(0, call.position.long().clamp(max=len(call.uniforms) - 1)) * mass[-1]
    passed = kept & ((mass > target) | (mass == mass[-1]))
    return torch.where(logits.isfinite().all(), passed.int().argmax(0, keepdim=True), NOT_FINITE)


def sample_(call: Sample) -> None:
    token = drawn(call, torch.float32)
    call.token.copy_(token)
    call.seen.index_fill_(0, token.clamp_min(0), 1)
    call.position.add_(1)
