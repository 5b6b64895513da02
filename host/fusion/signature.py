"""Hands a call of the host's method to Sear's version by name, so that the two need not have the same parameters."""

import dis
import functools
import inspect
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from .replacement import Arguments

_Parameter = inspect.Parameter
_NAMED = (_Parameter.POSITIONAL_OR_KEYWORD, _Parameter.KEYWORD_ONLY)


def _unread(function: Any) -> set[str]:
    code = inspect.unwrap(function).__code__
    operands = (step.argval for step in dis.get_instructions(code) if step.opcode in dis.haslocal)
    read = {name for each in operands for name in (each if isinstance(each, tuple) else (each,))}
    return set(code.co_varnames) - read - set(code.co_cellvars)


class Signature:
    def __init__(self, host: Callable[..., Any], ours: Callable[..., Any]) -> None:
        theirs, mine = (list(inspect.signature(function).parameters.values()) for function in (host, ours))
        self.host, named = host, [parameter for parameter in theirs[1:] if parameter.kind in _NAMED]
        self._names = [parameter.name for parameter in named]
        self._defaults = {parameter.name: parameter.default for parameter in named}
        # A version that takes any keyword passes it on to the host's method.
        self._open = any(parameter.kind is _Parameter.VAR_KEYWORD for parameter in mine)
        self._taken = frozenset(parameter.name for parameter in mine)
        self._unread = frozenset(_unread(host))
        # A host that takes any keyword hands it on to a method whose defaults Sear cannot see.
        forwards = any(parameter.kind is _Parameter.VAR_KEYWORD for parameter in theirs)
        after = itertools.dropwhile(lambda parameter: parameter.name not in self._names, mine if forwards else ())
        self._needed = [each.name for each in after if each.kind in _NAMED and each.default is _Parameter.empty]

    def bind(self, args: Sequence[Any], kwargs: Arguments) -> Arguments | str:
        """The arguments for Sear's version, or why it cannot have this call."""
        if len(args) > len(self._names):
            return "is called with more arguments than Sear knows"
        arguments = {**self._defaults, **dict(zip(self._names, args, strict=False)), **kwargs}
        for name in () if self._open else [name for name in arguments if name not in self._taken]:
            value, default = arguments.pop(name), self._defaults.get(name, _Parameter.empty)
            same = value is default or (isinstance(value, (int, float, str)) and value == default)
            if not (same or name in self._unread):
                return f"is called with {name}, which Sear does not know"
        for name in self._needed:
            if name not in arguments:
                return f"is called without {name}"
        return arguments

    def call_host(self, block: Any, arguments: Arguments) -> Any:
        """With what `bind` gave, or with a trial's."""
        unread = {name: None for name in self._unread if self._defaults.get(name) is _Parameter.empty}
        return self.host(block, **{**unread, **arguments})


_shared = functools.cache(Signature)


def signature(host: Callable[..., Any], ours: Callable[..., Any]) -> Signature:
    """One object for each pair of functions: torch.compile would take a new one for a change."""
    return _shared(host, ours.func if isinstance(ours, functools.partial) else ours)
