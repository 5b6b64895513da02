"""A large layer's GELU or SwiGLU, in the GEMM that makes its input. In int8, the next layer's quantiser does those."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import comfy.ops
import torch
import torch.nn.functional as F
from torch import Tensor

from ....dispatch.backends import CUDA
from ....dispatch.op import HALVES
from ....fused.linear import ahead
from ....fused.linear.dense import Dense
from ....fused.linear.reference import ALL, Rows
from ....ops import dense
from ...int8.layers import is_plain
from ...packed.tensor import is_packed
from ..refusals import is_untouched
from ..weights import parameters
from .steps import Steps

T = TypeVar("T")
LEAST_TOKENS = ahead.ROWS.stop  # with fewer, a pass over the result stays in L2, and decoding ahead gains more


def serves(steps: Steps, layer: Any, x: Tensor) -> bool:
    """`x` is [B, S, any width]."""
    if torch.compiler.is_compiling() or torch.is_grad_enabled() or torch.is_autocast_enabled() or steps.trial:
        return False
    large = type(x) is Tensor and x.dtype in HALVES and x.shape[0] * x.shape[1] >= LEAST_TOKENS
    return large and steps.elementwise and steps.settings.backend != "torch" and is_plain(layer) and is_untouched(layer)


def with_whole_weight(steps: Steps, layer: Any, x: Tensor, use: Callable[[Rows, Tensor | None], T]) -> T | None:
    """None if the layer is to be called."""
    if not (serves(steps, layer, x) and x.is_contiguous()):
        return None
    if not is_packed(layer.weight):
        with parameters(layer, x) as (weight, bias):
            return use(weight.__getitem__, bias)
    comfy.ops.run_every_op()
    result: T | None = layer.with_whole_weight(x, use)
    return result


def _activated(steps: Steps, x: Tensor, room: int, weight: Tensor, *more: Tensor | None) -> Tensor:
    out = x.new_empty((*x.shape[:2], room + len(weight)))
    dense.run(steps.settings, *Dense(out.flatten(0, 1)[:, room:], x.flatten(0, 1), weight, *more))
    return out


def with_gelu(steps: Steps, layer: Any, x: Tensor, plain: int, room: int) -> tuple[Tensor, Tensor] | None:
    """The layer's first `plain` columns, and the GELU of the others after `room` columns that are left unwritten."""

    def use(rows: Rows, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        first, rest = (None, None) if bias is None else (bias[:plain], bias[plain:])
        out = _activated(steps, x, room, rows(slice(plain, None)), rest)
        return F.linear(x, rows(slice(plain)), first) if plain else x.new_empty(0), out

    return with_whole_weight(steps, layer, x, use)


def _pairs_gain(x: Tensor) -> bool:
    """Two weights are then decoded at once, which is a waste of memory where no kernel multiplies by both."""
    return CUDA.state(x.device.type)[0]


def with_swiglu(steps: Steps, layers: Sequence[Any], x: Tensor) -> Tensor | None:
    """Of the gate's layer and the value's, or of one that is both, in that order."""

    def halves(rows: Rows, bias: Tensor | None) -> Tensor:
        (gate, value), biases = rows(ALL).chunk(2), (None, None) if bias is None else bias.chunk(2)
        return _activated(steps, x, 0, gate, biases[0], value, biases[1])

    if len(layers) == 1:
        return with_whole_weight(steps, layers[0], x, halves)
    # Only a decoded weight outlasts the fetching of the next: all else may lie in a buffer that the host reuses.
    if not all(serves(steps, layer, x) and is_packed(layer.weight) and layer.bias is None for layer in layers):
        return None
    if not _pairs_gain(x):  # after `serves`, since torch.compile cannot trace this
        return None
    gate, value = (with_whole_weight(steps, layer, x, lambda rows, _: rows(ALL)) for layer in layers)
    return None if gate is None or value is None else _activated(steps, x, 0, gate, None, value)
