"""The blocks of Z-Image and Lumina 2, which normalise each branch before and after it runs."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import comfy.ldm.lumina.model as stock
import torch
from torch import Tensor

from .... import compat
from ...replacement import Arguments
from .. import linears
from ..adapter import BlockAdapter
from ..parts import Part, Span, block_parts, gated, in_parts, normed_in_parts
from ..steps import Normed, Steps, finite_, repeated
from ..twin import Noise


def attention(steps: Steps, attn: Any, x: Tensor, x_mask: Any, freqs_cis: Tensor, transformer_options: Any) -> Any:
    heads, kv_heads = attn.n_local_heads, attn.n_local_kv_heads
    if not steps.rotates(freqs_cis, (*x.shape[:2], heads, attn.head_dim)):
        return stock.JointAttention.forward(attn, x, x_mask, freqs_cis, transformer_options=transformer_options)
    q, k, v = attn.qkv(x).unflatten(2, (-1, attn.head_dim)).split([heads, kv_heads, kv_heads], dim=2)
    steps.normalise_(q, k, (attn.q_norm, attn.k_norm), freqs_cis)
    k, v = repeated(k, heads), repeated(v, heads)
    q, k, v = compat.handed_over(stock, q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2))
    keywords = {"skip_reshape": True, "transformer_options": transformer_options, **compat.attention_choice(attn)}
    return attn.out(stock.optimized_attention_masked(q, k, v, heads, x_mask, **keywords))


def block(
    steps: Steps,
    block: Any,
    x: Tensor,
    x_mask: Any,
    freqs_cis: Any,
    adaln_input: Tensor | None,
    timestep_zero_index: Sequence[Span] | None,
    transformer_options: Any,
) -> Tensor:
    first = second = last = [Part(0, x.shape[1])]
    if block.modulation:  # a scale and a gate for the attention, and then for the MLP
        rows = block.adaLN_modulation(adaln_input).unflatten(1, (2, 2, 1, -1))
        sets = rows.chunk(1 if timestep_zero_index is None else 2)
        mods = [(each[:, 0, 0], *each[:, :, 1].tanh().unbind(1), each[:, 1, 0]) for each in sets]
        spans = _spans(x, timestep_zero_index or ())
        first, second, last = block_parts(
            list(spans), [(a, None, gate, b, None, end) for a, gate, end, b in (mods[i] for i in spans.values())]
        )
    y, x = in_parts(partial(steps.modulated, block.attention_norm1), x, first)
    y = block.attention(y, x_mask, freqs_cis, transformer_options=transformer_options)
    y = steps.modulated(block.attention_norm2, finite_(y))[0]
    normed = normed_in_parts(steps, partial(steps.normed, block.ffn_norm1), x, second, y)
    del y
    y = _mlp(steps, block.feed_forward, normed)
    y = steps.modulated(block.ffn_norm2, finite_(y) if block.modulation else y)[0]
    return gated(steps, normed.stream, y, last) if block.modulation else normed.stream + y


def _mlp(steps: Steps, mlp: Any, x: Normed) -> Any:
    if x.stream.dtype != torch.float16:
        return linears.swiglu(steps, mlp.w1, mlp.w3, mlp.w2, x)
    gate, value = linears.project((mlp.w1, mlp.w3), x)
    steps.activate_(gate, None, value, "silu")
    return mlp.w2(finite_(gate))


def _spans(x: Tensor, listed: Sequence[Span]) -> dict[Span, int]:
    """With references, as Z-Image Omni has, the listed spans take the second half of a batch of modulations."""
    edges = [0, *(edge for span in sorted(listed) for edge in span), x.shape[1]]
    return {(edges[i], edges[i + 1]): i % 2 for i in range(len(edges) - 1)}


def _declines(block: Any, arguments: Arguments) -> str | None:
    spans = _spans(arguments["x"], arguments["timestep_zero_index"] or ())
    return "is called with references that overlap" if any(stop < start for start, stop in spans) else None


def _attention_examples(attn: Any, noise: Noise) -> Iterator[Arguments]:
    table = noise.rotations(2, 5, 1, attn.head_dim // 2)
    yield {"x": noise.stream(2, 5, attn.qkv.in_features), "x_mask": None, "freqs_cis": table}
    yield {"x_mask": noise(2, 5, 5)}


def _block_examples(block: Any, noise: Noise) -> Iterator[Arguments]:
    whole, *changes = _attention_examples(block.attention, noise)
    given = noise(2, block.adaLN_modulation[-1].in_features) if block.modulation else None
    yield {**whole, "adaln_input": given, "timestep_zero_index": None}
    yield from changes
    if given is not None:
        yield {"adaln_input": noise(4, given.shape[1]), "timestep_zero_index": [(4, 5), (1, 3)]}


ADAPTERS = (
    BlockAdapter(
        stock.JointAttention,
        attention,
        lambda steps: steps.rope,
        bypassed=("q_norm", "k_norm"),
        called=("qkv", "out", "comfy_attention"),
        examples=_attention_examples,
        passed_on=("x_mask",),
    ),
    BlockAdapter(
        stock.JointTransformerBlock,
        block,
        lambda steps: steps.elementwise,
        bypassed=("attention_norm1", "attention_norm2", "ffn_norm1", "ffn_norm2", "feed_forward"),
        called=("attention", "adaLN_modulation"),
        examples=_block_examples,
        streams=("x",),
        passed_on=("x_mask", "freqs_cis"),
        declines=_declines,
    ),
)
