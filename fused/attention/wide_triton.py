"""Exact attention for a VAE's one wide head, as two GEMMs with the scores in memory, some queries at a time.

A flash kernel's sums for 512 channels do not fit in its registers, and beside products so deep the scores cost little.
"""

import itertools
import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.launch_triton import Launch, await_inputs
from .arguments import SCORES_SHARE, Attention

MOST_SCORES = 1 << 26


@triton.jit(do_not_specialize=["keys"])
def weights_kernel(
    weights: tl.tensor,
    sums: tl.tensor,
    scores: tl.tensor,
    scale: tl.tensor,
    keys: tl.tensor,
    pitch: tl.tensor,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """A row's largest weight is 1, so that fp16 loses none. Its sum is of the weights as they are rounded."""
    row = tl.program_id(0).to(tl.int64) * pitch
    await_inputs(CHAINED)
    best, total = tl.full((BLOCK,), float("-inf"), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for start in range(0, pitch, BLOCK):
        n = start + tl.arange(0, BLOCK)
        best = tl.maximum(best, tl.where(n < keys, tl.load(scores + row + n, n < pitch) * scale, float("-inf")))
    top = tl.max(best)
    for start in range(0, pitch, BLOCK):
        n = start + tl.arange(0, BLOCK)
        exact = tl.exp2(tl.where(n < keys, tl.load(scores + row + n, n < pitch) * scale - top, float("-inf")))
        rounded = exact.to(weights.dtype.element_ty)
        tl.store(weights + row + n, rounded, n < pitch)
        total += rounded.to(tl.float32)
    tl.store(sums + tl.program_id(0), tl.sum(total))


_weights = Launch(weights_kernel, BLOCK=4096, num_warps=8)


def _in_float32(a: Tensor, b: Tensor) -> Tensor:
    return torch.mm(a, b, out_dtype=torch.float32) if a.is_cuda else a.float() @ b.float()


def attention(call: Attention) -> Tensor:
    (batch, queries, heads, _), keys, out = call.q.shape, call.k.shape[1], call.q.new_empty(call.q.shape)
    pitch, group = -(-keys // 16) * 16, heads // call.k.shape[2]
    step = max(min(SCORES_SHARE * call.q.numel(), MOST_SCORES) // pitch // 128 * 128, 128)
    for entry, head in itertools.product(range(batch), range(heads)):
        k, v = (x[entry, :, head // group] for x in (call.k, call.v))
        k, v = (torch.nn.functional.pad(x, (0, 0, 0, pitch - keys)) if pitch > keys else x for x in (k, v))
        for at in (slice(start, start + step) for start in range(0, queries, step)):
            scores = _in_float32(call.q[entry, at, head], k.t())
            weights, sums = torch.empty_like(scores, dtype=out.dtype), scores.new_empty((len(scores), 1))
            _weights((len(scores), 1), weights, sums, scores, call.scale / math.log(2), keys, pitch)
            del scores
            torch.div(_in_float32(weights, v), sums, out=out[entry, at, head])
            del weights
    return out
