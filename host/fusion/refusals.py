"""Reasons not to take a block over: Sear's version repeats the host's maths, and would lose any change to them."""

import functools
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from types import FunctionType, ModuleType
from typing import Any

from torch.nn import Module

# The classes that a network may hold. Each has the parameter lists of its `forward` whose maths Sear knows, or one of:
LAYER = ("*",)  # any, as for a convolution
CALLED = ()  # Sear calls such a module as it is, and need not look inside
Known = Mapping[type, Collection[str]]


class Ours:
    """Marks the methods that Sear put on a block."""


@dataclass(frozen=True)
class Replacement:
    path: str  # of the block; empty for the model itself
    expected: type  # the block's exact class
    function: Callable[..., Any]  # takes the block, then the same parameters as the method that it replaces
    bypassed: tuple[str, ...] = ()  # children whose own forward it never calls, nor their descendants'
    method: str = "forward"
    known: Known | None = None  # if given, all that those may be
    unsupported: Callable[[Any], str | None] = field(default=lambda module: None)  # asked of the block and of those
    helpers: tuple[tuple[ModuleType, str], ...] = ()  # host functions whose work it takes over
    # Takes the block, the host's method and ours, and a call's arguments. Asked before a scoped replacement runs.
    trial: Callable[..., str | None] | None = None

    @property
    def key(self) -> str:
        return join(self.path, self.method)


def join(*parts: str) -> str:
    return ".".join(filter(None, parts))


@functools.cache
def _parameter_names(function: Callable[..., Any]) -> str:
    return ", ".join(list(inspect.signature(function).parameters)[1:])


def _foreign(function: Any) -> bool:
    return str(getattr(function, "__module__", "")).partition(".")[0] not in ("comfy", "torch")


@functools.cache
def _methods(cls: type) -> frozenset[str]:
    """Those that can take part in a module's forward pass."""
    members = {} if cls is Module else vars(cls)  # a mere container, to which transformers adds methods
    own = {name for name, value in members.items() if isinstance(value, FunctionType) and not name.startswith("__")}
    return frozenset(own | {name for name in ("forward", "_conv_forward") if hasattr(cls, name)})


def _assigned(cls: type, name: str, value: Any) -> bool:
    # Unpatching leaves the class's own method bound on the instance.
    return not (value is None or isinstance(value, Ours) or getattr(value, "__func__", None) is getattr(cls, name))


def _inside(block: Module, replacement: Replacement) -> Iterator[tuple[str, Module]]:
    known = replacement.known or {}
    pending = [(join(replacement.path, name), block.get_submodule(name)) for name in reversed(replacement.bypassed)]
    while pending:
        path, module = pending.pop()
        if known.get(type(module)) != CALLED:
            yield path, module
            pending += [
                (f"{path}.{name}", child) for name, child in reversed(module._modules.items()) if child is not None
            ]


def _class_refusal(cls: type, path: str, known: Known | None) -> str | None:
    if known is not None:
        if cls not in known:
            return f"{path} is a {cls.__name__}, which Sear does not know there"
        if known[cls] != LAYER and (theirs := _parameter_names(getattr(cls, "forward"))) not in known[cls]:  # noqa: B009
            return f"{path} takes ({theirs}) in this ComfyUI, and Sear knows ({next(iter(known[cls]))})"
    if any(_foreign(getattr(cls, name)) for name in _methods(cls)):
        return f"another pack has patched {path}"
    return None


def to_installing(patcher: Any, replacement: Replacement) -> str | None:
    """What is already settled when the node runs."""
    block, method = patcher.model.get_submodule(replacement.path), replacement.method
    if type(block) is not replacement.expected:
        return f"is a {type(block).__name__}, not ComfyUI's {replacement.expected.__name__}"
    if not hasattr(block, method):
        return "does not exist in this ComfyUI"
    theirs, ours = _parameter_names(getattr(type(block), method)), _parameter_names.__wrapped__(replacement.function)
    if theirs != ours:
        return f"takes ({theirs}) in this ComfyUI, and Sear knows ({ours})"
    # The modules may still bear the patches of another clone, and the backup then holds what was under them.
    beneath = patcher.object_patches_backup.get(replacement.key, vars(block).get(method))
    if _assigned(type(block), method, beneath) or {replacement.path, replacement.key} & set(patcher.object_patches):
        return "another pack has patched it"
    return None


def to_running(block: Module, replacement: Replacement) -> str | None:
    """Asked with all patches in place, including those of nodes further down the graph."""
    if _foreign(getattr(type(block), replacement.method)):
        return "another pack has patched it"
    for source, name in replacement.helpers:
        if _foreign(getattr(source, name, None)):
            return f"{source.__name__}.{name} is not ComfyUI's own"
    try:
        if reason := replacement.unsupported(block):
            return reason
        seen: set[type] = set()
        for path, module in _inside(block, replacement):
            cls: type = type(module)
            own = vars(module)
            if cls not in seen and (reason := _class_refusal(cls, path, replacement.known)):
                return reason
            seen.add(cls)
            hooked = module._forward_hooks or module._forward_pre_hooks
            if hooked or any(_assigned(cls, name, own[name]) for name in own.keys() & _methods(cls)):
                return f"another pack has patched {path}"
            if reason := replacement.unsupported(module):
                return f"{path} {reason}"
    except AttributeError as error:
        return f"is built differently in this ComfyUI ({error})"
    return None
