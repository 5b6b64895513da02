"""MiniMax H3's video VAE: a causal 3D CNN encoder and a transformer decoder, both of which the host runs on tiles."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import comfy.ldm.minimax.vae as stock
import comfy.model_management
import comfy.ops
import torch
from torch import Tensor

from .....dispatch import DISPATCHER
from .....fused.transformer.add_norm import AddNorm
from .....fused.transformer.rms_rope import RmsRope
from .....ops import activate, add_norm, rms_rope
from ...patch import StandIn, run_state
from ...refusals import CALLED, LAYER, Known, Replacement
from .. import transfer
from ..network import LAYERS, Fusion, Network, group_norm, unsupported_convolution

KNOWN: Known = {
    **LAYERS,
    comfy.ops.disable_weight_init.Linear: CALLED,
    comfy.ops.disable_weight_init.RMSNorm: LAYER,
    **dict.fromkeys((stock.EncoderFCN3D, stock.ResnetBlock3D, stock.Downsample3D, stock.CausalConv3d), ("x",)),
    **dict.fromkeys((stock.TemporalIsolatedGroupNorm, stock.FeedForward), ("x",)),
    **dict.fromkeys((stock.TransformerBlock, stock.Attention), ("x, rotary_pos_emb",)),
}
FINISHED_FRAMES = 4
PAIR_BYTES = 1 << 30  # free memory under which tiles stay single; a pair of the host's needs about a fifth of it


def family(model: Any) -> str | None:
    return "MiniMax H3" if isinstance(model, stock.MiniMaxH3VideoVAE) else None


def native(model: Any) -> bool:
    return hasattr(stock, "_fused_norm_pad")


def replacements(model: Any, fusion: Fusion) -> Iterator[Replacement]:
    whole = partial(Replacement, "", stock.MiniMaxH3VideoVAE)
    if fusion.norm or fusion.conv:
        children = tuple(name for name, _ in model.encoder.named_children())
        encode = _Encoder(fusion).forward
        yield Replacement("encoder", stock.EncoderFCN3D, encode, children, "forward", KNOWN, unsupported_convolution)
        yield whole(_encode_kept_frames, ("encoder",), "encode_temporal", KNOWN)
    if fusion.norm or fusion.rope:
        yield whole(_decode, method="decode")
        yield whole(_plan_pairs, method="tiled_decode")
        yield whole(_decode_pair, method="_decode_pixels")
        yield Replacement("decoder", stock.ViT3DDecoder, _Decoder(fusion).forward, ("transformer_blocks",), known=KNOWN)


class _Encoder:
    def __init__(self, fusion: Fusion) -> None:
        self._fusion = fusion

    def forward(self, encoder: Any, x: Tensor) -> Tensor:
        network = Network(self._fusion, border="reflect")
        x = network.layer(encoder.conv_in, x)
        for level in encoder.down:
            for block in level.block:
                first, second = group_norm(block.norm1, x, "frame"), group_norm(block.norm2, x, "frame")
                shortcut = getattr(block, "nin_shortcut", None)
                x = network.residual_block(x, (first, block.conv1), (second, block.conv2), shortcut)
            if hasattr(level, "downsample"):
                conv, far = level.downsample.conv, int(level.downsample.space_stride == 2)
                x = network.prepare(conv, x, pad=(0, far, 0, far))
                x = network.convolve(conv, x)
        return network.layer(encoder.conv_out, x, group_norm(encoder.norm_out, x, "frame")).contiguous()


def _encode_kept_frames(model: Any, x: Tensor) -> Any:
    """The host fills the last clip up and drops its last tokens. The encoder is causal, so their frames can go."""
    tokens = model.tokens_chunk_size - model.token_drop
    if tokens < 1:
        return stock.MiniMaxH3VideoVAE.encode_temporal(model, x)
    *clips, last = x.split(model.clip_length, 2)
    frames = [min(i, last.shape[2] - 1) for i in range(1 + (tokens - 1) * model.vae_ratio_t)]
    return torch.cat([model._adaptive_encode(clip) for clip in (*clips, last[:, :, frames])], dim=2)


class _Decoder:
    def __init__(self, fusion: Fusion) -> None:
        self._norm, self._rope = fusion.settings_if(fusion.norm), fusion.settings_if(fusion.rope)

    def forward(self, decoder: Any, x: Tensor) -> Any:
        def table(ids: Tensor) -> Any:
            # Positions depend on the tile's shape alone, so the tiles of a decode can share one table.
            state, grid = run_state(), (x.shape[2:], x.dtype, x.device)
            if grid not in state:
                state[grid] = decoder.pos_embed(ids[:1])
            return state[grid]

        blocks = [partial(self._blocks, decoder.transformer_blocks)]
        return stock.ViT3DDecoder.forward(StandIn(decoder, pos_embed=table, transformer_blocks=blocks), x)

    def _blocks(self, blocks: Any, x: Tensor, table: Tensor) -> Tensor:
        """Each branch is added to the stream by the norm that follows it."""
        branch: Any = None
        gate = None
        for block in blocks:
            x, branch = self._add_norm(block.norm1, x, branch, gate)
            branch = self._attention(block.attn, table, branch)
            x, branch = self._add_norm(block.norm2, x, branch, block.scale1)
            branch, value = block.ff.w1(branch).flatten(0, 1).chunk(2, dim=1)
            activate.run(self._norm, branch, None, value, "silu")
            branch, gate = block.ff.w2(branch).view(x.shape), block.scale2
            del value
        return x.addcmul_(branch, comfy.model_management.cast_to(gate, x.dtype, x.device))

    def _add_norm(self, norm: Any, x: Tensor, branch: Tensor | None, gate: Tensor | None) -> tuple[Tensor, Tensor]:
        """The stream with the branch added, and its norm."""
        gate, scale = (
            None if vector is None else comfy.model_management.cast_to(vector, x.dtype, x.device).view(1, 1, -1)
            for vector in (gate, norm.weight)
        )
        outputs = add_norm.run(self._norm, *AddNorm(x, branch, gate, scale, None, norm.eps, centred=False))
        return x if branch is None else outputs[1], outputs[0]

    def _attention(self, attn: Any, table: Tensor, x: Tensor) -> Any:
        q, k, v = attn.to_qkv(x).view(*x.shape[:2], attn.heads, 3, attn.dim_head).unbind(3)
        rms_rope.run(self._rope, *RmsRope(q, k, table, eps=attn.norm_q.eps))
        heads_first = (part.transpose(1, 2) for part in (q, k, v))
        return attn.to_out(stock.optimized_attention(*heads_first, attn.heads, skip_reshape=True).nan_to_num_(0.0))


def _decode(model: Any, z: Tensor) -> Any:
    """The host's own, but with its float32 pixels made a few frames at a time. All at once, they are its peak."""
    decode, clips = stock.MiniMaxH3VideoVAE.decode, []
    if z.shape[2] == 1 or not transfer.output_waits():
        return decode(model, z)

    def keep_and_return_nothing(latent: Tensor) -> Tensor:
        clips.append(model.decode_temporal(latent))
        return clips[0][:, :, :0]

    def finished(frames: Tensor) -> Any:
        return decode(StandIn(model, decode_temporal=lambda _: frames), z)

    decode(StandIn(model, decode_temporal=keep_and_return_nothing), z)
    return transfer.collect(map(finished, clips[0].split(FINISHED_FRAMES, 2)))


def _place(tile: Tensor) -> tuple[Any, ...]:
    return tile.data_ptr(), tile.shape, tile.stride()


def _plan_pairs(model: Any, z: Tensor) -> Any:
    """Run the host's tile loop, having noted which tile will follow which.

    One tile at a time leaves a fast GPU waiting for the CPU, and more than two would need more memory than stock.
    """
    ratio = model.vae_ratio
    rows, columns = (
        [slice(start // ratio, (start + length) // ratio) for start, length in zip(*spans[:2], strict=True)]
        for spans in (model.split_tiles(size * ratio) for size in z.shape[-2:])
    )
    roomy = len(z) == 1 and DISPATCHER.hooks.scratch_budget(z.device) >= PAIR_BYTES
    tiles = [z[..., row, column] for row in rows for column in columns] if roomy else []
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
