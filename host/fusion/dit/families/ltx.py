"""LTX's attention. Its q and k norms span all heads, and each head has a rotation table of its own."""

from functools import partial
from typing import Any

import comfy.ldm.lightricks.model as stock
from torch import Tensor

from ...patch import StandIn
from ...refusals import Replacement
from ..steps import Steps, unsupported_norm

BLOCKS = (stock.CrossAttention,)
HELPERS = ((stock, "apply_rotary_emb"), (stock, "apply_rotary_emb_qk"))


def replacement(path: str, block: Any, steps: Steps) -> Replacement | None:
    if not steps.rope:
        return None
    forward, norms = _Attention(steps).forward, ("q_norm", "k_norm")
    return Replacement(path, stock.CrossAttention, forward, norms, unsupported=unsupported_norm, helpers=HELPERS)


class _Attention:
    def __init__(self, steps: Steps) -> None:
        self._steps = steps

    def forward(
        self,
        attn: Any,
        x: Tensor,
        context: Tensor | None = None,
        mask: Any = None,
        pe: Any = None,
        k_pe: Any = None,
        transformer_options: Any = None,
    ) -> Any:
        """The host's own, without its RoPE, on norms that also rotate."""
        if pe is not None:
            q_norm, k_norm = partial(self._norm, attn.q_norm, pe), partial(self._norm, attn.k_norm, k_pe or pe)
            attn = StandIn(attn, q_norm=q_norm, k_norm=k_norm)
        return stock.CrossAttention.forward(attn, x, context, mask, None, None, transformer_options or {})

    def _norm(self, norm: Any, pe: tuple[Tensor, bool], x: Tensor) -> Any:
        table, split_half = pe
        heads = x.unflatten(2, (table.shape[2], -1))
        if not self._steps.rotates(table, heads.shape):
            return stock.apply_rotary_emb(norm(x), pe)
        self._steps.normalise_(heads, None, (norm,), table, interleaved=not split_half)
        return x
