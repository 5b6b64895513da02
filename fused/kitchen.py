"""comfy-kitchen's CUDA kernels behind our ops' signatures.

Each is fetched from the CUDA back end by name. Kitchen's public functions fall back to eager torch in silence,
and the report would then name a kernel that never ran.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from .conv3d import Conv
from .layout import channels_last
from .norm_pad import NormPad
from .rms_rope import RmsRope


def _cuda(function: str) -> Callable[..., Any]:
    import comfy_kitchen

    implementation: Callable[..., Any] = comfy_kitchen.registry.get_implementation(function, backend="cuda")
    return implementation


def norm_pad(call: NormPad) -> Tensor:
    zeros = {"zero_pad": True} if call.border == "zeros" else {}  # its first releases only reflect
    arguments = (*call[:3], call.groups, call.eps, [*call.pad, 0], call.silu)
    return channels_last(_cuda("group_norm_silu_pad3d")(*arguments, **zeros))


def conv3d(call: Conv) -> Tensor:
    arguments = (
        call.joined(last=True),
        call.weight.clone() if call.weight.data_ptr() % 16 else call.weight,
        call.bias,
        call.residual,
        list(call.stride),
    )
    return channels_last(_cuda("fp16_conv3d")(*arguments))


def rms_rope_(call: RmsRope) -> None:
    assert call.table is not None
    scales = [call.q.new_ones(call.q.shape[-1]) if scale is None else scale for scale in (call.q_scale, call.k_scale)]
    if call.interleaved:
        _cuda("rms_rope_")(*call[:3], *scales, epsilon=call.eps)
    else:
        _cuda("rms_rope_split_half_")(*call[:3], *scales, epsilon=call.eps, rot_dim=2 * call.table.shape[3])
