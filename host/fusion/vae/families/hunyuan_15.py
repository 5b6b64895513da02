"""Hunyuan Video 1.5's VAE: channel RMS norms, and resampling by moving cells into and out of the channels."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import comfy.ldm.hunyuan_video.vae_refiner as stock
import comfy.ldm.models.autoencoder
from torch import Tensor

from ...replacement import Replacement
from .. import resnets
from ..adapter import Fusion, VaeAdapter
from ..network import Network, Stage, halves, unit_norm, unsupported_convolution, widening
from ..race import Entry
from ..resnets import Resnets, inner
from ..shuffles import add_repeated_, averaged, fold, join, unfold
from ..trial import NetworkTrial

KNOWN = (*resnets.KNOWN, stock.RMS_norm, stock.DnSmpl, stock.UpSmpl)
CALLED = (comfy.ldm.models.autoencoder.DiagonalGaussianRegularizer,)
SPACE, SPACE_AND_TIME, ORDER = (1, 2, 2), (2, 2, 2), "thwc"


def family(model: Any) -> str | None:
    encoder = getattr(model, "encoder", None)
    return "Hunyuan Video 1.5" if isinstance(encoder, stock.Encoder) and encoder.refiner_vae else None


def replacements(model: Any, fusion: Fusion) -> Iterator[Replacement]:
    def encode(encoder: Any, x: Tensor) -> Tensor:
        return _Run(fusion).encode(encoder, x)

    def decode(decoder: Any, z: Tensor) -> Tensor:
        return _Run(fusion).decode(decoder, z)

    if fusion.norm or fusion.conv:
        entry = partial(Entry, str(family(model)), fusion)
        trials = (NetworkTrial((13, 32, 32), entry()), NetworkTrial((4, 2, 2), entry((4, 16))))
        yield from halves(
            model, stock, (encode, decode), trials, known=KNOWN, called=CALLED, unsupported=unsupported_convolution
        )


ADAPTERS = (VaeAdapter(family, replacements),)


class _Run(Resnets):
    def __init__(self, fusion: Fusion) -> None:
        super().__init__(Network(fusion, "edge", "replicate"), unit_norm)

    def _stages(self, levels: Any) -> Iterator[Stage]:
        for level in levels:
            yield from (Stage(partial(self.block, block), widening(inner(block.conv1))) for block in level.block)
            if hasattr(level, "downsample"):
                yield Stage(partial(self._downsample, level.downsample))
            if hasattr(level, "upsample"):
                yield Stage(partial(self._upsample, level.upsample), widening(inner(level.upsample.conv)))

    def encode(self, encoder: Any, x: Tensor) -> Tensor:
        x = x[:, :, : x.shape[2] - (x.shape[2] - 1) % encoder.ffactor_temporal]
        first = Stage(partial(self.layer, encoder.conv_in), widening(inner(encoder.conv_in)))
        h = self.middle(encoder.mid, join(*self.network.stream(x, [first, *self._stages(encoder.down)])))
        h = self.layer(encoder.conv_out, h, encoder.norm_out, averaged(h, 2 * encoder.z_channels))
        latent: Tensor = encoder.regul(h.contiguous())[0]
        return latent

    def decode(self, decoder: Any, z: Tensor) -> Tensor:
        h = self.middle(decoder.mid, add_repeated_(self.layer(decoder.conv_in, z), z))
        last = Stage(partial(self.layer, decoder.conv_out, norm=decoder.norm_out))
        return join(*self.network.stream(h, [*self._stages(decoder.up), last]))

    def _downsample(self, block: Any, x: Tensor) -> Tensor:
        x, first = self.network.in_pairs(block, x) if block.tds else (x, False)
        if not x.shape[2]:
            return x
        y, factors = self.layer(block.conv, x), SPACE_AND_TIME if block.tds else SPACE
        if first:  # its cell has the same frame twice, but its shortcut averages runs of half the length
            skip = averaged(fold(x[:, :, :1], SPACE, ORDER), 8 * y.shape[1])
            alone = fold(y[:, :, [0, 0]], factors, ORDER).add_(skip)
            x, y = x[:, :, 1:], y[:, :, 1:]
        y = fold(y, factors, ORDER)
        y += averaged(fold(x, factors, ORDER), y.shape[1])
        return join(alone, y) if first else y

    def _upsample(self, block: Any, x: Tensor) -> Tensor:
        y, factors = self.layer(block.conv, x), SPACE_AND_TIME if block.tus else SPACE
        if not (block.tus and self.network.begins(block)):
            return unfold(add_repeated_(y, x), factors, ORDER)
        # The first frame stays one frame, made of the first half of each quarter of its channels.
        alone = y[:, :, :1].unflatten(1, (4, 2, -1))[:, :, 0].flatten(1, 2)
        alone = unfold(add_repeated_(alone, x[:, :, :1]), SPACE, ORDER)
        return join(alone, unfold(add_repeated_(y[:, :, 1:], x[:, :, 1:]), factors, ORDER))
