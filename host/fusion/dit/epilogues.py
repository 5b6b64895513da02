"""A large layer's GELU, or its gate and residual, in the GEMM that makes its result. int8 layers have their own way."""

from typing import Any

import comfy.ops
import torch
from torch import Tensor

from ....dispatch.op import HALVES
from ....fused.linear import ahead
from ....fused.linear.dense import Dense
from ....fused.linear.int8_inputs import Onto
from ....ops import dense
from ...int8.layers import is_plain
from ...packed.tensor import is_packed
from ..refusals import is_untouched
from ..weights import parameters
from .steps import Steps

LEAST_TOKENS = ahead.ROWS.stop  # with fewer, a pass over the result stays in L2, and decoding ahead gains more


def serves(steps: Steps, layer: Any, x: Tensor) -> bool:
    """`x` is [B, S, any width]."""
    if torch.compiler.is_compiling() or torch.is_grad_enabled() or torch.is_autocast_enabled() or steps.trial:
        return False
    large = type(x) is Tensor and x.dtype in HALVES and x.shape[0] * x.shape[1] >= LEAST_TOKENS
    return large and steps.elementwise and steps.settings.backend != "torch" and is_plain(layer) and is_untouched(layer)


def _with_whole_weight(layer: Any, x: Tensor, use: Any) -> Any:
    """None if the layer's own kernel reads its packed weight."""
    if not x.is_contiguous():
        return None
    if is_packed(layer.weight):
        comfy.ops.run_every_op()
        return layer.with_whole_weight(x, use)
    with parameters(layer, x) as (weight, bias):
        return use(weight, bias)


def with_gelu(steps: Steps, layer: Any, x: Tensor, plain: int = 0, room: int = 0) -> tuple[Tensor, Tensor] | None:
    """The layer's first `plain` columns, and the GELU of the others after `room` columns that are left unwritten."""

    def use(weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        biases = (None, None) if bias is None else (bias[:plain], bias[plain:])
        out = x.new_empty((*x.shape[:2], room + len(weight) - plain))
        dense.run(steps.settings, *Dense(out.flatten(0, 1)[:, room:], x.flatten(0, 1), weight[plain:], biases[1], True))
        return torch.nn.functional.linear(x, weight[:plain], biases[0]) if plain else x[..., :0], out

    result: tuple[Tensor, Tensor] | None = _with_whole_weight(layer, x, use)
    return result


def added(steps: Steps, layer: Any, x: Tensor, onto: Onto) -> Tensor | None:
    def use(weight: Tensor, bias: Tensor | None) -> Tensor:
        out, (stream, gate) = onto.place(), onto.in_rows()
        residual = None if out is onto.stream else stream
        dense.run(steps.settings, *Dense(out.flatten(0, 1), x.flatten(0, 1), weight, bias, False, gate, residual))
        return out

    result: Tensor | None = _with_whole_weight(layer, x, use)
    return result
