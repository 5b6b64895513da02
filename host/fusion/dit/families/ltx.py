"""LTX's attention. Its q and k norms span all heads, and each head has a rotation table of its own."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import comfy.ldm.lightricks.model as stock
from torch import Tensor

from ...replacement import Arguments, StandIn
from ..adapter import BlockAdapter
from ..steps import Steps
from ..twin import Noise


def attention(
    steps: Steps, attn: Any, x: Tensor, context: Tensor | None, mask: Any, pe: Any, k_pe: Any, transformer_options: Any
) -> Any:
    """The host's own, without its RoPE, on norms that also rotate."""
    if pe is not None:
        q_norm, k_norm = partial(_norm, steps, attn.q_norm, pe), partial(_norm, steps, attn.k_norm, k_pe or pe)
        attn = StandIn(attn, q_norm=q_norm, k_norm=k_norm)
    return stock.CrossAttention.forward(attn, x, context=context, mask=mask, transformer_options=transformer_options)


def _norm(steps: Steps, norm: Any, pe: tuple[Tensor, bool], x: Tensor) -> Any:
    table, split_half = pe
    heads = x.unflatten(2, (table.shape[2], -1))
    if not steps.rotates(table, heads.shape):
        return stock.apply_rotary_emb(norm(x), pe)
    steps.normalise_(heads, None, (norm,), table, interleaved=not split_half)
    return x


def _examples(attn: Any, noise: Noise) -> Iterator[Arguments]:
    def pe(tokens: int, split_half: bool) -> tuple[Tensor, bool]:
        return noise.rotations(2, tokens, attn.heads, attn.dim_head // 2), split_half

    x, context = noise.stream(2, 5, attn.to_q.in_features), noise.stream(2, 3, attn.to_k.in_features)
    yield {"x": x, "context": context, "mask": None, "pe": pe(5, True), "k_pe": pe(3, True)}
    yield {"pe": pe(5, False), "k_pe": pe(3, False)}
    yield {"pe": None, "k_pe": None, "mask": noise(2, 5, 3)}
    if x.shape[2] == context.shape[2]:
        yield from ({"context": None, "pe": pe(5, split_half), "k_pe": None} for split_half in (True, False))


ADAPTERS = (
    BlockAdapter(
        stock.CrossAttention,
        attention,
        lambda steps: steps.rope,
        bypassed=("q_norm", "k_norm"),
        called=("to_q", "to_k", "to_v", "to_gate_logits", "to_out", "comfy_attention"),
        examples=_examples,
        passed_on=("mask",),
        options=("stg_skip_self_attn",),
    ),
)
