"""Compiles many calls' kernels side by side, ahead of selections that would each wait for their own in turn."""

import contextlib
from collections.abc import Callable, Hashable
from typing import Any

import torch

from .backends.triton import COMPILE_TOGETHER, TRITON
from .dispatcher import DISPATCHER, tuning_enabled
from .op import Op
from .policy import Settings

DEVICES = ("cuda",)
_met: set[Hashable] = set()


def during(work: Callable[[], object], device: torch.device) -> None:
    """`work` runs with Sear's kernels compiled and not launched, so nothing that it computes may be kept.

    This only saves time: `work` may not run at all, and whatever fails in it fails again when it is really needed.
    """
    if device.type in DEVICES and tuning_enabled() and TRITON.problem() is None:
        current = torch.cuda.device(device if device.type == "cuda" else -1)
        with DISPATCHER.frozen(), DISPATCHER.unrecorded(device), current:
            COMPILE_TOGETHER([work])


def candidates(op: Op, settings: Settings, *args: Any) -> Any:
    """Within `during`, in place of a call of the op. Its result is left unwritten."""
    call = op.arguments(*args)
    admission = DISPATCHER.admit(op, settings, call)
    is_new = (slot := admission.slot) not in _met
    _met.add(slot)
    if is_new and DISPATCHER.needs_selection(admission):
        imposed = [each for each in admission.eligible if each.backend == settings.backend]
        for candidate in imposed or admission.eligible:
            if candidate.library.precompile:
                with contextlib.suppress(Exception):
                    candidate.kernel(call)
    return op.empty_result and op.empty_result(call)
