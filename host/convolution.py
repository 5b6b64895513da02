"""A convolution whose weight stays packed. Two thirds of SD 1.5's weights are in these."""

from typing import Any

import comfy.ops
from torch import Tensor

from .ops import Operations, PackedLayer


class PackedConv2d(PackedLayer, Operations.Conv2d):
    """Decodes its weight on every call, which takes far less than the convolution."""

    @classmethod
    def take_over(cls, module: Any) -> None:
        """Only the layers whose file gives them a quantised weight become ours."""
        declared = tuple(module.weight.shape), module.bias is not None, module.weight.dtype
        module.__class__ = cls
        module._declare(*declared)

    def forward_comfy_cast_weights(self, input: Tensor) -> Tensor:
        weight, bias, lease = self._fetch(input.device, input.dtype)
        try:
            output: Tensor = self._conv_forward(input, self._dense(weight, input.dtype), bias)
            return output
        finally:
            comfy.ops.uncast_bias_weight(self, weight, bias, lease)
