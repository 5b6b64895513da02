"""The VAEs of SD, SDXL, Flux and Flux 2, and Hunyuan Video's, which is the same network with causal 3D convolutions.

Hunyuan Video's group norms span the frames of a chunk, so its clips are cut exactly where the host cuts them.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import comfy.ldm.modules.diffusionmodules.model as stock
from torch import Tensor

from ...replacement import Replacement
from .. import resnets
from ..adapter import Fusion, VaeAdapter
from ..network import Network, group_norm, halves, unsupported_convolution
from ..race import Entry
from ..resnets import Resnets, inner
from ..shuffles import join
from ..trial import NetworkTrial

KNOWN = (*resnets.KNOWN, stock.Downsample, stock.Upsample)


def family(model: Any) -> str | None:
    encoder = getattr(model, "encoder", None)
    if not isinstance(encoder, stock.Encoder):
        return None
    return "Hunyuan Video" if encoder.carried else "SD/Flux"


def replacements(model: Any, fusion: Fusion) -> Iterator[Replacement]:
    def encode(encoder: Any, x: Tensor) -> Tensor:
        return _Run(fusion, encoder.carried).encode(encoder, x)

    def decode(decoder: Any, z: Tensor) -> Tensor:
        return _Run(fusion, decoder.carried).decode(decoder, z)

    if fusion.norm or fusion.conv:
        entry = functools.partial(Entry, str(family(model)), fusion)
        trials = (NetworkTrial((13, 32, 32), entry()), NetworkTrial((4, 4, 4), entry((4, 8))))
        yield from halves(model, stock, (encode, decode), trials, known=KNOWN, unsupported=_unsupported)


ADAPTERS = (VaeAdapter(family, replacements),)


def _factors(upsample: Any) -> tuple[int, ...]:
    factor = upsample.scale_factor
    if isinstance(factor, Sequence):
        return tuple(factor)
    return (factor if isinstance(upsample.conv, stock.CarriedConv3d) else 1, factor, factor)


def _unsupported(module: Any) -> str | None:
    if isinstance(module, (stock.Upsample, stock.Downsample)) and not module.with_conv:
        return "has no convolution"
    if isinstance(module, stock.Upsample) and _factors(module) not in ((1, 2, 2), (2, 2, 2)):
        return f"upsamples by {module.scale_factor}"
    return unsupported_convolution(module)


class _Run(Resnets):
    def __init__(self, fusion: Fusion, video: bool) -> None:
        network = Network(fusion, "edge", "replicate") if video else Network(fusion)
        super().__init__(network, functools.partial(group_norm, kind="clip" if video else "frame"))
        self._video = video

    def _chunks(self, chunks: Sequence[Tensor]) -> Iterator[Tensor]:
        for i, chunk in enumerate(chunks, 1):
            self.network.more = i < len(chunks)
            yield chunk

    def encode(self, encoder: Any, x: Tensor) -> Tensor:
        chunks = [x[:, :, :1] if self._video else x[:, :, None]]
        if self._video and (usable := (x.shape[2] - 1) // encoder.time_compress * encoder.time_compress):
            chunks += x[:, :, 1 : 1 + usable].split(2 * encoder.time_compress, 2)
        h = self.middle(encoder.mid, join(*(self._down(encoder, chunk) for chunk in self._chunks(chunks))))
        h = self.layer(encoder.conv_out, h, encoder.norm_out).contiguous()
        return h if self._video else h[:, :, 0]

    def _down(self, encoder: Any, h: Tensor) -> Tensor:
        h = self.layer(encoder.conv_in, h)
        for level in encoder.down:
            for i, block in enumerate(level.block):
                h = self.block(block, h)
                h = self.attention(level.attn[i], h) if level.attn else h
            if hasattr(level, "downsample"):
                conv = inner(level.downsample.conv)
                h = self.network.prepare(conv, h, pad=None if self._video else (0, 1, 0, 1))
                h = self.network.convolve(conv, h, keep=2)  # the host carries two frames whatever the stride
        return h

    def decode(self, decoder: Any, z: Tensor) -> Tensor:
        h = self.middle(decoder.mid, self.layer(decoder.conv_in, z if self._video else z[:, :, None]))
        h = join(*(self._up(decoder, chunk) for chunk in self._chunks(h.split(2, 2))))
        h = h.tanh() if decoder.tanh_out else h
        return h if self._video else h[:, :, 0]

    def _up(self, decoder: Any, h: Tensor) -> Tensor:
        for level in reversed(decoder.up):
            for i, block in enumerate(level.block):
                h = self.block(block, h)
                h = self.attention(level.attn[i], h) if level.attn else h
            if hasattr(level, "upsample"):
                conv, in_time = inner(level.upsample.conv), int(_factors(level.upsample)[0])
                dropped = in_time - 1 if self.network.begins(conv) else 0  # the first frame is not repeated
                h = self.network.upsampling_layer(conv, h, in_time, dropped)
        return self.layer(decoder.conv_out, h, decoder.norm_out)
