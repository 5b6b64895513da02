"""Tells ComfyUI that a fused VAE needs less memory, so that it takes fewer other models off the card for it."""

from collections.abc import Callable
from typing import Any

from ....dispatch.backends import TRITON
from ..patch import Patch
from .adapter import Fusion

# Of ComfyUI's estimate. `comfy-sear bench vae` holds each family's peak to it.
SHARE = 0.6
AS_STOCK = ("MiniMax H3",)  # whose decoder needs a little more than ComfyUI's, within its estimate


class _Estimate:
    def __init__(self, host: Callable[..., float], patches: list[Patch]) -> None:
        self.host, self._patches = host, patches

    def __call__(self, *args: Any, **kwargs: Any) -> float:
        """A later ComfyUI's estimate may be for other code, and its own code needs the whole of it."""
        fused = self._patches and all(patch.is_expected_to_run() for patch in self._patches)
        return self.host(*args, **kwargs) * (SHARE if fused else 1)


def install(vae: Any, family: str, fusion: Fusion) -> None:
    """In place of any that `vae` has inherited."""
    whole = fusion.norm and fusion.conv and fusion.settings.backend != "torch" and family not in AS_STOCK
    ours = vae.patcher.object_patches.items() if whole and TRITON.state(vae.device.type) == (True, None) else ()
    for verb in ("encode", "decode"):
        host = getattr(vae, f"memory_used_{verb}")
        patches = [patch for key, patch in ours if isinstance(patch, Patch) and key.startswith(verb)]
        setattr(vae, f"memory_used_{verb}", _Estimate(host.host if isinstance(host, _Estimate) else host, patches))
