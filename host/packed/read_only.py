"""Keeps writes to a GGUF model's weights from vanishing. Their values are decoded for each use, and then dropped."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
CONVERSIONS = (aten.to, aten._to_copy)


def refuse_write() -> NoReturn:
    raise RuntimeError("A node tried to change a GGUF model's weight in place: use a safetensors model with it.")


class ReadOnly(Tensor):
    """Ops run on what `decoded` gives. A write raises, a view is read-only too, and a copy is an ordinary tensor."""

    def decoded(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        raise NotImplementedError

    def unconverted(self) -> Tensor:
        """What `to` gives when it has nothing to change."""
        return View(self.decoded(self.device, self.dtype))

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()

    def numpy(self, *, force: bool = False) -> Any:
        array = self.decoded(self.device, self.dtype).numpy(force=force)
        array.flags.writeable = False
        return array

    def tolist(self) -> Any:
        return self.decoded(self.device, self.dtype).tolist()

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, first = kwargs or {}, args[0] if args else None
        given = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | kwargs
        written = [
            given.get(each.name) for each in func._schema.arguments if each.alias_info and each.alias_info.is_write
        ]
        if any(isinstance(leaf, ReadOnly) for leaf in tree_leaves(written)):
            refuse_write()
        if func is aten.empty_like.default and isinstance(first, ReadOnly):
            device, dtype = _target(first, given)
            return torch.empty(first.shape, dtype=dtype, device=device)
        # Decoded where they are going and straight to that dtype, so that they are rounded once.
        if func is aten.copy_.default and isinstance(first, Tensor):
            return func(first, args[1].decoded(first.device, _floating(first.dtype, args[1])), *args[2:], **kwargs)
        if func.overloadpacket in CONVERSIONS and isinstance(first, ReadOnly) and not isinstance(first, View):
            device, dtype = _target(first, given)
            if (device, dtype) == (first.device, first.dtype) and func.is_view and not given.get("copy"):
                return first.unconverted()
            return first.decoded(device, _floating(dtype, first)).to(dtype)
        return _on_values(func, args, kwargs)


class View(ReadOnly):
    """Of decoded values, whose memory it shares, so that kernels and file writers can read it."""

    dense: Tensor

    @staticmethod
    def __new__(cls, dense: Tensor) -> "View":
        view: View = Tensor._make_subclass(cls, dense)
        view.dense = dense
        return view

    def decoded(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        return self.dense.to(device, dtype)


def _target(tensor: Tensor, given: dict[str, Any]) -> tuple[torch.device, torch.dtype]:
    like = given.get("other", tensor)
    device = torch.empty(0, device=given.get("device") or like.device).device  # with its index
    return device, given.get("dtype") or like.dtype


def _floating(dtype: torch.dtype, weight: Tensor) -> torch.dtype:
    """The dtype to decode to, on the way to any."""
    if dtype in (torch.float16, torch.bfloat16, torch.float32):
        return dtype
    return torch.float32 if dtype == torch.float64 else weight.dtype


def _on_values(func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    storages = set()

    def decoded(tensor: ReadOnly) -> Tensor:
        dense = tensor.decoded(tensor.device, tensor.dtype)
        storages.add(dense.untyped_storage().data_ptr())
        return dense

    def guarded(result: Tensor) -> Tensor:
        return View(result) if type(result) is Tensor and result.untyped_storage().data_ptr() in storages else result

    args, kwargs = tree_map_only(ReadOnly, decoded, (args, kwargs))
    return tree_map_only(Tensor, guarded, func(*args, **kwargs))
