"""The arguments of a call of the network: the tensors that a CUDA graph would copy in, and all else that it fixes."""

import uuid
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch import Tensor

_PLAIN = (type(None), bool, int, float, str, uuid.UUID, torch.dtype, torch.device, torch.Size)
# The keys of `transformer_options` whose objects only code around the network reads.
_OUTSIDE = ("wrappers", "callbacks", "easycache")


class Inputs:
    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any], device: torch.device, own: object) -> None:
        """`own` is an object of Sear's that may be among them."""
        self.args, self.kwargs, self._device, self._own = args, kwargs, device, own
        self.tensors: list[Tensor] = []
        self.obstacle: str | None = None
        self.key = self._read((args, kwargs), "an argument")

    @property
    def size(self) -> Hashable:
        """Calls that agree in this take about as long."""
        latent, *others = [tensor for tensor in self.tensors if tensor.dim() > 1] or [torch.empty(0)]
        return latent.shape, latent.dtype, tuple(tensor.numel().bit_length() for tensor in others)

    def _read(self, value: Any, name: str) -> Any:
        kind = type(value)
        if kind in _PLAIN or value is self._own:
            return kind, value
        if kind in (tuple, list):
            return kind, tuple(self._read(each, name) for each in value)
        if kind is dict:
            return tuple((key, self._read(each, str(key))) for key, each in value.items() if key not in _OUTSIDE)
        if self._is_copied(value):
            self.tensors.append(value)
            return value.shape, value.stride(), value.dtype
        self.obstacle = self.obstacle or f"it is given {name}, which may change from step to step"
        return kind

    def _is_copied(self, value: Any) -> bool:
        """Into a tensor on which every kernel does the same."""
        if type(value) is not Tensor or value.device != self._device:
            return False
        return value.dim() < 2 or (value.data_ptr() % 16 == 0 and _is_dense(value))

    def on(self, tensors: list[Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments with these tensors in place of theirs, in new containers: the network changes those."""
        rebuilt: tuple[tuple[Any, ...], dict[str, Any]] = self._rebuilt((self.args, self.kwargs), iter(tensors))
        return rebuilt

    def _rebuilt(self, value: Any, tensors: Iterator[Tensor]) -> Any:
        if type(value) in (tuple, list):
            return type(value)(self._rebuilt(each, tensors) for each in value)
        if type(value) is dict:
            return {key: each if key in _OUTSIDE else self._rebuilt(each, tensors) for key, each in value.items()}
        return next(tensors) if type(value) is Tensor else value


def _is_dense(tensor: Tensor) -> bool:
    order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    return tensor.is_contiguous() or tensor.permute(order).is_contiguous()
