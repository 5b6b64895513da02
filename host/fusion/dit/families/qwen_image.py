"""Qwen-Image's blocks."""

from typing import Any

import comfy.ldm.qwen_image.model as stock
import torch
from torch import Tensor

from ...refusals import Replacement
from ..steps import Steps, unsupported_norm

BLOCKS = (stock.Attention, stock.QwenImageTransformerBlock)


def replacement(path: str, block: Any, steps: Steps) -> Replacement | None:
    fused = _Blocks(steps)
    if isinstance(block, stock.Attention) and steps.rope:
        norms = ("norm_q", "norm_k", "norm_added_q", "norm_added_k")
        helpers = ((stock, "apply_rope1"),)
        return Replacement(path, stock.Attention, fused.attention, norms, unsupported=unsupported_norm, helpers=helpers)
    if isinstance(block, stock.QwenImageTransformerBlock) and steps.elementwise:
        norms = ("img_norm1", "img_norm2", "txt_norm1", "txt_norm2")
        return Replacement(path, stock.QwenImageTransformerBlock, fused.block, norms, unsupported=unsupported_norm)
    return None


class _Blocks:
    def __init__(self, steps: Steps) -> None:
        self._steps = steps

    def attention(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Any = None,
        encoder_hidden_states_mask: Tensor | None = None,
        attention_mask: Tensor | None = None,
        image_rotary_emb: Any = None,
        transformer_options: Any = None,
    ) -> Any:
        img, txt, text_mask, options = (
            hidden_states,
            encoder_hidden_states,
            encoder_hidden_states_mask,
            transformer_options or {},
        )
        table, split = image_rotary_emb.transpose(1, 2), txt.shape[1]
        shape = (len(img), split + img.shape[1], attn.heads, attn.dim_head)
        # A patch expects q and k before their rotation.
        if "attn1_patch" in options.get("patches", {}) or not self._steps.rotates(table, shape):
            return stock.Attention.forward(attn, img, txt, text_mask, attention_mask, image_rotary_emb, options)

        layers = ((attn.add_q_proj, attn.to_q), (attn.add_k_proj, attn.to_k), (attn.add_v_proj, attn.to_v))
        q, k, v = [torch.cat([of_txt(txt), of_img(img)], dim=1).view(shape) for of_txt, of_img in layers]
        self._steps.normalise_(q[:, :split], k[:, :split], (attn.norm_added_q, attn.norm_added_k), table[:, :split])
        self._steps.normalise_(q[:, split:], k[:, split:], (attn.norm_q, attn.norm_k), table[:, split:])
        mask = None
        if text_mask is not None:
            mask = img.new_zeros((len(img), 1, shape[1]))
            mask[:, 0, :split] = text_mask
        heads_first = [part.transpose(1, 2) for part in (q, k, v)]
        out = stock.optimized_attention_masked(
            *heads_first, attn.heads, mask, transformer_options=options, skip_reshape=True
        )
        return attn.to_out[1](attn.to_out[0](out[:, split:])), attn.to_add_out(out[:, :split])

    def block(
        self,
        block: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor,
        encoder_hidden_states_mask: Tensor | None,
        temb: Tensor,
        image_rotary_emb: Any = None,
        timestep_zero_index: int | None = None,
        transformer_options: Any = None,
    ) -> Any:
        img, txt, text_mask, options = (
            hidden_states,
            encoder_hidden_states,
            encoder_hidden_states_mask,
            transformer_options or {},
        )
        if timestep_zero_index is not None:  # reference images then have a modulation of their own
            forward = stock.QwenImageTransformerBlock.forward
            return forward(block, img, txt, text_mask, temb, image_rotary_emb, timestep_zero_index, options)

        # A shift, a scale and a gate for the attention, and then for the MLP.
        img_mod, txt_mod = [mod(temb)[:, None].chunk(6, dim=2) for mod in (block.img_mod, block.txt_mod)]
        of_img, of_txt = block.attn(
            hidden_states=self._steps.modulated(block.img_norm1, img, img_mod[1], img_mod[0])[0],
            encoder_hidden_states=self._steps.modulated(block.txt_norm1, txt, txt_mod[1], txt_mod[0])[0],
            encoder_hidden_states_mask=text_mask,
            image_rotary_emb=image_rotary_emb,
            transformer_options=options,
        )
        of_img, img = self._steps.modulated(block.img_norm2, img, img_mod[4], img_mod[3], of_img, img_mod[2])
        of_txt, txt = self._steps.modulated(block.txt_norm2, txt, txt_mod[4], txt_mod[3], of_txt, txt_mod[2])
        return torch.addcmul(txt, block.txt_mlp(of_txt), txt_mod[5]), torch.addcmul(
            img, block.img_mlp(of_img), img_mod[5]
        )
