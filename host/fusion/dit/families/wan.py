"""Wan's blocks. Their q and k norms span all heads."""

from typing import Any

import comfy.ldm.wan.model as stock
import comfy.model_management
import torch
from torch import Tensor

from ...refusals import Replacement
from ..steps import Steps, unsupported_norm

BLOCKS = (stock.WanSelfAttention, stock.WanAttentionBlock)
CROSS_ATTENTION = tuple(stock.WAN_CROSSATTENTION_CLASSES.values())  # subclasses, which have no RoPE


def replacement(path: str, block: Any, steps: Steps) -> Replacement | None:
    fused = _Blocks(steps)
    if isinstance(block, stock.WanAttentionBlock) and steps.elementwise:
        norms = ("norm1", "norm2", "norm3")
        return Replacement(path, stock.WanAttentionBlock, fused.block, norms, unsupported=unsupported_norm)
    if isinstance(block, stock.WanSelfAttention) and not isinstance(block, CROSS_ATTENTION) and steps.rope:
        return Replacement(
            path, stock.WanSelfAttention, fused.attention, ("norm_q", "norm_k"), unsupported=unsupported_norm,
            helpers=((stock, "apply_rope1"),),
        )  # fmt: skip
    return None


class _Blocks:
    def __init__(self, steps: Steps) -> None:
        self._steps = steps

    def attention(self, attn: Any, x: Tensor, freqs: Tensor, transformer_options: Any = None) -> Any:
        options, shape = transformer_options or {}, (*x.shape[:2], attn.num_heads, attn.head_dim)
        if not self._steps.rotates(freqs, shape):
            return stock.WanSelfAttention.forward(attn, x, freqs, options)
        q, k = attn.q(x).view(shape), attn.k(x).view(shape)
        self._steps.normalise_(q, k, (attn.norm_q, attn.norm_k), freqs)
        x = stock.optimized_attention(
            q.flatten(2), k.flatten(2), attn.v(x), heads=shape[2], transformer_options=options
        )
        for patch in options.get("patches", {}).get("attn1_patch", ()):
            x = patch({"x": x, "q": q, "k": k, "transformer_options": options})
        return attn.o(x)

    def block(
        self,
        block: Any,
        x: Tensor,
        e: Tensor,
        freqs: Tensor,
        context: Tensor,
        context_img_len: int = 257,
        transformer_options: Any = None,
    ) -> Tensor:
        options, modulated = transformer_options or {}, self._steps.modulated
        # [B, 1 or frames, 6, C]: a shift, a scale and a gate for the attention, and then for the MLP.
        table = comfy.model_management.cast_to(block.modulation, x.dtype, x.device) + (
            e if e.dim() == 4 else e[:, None]
        )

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
