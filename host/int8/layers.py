"""Which linear layers may run in int8, and their weights as the kernels take them: Sear's layers and ComfyUI's own."""

import itertools
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

import comfy.ops
import torch
from torch import Tensor
from torch.nn import Module

from ...dispatch import Settings
from ...dispatch.policy import Bound
from ...fused.linear import reference
from ...fused.linear.reference import Linear
from ...gguf import BLOCK_TYPES
from ...ops import decode, int8_linear
from ..fusion import source
from ..fusion.weights import parameters
from ..packed.tensor import is_packed

T = TypeVar("T")
_STOCK = (comfy.ops.disable_weight_init.Linear, comfy.ops.manual_cast.Linear)


def is_plain(layer: Any) -> bool:
    """Whether it computes x W^T + bias in its input's dtype. ComfyUI's 8-bit layers, and other packs', may not."""
    shape = getattr(layer.weight, "shape", None) if isinstance(layer, _STOCK) else None
    if shape is None or shape != (layer.out_features, layer.in_features):  # a patch may have resized it
        return False
    if is_packed(layer.weight):
        return hasattr(layer, "operands")
    methods = (getattr(type(layer), name) for name in ("forward", "forward_comfy_cast_weights"))
    own = type(layer) in _STOCK or hasattr(layer, "operands")
    patched = any(map(source.is_foreign, methods)) or "forward_comfy_cast_weights" in vars(layer)
    return own and type(layer.weight) is torch.nn.Parameter and not patched


def _in_lists(module: Module) -> Iterator[Module]:
    if isinstance(module, torch.nn.ModuleList):
        return module.modules()
    return itertools.chain.from_iterable(map(_in_lists, module.children()))


def in_blocks(network: Module) -> list[Any]:
    """Embedders and the last layer stay exact: they take little time, and nothing after them averages their error."""
    inside = dict.fromkeys(layer for layer in _in_lists(network) if isinstance(layer, _STOCK))
    return [each for each in inside if int8_linear.takes(each.out_features, each.in_features) and is_plain(each)]


def _type_name(layer: Any) -> str:
    return str(weight._params.type_name) if is_packed(weight := layer.weight) else "F32"


def bound(layer: Any) -> Bound:
    return int8_linear.bound_for(_type_name(layer))


def kind(layer: Any) -> Hashable:
    """Layers that agree in this take as long."""
    patches = getattr(layer, "sear_patches", None)
    return layer.out_features, layer.in_features, _type_name(layer), patches and patches.low_rank


def with_operands(layer: Any, x: Tensor, use: Callable[[Linear], T]) -> T:
    """With all its patches. They may lie in a buffer that the host reuses once `use` returns."""
    if is_packed(layer.weight):
        result: T = layer.with_weight(x, lambda *fetched: use(layer.operands(*fetched)))
        return result
    with parameters(layer, x) as (weight, bias):
        return use(reference.with_dense(x, weight, bias))


def exactly(layer: Any, rows: Tensor, settings: Settings) -> tuple[Tensor, Tensor]:
    """The layer's result, by ComfyUI's own code if it has any, and the sum of squares of each column of its weight."""
    norms = []

    def measured(weight: Tensor) -> Tensor:
        norms.append(torch.linalg.vector_norm(weight, dim=0, dtype=torch.float32).square_())
        return weight

    def product(call: Linear) -> Tensor:
        if BLOCK_TYPES[call.type_name].plain_dtype is rows.dtype:
            measured(call.raw.view(rows.dtype))
        return reference.linear(lambda *packed: measured(decode.run(settings, *packed)), call)

    y = with_operands(layer, rows, product)
    return y if is_packed(layer.weight) else type(layer).forward(layer, rows), sum(norms[1:], norms[0])
