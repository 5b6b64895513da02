"""Meets each file's state dict where the host delivers it: at the `transformer` of one of its encoders."""

import contextlib
import functools
import threading
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn import Module

from ....gguf import ModelFileError, leftovers
from ....gguf.models.encoder_names import LTX_PROJECTION
from ... import compat
from ...packed.layers import PackedLayer
from .. import common
from ..shape_check import ShapeCheck
from . import plain
from .part import RIGHT_TYPE, Part, belongs

_TAG = "sear_file"


@dataclass(eq=False)
class _Source:
    path: str
    part: Part | None  # None for a safetensors file
    projects: bool  # whether it holds LTX 2's projection


class Assembly(contextlib.ExitStack):
    """Give the host the state dicts from `tagged`, inside the `with`. Then `check` the result."""

    def __init__(self, type_name: str, on_our_layers: bool) -> None:
        super().__init__()
        self.type_name, self._on_our_layers = type_name, on_our_layers
        self._sources: list[_Source] = []
        self._places: dict[Module, str] = {}  # the modules that each need a file, and their names
        self._filled: dict[Module, _Source] = {}
        self._thread = threading.get_ident()

    def __enter__(self) -> "Assembly":
        self.enter_context(torch.nn.modules.module.register_module_module_registration_hook(self._registered))
        return self

    def tagged(self, path: str, weights: dict[str, Tensor], part: Part | None = None) -> dict[str, Tensor]:
        self._sources.append(_Source(path, part, any(key.startswith(LTX_PROJECTION) for key in weights)))
        tags = {_TAG: torch.tensor(len(self._sources) - 1, device="cpu")}
        # The host picks how to stream a model before it sees any of a part's own tensors.
        for index, shard in enumerate(part.file.paths if part else ()):
            compat.name_source(tag := {f"{_TAG}_{index}": torch.zeros(1, device="cpu")}, shard)
            tags |= tag
        return weights | tags

    def _registered(self, parent: Module, name: str, module: Module | None) -> None:
        if module is None or parent._modules.get(name) is module or threading.get_ident() != self._thread:
            return
        if name == "transformer" and hasattr(parent, "load_sd"):
            check = self.enter_context(ShapeCheck(""))
            self.enter_context(module.register_load_state_dict_pre_hook(functools.partial(self._fill, parent, check)))
            check.watch(module)
            self.enter_context(module.register_load_state_dict_post_hook(functools.partial(self._end, parent, check)))
        elif f"{name}." == LTX_PROJECTION:
            self._places[module] = name
            if self._on_our_layers:
                self.enter_context(module.register_load_state_dict_pre_hook(plain.quantised_layers))
            self.enter_context(module.register_load_state_dict_post_hook(self._end_projection))
        elif hasattr(module, "load_sd") and "transformer" in module._modules:
            self._places[module] = name

    def _idle(self) -> list[_Source]:
        return [source for source in self._sources if source not in self._filled.values()]

    def _fill(self, wrapper: Any, check: ShapeCheck, transformer: Module, weights: dict[str, Any], *_: Any) -> None:
        # A class that passes on only some of the keys still gets the files in order.
        source = self._sources[int(weights.pop(_TAG))] if _TAG in weights else (self._idle() or self._sources)[0]
        check.path = source.path
        if source.part is None and not belongs(weights, transformer):
            self._refuse_type(source)
        if wrapper in self._filled:
            self._refuse_second(source, wrapper, weights)
        self._filled[wrapper] = source
        if source.part is not None:
            with common.building_from(source.path):
                source.part.refit(wrapper, weights)
            wrapper.num_layers = transformer.num_layers
        elif self._on_our_layers:
            plain.quantised_layers(transformer, weights)

    def _end(self, wrapper: Any, check: ShapeCheck, transformer: Module, keys: Any) -> None:
        if (part := self._filled[wrapper].part) is None:
            plain.finish(check.path, transformer, check.missing or check.lost)
        else:
            part.finish(wrapper, keys.missing_keys, keys.unexpected_keys)
        check.refuse_unapplied()
        keys.missing_keys.clear()

    def _end_projection(self, projection: Module, keys: Any) -> None:
        source = next((source for source in self._sources if source.projects), self._sources[-1])
        self._filled[projection] = source
        # The host's quantised layers report no missing weight.
        layers = (f"{name}.weight" for name, layer in projection.named_modules() if getattr(layer, "weight", 0) is None)
        common.refuse_missing(source.path, [LTX_PROJECTION + key.lstrip(".") for key in (*keys.missing_keys, *layers)])
        if unused := [key for key in keys.unexpected_keys if not key.endswith(leftovers.HARMLESS)]:
            leftovers.refuse(source.path, LTX_PROJECTION + unused[0])

    def _refuse_type(self, source: _Source) -> NoReturn:
        if source.part is not None:
            source.part.refuse_type()
        raise ModelFileError(
            source.path, f"is not a file that type {self.type_name} uses beside the others", RIGHT_TYPE
        )

    def _refuse_second(self, source: _Source, wrapper: Any, keys: Collection[str]) -> NoReturn:
        if source.part is not None and not belongs(keys, wrapper.transformer):
            self._refuse_type(source)
        own, needed = self._places.get(wrapper, "text"), " and ".join(self._places.values())
        cause = f"is a second {own} encoder in this set of files, and type {self.type_name} takes {needed or 'one'}"
        raise ModelFileError(source.path, cause, f"choose one file for each, or {RIGHT_TYPE}")

    def check(self, encoder: Module) -> None:
        """The host would run on zeros where it got no weights."""
        if empty := [name for place, name in self._places.items() if place not in self._filled]:
            if idle := self._idle():
                self._refuse_type(idle[0])
            cause = f"is in a set of files that lacks the '{empty[0]}' of type {self.type_name}"
            raise ModelFileError(self._sources[0].path, cause, f"add that file, or {RIGHT_TYPE}")
        projecting = [source.path for source in self._sources if source.projects]
        if projecting and self.type_name == "ltxv" and LTX_PROJECTION[:-1] not in self._places.values():
            cause = "holds LTX 2's projection, which this ComfyUI would leave out"
            raise ModelFileError(projecting[0], cause, "update ComfyUI, or add the projection as a file of its own")
        inside = {layer for place in self._filled for layer in place.modules()}
        others = {name: m for name, m in encoder.named_modules() if isinstance(m, PackedLayer) and m not in inside}
        missing = [
            f"{name}.{own}" for name, m in others.items() for own in m.declared_shapes if getattr(m, own) is None
        ]
        common.refuse_missing(self._sources[-1].path, missing)
