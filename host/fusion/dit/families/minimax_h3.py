"""MiniMax H3's blocks. Text, sound and video are one stream of [S, C], whose segments each have a row of modulation."""

import contextlib
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import comfy.ldm.minimax.model as stock
import comfy.ops
from comfy_kitchen.tensor import QuantizedTensor
from torch import Tensor

from .....fused.attention.arguments import head_groups
from .....ops.rms_rope import table_fits
from .... import compat
from ....packed import at_hand
from ....packed.tensor import is_packed
from ...replacement import Arguments
from .. import chunks, linears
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
    attended = stock.optimized_attention(q, k, v, attn.heads, mask=None, **keywords)
    del q, k, v
    return attn.out_proj(attended.squeeze(0))


def _attended_by_heads(
    steps: Steps, attn: Any, normed: Tensor, rope_freqs: Tensor, transformer_options: Any
) -> Tensor | None:
    """Projects each group of heads only when its turn comes. None if the layer gives only its whole result."""
    out, size = normed.new_empty((1, len(normed), attn.heads, attn.head_dim)), attn.head_dim
    with at_hand.kept([attn.qkv_proj], normed, decoded=False):
        for at in head_groups(attn.heads, chunks.HEAD_GROUPS):
            thirds = [slice((i * attn.heads + at.start) * size, (i * attn.heads + at.stop) * size) for i in range(3)]
            if (qkv := linears.columns(steps, attn.qkv_proj, normed[None], thirds)) is None:
                return None
            qkv = [each.unflatten(2, (-1, size)) for each in qkv]
            steps.normalise_(qkv[0], qkv[1], (attn.q_norm, attn.k_norm), rope_freqs, interleaved=False)
            chunks.attend_into(out[:, :, at], stock, attn, qkv, transformer_options)
            del qkv
    return out[0].flatten(1)


def _attended_in_chunks(
    steps: Steps, attn: Any, x: Tensor, normed: Callable[[slice], Tensor], rope_freqs: Tensor, transformer_options: Any
) -> Tensor:
    if linears.may_split(steps, attn.qkv_proj, x[None]):
        attended = _attended_by_heads(steps, attn, normed(slice(0, len(x))), rope_freqs, transformer_options)
        if attended is not None:
            return attended
    qkv = x.new_empty((1, len(x), attn.qkv_proj.out_features))
    with chunks.kept(steps, x, attn.qkv_proj):
        for at in chunks.spans(steps, x):
            chunks.project_into([qkv[:, at]], [attn.qkv_proj], normed(at)[None])
    q, k, v = qkv.unflatten(2, (3, attn.heads, -1)).unbind(2)
    steps.normalise_(q, k, (attn.q_norm, attn.k_norm), rope_freqs, interleaved=False)
    chunks.attend_(stock, attn, q, k, v, transformer_options, chunks.HEAD_GROUPS)
    return q[0].flatten(1)


def _mlp(steps: Steps, mlp: Any, x: Tensor) -> Any:
    if isinstance(mlp.fc2.weight, QuantizedTensor) and not is_packed(mlp.fc2.weight):
        return comfy.ops.linear_input_act(mlp.fc2, mlp.fc1(x), "swiglu")  # an int8 layer activates as it quantises
    return linears.after_activation(steps, mlp.fc2, linears.before_swiglu(steps, [mlp.fc1], x[None]))[0]


def block(
    steps: Steps, block: Any, x: Tensor, t_emb: Tensor, mod_segments: Any, rope_freqs: Any, transformer_options: Any
) -> Tensor:
    """It adds to the stream in place, as the host does: a second copy of a clip's takes hundreds of megabytes."""
    # A shift, a scale and a gate for the attention, and then for the MLP.
    rows = [each.to(x.dtype)[:, None, None] for each in block.adaln_proj(t_emb)]

    def segments(at: slice) -> list[tuple[int, int, int]]:
        within = ((max(start, at.start), min(stop, at.stop), row) for start, stop, row in mod_segments)
        return [(start - at.start, stop - at.start, row) for start, stop, row in within if stop > start]

    def modulated(norm: Any, shift: Tensor, scale: Tensor, at: slice) -> Tensor:
        parts = [Part(start, stop, scale[row], shift[row]) for start, stop, row in segments(at)]
        return in_parts(partial(steps.modulated, norm), x[None, at], parts)[0][0]

    def add_(branch: Tensor, gate: Tensor, at: slice) -> None:
        for start, stop, row in segments(at):
            part = x[None, at][:, start:stop]
            steps.gated(part, branch[None, start:stop], gate[row], part)

    attn, mlp, spans = block.attn, block.mlp, [slice(0, len(x))]
    keywords = {"rope_freqs": rope_freqs, "transformer_options": transformer_options}
    fits = rope_freqs is not None and table_fits(rope_freqs, (1, len(x), attn.heads, attn.head_dim))
    if chunked := fits and chunks.applies(steps, block, len(x), attn, x=x, **keywords):
        spans = chunks.spans(steps, x)
        attended = _attended_in_chunks(steps, attn, x, partial(modulated, block.norm1, *rows[:2]), **keywords)
        with chunks.kept(steps, x, attn.out_proj):
            for at in spans:
                add_(attn.out_proj(attended[at].contiguous()), rows[2], at)
        del attended
    else:
        add_(attn(modulated(block.norm1, rows[0], rows[1], spans[0]), **keywords), rows[2], spans[0])
    with chunks.kept(steps, x, mlp.fc1, mlp.fc2) if chunked else contextlib.nullcontext():
        for at in spans:
            add_(_mlp(steps, mlp, modulated(block.norm2, rows[3], rows[4], at)), rows[5], at)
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
        chunking=chunks.Chunking((stock.MiniMaxH3Model,), 0.6, lambda packed: math.prod(packed[1:]) // 96),
    ),
)
