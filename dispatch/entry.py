"""Gives an op its two ways in: straight to the dispatcher when eager, and as an opaque custom op when traced."""

import zlib
from collections.abc import Callable
from typing import Any

import torch

from .dispatcher import DISPATCHER
from .op import Op
from .policy import Settings
from .schema import torch_schema

# The pack can be imported twice, as a drop-in and from pip, and a second custom op would replace the first.
NAMESPACE = f"sear_{zlib.crc32(__name__.encode()):08x}"
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_dispatch_modes, _is_tracing = torch._C._len_torch_dispatch_stack, torch._C._is_tracing


def expose(op: Op) -> Callable[..., Any]:
    """Return `call(settings, *args)`."""
    arguments, names = op.arguments, op.arguments._fields
    count, new = len(names), tuple.__new__  # a third of the time of the named tuple's own constructor

    def body(*args: Any) -> Any:
        hashable = [tuple(arg) if isinstance(arg, list) else arg for arg in args[:-2]]
        return DISPATCHER.call(op, Settings(*args[-2:]), arguments(*hashable))

    custom_op = torch.library.custom_op(
        f"{NAMESPACE}::{op.name}",
        body,
        mutates_args=[names[i] for i in (*op.overwrites, *op.scratch)],
        schema=torch_schema(arguments, op.empty_result),
    )
    custom_op.register_fake(lambda *args: op.empty_result and op.empty_result(arguments(*args[:-2])))

    def call(settings: Settings, *args: Any) -> Any:
        if torch.compiler.is_compiling():
            return custom_op(*args, settings.precision, settings.backend)
        if type(args[0]) in _PLAIN and not (args[0].is_meta or _dispatch_modes() or _is_tracing()):
            # A custom op's own overhead would be several times this.
            return DISPATCHER.call(op, settings, new(arguments, args) if len(args) == count else arguments(*args))
        with DISPATCHER.frozen():
            return custom_op(*args, settings.precision, settings.backend)

    return call
