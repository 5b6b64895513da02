"""ComfyUI's callbacks at the start and the end of a sampling run."""

from collections.abc import Callable
from typing import Any

from comfy.patcher_extension import CallbacksMP

FORWARD_KEY = "sear_forward"  # of what replays steps, in host/fusion/forward/


def around_runs(patcher: Any, key: str, start: Callable[[Any], None], stop: Callable[[Any], None]) -> None:
    """In place of any that a clone has inherited under this key, and after all others."""
    for event, callback in ((CallbacksMP.ON_PRE_RUN, start), (CallbacksMP.ON_CLEANUP, stop)):
        patcher.remove_callbacks_with_key(event, key)
        patcher.add_callback_with_key(event, key, callback)


def remove(patcher: Any, key: str, wrapper: str) -> None:
    """All that a clone has inherited under this key: those two, a wrapper of this kind, and an attachment."""
    for event in (CallbacksMP.ON_PRE_RUN, CallbacksMP.ON_CLEANUP):
        patcher.remove_callbacks_with_key(event, key)
    patcher.remove_wrappers_with_key(wrapper, key)
    patcher.remove_attachments(key)
