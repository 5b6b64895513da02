"""The weights of the layers that Sear bypasses, fetched as those layers would fetch them."""

import contextlib
from collections.abc import Iterator
from typing import Any

import comfy.ops
import torch
from torch import Tensor


@contextlib.contextmanager
def parameters(layer: torch.nn.Module, x: Tensor) -> Iterator[tuple[Tensor, Tensor | None]]:
    """A layer's weight and bias, ready for `x`. Under dynamic VRAM, `layer.weight` itself stays on the CPU."""
    comfy.ops.run_every_op()  # Cancel; the host checks for it in the layers that we bypass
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
    ready = weight.dtype == x.dtype and weight.device == x.device and not (norm.weight_function or norm.bias_function)
    if ready and (bias is None or (bias.dtype == x.dtype and bias.device == x.device)):
        return weight, bias
    with parameters(norm, x) as (scale, shift):
        return scale if scale is weight else scale.clone(), shift if shift is bias or shift is None else shift.clone()
