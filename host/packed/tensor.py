"""Packed GGUF weights as comfy-kitchen `QuantizedTensor`s.

That class has a weight's logical shape and dtype, so ComfyUI detects models from it, and the packed `nbytes`,
so ComfyUI's memory manager counts and moves only the bytes. The host's streaming rebuilds that base class, so a layer
may be handed either it or a `PackedWeight`.

A rotated matrix carries its `Basis` wherever it is moved, and one that holds codes its `Scale`. Every way to read it
gives the plain matrix's result.
"""

import dataclasses
from typing import Any

import torch
import torch.nn.functional as F
from comfy_kitchen.tensor import QuantizedLayout, QuantizedTensor, register_layout_class, register_layout_op
from comfy_kitchen.tensor.base import BaseLayoutParams
from torch import Tensor

from ...dispatch import DISPATCHER, Settings
from ...dispatch.backends import CUDA
from ...dispatch.entry import NAMESPACE
from ...fused.linear import sparse
from ...gguf import BLOCK_TYPES
from ...gguf.types.blocks import CHUNK_WEIGHTS
from ...ops import decode, linear
from .read_only import ReadOnly, aten, refuse_write
from .rotation import Basis

LAYOUT = f"{NAMESPACE}_gguf"


class Scale:
    """What multiplies a weight's stored values: one float32 factor, or one for each row."""

    def __init__(self, factors: Tensor) -> None:
        self.factors = factors
        self._copies = {factors.device: factors}

    def on(self, device: torch.device) -> Tensor:
        if device not in self._copies:
            with DISPATCHER.unrecorded(device):
                self._copies[device] = self.factors.to(device)
        return self._copies[device]


@dataclasses.dataclass(unsafe_hash=True)  # torch.compile compares a weight's params with a copy of them
class Override:
    """The settings of the clone that is loaded, if it has its own. All weights of a model share one."""

    settings: Settings | None = None


@dataclasses.dataclass
class Sparsity:
    """Whether one layer's weight is 2:4 sparse, once that has been asked. All copies of the weight share it."""

    found: bool | None = None


@dataclasses.dataclass(frozen=True)
class PackedParams(BaseLayoutParams):
    scale: Scale | None
    orig_dtype: torch.dtype
    orig_shape: tuple[int, ...]  # if a converter flattened the weight, not that of the stored rows
    type_name: str
    settings: Settings  # its loader's
    override: Override = dataclasses.field(default_factory=Override)
    basis: Basis | None = None
    # The host joins neighbouring weights whose other fields are equal, and would then skip their layers and LoRAs.
    layer_id: int = 0
    sparsity: Sparsity | None = dataclasses.field(default=None, compare=False)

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
        return expand(PackedWeight(qdata, LAYOUT, params), params.orig_dtype)

    @classmethod
    def get_plain_tensors(cls, qtensor: Any) -> tuple[Tensor]:
        return (qtensor._qdata,)

    @classmethod
    def state_dict_tensors(cls, qdata: Tensor, params: PackedParams) -> dict[str, Tensor]:
        return {"": qdata}


register_layout_class(LAYOUT, PackedLayout)


class PackedWeight(ReadOnly, QuantizedTensor):
    """The base class runs an op that it does not know on a decoded copy, so a write to it would be lost."""

    _unfilled = False

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, _: Tensor) -> None:
        refuse_write()

    def decoded(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        return expand(repack(self, self._qdata.to(device)), dtype)

    def unconverted(self) -> Tensor:
        return self

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        weight: Any = args[0] if args else None
        kwargs = kwargs or {}
        if func in (aten.detach.default, aten.alias.default):
            return repack(weight, weight._qdata.detach())
        if func is aten.linear.default and is_packed(args[1]):
            return _linear_on_bare_weight(weight, args, kwargs)
        # The host streams a weight by filling an empty one on the other device, or a part of a buffer of its own.
        moving = kwargs.get("dtype") is None and kwargs.get("device") is not None
        if func is aten.empty_like.default and moving and kwargs["device"].type != weight.device.type:
            empty = repack(weight, torch.empty_like(weight._qdata, device=kwargs["device"]))
            empty._unfilled = True
            return empty
        if func is aten.copy_.default and all(map(is_packed, args[:2])) and getattr(weight, "_unfilled", True):
            weight._unfilled = False
            return QuantizedTensor.__torch_dispatch__(func, types, args, kwargs)
        return super().__torch_dispatch__(func, types, args, kwargs)


def pack(rows: Tensor, type_name: str, dtype: torch.dtype, settings: Settings) -> Any:
    shape = (rows.shape[0], BLOCK_TYPES[type_name].weights(rows.shape[1]))
    return PackedWeight(rows, LAYOUT, PackedParams(None, dtype, shape, type_name, settings))


def repack(weight: Any, rows: Tensor, **changes: Any) -> Any:
    """`weight` on these bytes, and with these changes to its `PackedParams`."""
    return PackedWeight(rows, LAYOUT, dataclasses.replace(weight._params, **changes))


def is_packed(tensor: Any) -> bool:
    return isinstance(tensor, QuantizedTensor) and tensor._layout_cls == LAYOUT


def is_bare(weight: Any) -> bool:
    """Whether a packed weight's stored rows are its values, with no scale or rotation to apply."""
    params = weight._params
    return params.scale is None and params.basis is None and len(weight._qdata) == params.orig_shape[0]


def settings_of(params: PackedParams) -> Settings:
    return params.override.settings or params.settings


def is_sparse(weight: Any, x: Tensor) -> bool:
    """Only looked into where a kernel could gain from it, since that waits for the GPU."""
    sparsity = weight._params.sparsity
    if sparsity is None or sparsity.found is False or x.dtype is torch.float32:
        return False
    if x.numel() < linear.LEAST_SPARSE_TOKENS * x.shape[-1] or torch.compiler.is_compiling():
        return False
    if sparsity.found is None and not (x.is_cuda and torch.cuda.is_current_stream_capturing()):
        served = CUDA.state(x.device.type)[0] and is_bare(weight)
        sparsity.found = served and sparse.is_sparse(weight._qdata, weight._params.type_name)
    return bool(sparsity.found)


def expand(weight: Any, dtype: torch.dtype, rows: Tensor | None = None) -> Tensor:
    """A new dense tensor: the whole weight, or the rows at these indices."""
    params, raw = weight._params, weight._qdata if rows is None else weight._qdata.index_select(0, rows)
    dense = _decode(raw, params, dtype if params.scale is None else torch.float32)
    if rows is None:
        dense = dense.view(params.orig_shape)
    if params.scale is None:
        return dense
    factors = params.scale.on(dense.device)
    factors = factors if rows is None or len(factors) == 1 else factors[rows]
    return dense.mul_(factors.view(-1, *[1] * (dense.dim() - 1))).to(dtype)


def as_dense(weight: Any, **_: Any) -> Tensor:
    """What the host calls a weight's convert function."""
    return expand(weight, weight.dtype) if is_packed(weight) else weight


def _decode(raw: Tensor, params: PackedParams, dtype: torch.dtype) -> Tensor:
    settings, width = settings_of(params), params.orig_shape[1]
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
    params, raw = weight._params, weight._qdata
    settings = params.override.settings or params.settings  # `settings_of`, less the call
    # No kernel reads blocks that span rows, and the product with bare codes can overflow in float16.
    if raw.size(0) != params.orig_shape[0] or (params.scale is not None and x.dtype == torch.float16):
        return _with_lora(F.linear(x, expand(weight, x.dtype), bias), x, down, up)
    if params.scale is not None:
        bare: Tensor = linear.run(settings, x, raw, params.type_name, None, None, None)
        factors = params.scale.on(x.device)
        return _with_lora(
            bare.mul_(factors) if bias is None else torch.addcmul(bias, bare, factors, out=bare), x, down, up
        )
    basis = params.basis
    if basis is not None:
        # The map is orthogonal, so a LoRA made for plain weights gives the same product when both sides enter it.
        x = basis.enter(settings, x)
        down = None if down is None else basis.enter(settings, down)
        bias, up = basis.stored_rows(bias), basis.stored_rows(up)
    y: Tensor = linear.run(settings, x, raw, params.type_name, bias, down, up, is_sparse(weight, x))
    return y if basis is None else basis.plain_rows(y, -1)


def _with_lora(y: Tensor, x: Tensor, down: Tensor | None, up: Tensor | None) -> Tensor:
    return y if down is None or up is None else y + F.linear(F.linear(x, down), up)


@register_layout_op(aten.linear.default, PackedLayout)
def _linear_on_bare_weight(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    """For host code that calls F.linear on a layer's weight instead of calling the layer."""
    return multiply(args[0], args[1], args[2] if len(args) > 2 else kwargs.get("bias"))
