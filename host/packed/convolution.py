"""A convolution whose weight stays packed. Two thirds of SD 1.5's weights are in these."""

from collections.abc import Callable
from typing import Any

import comfy.ops
import torch
from torch import Tensor

from .compiled import packed_layer
from .layers import PackedLayer


class PackedConv2d(PackedLayer, comfy.ops.manual_cast.Conv2d):
    """Decodes its weight on every call, which takes far less than the convolution."""

    _conv_forward: Callable[[Tensor, Tensor, Tensor | None], Tensor]

    @classmethod
    def take_over(cls, module: Any) -> None:
        """Only the layers whose file gives them a quantised weight become ours."""
        declared = tuple(module.weight.shape), module.bias is not None, module.weight.dtype
        module.__class__ = cls
        module._declare(*declared)

    def forward_comfy_cast_weights(self, input: Tensor) -> Tensor:
        if self._handle is not None and torch.compiler.is_compiling():
            traced = self._conv_forward(input, input.new_empty(self.declared_shapes["weight"]), None)  # for its shape
            return packed_layer(input, self._handle, traced.shape, input.dtype)
        return self.forward_packed(input, input.dtype)

    def forward_packed(self, input: Tensor, dtype: torch.dtype) -> Tensor:
        weight, bias, lease = self._fetch(input.device, dtype)
        try:
            return self._conv_forward(input, self._dense(weight, dtype), bias)
        finally:
            comfy.ops.uncast_bias_weight(self, weight, bias, lease)
