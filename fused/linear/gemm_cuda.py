"""Chooses a tile for gemm.cu, and starts it. Every matrix has rows that are aligned to 16 bytes, at any stride."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from ..runtime import launcher
from ..runtime.card import multiprocessors
from ..runtime.launch_cuda import tensor_map
from ..wgmma.launch import launch
from ..wgmma.tiles import CLUSTER, Tile, waves, width_for
from .dense import Dense
from .reference import Codes

BAND_ROWS = 2048
# Beside the rule's own. Each is one more kernel to compile.
OTHER_WIDTHS = (256, 224, 192)
SPARSE_TOKENS = 192  # the widest tile that leaves registers for 256 of W's rows, and so reads x half as often
_compress = launcher("linear.sparse_triton", "compress")


def width_of(m: int, n: int, processors: int) -> int:
    """The rule's, unless another leaves fewer multiprocessors idle in the last wave. A tile also costs 32 columns."""

    def time(width: int) -> int:
        return waves(-(-m // (128 * CLUSTER)) * -(-n // width), processors) * (width + 32)

    return min((width_for(n), *(OTHER_WIDTHS if n > 1024 else ())), key=time)


@functools.lru_cache(maxsize=1024)
def _layout(tile: Tile, m: int, count: int, k: int, size: int) -> tuple[tuple[int, ...], ...]:
    """The boxes of the rows, of the columns and of the result, and then the counts of tiles and steps."""
    row_tiles, column_tiles = -(-m // (tile.rows * CLUSTER)), -(-count // tile.out_width)
    band, steps = BAND_ROWS // (tile.rows * CLUSTER), -(-k * size // tile.depth)
    return (
        (tile.rows, tile.row_bytes // size),
        (tile.width // CLUSTER, tile.depth // size),
        (tile.width, 64) if tile.kind == "sparse" else (64, tile.panel),
        (row_tiles * column_tiles, row_tiles, column_tiles, band, steps),
    )


def _multiply(
    tile: Tile,
    out: Tensor,
    rows: Tensor,
    columns: Sequence[Tensor],
    tensors: Sequence[Tensor | None],
    residual: Tensor | None = None,
    kept: Tensor | None = None,
) -> None:
    of_rows, of_columns, of_result, counts = _layout(tile, rows.shape[0], *columns[0].shape, rows.element_size())
    first, result = tensor_map(columns[0], *of_columns), tensor_map(out, *of_result)
    maps = (
        tensor_map(rows, *of_rows),
        first,
        first if len(columns) == 1 else tensor_map(columns[1], *of_columns),
        result,
        result if residual is None else tensor_map(residual, *of_result),
        result if kept is None else tensor_map(kept, tile.rows // 64, 128),
    )
    launch("linear/gemm.cu", "gemm", tile, out.device, maps, tensors, *counts, *out.shape, residual is not None)


@functools.lru_cache(maxsize=1024)
def _tile(m: int, n: int, dtype: torch.dtype, device: torch.device, int8: bool, paired: bool) -> Tile:
    width, terms = width_of(m, n << paired, multiprocessors(device)), 4 if int8 else 1 + paired
    return Tile("int8" if int8 else "dense", dtype, width + width % 32 * paired, 1, 128, terms, paired=paired)


def dense_tile(out: Tensor, paired: bool = False) -> Tile:
    return _tile(*out.shape, out.dtype, out.device, False, paired)


def dense(call: Dense) -> None:
    weights = [call.weight] if call.value_weight is None else [call.weight, call.value_weight]
    _multiply(
        dense_tile(call.out, len(weights) > 1), call.out, call.x, weights, (None, None, call.bias, call.value_bias)
    )


def int8_tile(out: Tensor) -> Tile:
    return _tile(*out.shape, out.dtype, out.device, True, False)


def int8(out: Tensor, x: Codes, weight: Codes, residual: Tensor | None = None, gate: Tensor | None = None) -> None:
    _multiply(int8_tile(out), out, x.values, [weight.values], (x.terms, weight.terms, None, gate), residual)


def sparse_tile(out: Tensor) -> Tile:
    width = width_for(len(out)) if len(out) <= 512 else SPARSE_TOKENS
    return Tile("sparse", out.dtype, width, 2 if width <= SPARSE_TOKENS else 1, 128)


def sparse(out: Tensor, x: Tensor, raw: Tensor, type_name: str, bias: Tensor | None) -> None:
    (values, kept), x = _compress(raw, type_name, x.dtype), x.clone() if x.data_ptr() % 16 else x
    _multiply(sparse_tile(out), out, values, [x], (None, None, bias, None), kept=kept)
