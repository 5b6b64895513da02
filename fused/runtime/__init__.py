"""What every kernel needs: the card's facts, launching, and reading bytes."""

import functools
import importlib
from collections.abc import Callable
from typing import Any


def launcher(module: str, function: str) -> Callable[..., Any]:
    """A function of a module below fused/, which is imported on the first call because that imports its compiler."""
    load = functools.cache(lambda: getattr(importlib.import_module(f"..{module}", __name__), function))
    return lambda *args: load()(*args)
