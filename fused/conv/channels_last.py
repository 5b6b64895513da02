"""Channels-last clips: [B, C, T, H, W] tensors whose memory runs B, T, H, W, C."""

import torch
from torch import Tensor


def empty_clip(like: Tensor, b: int, c: int, t: int, h: int, w: int) -> Tensor:
    return like.new_empty_strided((b, c, t, h, w), (t * h * w * c, 1, h * w * c, w * c, c))


def channels_last(x: Tensor) -> Tensor:
    """Like `contiguous(memory_format=channels_last_3d)`, with fixed strides on axes of size 1 too."""
    _, c, t, h, w = x.shape
    strides = (t * h * w * c, 1, h * w * c, w * c, c)
    if x.stride() == strides:
        return x
    return x.contiguous(memory_format=torch.channels_last_3d).as_strided(x.shape, strides)


def dense_frames(x: Tensor) -> Tensor:
    """`channels_last`, except that a run of frames from a longer batch of clips stays where it is."""
    _, c, _, h, w = x.shape
    step, *strides = x.stride()
    return x if strides == [1, h * w * c, w * c, c] and step % c == 0 else channels_last(x)
