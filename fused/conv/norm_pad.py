"""Norm, SiLU, nearest upsampling and spatial padding, in that order, in torch. Any of them may be left out.

x is [B, C, T, H, W] with any strides, and the result is channels-last. Frames in front are conv3d.py's business.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .channels_last import channels_last, empty_clip

GROUP_NORMS = ("frame", "clip")  # what a group's statistics span
NORMS = ("none", "rms", *GROUP_NORMS)  # rms is over each voxel's channels
BORDERS = ("zeros", "reflect", "replicate")


class NormPad(NamedTuple):
    """The op's arguments."""

    x: Tensor
    scale: Tensor | None = None  # [C] or [B, C], like the shift; both follow the norm
    shift: Tensor | None = None
    norm: str = "none"
    groups: int = 1
    eps: float = 0.0
    silu: bool = False
    pad: Sequence[int] = (0, 0, 0, 0)  # left, right, top, bottom
    border: str = "zeros"
    upsample: Sequence[int] = (1, 1, 0)  # the factors in time and in space, and the frames then dropped from the front

    @property
    def per_clip(self) -> bool:
        """Whether each clip of the batch has a scale or shift of its own."""
        return any(vector is not None and vector.dim() == 2 for vector in (self.scale, self.shift))

    @property
    def output_size(self) -> tuple[int, int, int]:
        (left, right, top, bottom), (in_time, in_space, dropped) = self.pad, self.upsample
        _, _, t, h, w = self.x.shape
        return t * in_time - dropped, h * in_space + top + bottom, w * in_space + left + right

    def empty_output(self) -> Tensor:
        return empty_clip(self.x, self.x.shape[0], self.x.shape[1], *self.output_size)


def _activated(call: NormPad) -> Tensor:
    x, scale, shift = call[:3]
    # Torch's norms apply one vector themselves, before they round.
    shared = not call.per_clip
    if call.norm == "rms":
        x = F.rms_norm(channels_last(x).movedim(1, -1), x.shape[1:2], scale if shared else None, call.eps)
        x, scale = x.movedim(-1, 1), None if shared else scale
    elif call.norm != "none":
        domains = x.transpose(1, 2).flatten(0, 1) if call.norm == "frame" else x
        y = F.group_norm(domains.contiguous(), call.groups, *((scale, shift) if shared else (None, None)), call.eps)
        x = y.unflatten(0, (len(x), -1)).transpose(1, 2) if call.norm == "frame" else y
        scale, shift = (None, None) if shared else (scale, shift)
    if scale is not None:
        x = x * scale[..., None, None, None]
    if shift is not None:
        x = x + shift[..., None, None, None]
    return F.silu(x, inplace=x is not call.x and not torch.is_grad_enabled()) if call.silu else x


def _fill_border(out: Tensor, axis: int, before: int, after: int, border: str) -> None:
    first, last = before, out.shape[axis] - after - 1
    for edge, direction, count in ((first, -1, before), (last, 1, after)):
        for distance in range(1, count + 1):
            line = out.select(axis, edge + direction * distance)
            if border == "zeros":
                line.zero_()
            else:
                line.copy_(out.select(axis, edge - direction * distance * (border == "reflect")))


def norm_pad(call: NormPad) -> Tensor:
    (left, right, top, bottom), (in_time, in_space, dropped) = call.pad, call.upsample
    y = _activated(call)
    if in_time > 1 or dropped:
        y = y[:, :, torch.arange(dropped, y.shape[2] * in_time, device=y.device) // in_time]
    out, (h, w) = call.empty_output(), y.shape[3:]
    inside = out[..., top : top + h * in_space, left : left + w * in_space]
    inside.unflatten(4, (w, in_space)).unflatten(3, (h, in_space)).copy_(y[:, :, :, :, None, :, None])
    _fill_border(out, 4, left, right, call.border)
    _fill_border(out, 3, top, bottom, call.border)
    return out
