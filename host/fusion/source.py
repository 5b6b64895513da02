"""The host's code behind a method: whose it is, which names it uses, and whether Sear has been tested on it.

Functions are told apart by the file that their code is from, since `functools.wraps` copies everything else.
"""

import functools
import hashlib
import inspect
import linecache
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import comfy.ops
import comfy_kitchen
import einops
import torch

from .known_digests import KNOWN_DIGESTS


@functools.cache
def _real(file: str) -> str:
    """Packs put other spellings of ComfyUI's folder on `sys.path`, and its modules then load through those."""
    return os.path.normcase(os.path.realpath(file))


def _folder(file: Any, *below: str) -> str:
    return os.path.join(_real(os.path.join(os.path.dirname(file), *below)), "")


def _file(function: FunctionType) -> str:
    return _real(function.__code__.co_filename)


_HOST = _folder(comfy.ops.__file__)
_MODELS = _folder(comfy.ops.__file__, "ldm")
# Sear's versions call its plain functions too, and which of them a model's file names depends on ComfyUI's flags.
_ATTENTION = os.path.join(_MODELS, "modules", "attention.py")
_SEAR = _folder(os.path.dirname(__file__))
_TRUSTED = (_HOST, _SEAR, *(_folder(library.__file__) for library in (torch, einops, comfy_kitchen)))


@dataclass(frozen=True, eq=False)
class Source:
    replaced: str | None  # the name of a function that another pack has wrapped or replaced
    digests: Mapping[str, str]  # of the models' own functions, by name
    names: frozenset[str]  # of the attributes and globals that it uses
    strings: frozenset[str]  # among them the keys that it looks up
    bindings: tuple[tuple[Mapping[str, Any], str, Any], ...]  # where each function was found

    @functools.cached_property
    def known(self) -> bool:
        return all(digest in KNOWN_DIGESTS.get(name, ()) for name, digest in self.digests.items())


@functools.cache
def _text(function: FunctionType) -> str:
    """Empty if the source is not installed."""
    lines = linecache.getlines(function.__code__.co_filename)[function.__code__.co_firstlineno - 1 :]
    return "".join(inspect.getblock(lines)) if lines else ""


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _layers(function: Any) -> list[Any]:
    """It, and all that it wraps."""
    function = getattr(function, "__func__", function)
    return [function, *(_layers(function.__wrapped__) if hasattr(function, "__wrapped__") else ())]


def is_foreign(function: Any) -> bool:
    """Whether another pack has had a hand in this callable."""
    if type(function) is FunctionType and not vars(function):  # as most are, and this is asked on every call
        return not _file(function).startswith(_TRUSTED)
    layers = [layer for layer in _layers(function) if not isinstance(layer, BuiltinFunctionType)]
    if not all(isinstance(layer, FunctionType) and _file(layer).startswith(_TRUSTED) for layer in layers):
        return True
    # A wrapper of torch's, such as `torch.compile`, is the host's own only if it stands in the source.
    return len(layers) > 1 and _file(layers[-1]).startswith(_HOST) and not _text(layers[-1]).lstrip().startswith("@")


def _globals_used(function: FunctionType, names: set[str]) -> Iterator[tuple[Mapping[str, Any], str]]:
    """Also those that it reaches through the modules of other models, as in `comfy.ldm.common_dit.rms_norm`."""
    pending, seen = [function.__globals__], set()
    while pending:
        namespace = pending.pop()
        for name in names & namespace.keys():
            value = namespace[name]
            if not isinstance(value, ModuleType):
                if callable(value) and not isinstance(value, type):
                    yield namespace, name
            elif value not in seen and (value.__name__ == "comfy" or value.__name__.startswith("comfy.ldm")):
                seen.add(value)
                pending.append(vars(value))


def _trace(owner: type, method: str, classes: frozenset[type]) -> Source:
    bindings: dict[tuple[int, str], tuple[Mapping[str, Any], str, Any]] = {}
    digests, names, strings, replaced = {}, set[str](), set[str](), []
    # Module itself is a mere container, to which transformers adds methods.
    spaces = {
        base: vars(base) for cls in (owner, *classes) for base in cls.__mro__ if not issubclass(torch.nn.Module, base)
    }

    def methods(cls: type, wanted: Iterable[str]) -> Iterator[tuple[Mapping[str, Any], str, str]]:
        for base in filter(spaces.__contains__, cls.__mro__):
            yield from ((spaces[base], name, f"{base.__name__}.{name}") for name in wanted)

    pending = [(*found, owner) for found in methods(owner, [method])]
    pending += [(*found, cls) for cls in classes for found in methods(cls, ["forward"])]
    while pending:
        namespace, name, label, cls = pending.pop()
        value = namespace.get(name)
        if (id(namespace), name) in bindings or (value is None and not hasattr(cls, name)):
            continue
        bindings[id(namespace), name] = namespace, name, value
        value = getattr(value, "__func__", value)
        if not callable(value) or isinstance(value, type):
            continue
        if is_foreign(value):
            replaced.append(label)
            continue
        function = _layers(value)[-1]
        if not isinstance(function, FunctionType) or (_file(function) == _ATTENTION and isinstance(namespace, dict)):
            continue
        used = {used for code in _nested(function.__code__) for used in code.co_names}
        names |= used
        pending += [(*found, cls) for found in methods(cls, used)]
        if _file(function).startswith(_MODELS):
            label = f"{function.__module__.removeprefix('comfy.ldm.')}.{function.__qualname__}"
            digests[label] = hashlib.sha256(_text(function).encode()).hexdigest()[:12]
            strings |= {c for code in _nested(function.__code__) for c in code.co_consts if isinstance(c, str)}
            pending += [(space, n, f"{space['__name__']}.{n}", cls) for space, n in _globals_used(function, used)]
            pending += [(*found, other) for other in classes for found in methods(other, used)]
    names |= {method, "forward"}
    return Source(min(replaced, default=None), digests, frozenset(names), frozenset(strings), tuple(bindings.values()))


_traced: dict[tuple[type, str, frozenset[type]], Source] = {}


def read(owner: type, method: str, classes: frozenset[type]) -> Source:
    """The code of that method, of the `forward` of these classes, and of all the models' functions that those use.

    The same object is returned for as long as none of them is replaced.
    """
    source = _traced.get((owner, method, classes))
    if source is None or any(namespace.get(name) is not value for namespace, name, value in source.bindings):
        source = _traced[owner, method, classes] = _trace(owner, method, classes)
    return source
