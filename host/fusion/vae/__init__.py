"""Fuses a VAE. `families/` has the adapters, which build on `network.py`."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch

from ....dispatch import DISPATCHER
from ....dispatch.records import BlockNote
from .. import patch
from . import families, transfer
from .network import Fusion

__all__ = ["Fusion", "family_of", "fuse"]


def _in_fused_run(method: Callable[..., Any], around: Callable[..., Any] | None = None) -> Callable[..., Any]:
    @functools.wraps(method)
    def scoped(*args: Any, **kwargs: Any) -> Any:
        tensors = (arg for arg in (*args, *kwargs.values()) if isinstance(arg, torch.Tensor))
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            return method(*args, **kwargs)
        with patch.fused_run(), torch.no_grad():
            return around(method, *args, **kwargs) if around else method(*args, **kwargs)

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
    return type(f"Fused{host_class.__name__}", (host_class,), {**methods, "sear_fused": True})


def _adapter(model: Any) -> Any:
    return next((adapter for adapter in patch.adapters(families) if adapter.family(model)), None)


def family_of(vae: Any) -> str | None:
    adapter = _adapter(vae.first_stage_model)
    return None if adapter is None else str(adapter.family(vae.first_stage_model))


def fuse(vae: Any, fusion: Fusion) -> Any:
    """A VAE that shares `vae`'s weights and runs Sear's ops. `vae` itself behaves as before."""
    fusion.settings.check()
    vae.throw_exception_if_invalid()
    model = vae.first_stage_model
    adapter = _adapter(model)
    if reason := "is not a family that Sear fuses" if adapter is None else patch.unserved(vae.device):
        patch.pass_through(type(model).__name__, reason)
        return vae
    family = adapter.family(model)
    if adapter.native(model):
        DISPATCHER.note(BlockNote(family, "", "native", "this ComfyUI has fused kernels of its own for it"))
        return vae

    fused = copy.copy(vae)
    if not getattr(vae, "sear_fused", False):
        host_class: type = type(vae)
        fused.__class__ = _fused_class(host_class)
    fused.patcher = vae.patcher.clone()
    patch.install(fused.patcher, ((family, each) for each in adapter.replacements(model, fusion)), scoped=True)
    return fused
