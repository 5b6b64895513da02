"""3D convolution of an already padded input, plus bias and residual, in torch.

x [B, C, T, H, W], weight [N, C, KT, KH, KW], bias [N], residual shaped like the result, which is channels-last.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class Plan:
    """A launch plan for conv3d_triton.py: tiles of `block_m` output voxels by `block_n` output channels."""

    block_m: int
    block_n: int
    block_k: int
    warps: int
    stages: int
    tma: bool = False
    fp16_sum: bool = False

    @property
    def shared_memory(self) -> int:
        """An upper bound in bytes: the pipelined operand tiles or the output tile, and TMA's barriers."""
        operands = self.stages * (self.block_m + self.block_n) * self.block_k * 2
        return max(operands, self.block_m * self.block_n * 2) + 1024 * self.tma


def empty_output(x: Tensor, weight: Tensor, stride: Sequence[int]) -> Tensor:
    return x.new_empty((x.shape[0], *output_size(x, weight, stride), weight.shape[0])).permute(0, 4, 1, 2, 3)


def output_size(x: Tensor, weight: Tensor, stride: Sequence[int]) -> list[int]:
    return [(size - taps) // step + 1 for size, taps, step in zip(x.shape[2:], weight.shape[2:], stride, strict=True)]


def channels_last(x: Tensor) -> Tensor:
    """Like `contiguous(memory_format=channels_last_3d)`, with fixed strides on axes of size 1 too."""
    _, c, t, h, w = x.shape
    strides = (t * h * w * c, 1, h * w * c, w * c, c)
    if x.stride() == strides:
        return x
    return x.contiguous(memory_format=torch.channels_last_3d).as_strided(x.shape, strides)


def _convolve(x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, stride: Sequence[int]) -> Tensor:
    cudnn = torch.backends.cudnn
    if x.is_cuda and x.element_size() == 2 and torch.version.hip is None and cudnn.enabled:
        # The call that F.conv3d makes, except in torch 2.9, which sends half precision to a path that
        # needs many times the memory. ComfyUI avoids that path in the same way.
        y = torch.cudnn_convolution(
            x, weight, (0, 0, 0), stride, (1, 1, 1), 1, cudnn.benchmark, cudnn.deterministic, True
        )
        if bias is not None:
            y += bias.view(-1, 1, 1, 1)
    else:
        y = F.conv3d(x, weight, bias, tuple(stride))
    return channels_last(y if residual is None else y.add_(residual))


def conv3d(x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, stride: Sequence[int]) -> Tensor:
    """As stock ComfyUI computes it: channels first."""
    return _convolve(x.contiguous(), weight.contiguous(), bias, residual, stride)


def conv3d_channels_last(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, stride: Sequence[int]
) -> Tensor:
    return _convolve(channels_last(x), channels_last(weight), bias, residual, stride)
