"""A packed weight as `Module.state_dict` hands it out.

The host's Control-LoRAs, SD3.5 ControlNets and LoRA extraction take weights from there, so it has the logical shape
and decodes when used. The host's accounting sums `nbytes` there, so that is the packed size.
"""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten


class LentWeight(Tensor):
    packed: Any
    decode: Callable[[torch.device], Tensor]

    @staticmethod
    def __new__(cls, packed: Any, decode: Callable[[torch.device], Tensor]) -> "LentWeight":
        lent: LentWeight = Tensor._make_wrapper_subclass(cls, packed.shape, dtype=packed.dtype, device=packed.device)
        lent.packed, lent.decode = packed, decode
        return lent

    def __repr__(self) -> str:  # type: ignore[override]
        return f"LentWeight({self.packed!r})"

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        return int(self.packed.nbytes)

    def data_ptr(self) -> NoReturn:
        # safetensors would read the logical size from this address.
        raise RuntimeError("A node tried to save a GGUF model's packed weights directly: use ComfyUI's save nodes.")

    storage = data_ptr

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if func in (aten.detach.default, aten.alias.default):
            return cls(args[0].packed, args[0].decode)
        if func is aten.empty_like.default:
            dtype, device = kwargs.get("dtype") or args[0].dtype, kwargs.get("device") or args[0].device
            return torch.empty(args[0].shape, dtype=dtype, device=device)
        if func._schema.is_mutable and isinstance(args[0], cls):
            raise RuntimeError(
                "A node tried to change a GGUF model's weight in place: use a safetensors model with it."
            )
        target = args[0].device if func is aten.copy_.default else kwargs.get("device")

        def decoded(lent: LentWeight) -> Tensor:
            return lent.decode(target or lent.device).to(lent.dtype)

        args, kwargs = tree_map_only(cls, decoded, (args, kwargs))
        return func(*args, **kwargs)
