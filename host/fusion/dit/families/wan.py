"""Wan's blocks. Their q and k norms span all heads."""

from collections.abc import Iterator
from typing import Any

import comfy.ldm.wan.model as stock
import comfy.model_management
import torch
from torch import Tensor

from .... import compat
from ...replacement import Arguments
from ..adapter import BlockAdapter
from ..steps import Steps
from ..twin import Noise


def attention(steps: Steps, attn: Any, x: Tensor, freqs: Tensor, transformer_options: Any) -> Any:
    options, shape = transformer_options, (*x.shape[:2], attn.num_heads, attn.head_dim)
    if not steps.rotates(freqs, shape):
        return stock.WanSelfAttention.forward(attn, x, freqs, transformer_options=options)
    q, k = attn.q(x).view(shape), attn.k(x).view(shape)
    steps.normalise_(q, k, (attn.norm_q, attn.norm_k), freqs)
    patches = options.get("patches", {}).get("attn1_patch", ())
    shown = {"q": q, "k": k, "transformer_options": options} if patches else {}
    q, k, v = compat.handed_over(stock, q.flatten(2), k.flatten(2), attn.v(x))
    x = stock.optimized_attention(q, k, v, heads=shape[2], transformer_options=options, **compat.attention_choice(attn))
    for patch in patches:
        x = patch({"x": x, **shown})
    return attn.o(x)


def block(
    steps: Steps,
    block: Any,
    x: Tensor,
    e: Tensor,
    freqs: Tensor,
    context: Tensor,
    context_img_len: int | None,
    transformer_options: Any,
) -> Tensor:
    options, modulated = transformer_options, steps.modulated
    # [B, 1 or frames, 6, C]: a shift, a scale and a gate for the attention, and then for the MLP.
    table = comfy.model_management.cast_to(block.modulation, x.dtype, x.device) + (e if e.dim() == 4 else e[:, None])

    def row(i: int) -> Any:
        return stock.repeat_e(table[:, :, i], x)

    y, x = modulated(block.norm1, x, row(1), row(0))
    y = block.self_attn(y, freqs, transformer_options=options)
    y, x = modulated(block.norm3, x, branch=y, gate=row(2))
    y = block.cross_attn(y, context, context_img_len=context_img_len, transformer_options=options)
    patches = options.get("patches", {}).get("attn2_patch", ())
    x = x + y if patches else x
    for patch in patches:
        x = patch({"x": x, "transformer_options": options})
    y, x = modulated(block.norm2, x, row(4), row(3), None if patches else y)
    return torch.addcmul(x, block.ffn(y), row(5))


def vace_block(
    steps: Steps,
    vace: Any,
    c: Tensor,
    x: Tensor,
    e: Tensor,
    freqs: Tensor,
    context: Tensor,
    context_img_len: int | None,
    transformer_options: Any,
) -> tuple[Tensor, Tensor]:
    """`c` is the control's own stream, into which the first block mixes the video's."""
    c = vace.before_proj(c) + x if vace.block_id == 0 else c
    c = block(steps, vace, c, e, freqs, context, context_img_len, transformer_options)
    return vace.after_proj(c), c


def _attention_examples(attn: Any, noise: Noise) -> Iterator[Arguments]:
    yield {"x": noise.stream(2, 6, attn.dim), "freqs": noise.rotations(1, 6, 1, attn.head_dim // 2)}


def _block_examples(block: Any, noise: Noise) -> Iterator[Arguments]:
    (inputs,) = _attention_examples(block.self_attn, noise)
    yield {**inputs, "e": noise(2, 6, block.dim), "context": noise(2, 5, block.dim), "context_img_len": 2}
    yield {"e": noise(2, 3, 6, block.dim), "context_img_len": None}


def _vace_examples(vace: Any, noise: Noise) -> Iterator[Arguments]:
    whole, *changes = _block_examples(vace, noise)
    yield {"c": noise.stream(*whole["x"].shape), **whole}
    yield from changes


PATCHES = {
    "attn1_patch": lambda given: given["x"] + (given["q"] - 2 * given["k"]).flatten(2),
    "attn2_patch": lambda given: given["x"].flip(1),
}
ADAPTERS = (
    BlockAdapter(
        stock.WanSelfAttention,
        attention,
        lambda steps: steps.rope,
        bypassed=("norm_q", "norm_k"),
        called=("q", "k", "v", "o", "comfy_attention"),
        examples=_attention_examples,
        patches=PATCHES,
        ignored=tuple(stock.WAN_CROSSATTENTION_CLASSES.values()),  # which have no RoPE
    ),
    BlockAdapter(
        stock.WanAttentionBlock,
        block,
        lambda steps: steps.elementwise,
        bypassed=("norm1", "norm2", "norm3"),
        called=("self_attn", "cross_attn", "ffn"),
        examples=_block_examples,
        streams=("x",),
        passed_on=("freqs", "context", "context_img_len"),
        patches=PATCHES,
        ignored=(stock.VaceWanAttentionBlock,),
    ),
    BlockAdapter(
        stock.VaceWanAttentionBlock,
        vace_block,
        lambda steps: steps.elementwise,
        bypassed=("norm1", "norm2", "norm3"),
        called=("self_attn", "cross_attn", "ffn", "before_proj", "after_proj"),
        examples=_vace_examples,
        passed_on=("freqs", "context", "context_img_len"),
        patches=PATCHES,
    ),
)
