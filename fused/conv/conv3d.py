"""3D convolution of a spatially padded clip, plus bias and residual, in torch.

x [B, C, T, H, W], weight [N, C, KT, KH, KW], bias [N], residual shaped like the result, which is channels-last.
The frames convolved are, in order: `zeros` frames of zeros, the single frames `older` and `newer` where given, x, and
`repeats` more of x's last. So a causal convolution needs no concatenation, whatever stands in front of its chunk.

If `doubled`, those frames are yet to be upsampled in space: each pixel stands for 2 x 2, and their border of one pixel
stays one pixel wide.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .channels_last import channels_last, empty_clip


class Conv(NamedTuple):
    """The op's arguments."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None = None
    residual: Tensor | None = None
    stride: Sequence[int] = (1, 1, 1)
    older: Tensor | None = None
    newer: Tensor | None = None
    zeros: int = 0
    repeats: int = 0
    doubled: bool = False

    @property
    def carried(self) -> list[Tensor]:
        return [frame for frame in (self.older, self.newer) if frame is not None]

    @property
    def input_size(self) -> tuple[int, int, int]:
        """Of all that is convolved."""
        _, _, t, h, w = self.x.shape
        frames = self.zeros + len(self.carried) + t + self.repeats
        return (frames, 2 * h - 2, 2 * w - 2) if self.doubled else (frames, h, w)

    @property
    def output_size(self) -> list[int]:
        axes = zip(self.input_size, self.weight.shape[2:], self.stride, strict=True)
        return [(size - taps) // step + 1 for size, taps, step in axes]

    def empty_output(self) -> Tensor:
        return empty_clip(self.x, len(self.x), len(self.weight), *self.output_size)

    def pieces(self) -> list[Tensor]:
        """Views of all the frames, in order."""
        b, c, _, h, w = self.x.shape
        zeros = [self.x.new_zeros(()).expand(b, c, self.zeros, h, w)] if self.zeros else []
        return [*zeros, *self.carried, self.x, *[self.x[:, :, -1:]] * self.repeats]

    def joined(self, last: bool) -> Tensor:
        """All the frames in one tensor, channels last or first."""
        pieces = self.pieces()
        if len(pieces) == 1 and not self.doubled:
            return channels_last(self.x) if last else self.x.contiguous()
        b, c, _, h, w = self.x.shape
        whole = empty_clip(self.x, b, c, *self.input_size) if last else self.x.new_empty((b, c, *self.input_size))
        for piece, end in zip(pieces, itertools.accumulate(piece.shape[2] for piece in pieces), strict=True):
            place = whole[:, :, end - piece.shape[2] : end]
            if not self.doubled:
                place.copy_(piece)
                continue
            for down, across in itertools.product((0, 1), (0, 1)):
                place[..., down::2, across::2] = piece[..., down : down + h - 1, across : across + w - 1]
        return whole


def _convolve(x: Tensor, weight: Tensor, bias: Tensor | None, stride: Sequence[int]) -> Tensor:
    """In two dimensions or three."""
    cudnn, axes = torch.backends.cudnn, x.dim() - 2
    if not (x.is_cuda and x.element_size() == 2 and torch.version.hip is None and cudnn.enabled):
        return (F.conv3d if axes == 3 else F.conv2d)(x, weight, bias, tuple(stride))
    # The call that F.conv3d makes, except in torch 2.9, which sends half precision to a path that
    # needs many times the memory. ComfyUI avoids that path in the same way.
    y = torch.cudnn_convolution(
        x, weight, [0] * axes, stride, [1] * axes, 1, cudnn.benchmark, cudnn.deterministic, True
    )
    return y if bias is None else y.add_(bias.view(-1, *[1] * axes))


def _in_layout(call: Conv, last: bool) -> Tensor:
    x, weight = call.joined(last), channels_last(call.weight) if last else call.weight.contiguous()
    if x.shape[2] == 1:  # an image, for which the libraries have better kernels
        y = _convolve(x[:, :, 0], weight[:, :, 0], call.bias, call.stride[1:])[:, :, None]
    else:
        y = _convolve(x, weight, call.bias, call.stride)
    del x
    y = channels_last(y)
    return y if call.residual is None else y.add_(call.residual)


def conv3d(call: Conv) -> Tensor:
    """As stock ComfyUI computes it: channels first."""
    return _in_layout(call, last=False)


def conv3d_channels_last(call: Conv) -> Tensor:
    return _in_layout(call, last=True)
