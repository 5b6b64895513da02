"""Watches an ordinary call of the network for whatever a CUDA graph would leave out.

A graph repeats the launches and none of the Python. So only code that is known to do the same on each call may run,
and nothing may wait for the GPU or read from it.
"""

import contextlib
import itertools
import operator
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import CodeType, FrameType
from typing import Any

import torch
from torch.nn import Module

from ....dispatch import graphs

_SEAR = __name__.removesuffix("host.fusion.forward.rehearsal")
_PACKAGES = {"comfy", "comfy_aimdo", "comfy_kitchen", "cuda", "einops", "numpy", "torch", "triton"}
_PACKAGES |= sys.stdlib_module_names
# The host's allocation recorder (after 0.33), compiled code, and Sear Calibrate.
_STATEFUL = ("comfy_aimdo.malloc_graph", "torch._inductor", f"{_SEAR}host.save")
_WAITING = ("wait_stream", "synchronize")
WAITS = "it waits for the GPU, or for weights to be copied there"


class State:
    """Tells whether any entry of these namespaces has been set, added or removed."""

    def __init__(self, namespaces: Iterable[Mapping[Any, Any]]) -> None:
        self._views = [namespace.values() for namespace in namespaces]
        self._values = list(itertools.chain.from_iterable(self._views))

    def is_unchanged(self) -> bool:
        now = list(itertools.chain.from_iterable(self._views))
        return len(now) == len(self._values) and all(map(operator.is_, now, self._values))


def namespaces(modules: list[Module]) -> list[Mapping[Any, Any]]:
    """Where another pack would set a patch, a hook or a setting."""
    classes = {cls for kind in set(map(type, modules)) for cls in kind.__mro__}
    own = (each for m in modules for each in (vars(m), m._modules, m._forward_hooks, m._forward_pre_hooks))
    return [*own, *map(vars, classes), vars(torch.nn.functional)]


@contextlib.contextmanager
def _tracing(entered: Callable[[FrameType], None]) -> Iterator[None]:
    """Shows it the frame of each function that this thread calls, at least once."""
    monitoring: Any = getattr(sys, "monitoring", None)  # from Python 3.12, where a trace function slows every line
    tool = next((number for number in (3, 4) if monitoring and monitoring.get_tool(number) is None), None)
    thread, debugger = threading.get_ident(), sys.gettrace()

    def started(*_: object) -> object:
        if threading.get_ident() != thread:
            return None
        entered(sys._getframe(1))
        return monitoring.DISABLE

    with contextlib.ExitStack() as stack:
        if tool is None:
            stack.callback(sys.settrace, debugger)
            sys.settrace(lambda frame, *_: entered(frame))
        else:
            monitoring.use_tool_id(tool, "sear")
            stack.callback(monitoring.free_tool_id, tool)
            stack.callback(monitoring.register_callback, tool, monitoring.events.PY_START, None)
            stack.callback(monitoring.set_events, tool, 0)
            monitoring.register_callback(tool, monitoring.events.PY_START, started)
            monitoring.restart_events()
            monitoring.set_events(tool, monitoring.events.PY_START)
        yield


def _is_known(module: str) -> bool:
    own = module.startswith((_SEAR, "namedtuple_")) or module.partition(".")[0] in _PACKAGES
    return own and not module.startswith(_STATEFUL)


class Rehearsal:
    def __init__(self, modules: list[Module]) -> None:
        self._modules = modules
        self._functions: dict[int, tuple[CodeType, dict[str, Any]]] = {}
        self._waited = self._kept_state = False

    def _entered(self, frame: FrameType) -> None:
        if id(frame.f_code) not in self._functions:
            self._functions[id(frame.f_code)] = frame.f_code, frame.f_globals

    @contextlib.contextmanager
    def watching(self, device: torch.device) -> Iterator[None]:
        state = State(namespaces(self._modules))
        # What the collector frees runs its own code, which is no part of the call.
        with graphs.uncollected(), warnings.catch_warnings(record=True) as raised:
            warnings.simplefilter("always")
            with graphs.waits_are("warn", device), _tracing(self._entered):
                yield
        self._waited = any("synchronizing CUDA operation" in str(each.message) for each in raised)
        self._kept_state = not state.is_unchanged()

    def obstacle(self, may_read: bool = False) -> str | None:
        """A call that checks layers reads from the GPU. If the next one does too, recording it raises an error."""
        for code, scope in self._functions.values():
            if not _is_known(module := str(scope.get("__name__"))):
                return f"it runs {code.co_name} of {module}, which may change from step to step"
        if (self._waited and not may_read) or any(code.co_name in _WAITING for code, _ in self._functions.values()):
            return WAITS
        return "it keeps something from one step to the next" if self._kept_state else None

    def state(self) -> State:
        """Of the modules, and of the host's files whose code ran."""
        scopes = {id(scope): scope for _, scope in self._functions.values()}.values()
        hosts = [scope for scope in scopes if str(scope.get("__name__")).startswith("comfy.")]
        return State([*namespaces(self._modules), *hosts])
