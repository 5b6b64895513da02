"""The VAEs of Wan 2.1 (also Qwen-Image's) and Wan 2.2.

The host's `feat_cache` makes its chunks one causal pass over the clip, so Sear is free to cut them differently.
"""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import comfy.ldm.wan.vae as wan21
import comfy.ldm.wan.vae2_2 as wan22
import torch
from torch import Tensor

from ...replacement import Replacement
from .. import transfer
from ..adapter import Fusion, VaeAdapter
from ..network import LAYERS, Network, Stage, unit_norm, unsupported_convolution, widening
from ..race import Entry
from ..shuffles import averaged, fold, join, unfold
from ..trial import NetworkTrial

KNOWN = (
    *(*LAYERS, torch.nn.Upsample, torch.nn.ZeroPad2d, wan21.RMS_norm, wan21.CausalConv3d, wan21.AttentionBlock),
    *(
        getattr(host, name)
        for host in (wan21, wan22)
        for name in ("Encoder3d", "Decoder3d", "Resample", "ResidualBlock")
    ),
    *(wan22.Down_ResidualBlock, wan22.Up_ResidualBlock, wan22.AvgDown3D, wan22.DupUp3D),
)
PATCH, PATCH_ORDER = (1, 2, 2), "ctwh"  # of Wan 2.2's pixels
TIME_RATIO = 4


def family(model: Any) -> str | None:
    return "Wan 2.2" if isinstance(model, wan22.WanVAE) else "Wan 2.1" if isinstance(model, wan21.WanVAE) else None


def replacements(model: Any, fusion: Fusion) -> Iterator[Replacement]:
    def encode(vae: Any, x: Tensor) -> Tensor:
        return _Run(fusion).encode(vae, x)

    def decode(vae: Any, z: Tensor) -> Tensor:
        return _Run(fusion).decode(vae, z)

    expected, in_space = (wan22.WanVAE, 16) if isinstance(model, wan22.WanVAE) else (wan21.WanVAE, 8)
    if fusion.norm or fusion.conv:
        make = partial(Replacement, "", expected, known=KNOWN, unsupported=unsupported_convolution)
        entry = partial(Entry, str(family(model)), fusion)
        yield make(encode, NetworkTrial((13, 32, 32), entry()), ("encoder",), "encode", apart=("decoder",))
        yield make(
            decode, NetworkTrial((4, 2, 2), entry((TIME_RATIO, in_space))), ("decoder",), "decode", apart=("encoder",)
        )


ADAPTERS = (VaeAdapter(family, replacements),)


class _Run(Network):
    def encode(self, vae: Any, x: Tensor) -> Tensor:
        encoder, x = vae.encoder, x[:, :, : x.shape[2] - (x.shape[2] - 1) % TIME_RATIO]

        def enter(x: Tensor) -> Tensor:
            return self.layer(encoder.conv1, fold(x, PATCH, PATCH_ORDER) if isinstance(vae, wan22.WanVAE) else x)

        body = self._stages((*encoder.downsamples, *encoder.middle))
        stages = [Stage(enter, widening(encoder.conv1)), *body, Stage(partial(self._head, encoder.head))]
        moments: Tensor = vae.conv1(join(*self.stream(x, stages)).contiguous())
        return moments.chunk(2, dim=1)[0]

    def decode(self, vae: Any, z: Tensor) -> Tensor:
        decoder = vae.decoder

        def leave(x: Tensor) -> Tensor:
            x = self._head(decoder.head, x)
            return unfold(x, PATCH, PATCH_ORDER) if isinstance(vae, wan22.WanVAE) else x

        first = Stage(partial(self.layer, decoder.conv1), widening(decoder.conv1))
        stages = [first, *self._stages((*decoder.middle, *decoder.upsamples)), Stage(leave)]
        return transfer.collect(self.stream(vae.conv2(z), stages))

    def _stages(self, blocks: Iterable[Any]) -> Iterator[Stage]:
        for block in blocks:
            if isinstance(block, (wan21.ResidualBlock, wan22.ResidualBlock)):
                yield Stage(partial(self._residual, block), widening(block.residual[2]))
            elif isinstance(block, wan21.AttentionBlock):
                yield Stage(partial(self._attention, block))
            elif isinstance(block, wan22.Down_ResidualBlock):
                yield Stage(partial(self._down_level, block), widening(block.downsamples[0].residual[2]))
            elif isinstance(block, wan22.Up_ResidualBlock) and block.avg_shortcut is not None:
                yield Stage(partial(self._up_level, block), block.avg_shortcut.repeats)
            elif isinstance(block, wan22.Up_ResidualBlock):
                yield from self._stages(block.upsamples)
            else:
                yield from self._resampling(block)

    def _resampling(self, block: Any) -> Iterator[Stage]:
        if block.mode == "upsample3d":
            yield Stage(partial(self._double_frames, block.time_conv), 2)
        if block.mode != "none":
            yield Stage(partial(self._resize, *block.resample), 4 if block.mode.startswith("up") else 1)
        if block.mode == "downsample3d":
            yield Stage(partial(self._halve_frames, block.time_conv))

    def _residual(self, block: Any, x: Tensor) -> Tensor:
        norm1, _, conv1, norm2, _, _, conv2 = block.residual
        shortcut = None if block.in_dim == block.out_dim else block.shortcut
        return self.residual_block(x, (unit_norm(norm1, x), conv1), (unit_norm(norm2, x), conv2), shortcut)

    def _head(self, head: Any, x: Tensor) -> Tensor:
        return self.layer(head[2], x, unit_norm(head[0], x))

    def _attention(self, block: Any, x: Tensor) -> Tensor:
        frames = self.layer(block.to_qkv, x, unit_norm(block.norm, x, silu=False)).transpose(1, 2).flatten(0, 1)
        frames = self.attend(block.optimized_attention, *frames.chunk(3, dim=1))
        return self.convolve(block.proj, frames.unflatten(0, (len(x), -1)).transpose(1, 2), x)

    def _resize(self, before: Any, conv: Any, x: Tensor) -> Tensor:
        if isinstance(before, torch.nn.ZeroPad2d):
            return self.convolve(conv, self.prepare(conv, x, pad=before.padding))
        return self.upsampling_layer(conv, x)

    def _double_frames(self, conv: Any, x: Tensor) -> Tensor:
        """The first frame stays as it is, and the convolution never sees it."""
        first = int(self.begins(conv))
        return join(x[:, :, :first], unfold(self.convolve(conv, x[:, :, first:]), (2, 1, 1), "thwc"))

    def _halve_frames(self, conv: Any, x: Tensor) -> Tensor:
        """The first frame stays as it is, and also starts the convolution's first window."""
        return join(x[:, :, : int(self.begins(conv))], self.convolve(conv, x, lead=0))

    def _through(self, blocks: Iterable[Any], x: Tensor) -> Tensor:
        for stage in self._stages(blocks):
            x = stage.run(x)
        return x

    def _down_level(self, level: Any, x: Tensor) -> Tensor:
        y, pool = self._through(level.downsamples, x), level.avg_shortcut
        if pool.factor_t == 2:
            x, first = self.in_pairs(pool, x)
            x = join(torch.zeros_like(x[:, :, :1]), x) if first else x
        if not y.shape[2]:
            return y
        # Not in place: the first frame of y is also in the history of the convolution in time.
        return y + averaged(fold(x, (pool.factor_t, pool.factor_s, pool.factor_s), "cthw"), pool.out_channels)

    def _up_level(self, level: Any, x: Tensor) -> Tensor:
        y, spread = self._through(level.upsamples, x), level.avg_shortcut
        self.spread_add(y, x, spread.factor_t)
        return y
