"""A packed weight with an adapter's change, summed in float32 and rounded once.

    W' = W + strength * ((W + alpha * change) * ratio - W) + up @ down

The change is one product of two factors (LoRA), two such products multiplied element by element (LoHa), or a
Kronecker product (LoKr). The ratio rescales rows or columns (DoRA). The last term is any further plain LoRAs.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ...gguf.types.blocks import CHUNK_WEIGHTS
from ..runtime.arguments import Written
from .decode import decode


class Patch(NamedTuple):
    """The op's arguments. The two factors of a product share a dtype, which need not be the result's."""

    out: Written  # contiguous [N, K]
    raw: Tensor  # uint8 [N, row bytes]
    type_name: str
    strength: float = 1.0
    alpha: float = 1.0
    ratio: Tensor | None = None  # float32 [N, 1] or [1, K]
    left: Tensor | None = None  # [N, R]
    right: Tensor | None = None  # [R, K]
    second_left: Tensor | None = None  # [N, S]
    second_right: Tensor | None = None  # [S, K]
    outer: Tensor | None = None  # [A, B], in place of the products
    inner: Tensor | None = None  # [N / A, K / B]
    down: Tensor | None = None  # [T, K]
    up: Tensor | None = None  # [N, T]


def patched_rows(call: Patch, rows: Tensor, dtype: torch.dtype) -> Tensor:
    """The result's rows at these indices, computed in `dtype`."""

    def product(left: Tensor | None, right: Tensor | None) -> Tensor | None:
        return None if left is None or right is None else left[rows].to(dtype) @ right.to(dtype)

    weight, change = decode(call.raw[rows], call.type_name, dtype), product(call.left, call.right)
    if change is not None and (second := product(call.second_left, call.second_right)) is not None:
        change *= second
    if call.outer is not None and call.inner is not None:
        outer, inner = call.outer[rows // len(call.inner)], call.inner[rows % len(call.inner)]
        change = (outer.to(dtype)[:, :, None] * inner.to(dtype)[:, None, :]).flatten(1)
    if call.ratio is not None:
        ratio = call.strength * (call.ratio[rows] if len(call.ratio) > 1 else call.ratio).to(dtype)
        weight *= 1 - call.strength + ratio
        if change is not None:
            weight.addcmul_(change, ratio, value=call.alpha)
    elif change is not None:
        weight.add_(change, alpha=call.strength * call.alpha)
    plain = product(call.up, call.down)
    return weight if plain is None else weight.add_(plain)


def patch_(call: Patch) -> None:
    n, k = call.out.shape
    step = max(CHUNK_WEIGHTS // k, 1)
    with torch.autocast(call.out.device.type, enabled=False):
        for start in range(0, n, step):
            rows = torch.arange(start, min(start + step, n), device=call.out.device)
            call.out[start : start + step] = patched_rows(call, rows, torch.float32)
