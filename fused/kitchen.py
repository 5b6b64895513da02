"""comfy-kitchen's CUDA kernels behind our ops' signatures.

Each is fetched from the CUDA back end by name. Kitchen's public functions fall back to eager torch in silence,
and the report would then name a kernel that never ran.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from .conv3d import channels_last


def _cuda(function: str) -> Callable[..., Any]:
    import comfy_kitchen

    implementation: Callable[..., Any] = comfy_kitchen.registry.get_implementation(function, backend="cuda")
    return implementation


def norm_pad(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, groups: int, eps: float, pad: Sequence[int]
) -> Tensor:
    return channels_last(_cuda("group_norm_silu_pad3d")(x, weight, bias, groups, eps, list(pad), weight is not None))


def conv3d(x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, stride: Sequence[int]) -> Tensor:
    return channels_last(_cuda("fp16_conv3d")(x, weight, bias, residual, list(stride)))


def rms_rope_(q: Tensor, k: Tensor, table: Tensor, eps: float) -> None:
    ones = q.new_ones(q.shape[-1])
    _cuda("rms_rope_split_half_")(q, k, table, ones, ones, epsilon=eps, rot_dim=2 * table.shape[3])
