"""Finds the adapters of a package. Each names the host's classes as it is imported, and so may not fit this ComfyUI."""

import importlib
import pkgutil
from types import ModuleType
from typing import Any

import torch


def load(package: ModuleType) -> tuple[list[Any], dict[str, str]]:
    """The `ADAPTERS` of its modules, and by name why any module could not be imported."""
    adapters, faults = [], {}
    for module in pkgutil.iter_modules(package.__path__):
        try:
            adapters += importlib.import_module(f".{module.name}", package.__name__).ADAPTERS
        except (ImportError, AttributeError) as error:
            faults[module.name] = str(error)
    return adapters, faults


def unmatched(reason: str, faults: dict[str, str]) -> str:
    """The model may be of a family whose adapter is missing."""
    return reason + "".join(
        f", unless it is of the {name} family, which is built differently in this ComfyUI ({error})"
        for name, error in faults.items()
    )


def unserved(device: torch.device) -> str | None:
    """Elsewhere there is no kernel to gain from, and channels-last clips are not known to work."""
    return None if device.type in ("cuda", "cpu") else f"is on {device.type}, where Sear has no kernels"
