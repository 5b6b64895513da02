"""A long clip's block, a part at a time: projections and the MLP by tokens, and attention by heads.

At most the stream, q, k and v are then whole. Whether it is done depends on the clip's length and on other nodes'
patches, and never on free memory, so a seed gives the same bytes.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from ....fused.attention.arguments import head_groups
from ....fused.runtime.card import multiprocessors
from ... import compat
from ...int8.run import CHUNKS
from ...packed import at_hand
from ..attention import OVERRIDE, override_in
from ..patch import Patch
from ..refusals import is_untouched
from ..replacement import Arguments
from . import linears
from .steps import Steps, copy_

PARTS, HEAD_GROUPS = 4, 4  # a chunk is at most that share of a clip, whose k and v are freed before its MLP


class Chunking(NamedTuple):
    """Of one family."""

    networks: tuple[type, ...]  # that hold no more beside their blocks' needs than was measured
    memory_share: float  # of ComfyUI's estimate, which is for whole blocks
    tokens: Callable[[Sequence[int]], int]  # of a latent of this shape


def is_long(steps: Steps, tokens: int) -> bool:
    """A shorter clip needs little beside its weights, and would lose a few percent to its smaller launches."""
    return tokens > 4 * steps.chunk_tokens and steps.rope and steps.elementwise


def is_unobserved(block: Module, options: Arguments) -> bool:
    """Another node's patch, hook or attention would be shown a part where it expects the whole."""
    foreign = OVERRIDE in options and override_in(options) is None
    return not (foreign or any(options.get("patches", {}).values())) and all(map(is_untouched, block.children()))


def applies(steps: Steps, block: Module, tokens: int, attention: Module, **arguments: Any) -> bool:
    """`arguments` are those that the block's `attention` would get, whose own adapter must admit them."""
    options = arguments["transformer_options"]
    if steps.trial:
        return is_long(steps, tokens) and not options.get("patches")
    if torch.compiler.is_compiling() or not (is_long(steps, tokens) and is_unobserved(block, options)):
        return False
    patch = vars(attention).get("forward")
    return isinstance(patch, Patch) and patch.admits(arguments)


def spans(steps: Steps, x: Tensor) -> list[slice]:
    """With 64 tokens for each multiprocessor, a GEMM's tiles fill whole waves."""
    tokens, wave = x.shape[-2], max(steps.chunk_tokens // 128 * multiprocessors(x.device), 1)
    length = max(max(steps.chunk_tokens, -(-tokens // PARTS)) // wave, 1) * wave
    return [slice(start, min(start + length, tokens)) for start in range(0, tokens, length)]


@contextlib.contextmanager
def kept(steps: Steps, x: Tensor, *layers: Module) -> Iterator[None]:
    """For the chunks of `x`. Under `fast` a layer's own kernel may be int8, which reads the packed weight."""
    token = CHUNKS.set(len(spans(steps, x)))
    try:
        with at_hand.kept(list(layers), x, decoded=steps.settings.precision == "strict"):
            yield
    finally:
        CHUNKS.reset(token)


def project_into(outs: Sequence[Tensor], layers: Sequence[Module], x: Tensor) -> None:
    """All are [B, tokens, C], and each of `outs` is a span of a contiguous one."""
    for at in range(len(x)):
        linears.project_into([out[at : at + 1] for out in outs], layers, x[at : at + 1])


def attend_into(out: Tensor, host: Any, attention: Module, qkv: Sequence[Tensor], options: Arguments) -> None:
    """All are [B, S, heads, D], and `host` is the module of the model's code."""
    keywords = {"skip_reshape": True, "transformer_options": options, **compat.attention_choice(attention)}
    parts = compat.handed_over(host, *(each.transpose(1, 2) for each in qkv))
    copy_(out, host.optimized_attention(*parts, out.shape[2], **keywords).unflatten(2, out.shape[2:]))


def attend_(host: Any, attention: Module, q: Tensor, k: Tensor, v: Tensor, options: Arguments, groups: int) -> None:
    """The result takes the place of q."""
    for at in head_groups(q.shape[2], groups):
        attend_into(q[:, :, at], host, attention, [each[:, :, at] for each in (q, k, v)], options)
