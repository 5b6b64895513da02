"""Qwen-Image's blocks."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import comfy.ldm.qwen_image.model as stock
import torch
from torch import Tensor

from .... import compat
from ...replacement import Arguments
from .. import linears
from ..adapter import BlockAdapter
from ..parts import block_parts, in_parts, normed_in_parts, spans_of, with_mlp
from ..schedule import Modulations, modulation
from ..steps import Steps
from ..twin import Noise

MLPS: linears.Mlps = {(torch.nn.ModuleList, stock.GELU, torch.nn.Dropout): "gelu_tanh"}


def attention(
    steps: Steps,
    attn: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    encoder_hidden_states_mask: Tensor | None,
    image_rotary_emb: Tensor,
    transformer_options: Any,
) -> Any:
    img, txt, text_mask, options = hidden_states, encoder_hidden_states, encoder_hidden_states_mask, transformer_options
    table, split = image_rotary_emb.transpose(1, 2), txt.shape[1]
    shape = (len(img), split + img.shape[1], attn.heads, attn.dim_head)
    # A patch expects q and k before their rotation.
    if "attn1_patch" in options.get("patches", {}) or not steps.rotates(table, shape):
        rest = {"image_rotary_emb": image_rotary_emb, "transformer_options": options}
        return stock.Attention.forward(attn, img, txt, text_mask, **rest)

    of_txt, of_img = (attn.add_q_proj, attn.add_k_proj, attn.add_v_proj), (attn.to_q, attn.to_k, attn.to_v)
    q, k, v = [each.view(shape) for each in linears.joined((of_txt, txt), (of_img, img))]
    steps.normalise_(q[:, :split], k[:, :split], (attn.norm_added_q, attn.norm_added_k), table[:, :split])
    steps.normalise_(q[:, split:], k[:, split:], (attn.norm_q, attn.norm_k), table[:, split:])
    mask = None
    if text_mask is not None:
        mask = img.new_zeros((len(img), 1, shape[1]))
        mask[:, 0, :split] = text_mask
    q, k, v = compat.handed_over(stock, q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2))
    out = stock.optimized_attention_masked(
        q, k, v, attn.heads, mask, transformer_options=options, skip_reshape=True, **compat.attention_choice(attn)
    )
    del q, k, v
    return attn.to_out[1](attn.to_out[0](out[:, split:])), attn.to_add_out(out[:, :split])


def block(
    steps: Steps,
    block: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    encoder_hidden_states_mask: Tensor | None,
    temb: Tensor,
    image_rotary_emb: Any,
    timestep_zero_index: int | None,
    transformer_options: Any,
) -> Any:
    img, txt = hidden_states, encoder_hidden_states
    spans = spans_of(img, timestep_zero_index)
    # A shift, a scale and a gate for the attention, and then for the MLP.
    img_mods = [rows[:, None].chunk(6, dim=2) for rows in modulation(block.img_mod, temb).chunk(len(spans))]
    txt_mod = modulation(block.txt_mod, temb, slice(len(temb) // len(spans)))[:, None].chunk(6, dim=2)
    first, second, last = block_parts(spans, [(mod[1], mod[0], mod[2], mod[4], mod[3], mod[5]) for mod in img_mods])
    of_img, of_txt = block.attn(
        hidden_states=in_parts(partial(steps.modulated, block.img_norm1), img, first)[0],
        encoder_hidden_states=steps.modulated(block.txt_norm1, txt, txt_mod[1], txt_mod[0])[0],
        encoder_hidden_states_mask=encoder_hidden_states_mask,
        image_rotary_emb=image_rotary_emb,
        transformer_options=transformer_options,
    )
    of_img = normed_in_parts(steps, partial(steps.normed, block.img_norm2), img, second, of_img)
    of_txt = steps.normed(block.txt_norm2, txt, txt_mod[4], txt_mod[3], of_txt, txt_mod[2])
    txt = linears.mlp(steps, block.txt_mlp, MLPS, of_txt, txt_mod[5])
    return txt, with_mlp(steps, partial(linears.mlp, steps, block.img_mlp, MLPS), of_img, last)


def _attention_examples(attn: Any, noise: Noise) -> Iterator[Arguments]:
    yield {
        "hidden_states": noise.stream(2, 4, attn.to_q.in_features),
        "encoder_hidden_states": noise.stream(2, 3, attn.add_q_proj.in_features),
        "encoder_hidden_states_mask": None,
        "image_rotary_emb": noise.rotations(2, 1, 7, attn.dim_head // 2),
    }
    yield {"encoder_hidden_states_mask": noise(2, 3)}


def _block_examples(block: Any, noise: Noise) -> Iterator[Arguments]:
    whole, *changes = _attention_examples(block.attn, noise)
    yield {**whole, "temb": noise(2, block.dim), "timestep_zero_index": None}
    yield from changes
    yield {"temb": noise(4, block.dim), "timestep_zero_index": 3}


def _vector(model: Any, arguments: Arguments, timestep: Tensor, like: Tensor) -> Any:
    timestep = timestep if len(like) == len(timestep) else torch.cat([timestep, timestep * 0])  # the references'
    return model.time_text_embed(timestep, like, arguments["additional_t_cond"])


PATCHES = {"attn1_patch": lambda q, k, v, **_: {"q": q.roll(1, -1)}}
ADAPTERS = (
    BlockAdapter(
        stock.Attention,
        attention,
        lambda steps: steps.rope,
        bypassed=("norm_q", "norm_k", "norm_added_q", "norm_added_k"),
        called=(
            "to_q",
            "to_k",
            "to_v",
            "add_q_proj",
            "add_k_proj",
            "add_v_proj",
            "to_out",
            "to_add_out",
            "comfy_attention",
        ),
        examples=_attention_examples,
        patches=PATCHES,
        options=("img_slice",),
    ),
    BlockAdapter(
        stock.QwenImageTransformerBlock,
        block,
        lambda steps: steps.elementwise,
        bypassed=("img_norm1", "img_norm2", "txt_norm1", "txt_norm2"),
        called=("img_mod", "txt_mod", "attn", "img_mlp", "txt_mlp"),
        examples=_block_examples,
        streams=("encoder_hidden_states", "hidden_states"),
        passed_on=("encoder_hidden_states_mask", "image_rotary_emb"),
        patches=PATCHES,
        modulations=Modulations(stock.QwenImageTransformer2DModel, ("img_mod", "txt_mod"), _vector),
    ),
)
