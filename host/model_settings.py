"""The settings of a diffusion model: its loader's, unless a node has given one clone others.

The loader's hang on the model as `sear_settings`. A node's stay with the patcher, and so pass to all its clones.
"""

from typing import Any

from ..dispatch import Settings
from .packed.shared_state import OVERRIDE

_KEY = "sear_settings"


def of(patcher: Any) -> Settings:
    settings: Settings = patcher.get_attachment(_KEY) or getattr(patcher.model, _KEY, Settings())
    return settings


def give(patcher: Any, settings: Settings) -> None:
    """Clones share their weights. The host applies an object patch whenever it loads one, and moves nothing for it."""
    patcher.set_attachments(_KEY, settings)
    if hasattr(patcher.model, "sear_packed"):
        patcher.add_object_patch(OVERRIDE, settings)
