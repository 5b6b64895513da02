"""MiniMax H3's video VAE: a causal 3D CNN encoder, kept channels-last throughout, and a transformer decoder."""

from collections.abc import Iterator
from typing import Any

import comfy.ldm.minimax.vae as stock
import torch
from torch import Tensor

from ...dispatch.ops import conv3d, norm_pad, rms_rope
from ..blocks import Replacement, parameters, run_state
from . import Fusion

FAMILY = "MiniMax H3"


def matches(model: Any) -> bool:
    return isinstance(model, stock.MiniMaxH3VideoVAE)


def native() -> str | None:
    return "this ComfyUI has fused kernels of its own for it" if hasattr(stock, "_fused_norm_pad") else None


def replacements(model: Any, fusion: Fusion) -> Iterator[Replacement]:
    if fusion.norm or fusion.conv:
        encoder = _Encoder(fusion)
        yield Replacement("encoder", stock.EncoderFCN3D, encoder.whole, ("conv_in", "norm_out", "conv_out"))
        for i, level in enumerate(model.encoder.down):
            for j, block in enumerate(level.block):
                children = tuple(name for name, _ in block.named_children())
                yield Replacement(f"encoder.down.{i}.block.{j}", stock.ResnetBlock3D, encoder.resnet, children)
            if hasattr(level, "downsample"):
                yield Replacement(f"encoder.down.{i}.downsample", stock.Downsample3D, encoder.downsample, ("conv",))
    if fusion.rope:
        decoder = _Decoder(fusion)
        yield Replacement("", stock.MiniMaxH3VideoVAE, _plan_pairs, method="tiled_decode")
        yield Replacement("", stock.MiniMaxH3VideoVAE, _decode_pair, method="_decode_pixels")
        yield Replacement("decoder", stock.ViT3DDecoder, decoder.whole)
        yield Replacement("decoder.pos_embed", stock.RotaryEmbeddingND, decoder.table)
        for i in range(len(model.decoder.transformer_blocks)):
            yield Replacement(f"decoder.transformer_blocks.{i}.attn", stock.Attention, decoder.attention)


class _Encoder:
    def __init__(self, fusion: Fusion) -> None:
        self._norm, self._conv = fusion.settings_if(fusion.norm), fusion.settings_if(fusion.conv)

    def whole(self, encoder: Any, x: Tensor) -> Tensor:
        x = self._convolve(encoder.conv_in, x)
        for level in encoder.down:
            for block in level.block:
                x = block(x)
            if hasattr(level, "downsample"):
                x = level.downsample(x)
        return self._convolve(encoder.conv_out, x, encoder.norm_out).contiguous()

    def resnet(self, block: Any, x: Tensor) -> Tensor:
        shortcut = self._convolve(block.nin_shortcut, x) if hasattr(block, "nin_shortcut") else x
        return self._convolve(block.conv2, self._convolve(block.conv1, x, block.norm1), block.norm2, shortcut)

    def downsample(self, block: Any, x: Tensor) -> Tensor:
        return self._convolve(block.conv, x, far_border=int(block.space_stride == 2))

    def _convolve(
        self, conv: Any, x: Tensor, norm: Any = None, residual: Tensor | None = None, far_border: int = 0
    ) -> Tensor:
        """conv(pad(silu(norm(x)))) + residual. `far_border` is extra padding on the right and at the bottom."""
        time, height, width = conv.causal_padding
        # A single frame has only zeros before it, so the host drops the taps that would meet them.
        single = x.shape[2] == 1
        pad = (width, width + far_border, height, height + far_border, 0 if single else 2 * time)
        if norm is not None:
            with parameters(norm, x) as (scale, shift):
                x = norm_pad.run(self._norm, x, scale, shift, norm.num_groups, norm.eps, pad)
        elif any(pad):
            x = norm_pad.run(self._norm, x, None, None, 1, 0.0, pad)
        with parameters(conv, x) as (weight, bias):
            y: Tensor = conv3d.run(self._conv, x, weight[:, :, -1:] if single else weight, bias, residual, conv.stride)
        return y


class _Decoder:
    def __init__(self, fusion: Fusion) -> None:
        self._settings = fusion.settings

    def whole(self, decoder: Any, x: Tensor) -> Any:
        # Positions depend on the tile's shape alone, so the tiles of a decode can share one table.
        run_state()["grid"] = (x.shape[2:], x.dtype, x.device)
        return stock.ViT3DDecoder.forward(decoder, x)

    def table(self, embedding: Any, img_ids: Tensor) -> Any:
        state = run_state()
        grid = state.pop("grid", None)
        if grid is None:
            return stock.RotaryEmbeddingND.forward(embedding, img_ids)
        if grid not in state:
            state[grid] = stock.RotaryEmbeddingND.forward(embedding, img_ids[:1])
        return state[grid]

    def attention(self, attn: Any, x: Tensor, rotary_pos_emb: Tensor | None = None) -> Any:
        if rotary_pos_emb is None:
            return stock.Attention.forward(attn, x)
        q, k, v = attn.to_qkv(x).view(*x.shape[:2], attn.heads, 3, attn.dim_head).unbind(3)
        rms_rope.run(self._settings, q, k, rotary_pos_emb, attn.norm_q.eps)
        heads_first = (part.transpose(1, 2) for part in (q, k, v))
        return attn.to_out(stock.optimized_attention(*heads_first, attn.heads, skip_reshape=True).nan_to_num_(0.0))


def _place(tile: Tensor) -> tuple[Any, ...]:
    return tile.data_ptr(), tile.shape, tile.stride()


def _plan_pairs(model: Any, z: Tensor) -> Any:
    """Run the host's tile loop, having noted which tile will follow which.

    One tile at a time is bound by the CPU: beside an H100, a block takes 680 us to launch and 600 us to run.
    """
    ratio = model.vae_ratio
    rows, columns = (
        [slice(start // ratio, (start + length) // ratio) for start, length in zip(*spans[:2], strict=True)]
        for spans in (model.split_tiles(size * ratio) for size in z.shape[-2:])
    )
    tiles = [z[..., row, column] for row in rows for column in columns] if len(z) == 1 else []
    state = run_state()
    state["partners"] = {_place(a): b for a, b in zip(tiles[::2], tiles[1::2], strict=False) if a.shape == b.shape}
    state["decoded"] = {}
    try:
        return stock.MiniMaxH3VideoVAE.tiled_decode(model, z)
    finally:
        del state["partners"], state["decoded"]


def _decode_pair(model: Any, z: Tensor) -> Any:
    """Decode a tile together with its partner, and keep the partner's pixels for when the loop asks for them."""
    state, decode = run_state(), stock.MiniMaxH3VideoVAE._decode_pixels
    if _place(z) in state.get("decoded", ()):
        return state["decoded"].pop(_place(z))
    partner = state.get("partners", {}).get(_place(z))
    if partner is None:
        return decode(model, z)
    pixels, state["decoded"][_place(partner)] = decode(model, torch.cat([z, partner])).split(1)
    return pixels
