"""LTX 2's blocks, with a stream each for video and sound.

The video has a timestep for each frame. The host copies every scale, shift and gate out to each token, and here the
stream is viewed by frames instead. Like the host, this adds to the streams in place.
"""

from collections.abc import Iterator
from typing import Any

import comfy.ldm.lightricks.av_model as stock
import torch
from comfy.ldm.lightricks.model import GELU_approx
from torch import Tensor

from .....fused.transformer.add_norm import AddNorm
from .... import compat
from ...replacement import Arguments
from .. import linears
from ..adapter import BlockAdapter
from ..steps import Steps
from ..twin import Noise

EPS = 1e-6
MLPS: linears.Mlps = {(torch.nn.Sequential, GELU_approx, torch.nn.Dropout): "gelu_tanh"}
SWITCHES = ("run_vx", "run_ax", "a2v_cross_attn", "v2a_cross_attn")


def _rows(table: Tensor, timestep: Any, batch: int) -> tuple[Tensor, ...]:
    """One [B, frames, 1, C] for each row of the table. A frame may also be one token, or all."""
    given = timestep.data if isinstance(timestep, stock.CompressedTimestep) else timestep
    summed: Tensor = table.to(given.device, given.dtype) + given.reshape(batch, given.shape[1], 1, len(table), -1)
    return summed.unbind(3)


def _modulated(steps: Steps, x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    frames, scale, shift = (each.flatten(0, 1) for each in (x.unflatten(1, (scale.shape[1], -1)), scale, shift))
    return steps.add_norm(AddNorm(frames, None, None, scale, shift, EPS, False, True))[0].view(x.shape)


def _add_(steps: Steps, x: Tensor, branch: Tensor, gate: Tensor) -> None:
    frames, added = (each.unflatten(1, (gate.shape[1], -1)) for each in (x, branch))
    if x.is_contiguous() and len(gate) == len(x):
        frames = frames.flatten(0, 1)
        steps.gated(frames, added.flatten(0, 1), gate.flatten(0, 1), frames)
    else:
        frames.addcmul_(added, gate)


def _text(
    steps: Steps, attn: Any, x: Tensor, rows: Any, context: Tensor, table: Tensor | None, timestep: Any, **keywords: Any
) -> None:
    if table is None:
        x.add_(attn(steps.add_norm(AddNorm(x, eps=EPS, centred=False))[0], context=context, **keywords))
        return
    shift, scale = (table.to(x.device, x.dtype) + timestep.reshape(len(x), timestep.shape[1], 2, -1)).unbind(2)
    _add_(
        steps,
        x,
        attn(_modulated(steps, x, rows[7], rows[6]), context=context * (1 + scale) + shift, **keywords),
        rows[8],
    )


def block(
    steps: Steps,
    block: Any,
    x: tuple[Tensor, Tensor],
    v_context: Tensor,
    a_context: Tensor,
    attention_mask: Any,
    v_timestep: Any,
    a_timestep: Any,
    v_pe: Any,
    a_pe: Any,
    v_cross_pe: Any,
    a_cross_pe: Any,
    v_cross_scale_shift_timestep: Any,
    a_cross_scale_shift_timestep: Any,
    v_cross_gate_timestep: Any,
    a_cross_gate_timestep: Any,
    transformer_options: Any,
    self_attention_mask: Any,
    v_prompt_timestep: Any,
    a_prompt_timestep: Any,
) -> tuple[Tensor, Tensor]:
    (video, sound), options = x, {"transformer_options": transformer_options}
    batch, audible, adaptive = len(video), sound.numel() > 0, block.cross_attention_adaln
    with_video, with_sound, to_video, to_sound = (transformer_options.get(name, True) for name in SWITCHES)
    with_sound = with_sound and audible
    to_video, to_sound = to_video and with_video and audible, to_sound and with_sound

    # A shift, a scale and a gate for the attention, for the MLP, and in later models for the text.
    if with_video:
        v = _rows(block.scale_shift_table, v_timestep, batch)
        _add_(
            steps,
            video,
            block.attn1(_modulated(steps, video, v[1], v[0]), pe=v_pe, mask=self_attention_mask, **options),
            v[2],
        )
        table = block.prompt_scale_shift_table if adaptive else None
        _text(steps, block.attn2, video, v, v_context, table, v_prompt_timestep, mask=attention_mask, **options)
    if with_sound:
        a = _rows(block.audio_scale_shift_table, a_timestep, batch)
        _add_(steps, sound, block.audio_attn1(_modulated(steps, sound, a[1], a[0]), pe=a_pe, **options), a[2])
        table = block.audio_prompt_scale_shift_table if adaptive else None
        _text(steps, block.audio_attn2, sound, a, a_context, table, a_prompt_timestep, mask=attention_mask, **options)

    if to_video or to_sound:  # a scale and a shift for each direction, and a gate
        v_table, a_table = block.scale_shift_table_a2v_ca_video, block.scale_shift_table_a2v_ca_audio
        of_video = _rows(v_table[:4], v_cross_scale_shift_timestep, batch)
        of_sound = _rows(a_table[:4], a_cross_scale_shift_timestep, batch)
        seen = _modulated(steps, video, *of_video[2:]) if to_sound and SOUND_SEES_EARLIER_VIDEO else None
        if to_video:
            query, context = _modulated(steps, video, *of_video[:2]), _modulated(steps, sound, *of_sound[:2])
            query = block.audio_to_video_attn(query, context=context, pe=v_cross_pe, k_pe=a_cross_pe, **options)
            _add_(steps, video, query, *_rows(v_table[4:], v_cross_gate_timestep, batch))
        if to_sound:
            seen = _modulated(steps, video, *of_video[2:]) if seen is None else seen
            query = _modulated(steps, sound, *of_sound[2:])
            query = block.video_to_audio_attn(query, context=seen, pe=a_cross_pe, k_pe=v_cross_pe, **options)
            _add_(steps, sound, query, *_rows(a_table[4:], a_cross_gate_timestep, batch))
        del seen, query

    if with_video:
        _add_(steps, video, linears.mlp(steps, block.ff, MLPS, _modulated(steps, video, v[4], v[3])), v[5])
    if with_sound:
        _add_(steps, sound, block.audio_ff(_modulated(steps, sound, a[4], a[3])), a[5])
    return video, sound


def _examples(block: Any, noise: Noise) -> Iterator[Arguments]:
    whole: Arguments = {"attention_mask": None, "self_attention_mask": None}
    streams, across = [], block.audio_to_video_attn
    for side, tokens, table, attn, text in (
        ("v", 6, block.scale_shift_table, block.attn1, block.attn2),
        ("a", 3, block.audio_scale_shift_table, block.audio_attn1, block.audio_attn2),
    ):
        rows, width = table.shape
        streams.append(noise.stream(2, tokens, width))
        whole |= {
            f"{side}_context": noise(2, 4, text.to_k.in_features),
            f"{side}_timestep": noise(2, tokens, rows * width) / 4,
            f"{side}_cross_scale_shift_timestep": noise(2, tokens, 4 * width) / 4,
            f"{side}_cross_gate_timestep": noise(2, 1, width) / 4,
            f"{side}_prompt_timestep": noise(2, 1, 2 * width) / 4 if block.cross_attention_adaln else None,
            f"{side}_pe": (noise.rotations(2, tokens, attn.heads, attn.dim_head // 2), True),
            f"{side}_cross_pe": (noise.rotations(2, tokens, across.heads, across.dim_head // 2), True),
        }
    yield {"x": tuple(streams), **whole}
    by_frame = ("v_timestep", "v_cross_scale_shift_timestep", "v_cross_gate_timestep")
    yield {
        name: stock.CompressedTimestep(noise(2, 2, whole[name].shape[2]) / 4, 3, per_frame=True) for name in by_frame
    }
    yield {"attention_mask": noise(2, 1, 4), "self_attention_mask": noise(2, 6, 6)}
    yield from ({"transformer_options": {name: False}} for name in SWITCHES)


SOUND_SEES_EARLIER_VIDEO = compat.ltx2_normalises_video_once(stock)
ADAPTERS = (
    BlockAdapter(
        stock.BasicAVTransformerBlock,
        block,
        lambda steps: steps.elementwise,
        bypassed=(),
        called=(
            *("attn1", "attn2", "ff", "audio_attn1", "audio_attn2", "audio_ff"),
            *("audio_to_video_attn", "video_to_audio_attn"),
        ),
        examples=_examples,
        streams=("x",),
        passed_on=("attention_mask", "self_attention_mask", "v_pe", "a_pe", "v_cross_pe", "a_cross_pe"),
        options=SWITCHES,
        weight_centre=0,
    ),
)
