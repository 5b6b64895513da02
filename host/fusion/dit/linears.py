"""Calls a block's linear layers with fewer copies around them. One that another pack has patched is just called."""

from collections.abc import Sequence
from typing import Any

import comfy.ops
import torch
from torch import Tensor

from ...packed.layers import PackedLayer
from ...packed.tensor import is_packed
from ..refusals import is_untouched

Stream = tuple[Sequence[Any], Tensor]  # layers, and their input of [B, S, K]


def _writes_in_place(layer: Any, x: Tensor) -> bool:
    if torch.compiler.is_compiling() or torch.is_autocast_enabled() or not isinstance(layer, PackedLayer):
        return False
    return len(x) == 1 and x.is_contiguous() and is_packed(layer.weight) and is_untouched(layer)


def project_into(out: Tensor, layer: Any, x: Tensor) -> None:
    """`out` is a span of the tokens of a contiguous [B, S, N]."""
    if _writes_in_place(layer, x):
        comfy.ops.run_every_op()
        layer.project_into(out[0], x[0])
    else:
        out.copy_(layer(x))


def joined(first: Stream, second: Stream) -> list[Tensor]:
    """For each pair of layers, the first stream's result and then the second's. The second is the longer."""
    (layers, x), results = second, []
    for short, long in zip(first[0], layers, strict=True):
        start = short(first[1])
        if _writes_in_place(long, x) and start.dtype == x.dtype:
            results.append(start.new_empty((1, start.shape[1] + x.shape[1], start.shape[2])))
            results[-1][:, : start.shape[1]] = start
            project_into(results[-1][:, start.shape[1] :], long, x)
        else:
            results.append(torch.cat([start, long(x)], dim=1))
    return results
