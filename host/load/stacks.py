"""Keeps loading linear in the number of tensors, where the host and torch would search all of them for each block."""

import contextlib
import functools
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch.nn import Module

Value = TypeVar("Value")
_BLOCK = re.compile(r".*?\.\d+\.")
_LONG = 8


def first_of_each_block_first(weights: Mapping[str, Value]) -> dict[str, Value]:
    """The host counts blocks by searching from the start for a key of each."""
    firsts = {match[0]: key for key in reversed(list(weights)) if (match := _BLOCK.match(key))}
    return {key: weights[key] for key in firsts.values()} | dict(weights)


@contextlib.contextmanager
def sorted_once(model: Module) -> Iterator[None]:
    """For `load_state_dict`, which picks each block's tensors out of those of its whole stack."""
    with contextlib.ExitStack() as hooks:
        for stack in model.modules():
            if (
                isinstance(stack, torch.nn.ModuleList)
                and len(stack) >= _LONG
                and all(map(_runs_hooks, (stack, *stack)))
            ):
                held: dict[str, dict[str, Any]] = defaultdict(dict)
                hooks.enter_context(stack.register_load_state_dict_pre_hook(functools.partial(_take, held)))
                for block in stack:
                    hook = hooks.enter_context(block.register_load_state_dict_pre_hook(functools.partial(_give, held)))
                    block._load_state_dict_pre_hooks.move_to_end(hook.id, last=False)  # type: ignore[attr-defined]
        yield


def _runs_hooks(module: Module | None) -> bool:
    """Layers that load their own weights, as the host's and ours do, may skip them."""
    return getattr(type(module), "_load_from_state_dict", None) is Module._load_from_state_dict


def _take(held: dict[str, dict[str, Any]], stack: Module, weights: dict[str, Any], prefix: str, *_: Any) -> None:
    for key in list(weights):
        index = key[len(prefix) :].partition(".")[0]
        if index in stack._modules:
            held[f"{prefix}{index}."][key] = weights.pop(key)


def _give(held: dict[str, dict[str, Any]], _: Module, weights: dict[str, Any], prefix: str, *rest: Any) -> None:
    weights.update(held.pop(prefix, {}))
