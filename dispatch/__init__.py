"""Chooses a kernel for each op: gate, verify, time, remember. docs/internals/selection.md has the rules."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .dispatcher import DISPATCHER, Dispatcher
    from .hooks import HostHooks
    from .policy import BACKENDS, PRECISIONS, Settings
else:

    def __getattr__(name: str) -> Any:
        """Imported on first use, since the doctor reads the table of back ends where importing torch may crash."""
        if name not in __all__:
            raise AttributeError(name)
        home = {"DISPATCHER": "dispatcher", "Dispatcher": "dispatcher", "HostHooks": "hooks"}.get(name, "policy")
        return getattr(importlib.import_module(f".{home}", __name__), name)


__all__ = ["BACKENDS", "DISPATCHER", "PRECISIONS", "Dispatcher", "HostHooks", "Settings"]
