"""Fuses a VAE. `families/` has the adapters, which build on `network.py`."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch

from ....dispatch import Settings
from .. import adapters, patch
from ..notes import fresh_notes
from ..replacement import Refusal, Replacement
from ..run import fused_run
from . import families, memory, transfer
from .adapter import Fusion

__all__ = ["Fusion", "family_of", "fuse"]


def _in_fused_run(method: Callable[..., Any], around: Callable[..., Any] | None = None) -> Callable[..., Any]:
    @functools.wraps(method)
    def scoped(vae: Any, *args: Any, **kwargs: Any) -> Any:
        tensors = (arg for arg in (*args, *kwargs.values()) if isinstance(arg, torch.Tensor))
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            return method(vae, *args, **kwargs)
        with fused_run(), torch.no_grad():
            return around(method, vae, *args, **kwargs) if around else method(vae, *args, **kwargs)

    return scoped


def _explaining(decode: Callable[..., Any]) -> Callable[..., Any]:
    """Another model's latent fails in the first layer, with a message about that layer's weight."""

    @functools.wraps(decode)
    def explained(vae: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return decode(vae, *args, **kwargs)
        except (RuntimeError, ValueError) as error:
            if not args or args[0].shape[1] == vae.latent_channels:
                raise
            raise ValueError(
                f"The latent has {args[0].shape[1]} channels, and this VAE takes {vae.latent_channels}: "
                "use the VAE of the model that made it."
            ) from error

    return explained


@functools.cache
def _fused_class(host_class: Any) -> type:
    methods = {
        "encode": _in_fused_run(host_class.encode, transfer.encode),
        "decode": _explaining(_in_fused_run(host_class.decode, transfer.decode)),
        "encode_tiled": _in_fused_run(host_class.encode_tiled),
        "decode_tiled": _explaining(_in_fused_run(host_class.decode_tiled)),
    }
    return type(f"Fused{host_class.__name__}", (host_class,), methods)


def _match(model: Any, fusion: Fusion) -> tuple[str, list[Replacement]] | str:
    """The family's name and what to replace, or why there is nothing."""
    known, faults = adapters.load(families)
    try:
        for adapter in known:
            if family := adapter.family(model):
                return family, list(adapter.replacements(model, fusion))
    except AttributeError as error:
        return f"is built differently in this ComfyUI ({error})"
    return adapters.unmatched("is not a family that Sear fuses", faults)


def family_of(vae: Any) -> str | None:
    match = _match(vae.first_stage_model, Fusion(Settings()))
    return None if isinstance(match, str) else match[0]


def fuse(vae: Any, fusion: Fusion) -> Any:
    """A VAE that shares `vae`'s weights and runs Sear's ops. `vae` itself behaves as before."""
    fusion.settings.check()
    vae.throw_exception_if_invalid()
    match = adapters.unserved(vae.device) or _match(vae.first_stage_model, fusion)
    notes = fresh_notes(vae.patcher, type(vae.first_stage_model).__name__ if isinstance(match, str) else match[0])
    if isinstance(match, str):
        notes.add("", Refusal(match))
        return vae

    fused = copy.copy(vae)
    if not hasattr(vae, "sear_notes"):
        host_class: type = type(vae)
        fused.__class__ = _fused_class(host_class)
    fused.patcher, fused.sear_notes = vae.patcher.clone(), notes
    patch.install(fused.patcher, match[1], notes)
    memory.install(fused, match[0], fusion)
    return fused
