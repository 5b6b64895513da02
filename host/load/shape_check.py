"""Holds a file's tensors against what the host's own model declares, at the moment they go into it.

By then the host has detected the family and renamed the tensors, so nothing here knows any family.
"""

import contextlib
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn import Module

from ...gguf import BLOCK_TYPES, ModelFileError, leftovers
from ...gguf.errors import OTHER_QUANTISATION
from .. import compat
from ..packed.convolution import PackedConv2d
from ..packed.layers import Operations, PackedLayer
from ..packed.tensor import expand, is_packed
from . import common, stacks, stored_shapes

# Buffers that the host reserves so that a checkpoint has no leftovers, and never reads.
_UNREAD = ("mask_token", "no_mem_pos_enc")
# Real models have about two modules for each tensor. A damaged `config` can ask for millions.
_MODULES_PER_TENSOR, _SPARE_MODULES = 16, 10_000


class ShapeCheck(contextlib.ExitStack):
    """Inside its `with`, a watched model takes any shape that `shapes.holds`, and refuses all others.

    Afterwards `missing` lists the parameters that it did not get, and the buffers that the host does not compute.
    `lost` lists those for whose lack it built less than the file holds. `unapplied` is a tensor that it has no place
    for, in a layer that it runs.
    """

    def __init__(self, path: str) -> None:
        super().__init__()
        self.path = path
        self.missing: list[str] = []
        self.lost: list[str] = []
        self.unapplied: str | None = None
        self._names: list[str] = []
        self._computed: set[str] = set()
        self.absent: dict[str, ModelFileError] = {}  # parts to do without, and what to say if they are called
        self._decoded: list[Tensor] = []

    def watch(self, model: Module) -> None:
        self.enter_context(model.register_load_state_dict_pre_hook(self._fit))
        self.enter_context(model.register_load_state_dict_post_hook(self._take_stock))

    def watch_for(self, name: str, tensors: int) -> None:
        """Watch the module that is about to be built under this name. The host builds and fills it in one call."""
        thread, allowed = threading.get_ident(), _SPARE_MODULES + _MODULES_PER_TENSOR * tensors

        def registered(parent: Module, attribute: str, module: Module | None) -> None:
            nonlocal allowed
            if threading.get_ident() != thread:
                return
            if (allowed := allowed - 1) < 0:
                self._misfit("it has far too few tensors for the layers that it asks for")
            if attribute == name and module is not None:
                self.watch(module)

        self.enter_context(torch.nn.modules.module.register_module_module_registration_hook(registered))

    def refuse_unapplied(self) -> None:
        if self.unapplied is not None:
            leftovers.refuse(self.path, self.unapplied)

    def _misfit(self, detail: str) -> NoReturn:
        raise ModelFileError(self.path, f"{common.MISFIT} ({detail})", common.UPDATE_OR_OTHER)

    def _fit(self, model: Module, weights: dict[str, Any], *_: Any) -> None:
        for name, error in self.absent.items():
            setattr(model, name, Absent(error.path, error.cause, error.remedy))
        self._names = list(weights)
        self._computed = {
            key for key, buffer in model.named_buffers(remove_duplicate=False) if _is_computed(key, buffer)
        }
        scaled = {key.rpartition(".weight_")[0] + ".weight" for key in weights if ".weight_" in key}
        for key, module, name, shape, dtype in _declared(model):
            if key not in weights:
                if name not in module._buffers and name not in module._parameters:
                    self.missing.append(key)  # the host's quantised layers report none
            elif name == "weight" and key.removesuffix(name) + leftovers.DESCRIPTION in weights:
                self.missing += [] if key in scaled or key == name else [f"{key}_scale"]
            else:
                if name == "weight" and not weights[key].is_floating_point() and dtype.is_floating_point:
                    cause = f"stores '{key}' as integers, with nothing that says what they stand for"
                    raise ModelFileError(self.path, cause, OTHER_QUANTISATION)
                weights[key] = self._suited(self._shaped(key, weights[key], shape), module, name, dtype)
        self.enter_context(stacks.sorted_once(model))
        common.log_decoded(self.path, self._decoded)
        self._decoded.clear()

    def _shaped(self, key: str, value: Any, shape: stored_shapes.Shape) -> Any:
        stored = tuple(value.shape)
        if stored == shape:
            return value
        if 0 in shape and value.numel() <= 1:  # a marker, which some converters give a value so as to store it
            return value.new_empty(shape)
        if not stored_shapes.holds(stored, shape):
            self._misfit(f"'{key}' has shape {list(stored)} instead of {list(shape)}")
        if not is_packed(value):
            return value.reshape(shape)
        params = value._params
        return common.pack_as(
            value._qdata, BLOCK_TYPES[params.type_name], shape, value.dtype, params.settings, params.scale
        )

    def _suited(self, value: Any, module: Module, name: str, dtype: torch.dtype) -> Any:
        """Packed where the module can compute with that, and otherwise decoded straight to the module's dtype."""
        dtype = dtype if dtype.itemsize > 1 else torch.bfloat16
        if parts := getattr(value, "sear_parts", None):
            self._decoded.append(torch.cat([expand(p, dtype) if is_packed(p) else p.to(dtype) for p in parts]))
            return self._decoded[-1]
        if not is_packed(value):
            return value
        kind = BLOCK_TYPES[value._params.type_name]
        if name == "weight":
            if type(module) is Operations.Conv2d:
                PackedConv2d.take_over(module)
            whole = isinstance(module, (Operations.Linear, PackedConv2d))
            if whole or (isinstance(module, PackedLayer) and common.in_rows(value.shape, kind)):
                return value
        dense = expand(value, dtype)
        if kind.plain_dtype is None:
            self._decoded.append(dense)
        return dense

    def _take_stock(self, model: Module, keys: Any) -> None:
        missing = dict.fromkeys([*self.missing, *keys.missing_keys])
        self.missing = [key for key in missing if key not in self._computed]
        unused = set(keys.unexpected_keys)
        self.unapplied = _beside_a_weight(self._names, unused)
        self.lost = [
            *(weight for bias, weight in lone_biases(self._names).items() if bias in unused),
            *_skipped_blocks(model, unused),
        ]


class _Lacking(ModelFileError, AttributeError):
    """Also an AttributeError, for the host code that looks at every module with `hasattr`."""


class Absent(Module):
    """Stands for a part that the host's class always has, and that no file has weights for."""

    def __init__(self, path: str, cause: str, remedy: str) -> None:
        super().__init__()
        self.fault = path, cause, remedy

    def __getattr__(self, name: str) -> NoReturn:
        raise _Lacking(*vars(self)["fault"]) if "fault" in vars(self) else AttributeError(name)

    def forward(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ModelFileError(*self.fault)


def _is_computed(key: str, buffer: Tensor) -> bool:
    return not getattr(buffer, "sear_blank", False) or not buffer.numel() or key.endswith(_UNREAD)


def _beside_a_weight(names: Iterable[str], unused: set[str]) -> str | None:
    layers = {name.removesuffix(".weight") for name in names if name.endswith(".weight") and name not in unused}
    for name in sorted(name for name in unused if not name.endswith(leftovers.HARMLESS)):
        if any(name[:at] in layers for at, letter in enumerate(name) if letter == "."):
            return name
    return None


def _declared(model: Module) -> Iterator[tuple[str, Module, str, stored_shapes.Shape, torch.dtype]]:
    for path, module in list(model.named_modules(remove_duplicate=False)):
        own: dict[str, tuple[Sequence[int], torch.dtype]]
        if isinstance(module, PackedLayer):
            own = {name: (shape, module.declared_dtype) for name, shape in module.declared_shapes.items()}
        else:
            tensors = {**module._parameters, **module._buffers}
            own = {name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items() if tensor is not None}
            if "weight" not in own and (matrix := compat.awaited_shape(module)):
                own["weight"] = (matrix, torch.float32)
        for name, (shape, dtype) in own.items():
            if name not in module._non_persistent_buffers_set:
                yield f"{path}.{name}" if path else name, module, name, tuple(shape), dtype


def lone_biases(names: Iterable[str]) -> dict[str, str]:
    """Biases with nothing beside them, and the weight that each implies. The host builds no layer without that."""
    names = list(names)
    owners = {name.rpartition(".")[0] for name in names if not name.endswith(".bias")}
    biases = (name for name in names if name.endswith(".bias") and name.removesuffix(".bias") not in owners)
    return {bias: bias.removesuffix("bias") + "weight" for bias in biases}


def _skipped_blocks(model: Module, unused: set[str]) -> Iterator[str]:
    """The host counts blocks up to the first that is absent, and would run without those after it."""
    for path, module in model.named_modules():
        if isinstance(module, torch.nn.ModuleList):
            gap, after = f"{path}.{len(module)}.", f"{path}.{len(module) + 1}."
            if not any(key.startswith(gap) for key in unused):
                yield from sorted(gap + key.removeprefix(after) for key in unused if key.startswith(after))
