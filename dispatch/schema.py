"""What follows from the named tuple in which an op states its arguments."""

import string
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any, NamedTuple, Union, get_args, get_origin, get_type_hints

import torch
from torch import Tensor

from ..fused.runtime.arguments import Role

_TYPES = {Tensor: "Tensor", bool: "bool", int: "int", float: "float", str: "str", torch.dtype: "ScalarType"}


class Parameter(NamedTuple):
    name: str
    type: str  # in torch's schemas
    optional: bool
    role: Role | None


def _type_name(hint: Any) -> str:
    if get_origin(hint) in (list, tuple, Sequence) and len(items := set(get_args(hint)) - {...}) == 1:
        return f"{_type_name(*items)}[]"
    if hint not in _TYPES:
        raise TypeError(f"an op cannot take or return {hint}")
    return _TYPES[hint]


def parameters(arguments: type) -> Iterator[Parameter]:
    for name, hint in get_type_hints(arguments, include_extras=True).items():
        optional = get_origin(hint) in (Union, types.UnionType) and get_args(hint)[1:] == (types.NoneType,)
        hint = get_args(hint)[0] if optional else hint
        hint, role = get_args(hint) if get_origin(hint) is Annotated else (hint, None)
        yield Parameter(name, _type_name(hint), optional, role)


def positions(arguments: type, role: Role) -> tuple[int, ...]:
    return tuple(i for i, parameter in enumerate(parameters(arguments)) if parameter.role is role)


def torch_schema(arguments: type, empty_result: Callable[[Any], Any] | None) -> str:
    """With the two settings at the end. The result's type is the one that `empty_result` is annotated with."""
    aliases = iter(string.ascii_lowercase)
    listed = [
        f"{each.type}{f'({next(aliases)}!)' if each.role else ''}{'?' * each.optional} {each.name}"
        for each in parameters(arguments)
    ]
    result = _type_name(get_type_hints(empty_result)["return"]) if empty_result else "()"
    return f"({', '.join(listed)}, str precision, str backend) -> {result}"
