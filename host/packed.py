"""Packed GGUF weights as comfy-kitchen `QuantizedTensor`s.

That class has a weight's logical shape and dtype, so ComfyUI detects models from it, and the packed `nbytes`,
so ComfyUI's memory manager counts and moves only the bytes. It must not be subclassed: its own methods rebuild
the base class.

A rotated matrix carries its `Basis` wherever it is copied. Every way to read it gives the plain matrix's result.
"""

import dataclasses
from typing import Any

import torch
import torch.nn.functional as F
from comfy_kitchen.tensor import QuantizedLayout, QuantizedTensor, register_layout_class, register_layout_op
from comfy_kitchen.tensor.base import BaseLayoutParams
from torch import Tensor

from ..dispatch import Settings
from ..dispatch.entry import NAMESPACE
from ..dispatch.ops import decode, linear
from ..gguf import BLOCK_TYPES
from ..gguf.blocks import CHUNK_WEIGHTS
from .basis import Basis

LAYOUT = f"{NAMESPACE}_gguf"


@dataclasses.dataclass(frozen=True)
class PackedParams(BaseLayoutParams):
    scale: None
    orig_dtype: torch.dtype
    orig_shape: tuple[int, ...]  # if a converter flattened the weight, not that of the stored rows
    type_name: str
    settings: Settings
    basis: Basis | None = None

    def _tensor_fields(self) -> list[str]:
        return []


class PackedLayout(QuantizedLayout):
    """`_qdata` is uint8 [rows, row bytes], with each row as in the file."""

    Params = PackedParams

    @classmethod
    def quantize(cls, tensor: Tensor, **kwargs: Any) -> tuple[Tensor, PackedParams]:
        raise RuntimeError(
            "A node tried to write a changed weight back into a GGUF model, which would round the change away: "
            "use a safetensors model with that node."
        )

    @classmethod
    def dequantize(cls, qdata: Tensor, params: PackedParams) -> Tensor:
        return _decode(qdata, params, params.orig_dtype).view(params.orig_shape)

    @classmethod
    def get_plain_tensors(cls, qtensor: Any) -> tuple[Tensor]:
        return (qtensor._qdata,)

    @classmethod
    def state_dict_tensors(cls, qdata: Tensor, params: PackedParams) -> dict[str, Tensor]:
        return {"": qdata}


register_layout_class(LAYOUT, PackedLayout)


def pack(rows: Tensor, type_name: str, dtype: torch.dtype, settings: Settings) -> Any:
    shape = (rows.shape[0], BLOCK_TYPES[type_name].weights(rows.shape[1]))
    return QuantizedTensor(rows, LAYOUT, PackedParams(None, dtype, shape, type_name, settings))


def repack(weight: Any, rows: Tensor, **changes: Any) -> Any:
    """`weight` on these bytes, and with these changes to its `PackedParams`."""
    return QuantizedTensor(rows, LAYOUT, dataclasses.replace(weight._params, **changes))


def is_packed(tensor: Any) -> bool:
    return isinstance(tensor, QuantizedTensor) and tensor._layout_cls == LAYOUT


def expand(weight: Any, dtype: torch.dtype, rows: Tensor | None = None) -> Tensor:
    """A new dense tensor: the whole weight, or the rows at these indices."""
    params = weight._params
    if rows is None:
        return _decode(weight._qdata, params, dtype).view(params.orig_shape)
    return _decode(weight._qdata.index_select(0, rows), params, dtype)


def as_dense(weight: Any, **_: Any) -> Tensor:
    """What the host calls a weight's convert function."""
    return expand(weight, weight.dtype) if is_packed(weight) else weight


def _decode(raw: Tensor, params: PackedParams, dtype: torch.dtype) -> Tensor:
    settings, width = params.settings, params.orig_shape[1]
    if params.basis is None:
        dense: Tensor = decode.run(settings, raw, params.type_name, dtype)
        return dense
    raw = params.basis.plain_rows(raw)
    dense, step = raw.new_empty((len(raw), width), dtype=dtype), max(CHUNK_WEIGHTS // width, 1)
    for start in range(0, len(raw), step):
        stored = decode.run(settings, raw[start : start + step], params.type_name, torch.float32)
        dense[start : start + step] = params.basis.leave(settings, stored)
    return dense


def multiply(
    x: Tensor, weight: Any, bias: Tensor | None, down: Tensor | None = None, up: Tensor | None = None
) -> Tensor:
    params = weight._params
    if weight._qdata.shape[0] != params.orig_shape[0]:  # blocks span rows, which no kernel reads
        whole = F.linear(x, expand(weight, x.dtype), bias)
        return whole if down is None or up is None else whole + F.linear(F.linear(x, down), up)
    basis = params.basis
    if basis is not None:
        # The map is orthogonal, so a LoRA made for plain weights gives the same product when both sides enter it.
        x = basis.enter(params.settings, x)
        down = None if down is None else basis.enter(params.settings, down)
        bias, up = basis.stored_rows(bias), basis.stored_rows(up)
    y: Tensor = linear.run(params.settings, x, weight._qdata, params.type_name, bias, down, up)
    return y if basis is None else basis.plain_rows(y, -1)


@register_layout_op(torch.ops.aten.linear.default, PackedLayout)
def _linear_on_bare_weight(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    """For host code that calls F.linear on a layer's weight instead of calling the layer."""
    return multiply(args[0], args[1], args[2] if len(args) > 2 else kwargs.get("bias"))
