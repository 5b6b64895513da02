"""Fuses the blocks of a diffusion model, dense or GGUF. `families/` has the adapters, which build on `steps.py`."""

from functools import partial
from typing import Any

from ....dispatch import Settings
from .. import adapters, patch
from ..notes import fresh_notes
from ..replacement import Refusal, Replacement
from . import families
from .adapter import BlockAdapter
from .steps import Steps
from .trial import BlockTrial

INHERIT = "inherit"


def _loaded_precision(model: Any) -> str:
    packed = getattr(model, "sear_packed", None)
    layers = packed.layers.values() if packed else ()
    return next((str(layer.weight.params.settings.precision) for layer in layers), Settings().precision)


def _replacement(path: str, adapter: BlockAdapter, steps: Steps) -> Replacement:
    forward, trial = partial(adapter.forward, steps), BlockTrial(adapter, steps)
    return Replacement(path, adapter.block, forward, trial, adapter.bypassed, unsupported=adapter.unsupported)


def fuse(
    patcher: Any, rope: bool = True, elementwise: bool = True, precision: str = INHERIT, backend: str = "auto"
) -> Any:
    """A clone of `patcher` whose blocks run Sear's ops. `patcher` itself behaves as before."""
    settings = Settings(_loaded_precision(patcher.model) if precision == INHERIT else precision, backend)
    settings.check()
    steps, (known, faults) = Steps(settings, rope, elementwise), adapters.load(families)
    notes = fresh_notes(patcher, type(getattr(patcher.model, "diffusion_model", patcher.model)).__name__)
    found = [
        (path, adapter)
        for path, module in patcher.model.named_modules()
        for adapter in known
        if isinstance(module, adapter.block) and not isinstance(module, adapter.ignored)
    ]
    nothing = adapters.unmatched("has no block that Sear fuses", faults)
    if reason := adapters.unserved(patcher.load_device) if found else nothing:
        notes.add("", Refusal(reason))
        notes.show()
        return patcher
    fused = patcher.clone()
    replacements = (_replacement(path, adapter, steps) for path, adapter in found if adapter.wanted(steps))
    patch.install(fused, patch.Patch, replacements, notes)
    return fused
