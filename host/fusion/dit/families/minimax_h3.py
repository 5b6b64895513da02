"""MiniMax H3's blocks. Text, sound and video are one stream of [S, C], whose segments each have a row of modulation."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import comfy.ldm.minimax.model as stock
import comfy.ops
from comfy_kitchen.tensor import QuantizedTensor
from torch import Tensor

from .....ops.rms_rope import table_fits
from .... import compat
from ....packed.tensor import is_packed
from ...replacement import Arguments
from ..adapter import BlockAdapter
from ..parts import Part, in_parts
from ..steps import Steps
from ..twin import Noise


def attention(steps: Steps, attn: Any, x: Tensor, rope_freqs: Tensor | None, transformer_options: Any) -> Any:
    shape = (1, len(x), attn.heads, attn.head_dim)
    if rope_freqs is not None and not table_fits(rope_freqs, shape):  # which leaves the end of each head as it is
        return stock.Attention.forward(attn, x, rope_freqs, transformer_options=transformer_options)
    q, k, v = attn.qkv_proj(x).view(1, len(x), 3, *shape[2:]).unbind(2)
    steps.normalise_(q, k, (attn.q_norm, attn.k_norm), rope_freqs, interleaved=False)
    q, k, v = compat.handed_over(stock, q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2))
    keywords = {"skip_reshape": True, "transformer_options": transformer_options, **compat.attention_choice(attn)}
    return attn.out_proj(stock.optimized_attention(q, k, v, attn.heads, mask=None, **keywords).squeeze(0))


def _mlp(steps: Steps, mlp: Any, x: Tensor) -> Any:
    if isinstance(mlp.fc2.weight, QuantizedTensor) and not is_packed(mlp.fc2.weight):
        return comfy.ops.linear_input_act(mlp.fc2, mlp.fc1(x), "swiglu")  # an int8 layer activates as it quantises
    return mlp.fc2(steps.swiglu(*mlp.fc1(x)[None].chunk(2, dim=2))[0])


def block(
    steps: Steps, block: Any, x: Tensor, t_emb: Tensor, mod_segments: Any, rope_freqs: Any, transformer_options: Any
) -> Tensor:
    """It adds to the stream in place, as the host does: a second copy of a clip's takes hundreds of megabytes."""
    # A shift, a scale and a gate for the attention, and then for the MLP.
    rows = [each.to(x.dtype)[:, None, None] for each in block.adaln_proj(t_emb)]

    def modulated(norm: Any, shift: Tensor, scale: Tensor) -> Tensor:
        parts = [Part(start, stop, scale[row], shift[row]) for start, stop, row in mod_segments]
        return in_parts(partial(steps.modulated, norm), x[None], parts)[0][0]

    def add_(branch: Tensor, gate: Tensor) -> None:
        for start, stop, row in mod_segments:
            x[start:stop].addcmul_(branch[start:stop], gate[row, 0])

    keywords = {"rope_freqs": rope_freqs, "transformer_options": transformer_options}
    add_(block.attn(modulated(block.norm1, rows[0], rows[1]), **keywords), rows[2])
    add_(_mlp(steps, block.mlp, modulated(block.norm2, rows[3], rows[4])), rows[5])
    return x


def _declines(block: Any, arguments: Arguments) -> str | None:
    reached = 0
    for start, stop, row in arguments["mod_segments"]:
        if type(row) is not int or start != reached:
            return "is called with a modulation for each token, or for only some"
        reached = stop
    return None if reached == len(arguments["x"]) else "is called with a modulation for only some tokens"


def _attention_examples(attn: Any, noise: Noise) -> Iterator[Arguments]:
    yield {
        "x": noise.stream(7, attn.qkv_proj.in_features),
        "rope_freqs": noise.rotations(1, 7, 1, attn.head_dim * 3 // 8),
    }
    yield {"rope_freqs": None}


def _block_examples(block: Any, noise: Noise) -> Iterator[Arguments]:
    whole, *changes = _attention_examples(block.attn, noise)
    segments = [(0, 2, 1), (2, 3, 5), (3, 7, 3)]
    yield {**whole, "t_emb": noise(2, block.adaln_proj.linear.in_features), "mod_segments": segments}
    yield from changes


ADAPTERS = (
    BlockAdapter(
        stock.Attention,
        attention,
        lambda steps: steps.rope,
        bypassed=("q_norm", "k_norm"),
        called=("qkv_proj", "out_proj", "to_gate_compress", "comfy_attention"),
        examples=_attention_examples,
    ),
    BlockAdapter(
        stock.DiTBlock,
        block,
        lambda steps: steps.elementwise,
        bypassed=("norm1", "norm2", "mlp"),
        called=("attn", "adaln_proj"),
        examples=_block_examples,
        streams=("x",),
        passed_on=("rope_freqs",),
        declines=_declines,
    ),
)
