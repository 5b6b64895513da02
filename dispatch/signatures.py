"""Finds what was stored for a call with exactly this signature, in a few microseconds.

Reading a tensor's shape, strides and dtype from Python takes about 1 µs. So the dictionary key holds only each tensor's
size and alignment, and one of torch's own guards compares the rest.
"""

from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")
Matcher = Callable[..., bool]
# Prompt lengths and resolutions make new signatures for as long as a server runs.
MAX_SIGNATURES = 1 << 14
_VALUES = frozenset({type(None), bool, int, float, str, tuple, torch.dtype})  # isinstance is slow to refuse these


def _facts(tensors: Sequence[Tensor]) -> list[tuple[Any, ...]]:
    return [(x.shape, x.stride(), x.dtype, x.device, x.requires_grad) for x in tensors]


def _in_python(*tensors: Tensor) -> Matcher:
    expected = _facts(tensors)
    return lambda *others: _facts(others) == expected


def _in_torch(*tensors: Tensor) -> Matcher:
    guards: Any = torch._C._dynamo.guards
    check: Matcher = guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    return check


def _tells_apart(make: Callable[..., Matcher]) -> bool:
    """The guard is private to torch, so it is tried before it is trusted."""
    with torch.inference_mode(False), torch.device("cpu"):
        x = torch.zeros(2, 2)
        others = x[:1], x[None], x.t(), x.half(), x.to("meta"), x.clone().requires_grad_()
        try:
            matches = make(x)
            return matches(x.clone()) and not any(map(matches, others))
        except Exception:
            return False


_quickest = _in_torch if _tells_apart(_in_torch) else _in_python


def _key(context: tuple[Any, ...], args: Sequence[Any]) -> tuple[tuple[Any, ...], list[Tensor]]:
    key, tensors = [*context], []
    for arg in args:
        if type(arg) in _VALUES or not isinstance(arg, Tensor):
            key.append(arg)
        else:
            key.append(arg.numel() << 4 | arg.data_ptr() & 15)
            tensors.append(arg)
    return tuple(key), tensors


class Signatures(Generic[T]):
    """`context` is whatever else has to be equal."""

    def __init__(self) -> None:
        self._entries: dict[tuple[Any, ...], list[tuple[Matcher, T]]] = {}
        self._count = 0

    def find(self, context: tuple[Any, ...], args: Sequence[Any]) -> T | None:
        key, tensors = _key(context, args)
        for matches, value in self._entries.get(key, ()):
            if matches(*tensors):
                return value
        return None

    def add(self, context: tuple[Any, ...], args: Sequence[Any], value: T) -> None:
        if self._count >= MAX_SIGNATURES:
            self.clear()
        key, tensors = _key(context, args)
        matches = _quickest(*tensors)
        if not matches(*tensors):  # torch's guard refuses any call that has one tensor twice
            matches = _in_python(*tensors)
        self._entries.setdefault(key, []).append((matches, value))
        self._count += 1

    def drop(self, unwanted: Callable[[T], bool]) -> None:
        self._entries = {
            key: [entry for entry in entries if not unwanted(entry[1])] for key, entries in self._entries.items()
        }

    def clear(self) -> None:
        self._entries, self._count = {}, 0
