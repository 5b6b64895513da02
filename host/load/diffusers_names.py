"""Files with diffusers' names, whose q, k and v the host joins into one matrix by writing into it.

A packed weight cannot be written. So the host's conversion runs on row numbers, and its result says how to join rows.
"""

import bisect
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import comfy.model_detection
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...gguf import ModelFileError
from ...gguf.errors import OTHER_CONVERSION
from ..packed.tensor import Scale, expand, is_packed, repack
from . import common, shape_check


class _MarkUnwritten(TorchFunctionMode):
    """Where the file lacks a part, the host would leave uninitialised memory."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        return result.fill_(-1) if func in (torch.empty, torch.empty_like) else result


def layout_of(path: str, weights: Mapping[str, Tensor]) -> tuple[list[int], dict[str, Tensor]]:
    """The number of each weight's first row, and those that make up each of the host's tensors, if it knows any."""
    starts = [
        0,
        *itertools.accumulate(len(tensor) if tensor.dim() and tensor.numel() else 1 for tensor in weights.values()),
    ]
    numbers = {
        key: torch.arange(*span, dtype=torch.int32)
        for key, span in zip(weights, itertools.pairwise(starts), strict=True)
    }
    with _MarkUnwritten():
        layout = comfy.model_detection.convert_diffusers_mmdit(numbers, "") or {}
    if layout:
        common.refuse_missing(path, list(shape_check.lone_biases(weights).values()))
    for key, rows in layout.items():
        if rows.min() < 0:
            raise ModelFileError(path, f"lacks one of the tensors that make up '{key}'", OTHER_CONVERSION)
    return starts, layout


def convert(path: str, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The same model with the host's names. Empty if the host knows no such conversion for it."""
    tensors, (starts, layout), converted = list(weights.values()), layout_of(path, weights), {}
    for key, rows in layout.items():
        parts, at = [], 0
        while at < len(rows):
            source = bisect.bisect_right(starts, first := int(rows[at])) - 1
            ahead = rows[at : at + starts[source + 1] - first]
            count = int((ahead == torch.arange(first, first + len(ahead))).cumprod(0).sum())
            whole = count == starts[source + 1] - starts[source]
            parts.append(tensors[source] if whole else _rows(tensors[source], first - starts[source], count))
            at += count
        converted[key] = _joined(parts)
    return converted


def _has_own_rows(weight: Any) -> bool:
    return is_packed(weight) and len(weight._qdata) == weight.shape[0]


def _rows(weight: Any, first: int, count: int) -> Tensor:
    if _has_own_rows(weight):
        return _on_rows([(weight, slice(first, first + count))])
    return (expand(weight, torch.float32) if is_packed(weight) else weight)[first : first + count]


def _on_rows(parts: list[tuple[Any, slice]]) -> Any:
    """These rows of weights of one type, each with its own scale."""
    first, scale = parts[0][0], None
    pieces = [weight._qdata[rows] for weight, rows in parts]
    raw = torch.cat(pieces) if len(pieces) > 1 else pieces[0]
    if any(weight._params.scale for weight, _ in parts):
        scale = Scale(torch.cat([_factors(weight)[rows] for weight, rows in parts]))
    return repack(first, raw, orig_shape=(len(raw), *first.shape[1:]), scale=scale)


def _factors(weight: Any) -> Tensor:
    return (weight._params.scale.factors if weight._params.scale else torch.ones(1)).expand(weight.shape[0])


def _joined(parts: list[Any]) -> Any:
    if len(parts) == 1:
        return parts[0]
    if not any(map(is_packed, parts)):
        return torch.cat(parts)
    if all(map(_has_own_rows, parts)) and len({part._params.type_name for part in parts}) == 1:
        return _on_rows([(part, slice(None)) for part in parts])
    # Rows of different types must be decoded. `ShapeCheck` does that, once the model's dtype is known.
    shape = (sum(part.shape[0] for part in parts), *parts[0].shape[1:])
    stand_in: Any = torch.empty(shape, dtype=torch.bfloat16, device="meta")
    stand_in.sear_parts = parts
    return stand_in
