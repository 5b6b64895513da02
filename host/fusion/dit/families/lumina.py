"""The blocks of Z-Image and Lumina 2, which normalise each branch before and after it runs."""

from collections.abc import Iterator
from typing import Any

import comfy.ldm.lumina.model as stock
from torch import Tensor

from .... import compat
from ...replacement import Arguments
from ..adapter import BlockAdapter
from ..steps import Steps, finite_
from ..twin import Noise


def attention(steps: Steps, attn: Any, x: Tensor, x_mask: Any, freqs_cis: Tensor, transformer_options: Any) -> Any:
    heads, kv_heads = attn.n_local_heads, attn.n_local_kv_heads
    if not steps.rotates(freqs_cis, (*x.shape[:2], heads, attn.head_dim)):
        return stock.JointAttention.forward(attn, x, x_mask, freqs_cis, transformer_options=transformer_options)
    q, k, v = attn.qkv(x).unflatten(2, (-1, attn.head_dim)).split([heads, kv_heads, kv_heads], dim=2)
    steps.normalise_(q, k, (attn.q_norm, attn.k_norm), freqs_cis)
    if kv_heads != heads:
        k, v = (each.repeat_interleave(heads // kv_heads, dim=2) for each in (k, v))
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
    timestep_zero_index: None,
    transformer_options: Any,
) -> Tensor:
    scales, gates = [None, None], [None, None]
    if block.modulation:  # a scale and a gate for the attention, and then for the MLP
        rows = block.adaLN_modulation(adaln_input).unflatten(1, (2, 2, 1, -1))
        scales, gates = rows[:, :, 0].unbind(1), rows[:, :, 1].tanh().unbind(1)
    y, x = steps.modulated(block.attention_norm1, x, scales[0])
    y = block.attention(y, x_mask, freqs_cis, transformer_options=transformer_options)
    y = steps.modulated(block.attention_norm2, finite_(y))[0]
    y, x = steps.modulated(block.ffn_norm1, x, scales[1], branch=y, gate=gates[0])
    mlp = block.feed_forward
    y = mlp.w2(finite_(steps.swiglu(mlp.w1(y), mlp.w3(y))))
    y = steps.modulated(block.ffn_norm2, finite_(y) if block.modulation else y)[0]
    return x + y if gates[1] is None else steps.gated(x, y, gates[1])


def _attention_examples(attn: Any, noise: Noise) -> Iterator[Arguments]:
    table = noise.rotations(2, 5, 1, attn.head_dim // 2)
    yield {"x": noise.stream(2, 5, attn.qkv.in_features), "x_mask": None, "freqs_cis": table}
    yield {"x_mask": noise(2, 5, 5)}


def _block_examples(block: Any, noise: Noise) -> Iterator[Arguments]:
    """None has a `timestep_zero_index`, with which Z-Image Omni's references have a modulation of their own."""
    whole, *changes = _attention_examples(block.attention, noise)
    given = noise(2, block.adaLN_modulation[-1].in_features) if block.modulation else None
    yield {**whole, "adaln_input": given, "timestep_zero_index": None}
    yield from changes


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
    ),
)
