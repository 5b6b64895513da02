"""From q, k and v as a block has projected them to its attention's result, for a norm on each head and a plain RoPE.

Under `fast`, the kernel that quantises q and k also normalises and rotates them, if nobody else is to see them.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ....fused.attention.norm_rope import HEAD_SIZES, MOST_TOKENS, NormRope, Stream
from ....fused.transformer.rms_rope import RmsRope
from ... import compat
from ..attention import override_in
from ..attention.run import Pending
from ..replacement import Arguments
from ..weights import norm_vectors
from .steps import FLOAT32_EPS, Steps

# Takes q, k and v of [B, heads, S, D], and transformer_options, to the host's attention.
Host = Callable[[Tensor, Tensor, Tensor, Arguments], Tensor]


def of_norms(q: Tensor, table: Tensor | None, *streams: tuple[int, Any, Any]) -> NormRope | None:
    """Each stream has its length, and its RMSNorms for q and for k. None unless they are all alike."""
    norms = [norm for stream in streams for norm in stream[1:]]
    if table is None or any(norm.weight is None or norm.eps != norms[0].eps for norm in norms):
        return None
    scales = ((length, *(norm_vectors(norm, q)[0] for norm in pair)) for length, *pair in streams)
    return NormRope(
        table, [Stream._make(each) for each in scales], FLOAT32_EPS if norms[0].eps is None else norms[0].eps
    )


def _apply_(steps: Steps, q: Tensor, k: Tensor, pending: NormRope) -> None:
    start = 0
    for length, q_scale, k_scale in pending.streams:
        at, start = slice(start, start + length), start + length
        parts = (
            [(q, k, q_scale, k_scale)] if q.shape == k.shape else [(q, None, q_scale, None), (k, None, k_scale, None)]
        )
        for first, second, *scales in parts:
            tensors = first[:, at], None if second is None else second[:, at], pending.table[:, at]
            steps.rms_rope_(RmsRope._make((*tensors, *scales, pending.eps, False, True)))


def attended(
    steps: Steps,
    qkv: Sequence[Tensor],
    norms: Callable[[], NormRope | None],
    options: Arguments,
    functions: tuple[Any, ...],
    host: Host,
) -> Tensor | None:
    """[B, S, heads x D] from [B, S, heads, D]. None, with nothing changed, if the block is to do it itself.

    `functions` are those of the host's that `host` goes through.
    """
    q, k, v = qkv
    if steps.settings.precision != "fast" or steps.trial or torch.compiler.is_compiling() or options.get("patches"):
        return None
    override = override_in(options)
    if override is None or q.shape[0] * q.shape[1] > MOST_TOKENS or q.shape[3] not in HEAD_SIZES:
        return None
    if (call := override.as_called(functions, host, q, k, v, options)) is None or (wanted := norms()) is None:
        return None
    if wanted.table.shape[2] != 1 or any(scale.shape != q.shape[3:] for each in wanted.streams for scale in each[1:]):
        return None
    assert override.run is not None
    return override.run.attend_pending(call, options, Pending(wanted, partial(_apply_, steps, q, k, wanted))).flatten(2)


def by_masked(
    steps: Steps,
    host: Any,
    attention: Any,
    qkv: Sequence[Tensor],
    norms: Callable[[], NormRope | None],
    options: Arguments,
) -> Tensor | None:
    """`attended`, for a model whose module `host` calls `optimized_attention_masked`, here without a mask."""

    def call(q: Tensor, k: Tensor, v: Tensor, given: Arguments) -> Any:
        keywords = {"skip_reshape": True, "transformer_options": given, **compat.attention_choice(attention)}
        return host.optimized_attention_masked(*compat.handed_over(host, q, k, v), q.shape[1], None, **keywords)

    return attended(steps, qkv, norms, options, (host.optimized_attention_masked,), call)
