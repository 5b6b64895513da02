"""Krea 2's blocks. Their norms are its own class, which stores its weights less 1 and works in float32."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import comfy.ldm.krea2.model as stock
import comfy.model_management
import torch
from torch import Tensor

from .....fused.linear.int8_inputs import Activated
from .....fused.transformer.add_norm import AddNorm
from .....fused.transformer.rms_rope import RmsRope
from .... import compat
from ...replacement import Arguments
from .. import linears
from ..adapter import BlockAdapter
from ..parts import block_parts, normed_in_parts, spans_of, with_mlp
from ..steps import Normed, Steps, repeated
from ..twin import Noise

PATCHES: dict[str, Callable[..., Any]] = {
    "attn1_patch": lambda q, k, v, **_: {"q": q.roll(1, -1)},
    "attn1_output_patch": lambda x, _: x.flip(1),
}


def _weight(norm: Any, x: Tensor) -> Tensor:
    stored: Tensor = comfy.model_management.cast_to(norm.scale, dtype=torch.float32, device=x.device)
    return stored + 1


def _normed(
    steps: Steps, norm: Any, x: Tensor, scale: Tensor, shift: Tensor, branch: Tensor | None, gate: Tensor | None
) -> Normed:
    return steps.later(AddNorm(x, branch, gate, scale, shift, norm.eps, False, True, _weight(norm, x)))


def attention(steps: Steps, attn: Any, x: Tensor, freqs: Tensor | None, mask: Any, transformer_options: Any) -> Any:
    options, table = transformer_options, None if freqs is None else freqs.transpose(1, 2)
    fits = table is None or steps.rotates(table, (*x.shape[:2], attn.heads, attn.headdim))
    if not fits or any(key in options.get("patches", ()) for key in PATCHES):
        return stock.Attention.forward(attn, x, freqs, mask, transformer_options=options)
    gate, q, k, v = linears.project((attn.gate, attn.wq, attn.wk, attn.wv), x)
    q, k, v = (each.unflatten(2, (-1, attn.headdim)) for each in (q, k, v))
    for heads, norm in ((q, attn.qknorm.qnorm), (k, attn.qknorm.knorm)):
        steps.rms_rope_(RmsRope(heads, None, table, _weight(norm, x), None, norm.eps, interleaved=True))
    k, v = repeated(k, attn.heads), repeated(v, attn.heads)
    q, k, v = compat.handed_over(stock, q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2))
    keywords = {"skip_reshape": True, "transformer_options": options, **compat.attention_choice(attn)}
    attended = stock.optimized_attention_masked(q, k, v, attn.heads, mask=mask, **keywords)
    del q, k, v
    return linears.after_activation(steps, attn.wo, Activated(gate, attended, "sigmoid"))


def block(
    steps: Steps,
    block: Any,
    x: Tensor,
    vec: Tensor,
    freqs: Any,
    mask: Any,
    timestep_zero_index: int | None,
    transformer_options: Any,
) -> Tensor:
    spans = spans_of(x, timestep_zero_index)
    first, second, last = block_parts(spans, list(zip(*(row.chunk(len(spans)) for row in block.mod(vec)), strict=True)))
    normed = normed_in_parts(steps, partial(_normed, steps, block.prenorm), x, first)
    y = block.attn(normed.take(), freqs, mask, transformer_options=transformer_options)
    normed = normed_in_parts(steps, partial(_normed, steps, block.postnorm), normed.stream, second, y)
    del y
    return with_mlp(steps, partial(linears.swiglu, steps, block.mlp.gate, block.mlp.up, block.mlp.down), normed, last)


def _attention_examples(attn: Any, noise: Noise) -> Iterator[Arguments]:
    yield {
        "x": noise.stream(2, 5, attn.wq.in_features),
        "freqs": noise.rotations(2, 1, 5, attn.headdim // 2),
        "mask": None,
    }
    yield {"freqs": None, "mask": noise(2, 5, 5)}


def _block_examples(block: Any, noise: Noise) -> Iterator[Arguments]:
    whole, *changes = _attention_examples(block.attn, noise)
    width = 6 * whole["x"].shape[2]
    yield {**whole, "vec": noise(2, 1, width), "timestep_zero_index": None}
    yield from changes
    yield {"vec": noise(4, 1, width), "timestep_zero_index": 3}


ADAPTERS = (
    BlockAdapter(
        stock.Attention,
        attention,
        lambda steps: steps.rope,
        bypassed=("qknorm",),
        called=("wq", "wk", "wv", "gate", "wo", "comfy_attention"),
        examples=_attention_examples,
        passed_on=("mask",),
        patches=PATCHES,
        weight_centre=0,
        options=("block_index",),
    ),
    BlockAdapter(
        stock.SingleStreamBlock,
        block,
        lambda steps: steps.elementwise,
        bypassed=("prenorm", "postnorm", "mlp"),
        called=("mod", "attn"),
        examples=_block_examples,
        streams=("x",),
        passed_on=("freqs", "mask"),
        patches=PATCHES,
        weight_centre=0,
    ),
)
