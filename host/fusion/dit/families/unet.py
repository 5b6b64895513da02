"""The UNets of SD and SDXL: their transformer blocks, their gated MLPs and their residual blocks."""

from collections.abc import Iterator
from typing import Any

import comfy.ldm.modules.attention as transformer
import comfy.ldm.modules.diffusionmodules.openaimodel as unet
import comfy.ops
import torch
from torch import Tensor

from ...replacement import Arguments
from ..adapter import BlockAdapter
from ..steps import Steps, unsupported_norm
from ..twin import Noise


def geglu(steps: Steps, mlp: Any, x: Tensor) -> Tensor:
    value, gate = mlp.proj(x).chunk(2, dim=-1)
    out = gate.new_empty(gate.shape)
    steps.activate_(out, gate, value, "gelu")
    return out


def transformer_block(steps: Steps, block: Any, x: Tensor, context: Any, transformer_options: Any) -> Tensor:
    y = block.attn1(
        steps.modulated(block.norm1, x)[0], context=None, value=None, transformer_options=transformer_options
    )
    y, x = steps.modulated(block.norm2, x, branch=y)
    y = block.attn2(y, context=context, value=None, transformer_options=transformer_options)
    y, x = steps.modulated(block.norm3, x, branch=y)
    return x + block.ff(y)


def residual_block(steps: Steps, block: Any, x: Tensor, emb: Tensor) -> Tensor:
    """The convolutions get their input channels-last, as cuDNN wants it. The result is laid out as x is."""
    h = block.in_layers[2](steps.group_norm_silu(block.in_layers[0], x))
    h = block.out_layers[3](steps.group_norm_silu(block.out_layers[0], h + block.emb_layers(emb)[..., None, None]))
    skipped = block.skip_connection(x)
    return torch.add(skipped, h, out=torch.empty_like(skipped))


def _unsupported_transformer(module: Any) -> str | None:
    if isinstance(module, transformer.BasicTransformerBlock):
        other = module.ff_in or module.disable_self_attn or module.switch_temporal_ca_to_sa or module.attn2 is None
        return "is a variant for video" if other or not module.is_res else None
    return unsupported_norm(module)


def _unsupported_residual(module: Any) -> str | None:
    if isinstance(module, unet.ResBlock) and (module.updown or module.use_scale_shift_norm or module.skip_t_emb):
        return "is a variant that resizes or modulates"
    foreign = isinstance(module, torch.nn.GroupNorm) and not isinstance(module, comfy.ops.disable_weight_init.GroupNorm)
    return "is not one of ComfyUI's layers" if foreign else None


def _geglu_examples(mlp: Any, noise: Noise) -> Iterator[Arguments]:
    yield {"x": noise(2, 5, mlp.proj.in_features)}


def _transformer_examples(block: Any, noise: Noise) -> Iterator[Arguments]:
    yield {"x": noise.stream(2, 5, block.attn1.to_q.in_features), "context": noise(2, 3, block.attn2.to_k.in_features)}


def _residual_examples(block: Any, noise: Noise) -> Iterator[Arguments]:
    yield {"x": noise.stream(2, block.channels, 2, 3), "emb": noise(2, block.emb_channels)}


def _wanted(steps: Steps) -> bool:
    return steps.elementwise


ADAPTERS = (
    BlockAdapter(transformer.GEGLU, geglu, _wanted, bypassed=(), called=("proj",), examples=_geglu_examples),
    BlockAdapter(
        transformer.BasicTransformerBlock,
        transformer_block,
        _wanted,
        bypassed=("norm1", "norm2", "norm3"),
        called=("attn1", "attn2", "ff"),
        examples=_transformer_examples,
        streams=("x",),
        options=("block", "block_index"),  # which only say where a replaced attention applies
        unsupported=_unsupported_transformer,
    ),
    BlockAdapter(
        unet.ResBlock,
        residual_block,
        _wanted,
        bypassed=("in_layers", "out_layers"),
        called=("emb_layers", "skip_connection", "h_upd", "x_upd"),
        examples=_residual_examples,
        ignored=(unet.VideoResBlock,),
        unsupported=_unsupported_residual,
    ),
)
