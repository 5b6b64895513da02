"""The blocks that ComfyUI shares among the SD, Flux and Hunyuan VAEs."""

from collections.abc import Callable
from typing import Any

import comfy.ldm.modules.diffusionmodules.model as stock
from torch import Tensor

from .network import LAYERS, Network, Norm

KNOWN = (*LAYERS, stock.CarriedConv3d, stock.AttnBlock, stock.ResnetBlock)


def inner(conv: Any) -> Any:
    return conv.conv if isinstance(conv, stock.CarriedConv3d) else conv


class Resnets:
    def __init__(self, network: Network, norm: Callable[..., Norm]) -> None:
        """`norm` takes a norm layer, its input and, optionally, `silu`."""
        self.network, self.norm = network, norm

    def layer(self, conv: Any, x: Tensor, norm: Any = None, residual: Tensor | None = None) -> Tensor:
        return self.network.layer(inner(conv), x, None if norm is None else self.norm(norm, x), residual)

    def block(self, block: Any, x: Tensor) -> Tensor:
        shortcut = None
        if block.in_channels != block.out_channels:
            shortcut = inner(block.conv_shortcut if block.use_conv_shortcut else block.nin_shortcut)
        first, second = (self.norm(block.norm1, x), inner(block.conv1)), (self.norm(block.norm2, x), inner(block.conv2))
        return self.network.residual_block(x, first, second, shortcut)

    def attention(self, block: Any, x: Tensor) -> Tensor:
        h = self.network.prepare(block.q, x, self.norm(block.norm, x, silu=False))
        h = self.network.attend(
            block.optimized_attention, *(self.network.convolve(conv, h) for conv in (block.q, block.k, block.v))
        )
        return self.network.convolve(block.proj_out, h, x)

    def middle(self, mid: Any, x: Tensor) -> Tensor:
        return self.block(mid.block_2, self.attention(mid.attn_1, self.block(mid.block_1, x)))
