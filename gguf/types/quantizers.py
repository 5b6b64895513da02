"""Quantising a tensor in torch. `search.py` finds the numbers, and each packer here is the inverse of a decoder."""

from collections.abc import Callable

import torch
from torch import Tensor

from .blocks import BLOCK_TYPES
from .search import Blocks, Grid, search

CHUNK_WEIGHTS = {"cpu": 1 << 17, "gpu": 1 << 22}  # on a CPU, a chunk's temporaries stay in its cache
# A column of no importance still counts for this share of the most important, or its weights could become anything.
LEAST_IMPORTANCE = 1e-6


def _joined(fields: Tensor, bits: int) -> Tensor:
    """[..., 8 // bits, n] into bytes [..., n], lowest field first. Higher bits are dropped."""
    shifts = torch.arange(0, 8, bits, dtype=fields.dtype, device=fields.device)[:, None]
    return ((fields & ((1 << bits) - 1)) << shifts).sum(-2, dtype=fields.dtype).flatten(1)


def _runs(values: Tensor, bits: int, run: int) -> Tensor:
    """Each `run` bytes hold as many runs of that many values as a byte has fields."""
    return _joined(values.unflatten(1, (-1, 8 // bits, run)), bits)


def _half(number: Tensor) -> Tensor:
    return number.contiguous().view(torch.uint8)


def _q4_0(b: Blocks) -> list[Tensor]:
    return [_half(b.d), _runs(b.codes, 4, 16)]


def _q4_1(b: Blocks) -> list[Tensor]:
    return [_half(b.d), _half(-b.dmin), _runs(b.codes, 4, 16)]


def _q5_0(b: Blocks) -> list[Tensor]:
    return [_half(b.d), _runs(b.codes >> 4, 1, 1), _runs(b.codes, 4, 16)]


def _q5_1(b: Blocks) -> list[Tensor]:
    return [_half(b.d), _half(-b.dmin), _runs(b.codes >> 4, 1, 1), _runs(b.codes, 4, 16)]


def _q8_0(b: Blocks) -> list[Tensor]:
    return [_half(b.d), (b.codes - 127) & 255]


def _q2_k(b: Blocks) -> list[Tensor]:
    return [b.scales + 16 * b.minima, _runs(b.codes, 2, 32), _half(b.d), _half(b.dmin)]


def _q3_k(b: Blocks) -> list[Tensor]:
    scales = b.scales + 32
    return [
        _runs(b.codes >> 2, 1, 32),
        _runs(b.codes, 2, 32),
        _runs(scales, 4, 8),
        _runs(scales >> 4, 2, 4),
        _half(b.d),
    ]


def _k_head(b: Blocks) -> list[Tensor]:
    """The last four groups' integers keep their top two bits above the first four's."""
    (scales, late_scales), (minima, late_minima) = b.scales.chunk(2, 1), b.minima.chunk(2, 1)
    early = scales + 64 * (late_scales >> 4), minima + 64 * (late_minima >> 4)
    return [_half(b.d), _half(b.dmin), *early, late_scales % 16 + 16 * (late_minima % 16)]


def _q4_k(b: Blocks) -> list[Tensor]:
    return [*_k_head(b), _runs(b.codes, 4, 32)]


def _q5_k(b: Blocks) -> list[Tensor]:
    return [*_k_head(b), _runs(b.codes >> 4, 1, 32), _runs(b.codes, 4, 32)]


def _q6_k(b: Blocks) -> list[Tensor]:
    return [_runs(b.codes, 4, 64), _runs(b.codes >> 4, 2, 32), b.scales & 255, _half(b.d)]


def _iq4_xs(b: Blocks) -> list[Tensor]:
    scales = b.scales + 32
    return [_half(b.d), _runs(scales >> 4, 2, 1), _runs(scales, 4, 1), _runs(b.codes, 4, 16)]


QUANTIZERS: dict[str, tuple[Grid, Callable[[Blocks], list[Tensor]]]] = {
    "Q4_0": (Grid(1, (-8, 7)), _q4_0),
    "Q4_1": (Grid(1, (0, 15), minima=(1, 1)), _q4_1),
    "Q5_0": (Grid(1, (-16, 15)), _q5_0),
    "Q5_1": (Grid(1, (0, 31), minima=(1, 1)), _q5_1),
    "Q8_0": (Grid(1, (-127, 127)), _q8_0),  # ggml's products negate a code, which -128 would not survive
    "Q2_K": (Grid(16, (0, 3), (0, 15), (0, 15)), _q2_k),
    "Q3_K": (Grid(16, (-4, 3), (-32, 31)), _q3_k),
    "Q4_K": (Grid(8, (0, 15), (0, 63), (0, 63)), _q4_k),
    "Q5_K": (Grid(8, (0, 31), (0, 63), (0, 63)), _q5_k),
    "Q6_K": (Grid(16, (-32, 31), (-128, 127)), _q6_k),
    "IQ4_NL": (Grid(1, (-127, 113), codebook="IQ4_NL"), _q4_0),
    "IQ4_XS": (Grid(8, (-127, 113), (-32, 31), codebook="IQ4_NL"), _iq4_xs),
}


def _column_weights(importance: Tensor | None, tensor: Tensor) -> Tensor:
    if importance is None:
        return torch.ones(tensor.shape[-1], dtype=torch.float32, device=tensor.device)
    if importance.shape != tensor.shape[-1:]:
        raise ValueError(f"importance has the shape {list(importance.shape)}, and rows have {tensor.shape[-1]} weights")
    if not (importance.isfinite() & (importance >= 0)).all():
        raise ValueError("importance must be finite and not negative")
    share = importance.double() / importance.max().double()
    return share.nan_to_num(1).clamp(min=LEAST_IMPORTANCE).to(tensor.device, torch.float32)


def packed(found: Blocks, type_name: str) -> Tensor:
    return torch.cat([part.to(torch.uint8) for part in QUANTIZERS[type_name][1](found)], 1)


def encode(values: Tensor, columns: Tensor, type_name: str) -> Tensor:
    """[N, K], and what each column's squared error counts for, to uint8 [N, row bytes]."""
    kind, grid = BLOCK_TYPES[type_name], QUANTIZERS[type_name][0]
    weights, blocks = columns.view(-1, kind.block_size), values.reshape(-1, kind.block_size)
    out = torch.empty((len(blocks), kind.block_bytes), dtype=torch.uint8, device=values.device)
    step = CHUNK_WEIGHTS["cpu" if values.is_cpu else "gpu"] // kind.block_size
    for start in range(0, len(blocks), step):
        x = blocks[start : start + step].float()
        places = torch.arange(start, start + len(x), device=x.device) % len(weights)
        out[start : start + step] = packed(search(grid, x, weights[places]), type_name)
    return out.view(len(values), kind.nbytes(values.shape[1]))


@torch.no_grad()
def quantize_with(
    encode: Callable[[Tensor, Tensor, str], Tensor], tensor: Tensor, type_name: str, importance: Tensor | None = None
) -> Tensor:
    if type_name not in QUANTIZERS:
        raise ValueError(f"cannot quantise to {type_name!r}; the types are {', '.join(QUANTIZERS)}")
    kind, grid = BLOCK_TYPES[type_name], QUANTIZERS[type_name][0]
    if not tensor.is_floating_point() or not tensor.dim() or tensor.shape[-1] % kind.block_size:
        given = f"{tensor.dtype} {list(tensor.shape)}"
        raise ValueError(
            f"{type_name} takes rows of floats whose length is a multiple of {kind.block_size}, got {given}"
        )
    rows = tensor.reshape(-1, tensor.shape[-1])
    rows = rows.to(torch.bfloat16) if rows.itemsize == 1 else rows  # which holds fp8 exactly, and has its arithmetic
    if rows.numel() and not (most := float(torch.stack(rows.aminmax()).abs().max())) <= grid.largest:
        raise ValueError(f"a weight of {most:g} does not fit {type_name}, which holds up to {grid.largest:g}")
    raw = encode(rows, _column_weights(importance, tensor), type_name)
    return raw.view(*tensor.shape[:-1], raw.shape[1])


def quantize(tensor: Tensor, type_name: str, importance: Tensor | None = None) -> Tensor:
    """A tensor's bytes as a GGUF file stores them: uint8 [..., bytes of a row], on the same device.

    `importance` has one number for each column, such as the mean square of the input that the column meets. The
    squared error of each weight, times its column's number, is what is kept small.
    """
    return quantize_with(encode, tensor, type_name, importance)
