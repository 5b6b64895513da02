"""LTX-Video's VAE: pixel norms, scaled and shifted by a timestep in the decoder, whose convolutions look ahead.

The host's caches make its chunks one pass over the clip, so Sear is free to cut them differently. That is not so in a
decoder that injects noise, which the host draws anew for each of its chunks.
"""

import threading
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import comfy.ldm.lightricks.vae.causal_video_autoencoder as stock
import comfy.model_management
import torch
from torch import Tensor

from ...replacement import Replacement
from .. import transfer
from ..adapter import Fusion, VaeAdapter
from ..network import LAYERS, Network, Norm, Stage, halves, unsupported_convolution, widening
from ..race import Entry
from ..shuffles import averaged, fold, join, unfold
from ..trial import NetworkTrial

KNOWN = (
    *(*LAYERS, stock.PixelNorm, stock.CausalConv3d, stock.SpaceToDepthDownsample, stock.DepthToSpaceUpsample),
    *(stock.UNetMidBlock3D, stock.ResnetBlock3D),
)
CALLED = (stock.PixArtAlphaCombinedTimestepSizeEmbeddings, stock.LayerNorm)
ORDER, PATCH_ORDER = "cthw", "ctwh"


def family(model: Any) -> str | None:
    return "LTX" if isinstance(model, stock.VideoVAE) else None


def replacements(model: Any, fusion: Fusion) -> Iterator[Replacement]:
    def encode(encoder: Any, sample: Tensor, device: torch.device | None = None) -> Tensor:
        return _Run(fusion, "edge").encode(encoder, sample, device or sample.device)

    def decode(decoder: Any, sample: Tensor, timestep: Any = None, output_buffer: Tensor | None = None) -> Tensor:
        return _Run(fusion, "edge", causal=decoder.causal).decode(decoder, sample, timestep, output_buffer)

    if fusion.norm or fusion.conv:
        trials = (
            NetworkTrial((17, 64, 64), Entry("LTX", fusion), _clear_caches),
            NetworkTrial((3, 2, 2), Entry("LTX", fusion, (8, 32)), _clear_caches),
        )
        rest = {"method": "forward_orig", "known": KNOWN, "called": CALLED, "unsupported": _unsupported}
        yield from halves(model, stock, (encode, decode), trials, **rest)


ADAPTERS = (VaeAdapter(family, replacements),)


def _clear_caches(half: Any) -> None:
    for module in half.modules():
        getattr(module, "temporal_cache_state", {}).pop(threading.get_ident(), None)


def _unsupported(module: Any) -> str | None:
    if isinstance(module, (stock.Encoder, stock.Decoder)) and not isinstance(module.conv_norm_out, stock.PixelNorm):
        return "has another norm than PixelNorm"
    if isinstance(module, stock.Encoder) and module.latent_log_var not in ("per_channel", "uniform", "constant"):
        return "predicts no variance"
    return unsupported_convolution(module)


def _embedded(embedder: Any, timestep: Tensor, x: Tensor) -> Tensor:
    embedding: Tensor = embedder(timestep.flatten(), None, None, batch_size=len(x), hidden_dtype=x.dtype)
    return embedding.view(len(x), -1)


def _pixel_norms(norms: list[Any], table: Tensor, embedding: Tensor | None) -> list[Norm]:
    """`table` has a shift and then a scale for each norm, to which a timestep's embedding is added."""
    if embedding is None:
        return [Norm(None, None, "rms", 1, norm.eps, True) for norm in norms]
    rows = (table.to(embedding) + embedding.view(len(embedding), *table.shape)).transpose(0, 1).contiguous()
    return [Norm(1 + rows[2 * i + 1], rows[2 * i], "rms", 1, norm.eps, True) for i, norm in enumerate(norms)]


def _noised(x: Tensor, scales: Tensor) -> Tensor:
    """Like the host, it draws a plane of noise also for a chunk that has no frames."""
    return x.add_((torch.randn(x.shape[-2:], device=x.device, dtype=x.dtype) * scales.to(x))[:, None])


class _Run(Network):
    def encode(self, encoder: Any, x: Tensor, device: torch.device) -> Tensor:
        def enter(x: Tensor) -> Tensor:
            patch = (1, encoder.patch_size, encoder.patch_size)
            return self.layer(encoder.conv_in.conv, fold(x.to(device), patch, PATCH_ORDER))

        norm = Norm(None, None, "rms", 1, encoder.conv_norm_out.eps, True)
        stages = [
            Stage(enter, widening(encoder.conv_in)),
            *self._stages(encoder.down_blocks, None, x),
            Stage(partial(self.layer, encoder.conv_out.conv, norm=norm)),
        ]
        moments = join(*self.stream(x, stages, stock.get_max_chunk_size(device))).contiguous()
        if encoder.latent_log_var == "per_channel":
            return moments
        means, variance = moments[:, :-1], moments[:, -1:]
        variance = variance if encoder.latent_log_var == "uniform" else torch.full_like(variance, -30)
        return torch.cat([means, variance.expand_as(means)], dim=1)

    def decode(self, decoder: Any, z: Tensor, timestep: Any, pixels: Tensor | None) -> Tensor:
        scaled = embedding = None
        if decoder.timestep_conditioning:
            scaled = timestep * decoder.timestep_scale_multiplier.to(z)
            embedding = _embedded(decoder.last_time_embedder, scaled, z)
        (norm,) = _pixel_norms([decoder.conv_norm_out], decoder.last_scale_shift_table, embedding)
        blocks = [list(self._stages([block], scaled, z)) for block in decoder.up_blocks]
        blocks[0].insert(0, Stage(partial(self.layer, decoder.conv_in.conv), widening(decoder.conv_in)))
        blocks.append([Stage(partial(self.layer, decoder.conv_out.conv, norm=norm))])
        if pixels is None:
            device = comfy.model_management.intermediate_device()
            pixels = torch.empty(decoder.decode_output_shape(z.shape), dtype=z.dtype, device=device)
        if any(getattr(module, "inject_noise", False) for module in decoder.modules()):
            chunks = self._in_the_hosts_chunks(z, blocks, stock.get_max_chunk_size(z.device))
        else:
            chunks = self.stream(z, [stage for block in blocks for stage in block], stock.get_max_chunk_size(z.device))
        patch = (1, decoder.patch_size, decoder.patch_size)
        return transfer.fill(pixels, (unfold(chunk, patch, PATCH_ORDER) for chunk in chunks))

    def _in_the_hosts_chunks(self, z: Tensor, blocks: list[list[Stage]], chunk_bytes: int) -> Iterator[Tensor]:
        """It cuts each block's output evenly, and takes one chunk through all later blocks before the next."""
        waiting = [(0, z, False)]
        while waiting:
            at, x, self.more = waiting.pop()
            for stage in blocks[at]:
                x = stage.run(x)
            if x.shape[2] and at + 1 == len(blocks):
                yield x
            elif x.shape[2]:
                chunks = reversed(x.chunk(-(-x.nbytes // chunk_bytes), dim=2))
                waiting += [(at + 1, chunk, self.more or i > 0) for i, chunk in enumerate(chunks)]

    def _stages(self, blocks: Iterable[Any], timestep: Tensor | None, x: Tensor) -> Iterator[Stage]:
        for block in blocks:
            if isinstance(block, stock.UNetMidBlock3D):
                embedding = None if timestep is None else _embedded(block.time_embedder, timestep, x)
                yield from (self._resnet_stage(resnet, embedding) for resnet in block.res_blocks)
            elif isinstance(block, stock.ResnetBlock3D):
                yield self._resnet_stage(block, None)
            elif isinstance(block, stock.SpaceToDepthDownsample):
                yield Stage(partial(self._downsample, block))
            elif isinstance(block, stock.DepthToSpaceUpsample):
                yield Stage(partial(self._upsample, block), widening(block.conv))
            else:
                yield Stage(partial(self.layer, block.conv))

    def _resnet_stage(self, block: Any, embedding: Tensor | None) -> Stage:
        norms = _pixel_norms([block.norm1, block.norm2], block.scale_shift_table, embedding)
        return Stage(partial(self._resnet, block, norms), widening(block.conv1))

    def _resnet(self, block: Any, norms: list[Norm], x: Tensor) -> Tensor:
        first, second = block.conv1.conv, block.conv2.conv
        h = self.layer(first, x, norms[0])
        h = self.prepare(second, _noised(h, block.per_channel_scale1) if block.inject_noise else h, norms[1])
        if block.in_channels != block.out_channels:
            x = self.layer(block.conv_shortcut, block.norm3(x))
        h = self.convolve(second, h, self._in_step(block, x, behind=2))
        return _noised(h, block.per_channel_scale2) if block.inject_noise else h

    def _in_step(self, block: Any, x: Tensor, behind: int) -> Tensor:
        """A shortcut's frames for a path that has this many convolutions, each a frame behind if it looks ahead."""
        return self.release(block, x, lambda length: max(length - behind, 0) if self.looking_ahead else length)

    def _downsample(self, block: Any, x: Tensor) -> Tensor:
        if block.stride[0] == 2:
            x, first = self.in_pairs(block, x)
            x = join(x[:, :, :1], x) if first else x
        if not x.shape[2]:
            return x
        y = fold(self.layer(block.conv.conv, x), block.stride, ORDER)
        return y.add_(averaged(fold(x, block.stride, ORDER), y.shape[1]))

    def _upsample(self, block: Any, x: Tensor) -> Tensor:
        y = self.layer(block.conv.conv, x)
        skip = self._in_step(block, x, behind=1) if block.residual else None
        if not y.shape[2]:
            return y
        if skip is not None:
            y.unflatten(1, (-1, skip.shape[1])).add_(skip[:, None])
        return unfold(y, block.stride, ORDER)[:, :, int(block.stride[0] == 2 and self.begins(block)) :]
