"""Under torch.compile, a packed layer is one opaque op that runs the layer's eager code.

The compiler could fuse nothing into our kernels anyway. This way it sees no weight, type or patch, so a new LoRA, a
hook or an eviction compiles nothing again, and offloaded weights still arrive on the host's streams.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...dispatch.entry import NAMESPACE

_layers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def handle_for(layer: Any) -> Tensor:
    """Names the layer to the op. The compiler would specialise on an int, and compile each block anew."""
    _layers[id(layer)] = layer
    return torch.tensor([id(layer)], device="cpu")


# A CUDA graph would keep the addresses of weights and LoRAs that have since moved.
@torch.library.custom_op(f"{NAMESPACE}::packed_layer", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def packed_layer(x: Tensor, handle: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    y: Tensor = _layers[int(handle.item())].forward_packed(x, dtype)
    return y.contiguous()


@packed_layer.register_fake
def _(x: Tensor, handle: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return x.new_empty(shape, dtype=dtype)
