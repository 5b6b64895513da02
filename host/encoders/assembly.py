"""Meets each file's state dict where the host delivers it: at the `transformer` of one of its encoders."""

import contextlib
import functools
import inspect
import threading
from typing import Any

import comfy.ops
import torch
from torch import Tensor
from torch.nn import Module

from ...gguf import ModelFileError
from .. import loading
from ..fitting import Fitting
from ..ops import Operations, PackedLayer
from .part import RIGHT_TYPE, Part, as_built, belongs

_TAG = "sear_file"
_QUANTISED = "comfy_quant"


class Assembly(contextlib.ExitStack):
    """Give the host the state dicts from `tagged`, inside the `with`. Then `check` the result."""

    def __init__(self, type_name: str) -> None:
        super().__init__()
        self.type_name = type_name
        self._sources: list[tuple[str, Part | None]] = []
        self._filled: dict[Any, tuple[str, Part | None]] = {}
        self._thread = threading.get_ident()

    def __enter__(self) -> "Assembly":
        self.enter_context(torch.nn.modules.module.register_module_module_registration_hook(self._registered))
        return self

    def tagged(self, path: str, weights: dict[str, Tensor], part: Part | None = None) -> dict[str, Tensor]:
        self._sources.append((path, part))
        return weights | {_TAG: torch.tensor(len(self._sources) - 1, device="cpu")}

    def _registered(self, parent: Module, name: str, module: Module | None) -> None:
        if module is None or parent._modules.get(name) is module or threading.get_ident() != self._thread:
            return
        if name == "transformer" and hasattr(parent, "load_sd"):
            fitting = self.enter_context(Fitting(""))
            self.enter_context(module.register_load_state_dict_pre_hook(functools.partial(self._fill, parent, fitting)))
            fitting.watch(module)
            self.enter_context(module.register_load_state_dict_post_hook(functools.partial(self._end, parent)))
        elif name == "text_embedding_projection":  # LTX 2's, which has a file to itself
            self.enter_context(module.register_load_state_dict_pre_hook(_quantised_layers))

    def _fill(self, wrapper: Any, fitting: Fitting, transformer: Module, weights: dict[str, Any], *_: Any) -> None:
        fitting.path, part = source = self._sources[int(weights.pop(_TAG))]
        if wrapper in self._filled:
            self._refuse_type(*source)
        self._filled[wrapper] = source
        if part is None:
            if not belongs(weights, transformer):
                self._refuse_type(*source)
            _quantised_layers(transformer, weights)
        else:
            with loading.building_from(fitting.path):
                part.refit(wrapper, weights)
            wrapper.num_layers = transformer.num_layers

    def _end(self, wrapper: Any, _: Module, keys: Any) -> None:
        if (part := self._filled[wrapper][1]) is not None:
            part.finish(wrapper, keys.missing_keys, keys.unexpected_keys)
            keys.missing_keys.clear()

    def _refuse_type(self, path: str, part: Part | None) -> None:
        if part is not None:
            part.refuse_type()
        raise ModelFileError(path, f"is not a file that type {self.type_name} uses beside the others", RIGHT_TYPE)

    def check(self, encoder: Module) -> None:
        """The host would run on zeros where it got no weights."""
        inside = {layer for wrapper in self._filled for layer in wrapper.transformer.modules()}
        others = {name: m for name, m in encoder.named_modules() if isinstance(m, PackedLayer) and m not in inside}
        empty = [f"{name}.{own}" for name, m in others.items() for own in m.declared_shapes if getattr(m, own) is None]
        idle = [source for source in self._sources if source not in self._filled.values()]
        if empty and idle:
            if any(layer.weight is not None for layer in others.values()):
                loading.refuse_missing(idle[0][0], empty)
            self._refuse_type(*idle[0])
        if empty:
            cause = f"is in a set of files that lacks the '{empty[0].split('.')[0]}' of type {self.type_name}"
            raise ModelFileError(self._sources[0][0], cause, f"add that file, or {RIGHT_TYPE}")


def _quantised_layers(model: Module, weights: dict[str, Any], *_: Any) -> None:
    """The layers that a safetensors file holds in one of the host's own formats run on the host's layers."""
    host = comfy.ops.mixed_precision_ops({"mixed_ops": True}, torch.float32, full_precision_mm=True)
    for name in (key.removesuffix(_QUANTISED).rstrip(".") for key in weights if key.endswith(_QUANTISED)):
        if isinstance(model, PackedLayer):
            raise ValueError("its single projection is quantised")
        parent, _dot, own = name.rpartition(".")
        try:
            layer = model.get_submodule(name)
        except AttributeError:  # one that this class does without, such as the head
            continue
        if isinstance(layer, Operations.Linear):
            made = host.Linear(layer.in_features, layer.out_features, "bias" in layer.declared_shapes, "cpu")
        else:
            made = host.Embedding(layer.num_embeddings, layer.embedding_dim, device="meta", dtype=torch.float32)
            if type(layer) is not Operations.Embedding:  # Gemma's, which scales its rows
                scale = inspect.getclosurevars(type(layer).forward).nonlocals["scale"]
                made.register_forward_hook(functools.partial(_scaled, scale))
        setattr(model.get_submodule(parent), own, as_built(made))


def _scaled(scale: float, _: Module, inputs: Any, rows: Tensor) -> Tensor:
    return rows * scale
