"""Chooses a tile for conv3d.cu, and starts it."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from ..runtime.card import multiprocessors
from ..runtime.launch_cuda import Kernel, tensor_map
from ..wgmma.launch import launch
from ..wgmma.tiles import CLUSTER, Tile, waves, widest_divisor, width_for
from .channels_last import channels_last, dense_frames, empty_clip
from .conv3d import Conv

MOST_SUMS, LEAST_STAGES = 192, 4  # the first is of one thread
_filters = Kernel("conv/filters.cu", "filters", "", 128)


class Layout(NamedTuple):
    tile: Tile
    blocks_across: int
    tiles_across: int
    pairs: int  # of tiles, in one frame
    column_tiles: int


def _box(blocks: int, across: int, taps: tuple[int, int]) -> tuple[int, int]:
    """The pixels that a tile reads."""
    return 16 * blocks // across + taps[0] - 1, 8 * across + taps[1] - 1


def _arrangements(blocks: int) -> list[int]:
    return [across for across in (2, 4, 1) if across <= 2 * blocks]


@functools.cache
def _tile(dtype: torch.dtype, inputs: int, width: int, blocks: int, taps: tuple[int, int], doubled: bool) -> Tile:
    boxes = (_box(blocks, across, taps) for across in _arrangements(blocks))
    tile = Tile("dense", dtype, width, blocks, 128, taps=taps, halo=max(h * w for h, w in boxes) - 128 * blocks)
    tile = tile._replace(terms=2, operands=torch.float16) if doubled else tile
    return tile if -inputs % 64 < 32 and tile.stages >= LEAST_STAGES else tile._replace(depth=64)


@functools.lru_cache(maxsize=1024)
def layout_for(
    dtype: torch.dtype, weight: tuple[int, ...], out: tuple[int, ...], processors: int, doubled: bool = False
) -> Layout:
    """The one that ends soonest, in which a tile of half the rows takes a little more than half the time."""
    (b, n, t, h, w), taps, width, options = out, (weight[3], weight[4]), width_for(out[1]), []
    if doubled:
        n, h, w, taps, width = 4 * n, h // 2, w // 2, (2, 2), widest_divisor(n)
    for blocks in (each for each in (2, 1) if each * width <= 2 * MOST_SUMS):
        tile = _tile(dtype, weight[1], width, blocks, taps, doubled)
        for across in _arrangements(blocks):
            tiles_across, down = -(-w // (8 * across)), -(-h * across // (16 * blocks))
            pairs, column_tiles = -(-tiles_across * down // CLUSTER), -(-n // width)
            time = waves(b * t * pairs * column_tiles, processors) * (blocks + 0.25)
            options.append((time, Layout(tile, across, tiles_across, pairs, column_tiles)))
    return min(options, key=lambda option: option[0])[1]


def _in_reading_order(weight: Tensor, chunk: int) -> Tensor:
    n, c, kt, kh, kw = weight.shape
    out = weight.new_empty((n, kt * -(-c // chunk) * kh * kw * chunk))
    _filters(weight.device, n * kt, (), (weight, out), c, kt, kh, kw, chunk, *weight.stride())
    return out


def _launch(call: Conv, layout: Layout, frames: int, filters: Tensor, gain: Tensor | None, ends: list[bytes]) -> None:
    """`ends` are the maps of the result and the residual."""
    (tile, across, tiles_across, pairs, column_tiles), (b, c, t) = layout, call.x.shape[:3]
    chunk, (n, _, kt), carried = tile.depth // 2, call.weight.shape[:3], call.carried
    box = 1, 1, *_box(tile.blocks, across, tile.taps), chunk
    inputs = [dense_frames(clip) for clip in (call.x, *carried)]  # a map alone would not keep a copy alive
    clips = [tensor_map(clip.permute(0, 2, 3, 4, 1), *box) for clip in inputs]
    maps = [clips[0], *[clips[0], *clips][-2:], tensor_map(filters, tile.width // CLUSTER, chunk), *ends]
    launch(
        "conv/conv3d.cu", "conv", tile, filters.device, maps, [call.bias, gain], b * pairs * frames * column_tiles,
        column_tiles, frames, pairs, tiles_across, across.bit_length() - 1, c, n, t, kt, call.stride[0], call.zeros,
        call.zeros + len(carried), call.residual is not None,
    )  # fmt: skip


def _output(call: Conv) -> Tensor:
    """The copy engine needs each pixel to start at a multiple of 16 bytes, so there may be gaps between them."""
    n = len(call.weight)
    return empty_clip(call.x, len(call.x), n + -n % 8, *call.output_size)[:, :n] if n % 8 else call.empty_output()


def conv3d(call: Conv) -> Tensor:
    out = _output(call)
    layout = layout_for(out.dtype, call.weight.shape, out.shape, multiprocessors(out.device))
    residual, panel = out, layout.tile.panel
    if call.residual is not None:
        residual = out.copy_(call.residual) if out.shape[1] % 8 else channels_last(call.residual)
    outputs = [tensor_map(clip.permute(0, 2, 3, 4, 1), 1, 1, 8, 8, panel) for clip in (out, residual)]
    _launch(call, layout, out.shape[2], _in_reading_order(call.weight, layout.tile.depth // 2), None, outputs)
    return channels_last(out)


def doubled(call: Conv) -> Tensor:
    from .cells_triton import cells  # the other convolutions need no Triton

    out = call.empty_output()
    layout = layout_for(out.dtype, call.weight.shape, out.shape, multiprocessors(out.device), True)
    (x, filters, gain), (_, n, frames, h, w) = cells(call, layout.tile.depth // 2), out.shape
    output = tensor_map(out.permute(0, 2, 3, 4, 1).view(-1, h // 2, 2, w // 2, 2 * n), 1, 8, 1, 8, layout.tile.panel)
    _launch(Conv(x, call.weight, call.bias, None, call.stride), layout, frames, filters, gain, [output, output])
    return out
