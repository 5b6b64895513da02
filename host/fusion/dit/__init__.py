"""Fuses the blocks of a diffusion model, dense or GGUF. `families/` has the adapters, which build on `steps.py`."""

from functools import partial
from typing import Any

from ....dispatch import Settings
from ... import int8, model_settings
from .. import adapters, forward
from ..attention import PART as ATTENTION
from ..attention import install as install_attention
from ..notes import Notes, fresh_notes
from ..replacement import Refusal, Replacement
from . import families, memory, schedule
from .adapter import BlockAdapter
from .blocks import FusedBlocks
from .steps import Steps
from .trial import BlockTrial

INHERIT = "inherit"


def _replacement(path: str, adapter: BlockAdapter, steps: Steps) -> Replacement:
    function, trial = partial(adapter.forward, steps), BlockTrial(adapter, steps)
    return Replacement(path, adapter.block, function, trial, adapter.bypassed, unsupported=adapter.unsupported)


def _fuse_blocks(patcher: Any, steps: Steps, notes: Notes, quiet: bool, also_off: list[str]) -> list[BlockAdapter]:
    """Gives the adapters that are in use."""
    known, faults = adapters.load(families)
    found = [
        (path, adapter)
        for path, module in patcher.model.named_modules()
        for adapter in known
        if isinstance(module, adapter.block) and not isinstance(module, adapter.ignored)
    ]
    nothing = adapters.unmatched("has no block that Sear fuses", faults)
    if reason := adapters.unserved(patcher.load_device) if found else nothing:
        if not quiet or (faults and not found):
            notes.add("", Refusal(reason))
        found = []
    replacements = [_replacement(path, adapter, steps) for path, adapter in found if adapter.wanted(steps)]
    off = [path for path, adapter in found if not adapter.wanted(steps)]
    FusedBlocks(replacements, off + also_off, notes, reason).install(patcher)
    used = [adapter for adapter in dict.fromkeys(adapter for _, adapter in found) if adapter.wanted(steps)]
    memory.install(patcher, [adapter.chunking for adapter in used if adapter.chunking], replacements, steps)
    return used


def fuse(
    patcher: Any,
    rope: bool = True,
    elementwise: bool = True,
    precision: str = INHERIT,
    backend: str = "auto",
    attention: bool = True,
    *,
    quiet: bool = False,
) -> Any:
    """A clone of `patcher` with these settings and this fusion, in place of any. `patcher` itself behaves as before.

    `quiet` leaves it unsaid that a model has nothing to fuse.
    """
    before = model_settings.of(patcher)
    settings = Settings(before.precision if precision == INHERIT else precision, backend)
    settings.check()
    fused = patcher.clone()
    # `auto` is what a user gets without choosing, so it does not undo a choice made for the packed layers.
    model_settings.give(fused, settings._replace(backend=before.backend) if backend == "auto" else settings)
    notes = fresh_notes(patcher, type(getattr(patcher.model, "diffusion_model", patcher.model)).__name__)
    wanted = attention and backend != "torch" and adapters.unserved(patcher.load_device) is None
    used = _fuse_blocks(fused, Steps(settings, rope, elementwise), notes, quiet, [] if wanted else [ATTENTION])
    install_attention(fused, settings if wanted else None, notes)
    int8.install(fused, model_settings.of(fused))
    modulations = [adapter.modulations for adapter in used if adapter.modulations]
    if hasattr(fused.model, "sear_packed"):
        fused.model.sear_packed.seldom_used.update(schedule.layers_of(fused.model.diffusion_model, modulations))
    forward.install(fused, modulations if backend != "torch" and (rope or elementwise or attention) else None, notes)
    return fused


def fuse_loaded(patcher: Any) -> Any:
    """What a loader returns. The back end `torch` is for ruling Sear out, so ComfyUI's own blocks then run."""
    backend = model_settings.of(patcher).backend
    return patcher if backend == "torch" else fuse(patcher, backend=backend, quiet=True)
