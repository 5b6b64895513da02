"""Fuses the blocks of a diffusion model, dense or GGUF. `families/` has the adapters, which build on `steps.py`."""

from typing import Any

from ....dispatch import Settings
from .. import patch
from . import families
from .steps import Steps

INHERIT = "inherit"


def _loaded_precision(model: Any) -> str:
    packed = getattr(model, "sear_packed", None)
    layers = packed.layers.values() if packed else ()
    return next((str(layer.weight.params.settings.precision) for layer in layers), Settings().precision)


def fuse(
    patcher: Any, rope: bool = True, elementwise: bool = True, precision: str = INHERIT, backend: str = "auto"
) -> Any:
    """A clone of `patcher` whose blocks run Sear's ops. `patcher` itself behaves as before."""
    settings = Settings(_loaded_precision(patcher.model) if precision == INHERIT else precision, backend)
    settings.check()
    steps, adapters = Steps(settings, rope, elementwise), list(patch.adapters(families))
    modules = list(patcher.model.named_modules())
    name = type(getattr(patcher.model, "diffusion_model", patcher.model)).__name__
    found = [
        (path, module, adapter)
        for path, module in modules
        for adapter in adapters
        if isinstance(module, adapter.BLOCKS)
    ]
    if reason := patch.unserved(patcher.load_device) if found else "has no block that Sear fuses":
        patch.pass_through(name, reason)
        return patcher
    fused = patcher.clone()
    replacements = (adapter.replacement(path, module, steps) for path, module, adapter in found)
    patch.install(fused, ((name, each) for each in replacements if each is not None), scoped=False)
    return fused
