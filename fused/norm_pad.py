"""Per-frame group norm, SiLU and causal padding, in torch.

x is [B, C, T, H, W] with any strides. `pad` is (left, right, top, bottom, front): the spatial border is
reflected and the front frames are zero. Without a weight the op only pads. The result is channels-last.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor


def empty_output(x: Tensor, pad: Sequence[int]) -> Tensor:
    b, c, t, h, w = x.shape
    left, right, top, bottom, front = pad
    return x.new_empty((b, t + front, h + top + bottom, w + left + right, c)).permute(0, 4, 1, 2, 3)


def norm_pad(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, groups: int, eps: float, pad: Sequence[int]
) -> Tensor:
    frames = x.transpose(1, 2).flatten(0, 1)
    if weight is not None:
        frames = F.group_norm(frames.contiguous(), groups, weight, bias, eps)
        frames = F.silu(frames, inplace=not torch.is_grad_enabled())
    if any(pad[:4]):
        frames = F.pad(frames, tuple(pad[:4]), mode="reflect")
    out = empty_output(x, pad)
    out[:, :, : pad[4]] = 0
    out[:, :, pad[4] :] = frames.unflatten(0, (x.shape[0], x.shape[2])).transpose(1, 2)
    return out
