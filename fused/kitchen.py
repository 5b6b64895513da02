"""comfy-kitchen's CUDA kernels behind our ops' signatures.

Each is fetched from the CUDA back end by name. Kitchen's public functions fall back to eager torch in silence,
and the report would then name a kernel that never ran.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from .conv.channels_last import channels_last
from .conv.conv3d import Conv
from .conv.norm_pad import NormPad
from .transformer.add_norm import AddNorm, summed
from .transformer.rms_rope import RmsRope


@functools.cache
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


def add_norm(call: AddNorm) -> list[Tensor]:
    """As newer ComfyUIs do it: torch adds the branch, and one kernel gives norm(x) * (1 + scale) + shift."""
    x, branch, gate, scale, shift = call[:5]
    if branch is not None:
        x = summed(x, branch, gate)
    if scale is None or shift is None:
        zeros = x.new_zeros((1, 1, x.shape[2]))
        scale, shift = zeros if scale is None else scale, zeros if shift is None else shift
    normed = _cuda("adaln" if call.centred else "rms_adaln")(x, scale, shift, call.eps)
    return [normed] if branch is None else [normed, x]


def rms_rope_(call: RmsRope) -> None:
    assert call.table is not None
    scales = [call.q.new_ones(call.q.shape[-1]) if scale is None else scale for scale in (call.q_scale, call.k_scale)]
    if call.interleaved:
        _cuda("rms_rope_")(*call[:3], *scales, epsilon=call.eps)
    else:
        _cuda("rms_rope_split_half_")(*call[:3], *scales, epsilon=call.eps, rot_dim=2 * call.table.shape[3])


def norm_then_rope_(call: RmsRope) -> None:
    """As stock ComfyUI does it. Without Triton, this keeps a norm across heads from being slower than stock."""
    rotate = _cuda("apply_rope1" if call.interleaved else "apply_rope_split_half1")
    for x, scale in call.parts():
        rows = x.flatten(2) if call.across_heads else x
        x.copy_(rotate(F.rms_norm(rows, rows.shape[-1:], scale, call.eps).view(x.shape), call.table))
