"""Wan's blocks. Their q and k norms span all heads."""

import math
from collections.abc import Iterator
from typing import Any

import comfy.ldm.wan.model as stock
import comfy.model_management
import torch
from torch import Tensor

from .... import compat
from ...replacement import Arguments
from .. import chunks, linears
from ..adapter import BlockAdapter
from ..steps import Steps
from ..twin import Noise

MLPS: linears.Mlps = {(torch.nn.GELU,): "gelu_tanh"}


def attention(steps: Steps, attn: Any, x: Tensor, freqs: Tensor, transformer_options: Any) -> Any:
    options, shape = transformer_options, (*x.shape[:2], attn.num_heads, attn.head_dim)
    if not steps.rotates(freqs, shape):
        return stock.WanSelfAttention.forward(attn, x, freqs, transformer_options=options)
    q, k, v = linears.project((attn.q, attn.k, attn.v), x)
    q, k = q.view(shape), k.view(shape)
    steps.normalise_(q, k, (attn.norm_q, attn.norm_k), freqs)
    patches = options.get("patches", {}).get("attn1_patch", ())
    shown = {"q": q, "k": k, "transformer_options": options} if patches else {}
    q, k, v = compat.handed_over(stock, q.flatten(2), k.flatten(2), v)
    x = stock.optimized_attention(q, k, v, heads=shape[2], transformer_options=options, **compat.attention_choice(attn))
    del q, k, v
    for patch in patches:
        x = patch({"x": x, **shown})
    return attn.o(x)


def _in_chunks(steps: Steps, block: Any, x: Tensor, table: Tensor, freqs: Tensor, across: Arguments) -> Tensor:
    """`across` has the cross-attention's keywords."""
    attn, spans, modulated = block.self_attn, chunks.spans(steps, x), steps.modulated
    frames = stock.repeat_e(torch.arange(table.shape[1], device=x.device).view(1, -1, 1), x).flatten()

    def row(i: int, at: slice) -> Tensor:
        return table[:, :, i] if len(frames) == 1 else table[:, frames[at], i]

    out, k, v = (x.new_empty(x.shape) for _ in range(3))  # the first holds q, then the attention, then the result
    with chunks.kept(steps, x, attn.q, attn.k, attn.v):
        for at in spans:
            y = modulated(block.norm1, x[:, at], row(1, at), row(0, at))[0]
            chunks.project_into((out[:, at], k[:, at], v[:, at]), (attn.q, attn.k, attn.v), y)
            del y
    q, k, v = (each.unflatten(2, (attn.num_heads, -1)) for each in (out, k, v))
    steps.normalise_(q, k, (attn.norm_q, attn.norm_k), freqs)
    chunks.attend_(stock, attn, q, k, v, across["transformer_options"], groups=2)
    del k, v
    with chunks.kept(steps, x, attn.o, *block.cross_attn.children(), *block.ffn.children()):
        for at in spans:
            y, part = modulated(block.norm3, x[:, at], branch=attn.o(out[:, at].contiguous()), gate=row(2, at))
            normed = steps.normed(block.norm2, part, row(4, at), row(3, at), block.cross_attn(y, **across))
            del y, part
            linears.mlp(steps, block.ffn, MLPS, normed, row(5, at), out[:, at])
    return out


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

    across = {"context": context, "context_img_len": context_img_len, "transformer_options": options}
    attn = block.self_attn
    if chunks.applies(steps, block, x.shape[1], attn, x=x, freqs=freqs, transformer_options=options) and steps.rotates(
        freqs, (*x.shape[:2], attn.num_heads, attn.head_dim)
    ):
        return _in_chunks(steps, block, x, table, freqs, across)

    like = x.new_empty((*x.shape[:2], 0))  # the host reads its length

    def row(i: int) -> Any:
        return stock.repeat_e(table[:, :, i], like)

    y, x = modulated(block.norm1, x, row(1), row(0))
    y = block.self_attn(y, freqs, transformer_options=options)
    y, x = modulated(block.norm3, x, branch=y, gate=row(2))
    y = block.cross_attn(y, context, context_img_len=context_img_len, transformer_options=options)
    patches = options.get("patches", {}).get("attn2_patch", ())
    x = x + y if patches else x
    for patch in patches:
        x = patch({"x": x, "transformer_options": options})
    normed = steps.normed(block.norm2, x, row(4), row(3), None if patches else y)
    del x, y
    x = linears.mlp(steps, block.ffn, MLPS, normed, row(5))
    return x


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
        chunking=chunks.Chunking((stock.WanModel,), 0.6, lambda latent: math.prod(latent[2:]) // 4),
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
        chunking=chunks.Chunking((), 1, math.prod),  # its model holds three more streams
    ),
)
