"""The weights of the layers that Sear bypasses, fetched as those layers would fetch them."""

import contextlib
from collections.abc import Iterator
from typing import Any

import comfy.ops
from torch import Tensor
from torch.nn import Parameter


def _are_in_place(layer: Any, weight: Tensor, bias: Tensor | None, x: Tensor) -> bool:
    """On x's device, with no patch left to apply."""
    there = weight.device == x.device and (bias is None or bias.device == x.device)
    return there and not (layer.weight_function or layer.bias_function)


def _are_ready(layer: Any, weight: Tensor, bias: Tensor | None, x: Tensor) -> bool:
    return weight.dtype == x.dtype and (bias is None or bias.dtype == x.dtype) and _are_in_place(layer, weight, bias, x)


@contextlib.contextmanager
def parameters(layer: Any, x: Tensor) -> Iterator[tuple[Tensor, Tensor | None]]:
    """A layer's weight and bias, ready for `x`. Under dynamic VRAM, `layer.weight` itself stays on the CPU."""
    comfy.ops.run_every_op()  # Cancel; the host checks for it in the layers that we bypass
    if not layer.comfy_cast_weights and _are_ready(layer, weight := layer.weight, bias := layer.bias, x):
        yield weight, bias
        return
    weight, bias, lease = comfy.ops.cast_bias_weight(layer, x, offloadable=True)
    try:
        yield weight, bias
    finally:
        comfy.ops.uncast_bias_weight(layer, weight, bias, lease)


def norm_vectors(norm: Any, x: Tensor) -> tuple[Tensor | None, Tensor | None]:
    """A norm's weight and bias, to keep. Those in the host's buffer are copied: its next layer may reuse the place."""
    weight, bias = norm.weight, getattr(norm, "bias", None)
    if weight is None:
        return None, None
    if _are_ready(norm, weight, bias, x):
        return weight, bias
    if type(weight) is Parameter and _are_in_place(norm, weight, bias, x):
        return weight.to(x.dtype), None if bias is None else bias.to(x.dtype)  # all that the host would do
    with parameters(norm, x) as (scale, shift):
        return scale if scale is weight else scale.clone(), shift if shift is bias or shift is None else shift.clone()
