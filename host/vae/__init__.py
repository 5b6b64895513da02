"""Fuses a VAE. Every other module in this folder adapts one family, and provides:

- `FAMILY`, its name in the report;
- `matches(model)`, whether a `first_stage_model` is of the family;
- `native()`, a reason if this ComfyUI fuses the family itself;
- `replacements(model, fusion)`, the blocks to take over.
"""

import copy
import functools
import importlib
import logging
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from ...dispatch import DISPATCHER, Settings
from ...dispatch.records import BlockNote
from .. import blocks

_ENTRY_POINTS = ("encode", "decode", "encode_tiled", "decode_tiled")
log = logging.getLogger("sear")


@dataclass(frozen=True)
class Fusion:
    settings: Settings
    norm: bool = True
    conv: bool = True
    rope: bool = True

    def settings_if(self, switch: bool) -> Settings:
        return self.settings if switch else self.settings._replace(backend="torch")


def adapters() -> list[ModuleType]:
    return [importlib.import_module(f".{module.name}", __name__) for module in pkgutil.iter_modules(__path__)]


def _in_fused_run(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def scoped(*args: Any, **kwargs: Any) -> Any:
        with blocks.fused_run():
            return method(*args, **kwargs)

    return scoped


@functools.cache
def _fused_class(host_class: type) -> type:
    methods = {name: _in_fused_run(getattr(host_class, name)) for name in _ENTRY_POINTS}
    return type(f"Fused{host_class.__name__}", (host_class,), {**methods, "sear_fused": True})


def fuse(vae: Any, fusion: Fusion) -> Any:
    """A VAE that shares `vae`'s weights and runs Sear's ops. `vae` itself behaves as before."""
    fusion.settings.check()
    vae.throw_exception_if_invalid()
    model = vae.first_stage_model
    adapter = next((adapter for adapter in adapters() if adapter.matches(model)), None)
    if adapter is None:
        known = ", ".join(adapter.FAMILY for adapter in adapters())
        note = BlockNote(type(model).__name__, "", "passed through", f"is not a family that Sear fuses ({known})")
        DISPATCHER.note(note)
        log.info("Sear: %s %s, so it runs unchanged.", note.model, note.reason)
        return vae
    if reason := adapter.native():
        DISPATCHER.note(BlockNote(adapter.FAMILY, "", "native", reason))
        return vae

    fused = copy.copy(vae)
    if not getattr(vae, "sear_fused", False):
        host_class: type = type(vae)
        fused.__class__ = _fused_class(host_class)
    fused.patcher = vae.patcher.clone()
    blocks.install(fused.patcher, adapter.FAMILY, adapter.replacements(model, fusion))
    return fused
