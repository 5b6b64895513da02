"""MiniMax H3's video VAE: a causal 3D CNN encoder and a transformer decoder, both of which the host runs on tiles."""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any, cast

import comfy.ldm.minimax.vae as stock
import comfy.model_management
import comfy.ops
import torch
from torch import Tensor

from .....dispatch import DISPATCHER
from .....fused.transformer.add_norm import AddNorm
from .....fused.transformer.rms_rope import RmsRope
from .....ops import activate, add_norm, rms_rope
from .... import compat
from ...attention import exact_options
from ...dit import epilogues
from ...dit.steps import Steps
from ...replacement import Replacement, StandIn
from ...run import current_run
from .. import transfer
from ..adapter import Fusion, VaeAdapter
from ..network import LAYERS, Network, group_norm, runner, unsupported_convolution
from ..race import Entry
from ..trial import NetworkTrial

KNOWN = (
    *(*LAYERS, stock.EncoderFCN3D, stock.ResnetBlock3D, stock.Downsample3D, stock.CausalConv3d),
    *(stock.TemporalIsolatedGroupNorm, comfy.ops.disable_weight_init.RMSNorm),
    *(stock.TransformerBlock, stock.Attention, stock.FeedForward),
)
FINISHED_FRAMES, TOGETHER = 4, 4
GROUP_BYTES = 1 << 30  # free memory under which tiles stay single; a group of the host's needs about a quarter of it


def family(model: Any) -> str | None:
    return "MiniMax H3" if isinstance(model, stock.MiniMaxH3VideoVAE) else None


def replacements(model: Any, fusion: Fusion) -> Iterator[Replacement]:
    """A file may hold only one half."""
    whole, entry = partial(Replacement, "", stock.MiniMaxH3VideoVAE), partial(Entry, "MiniMax H3", fusion)
    if (fusion.norm or fusion.conv) and hasattr(model, "encoder"):
        children, trial = tuple(name for name, _ in model.encoder.named_children()), NetworkTrial((5, 32, 32), entry())
        rest: dict[str, Any] = {"known": KNOWN, "unsupported": unsupported_convolution}
        yield Replacement("encoder", stock.EncoderFCN3D, _Encoder(fusion).forward, trial, children, **rest)
        yield whole(
            _encode_kept_frames, NetworkTrial((24, 32, 32)), ("encoder",), "encode_temporal", KNOWN, apart=("decoder",)
        )
    if (fusion.norm or fusion.rope) and hasattr(model, "decoder"):
        if not compat.fills_output(model):
            yield whole(_decode, NetworkTrial((2, 2, 2)), method="decode", apart=("encoder",))
        yield whole(_decode_in_groups, NetworkTrial((1, 2, 20)), method="tiled_decode", apart=("encoder",))
        trial, forward = NetworkTrial((2, 3, 4), entry((1, 16))), _Decoder(fusion).forward
        yield Replacement("decoder", stock.ViT3DDecoder, forward, trial, ("transformer_blocks",), known=KNOWN)


ADAPTERS = (VaeAdapter(family, replacements),)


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


def _encode_kept_frames(model: Any, x: Tensor, **rest: Any) -> Any:
    """The host fills the last clip up and drops its last tokens. The encoder is causal, so their frames can go."""
    tokens, clips = model.tokens_chunk_size - model.token_drop, itertools.count(1)

    def encode(clip: Tensor) -> Any:
        if tokens < 1 or next(clips) * model.clip_length < x.shape[2]:
            return model._adaptive_encode(clip)
        kept = model._adaptive_encode(clip[:, :, : 1 + (tokens - 1) * model.vae_ratio_t])
        return torch.nn.functional.pad(kept, (0, 0, 0, 0, 0, model.token_drop))

    return stock.MiniMaxH3VideoVAE.encode_temporal(StandIn(model, _adaptive_encode=encode), x, **rest)


class _Decoder:
    def __init__(self, fusion: Fusion) -> None:
        self._fusion = fusion

    def forward(self, decoder: Any, x: Tensor) -> Any:
        def table(ids: Tensor) -> Any:
            # Positions depend on the tile's shape alone, so the tiles of a decode can share one table.
            tables, grid = current_run().tables, (x.shape[2:], x.dtype, x.device)
            if grid not in tables:
                tables[grid] = decoder.pos_embed(ids[:1])
            return tables[grid]

        if (run := current_run()).options is None:
            run.options = (
                {} if run.trial else exact_options(decoder, self._fusion.settings_if(self._fusion.rope).backend)
            )
        blocks = [partial(_Blocks(self._fusion).run, decoder.transformer_blocks)]
        return stock.ViT3DDecoder.forward(StandIn(decoder, pos_embed=table, transformer_blocks=blocks), x)


class _Blocks:
    def __init__(self, fusion: Fusion) -> None:
        self._norm, self._activate = runner(add_norm, fusion, fusion.norm), runner(activate, fusion, fusion.norm)
        self._rope = runner(rms_rope, fusion, fusion.rope)
        self._steps = Steps(fusion.settings, fusion.rope, fusion.norm, current_run().trial)

    def run(self, blocks: Any, x: Tensor, table: Tensor) -> Tensor:
        """Each branch is added to the stream by the norm that follows it."""
        branch: Any = None
        gate = None
        for block in blocks:
            x, branch = self._add_norm(block.norm1, x, branch, gate)
            branch = self._attention(block.attn, table, branch)
            x, branch = self._add_norm(block.norm2, x, branch, block.scale1)
            branch = self._swiglu(block.ff.w1, branch)
            branch, gate = block.ff.w2(branch).view(x.shape), block.scale2
        return x.addcmul_(branch, comfy.model_management.cast_to(gate, x.dtype, x.device))

    def _swiglu(self, layer: Any, x: Tensor) -> Tensor:
        if (made := epilogues.with_swiglu(self._steps, [layer], x)) is not None:
            return made
        gate, value = layer(x).flatten(0, 1).chunk(2, dim=1)
        self._activate(gate, None, value, "silu")
        return cast(Tensor, gate)

    def _add_norm(self, norm: Any, x: Tensor, branch: Tensor | None, gate: Tensor | None) -> tuple[Tensor, Tensor]:
        """The stream with the branch added, and its norm."""
        gate, scale = (
            None if vector is None else comfy.model_management.cast_to(vector, x.dtype, x.device).view(1, 1, -1)
            for vector in (gate, norm.weight)
        )
        outputs = self._norm(*AddNorm(x, branch, gate, scale, None, norm.eps, centred=False))
        return x if branch is None else outputs[1], outputs[0]

    def _attention(self, attn: Any, table: Tensor, x: Tensor) -> Any:
        q, k, v = attn.to_qkv(x).view(*x.shape[:2], attn.heads, 3, attn.dim_head).unbind(3)
        self._rope(*RmsRope(q, k, table, eps=attn.norm_q.eps))
        heads_first, options = (part.transpose(1, 2) for part in (q, k, v)), current_run().options
        out = stock.optimized_attention(*heads_first, attn.heads, skip_reshape=True, transformer_options=options)
        return attn.to_out(out.nan_to_num_(0.0))


def _decode(model: Any, z: Tensor) -> Any:
    """The host's own, but with its float32 pixels made a few frames at a time. All at once, they are its peak."""
    decode, clips = stock.MiniMaxH3VideoVAE.decode, []
    if z.shape[2] == 1:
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


def _decode_in_groups(model: Any, z: Tensor, **rest: Any) -> Any:
    """The host's tile loop, in which a tile is decoded together with those that will follow it.

    With fewer than four, an H100 waits for the CPU. Four take 90 MiB more than ComfyUI's own decode does.
    """
    ratio = model.vae_ratio
    rows, columns = (
        [slice(start // ratio, (start + length) // ratio) for start, length in zip(*spans[:2], strict=True)]
        for spans in (model.split_tiles(size * ratio) for size in z.shape[-2:])
    )
    roomy = current_run().trial or (len(z) == 1 and DISPATCHER.hooks.scratch_budget(z.device) >= GROUP_BYTES)
    tiles = [z[..., row, column] for row in rows for column in columns] if roomy else []
    groups = (tiles[at : at + TOGETHER] for at in range(0, len(tiles), TOGETHER))
    followers = {_place(first): [each for each in more if each.shape == first.shape] for first, *more in groups}
    waiting: dict[tuple[Any, ...], Tensor] = {}

    def decode(tile: Tensor) -> Any:
        if _place(tile) in waiting:
            return waiting.pop(_place(tile))
        if not (others := followers.get(_place(tile))):
            return model._decode_pixels(tile)
        pixels, *later = model._decode_pixels(torch.cat([tile, *others])).split(1)
        waiting.update(zip(map(_place, others), later, strict=True))
        return pixels

    return stock.MiniMaxH3VideoVAE.tiled_decode(StandIn(model, _decode_pixels=decode), z, **rest)
