"""A packed weight as `Module.state_dict` hands it out.

The host's Control-LoRAs, SD3.5 ControlNets and LoRA extraction take weights from there, so it has the logical shape
and decodes when used. The host's accounting sums `nbytes` there, so that is the packed size.
"""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from .read_only import ReadOnly, aten


class StateDictWeight(ReadOnly):
    packed: Any
    decode: Callable[[torch.device], Tensor]

    @staticmethod
    def __new__(cls, packed: Any, decode: Callable[[torch.device], Tensor]) -> "StateDictWeight":
        view: StateDictWeight = Tensor._make_wrapper_subclass(
            cls, packed.shape, dtype=packed.dtype, device=packed.device
        )
        view.packed, view.decode = packed, decode
        return view

    def __repr__(self) -> str:  # type: ignore[override]
        return f"StateDictWeight({self.packed!r})"

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        return int(self.packed.nbytes)

    def data_ptr(self) -> NoReturn:
        # safetensors would read the logical size from this address.
        raise RuntimeError("A node tried to save a GGUF model's packed weights directly: use ComfyUI's save nodes.")

    storage = data_ptr

    def decoded(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        return self.decode(device).to(dtype)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func in (aten.detach.default, aten.alias.default):
            return cls(args[0].packed, args[0].decode)
        return super().__torch_dispatch__(func, types, args, kwargs)
