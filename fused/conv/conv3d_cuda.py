"""Chooses a tile for conv3d.cu, and starts it."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from ..runtime.card import multiprocessors
from ..runtime.launch_cuda import Kernel, tensor_map
from ..wgmma.launch import launch
from ..wgmma.tiles import CLUSTER, Tile, waves, width_for
from .channels_last import channels_last, dense_frames
from .conv3d import Conv

MOST_SUMS, LEAST_STAGES = 192, 4  # the first is of one thread
_filters = Kernel("conv/filters.cu", "filters", "", 128)


class Layout(NamedTuple):
    tile: Tile
    blocks_across: int
    tiles_across: int
    pairs: int  # of tiles, in one frame


def _box(blocks: int, across: int, taps: tuple[int, int]) -> tuple[int, int]:
    """The pixels that a tile reads."""
    return 16 * blocks // across + taps[0] - 1, 8 * across + taps[1] - 1


def _arrangements(blocks: int) -> list[int]:
    return [across for across in (2, 4, 1) if across <= 2 * blocks]


@functools.cache
def tile_for(dtype: torch.dtype, inputs: int, width: int, blocks: int, taps: tuple[int, int]) -> Tile:
    boxes = (_box(blocks, across, taps) for across in _arrangements(blocks))
    tile = Tile("dense", dtype, width, blocks, 128, taps=taps, halo=max(h * w for h, w in boxes) - 128 * blocks)
    return tile if -inputs % 64 < 32 and tile.stages >= LEAST_STAGES else tile._replace(depth=64)


@functools.lru_cache(maxsize=1024)
def layout_for(dtype: torch.dtype, weight: tuple[int, ...], out: tuple[int, ...], processors: int) -> Layout:
    """The one that ends soonest, in which a tile of half the rows takes a little more than half the time."""
    (b, n, t, h, w), width, options = out, width_for(out[1]), []
    for blocks in (each for each in (2, 1) if each * width <= 2 * MOST_SUMS):
        for across in _arrangements(blocks):
            tiles_across, down = -(-w // (8 * across)), -(-h * across // (16 * blocks))
            pairs, tile = (
                -(-tiles_across * down // CLUSTER),
                tile_for(dtype, weight[1], width, blocks, (weight[3], weight[4])),
            )
            time = waves(b * t * pairs * -(-n // width), processors) * (blocks + 0.25)
            options.append((time, Layout(tile, across, tiles_across, pairs)))
    return min(options, key=lambda option: option[0])[1]


def _in_reading_order(weight: Tensor, chunk: int) -> Tensor:
    n, c, kt, kh, kw = weight.shape
    out = weight.new_empty((n, kt * -(-c // chunk) * kh * kw * chunk))
    _filters(weight.device, n * kt, (), (weight, out), c, kt, kh, kw, chunk, *weight.stride())
    return out


def conv3d(call: Conv) -> Tensor:
    x, out = dense_frames(call.x), call.empty_output()
    (b, n, frames), (c, t), device = out.shape[:3], x.shape[1:3], x.device
    tile, across, tiles_across, pairs = layout_for(x.dtype, call.weight.shape, out.shape, multiprocessors(device))
    chunk, column_tiles, carried = tile.depth // 2, -(-n // tile.width), [dense_frames(each) for each in call.carried]
    filters = _in_reading_order(call.weight, chunk)
    residual = out if call.residual is None else channels_last(call.residual)
    box = 1, 1, *_box(tile.blocks, across, tile.taps), chunk
    clips = [tensor_map(clip.permute(0, 2, 3, 4, 1), *box) for clip in (x, *carried)]
    maps = [
        clips[0], *[clips[0], *clips][-2:], tensor_map(filters, tile.width // CLUSTER, chunk),
        *(tensor_map(clip.permute(0, 2, 3, 4, 1), 1, 1, 8, 8, tile.panel) for clip in (out, residual)),
    ]  # fmt: skip
    launch(
        "conv/conv3d.cu", "conv", tile, device, maps, [call.bias], b * pairs * frames * column_tiles, column_tiles,
        frames, pairs, tiles_across, across.bit_length() - 1, c, n, t, call.weight.shape[2], call.stride[0], call.zeros,
        call.zeros + len(carried), call.residual is not None,
    )  # fmt: skip
    return out
