"""Chooses a kernel for each op: gate, verify, time, remember. docs/selection.md describes the rules."""

from .dispatcher import DISPATCHER, Dispatcher
from .hooks import HostHooks
from .policy import BACKENDS, PRECISIONS, Settings

__all__ = ["BACKENDS", "DISPATCHER", "PRECISIONS", "Dispatcher", "HostHooks", "Settings"]
