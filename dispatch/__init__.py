"""Chooses a kernel for each op: gate, verify, time, remember. docs/internals/selection.md has the rules."""

from .dispatcher import DISPATCHER, Dispatcher
from .hooks import HostHooks
from .policy import BACKENDS, PRECISIONS, Settings

__all__ = ["BACKENDS", "DISPATCHER", "PRECISIONS", "Dispatcher", "HostHooks", "Settings"]
