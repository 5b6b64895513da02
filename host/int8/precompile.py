"""Compiles the int8 kernels for all of a model's widths at once. Each width has its own, which take seconds."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ...dispatch import Settings, precompile
from ...fused.linear import int8_inputs, reference
from ...fused.linear.int8_balance import neutral
from ...fused.linear.int8_inputs import Activated, Input
from ...fused.linear.reference import Linear
from ...fused.runtime import launcher
from ...gguf import BLOCK_TYPES
from ...ops import int8_linear
from ..packed.tensor import is_packed

TOKENS = 512  # the kernels are the same for any number
_quantize_input = launcher("linear.int8_quantize_triton", "quantize_input")


def _stored_as(layer: Any) -> str | None:
    """None for a weight that reaches the quantiser dense."""
    packed = is_packed(layer.weight) and layer.sear_patches is None
    return layer.weight._params.type_name if packed else None


def _blank(layer: Any, like: Tensor) -> Linear:
    """Its own weight would have to be fetched, and perhaps patched by kernels that are not being launched."""
    n, k, type_name = layer.out_features, layer.in_features, _stored_as(layer)
    x, bias = like.new_empty((TOKENS, k)), None if layer.bias is None else like.new_empty(n)
    if type_name is None:
        return reference.with_dense(x, like.new_empty((n, k)), bias)
    return Linear(x, like.new_empty((n, BLOCK_TYPES[type_name].nbytes(k)), dtype=torch.uint8), type_name, bias)


def for_layers(layers: Iterable[Any], given: Input, settings: Settings) -> None:
    """`given` is the first input that any of them gets."""
    x, tokens = given.x, given.x.shape[0] * given.x.shape[1]
    large = (each for each in layers if tokens * each.out_features * each.in_features >= int8_linear.LEAST_PRODUCTS)
    by_size = sorted(large, key=lambda layer: -layer.out_features)  # so that the smallest of each kind is kept
    kinds = {(layer.in_features, _stored_as(layer), layer.bias is None): layer for layer in by_size}

    def work() -> None:
        for layer in kinds.values():
            precompile.candidates(int8_linear.OP, settings, *_blank(layer, x)[:6], "gelu_tanh")
        width = int8_inputs.width(given)
        for each in (int8_inputs.tokens(given, slice(TOKENS)), Activated(x.new_empty((1, TOKENS, width)))):
            _quantize_input(each, neutral(width, x.device))

    precompile.during(work, x.device)
