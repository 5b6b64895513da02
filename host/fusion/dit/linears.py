"""Calls a block's linear layers with fewer passes around them. One that another pack has patched is just called.

In int8, layers that share an input quantise it once, straight from its norm or activation.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import comfy.ops
import torch
from torch import Tensor
from torch.nn import Module

from ....fused.linear.int8_inputs import Activated, Input
from ...int8.group import Products
from ...int8.run import CURRENT
from ...packed.layers import PackedLayer
from ...packed.tensor import is_packed
from ..refusals import is_untouched
from ..replacement import is_linear
from .steps import Normed, Steps, copy_

Stream = tuple[Sequence[Any], Tensor | Normed]  # layers, and their input of [B, S, K]
# The activations of a family's MLPs, by the classes of their other modules. With `swiglu`, the gate comes first.
Mlps = Mapping[tuple[type, ...], str]


def _may_be_int8(layers: Sequence[Any]) -> bool:
    run = None if torch.compiler.is_compiling() else CURRENT.get()
    return run is not None and all(map(run.takes, layers))


def _in_int8(layers: Sequence[Any], given: Input, outs: Sequence[Tensor] = ()) -> Products | None:
    if not (_may_be_int8(layers) and all(map(is_untouched, layers)) and (run := CURRENT.get())):
        return None
    direct = all(out.is_contiguous() and out.dtype == given.x.dtype for out in outs)
    done = run.products(tuple(layers), given, outs if direct else ())
    for out, result in zip(outs, done.results, strict=True) if done and not direct else ():
        out.copy_(result)
    return done


def _of(layers: Sequence[Any], x: Tensor | Normed, outs: Sequence[Tensor] = ()) -> list[Tensor] | Tensor:
    """Their results if they ran in int8, or else their input."""
    if isinstance(x, Normed) and x.call is not None and (done := _in_int8(layers, x.call, outs)):
        x.made_elsewhere(done.total)
        return done.results
    values = x.take() if isinstance(x, Normed) else x
    done = _in_int8(layers, Activated(values), outs)
    return values if done is None else done.results


def project(layers: Sequence[Any], x: Tensor | Normed) -> list[Tensor]:
    got = _of(layers, x)
    return [layer(got) for layer in layers] if isinstance(got, Tensor) else got


def _writes_in_place(layer: Any, x: Tensor) -> bool:
    if torch.compiler.is_compiling() or torch.is_autocast_enabled() or not isinstance(layer, PackedLayer):
        return False
    return len(x) == 1 and is_packed(layer.weight) and is_untouched(layer)


def project_into(outs: Sequence[Tensor], layers: Sequence[Any], x: Tensor | Normed) -> None:
    """Each of `outs` is a span of the tokens of a contiguous [B, S, N]."""
    got = _of(layers, x, outs)
    for out, layer in zip(outs, layers, strict=True) if isinstance(got, Tensor) else ():
        assert isinstance(got, Tensor)
        if _writes_in_place(layer, got) and got.is_contiguous() and got.dtype == out.dtype:
            comfy.ops.run_every_op()
            layer.project_into(out[0], got[0])
        else:
            out.copy_(layer(got))


def joined(first: Stream, second: Stream) -> list[Tensor]:
    """For each pair of layers, the first stream's result and then the second's. The second is the longer."""
    starts, (layers, x) = project(*first), second
    like = x.stream if isinstance(x, Normed) else x
    in_place = len(like) == 1 and (_may_be_int8(layers) or all(_writes_in_place(layer, like) for layer in layers))
    if not (in_place and starts[0].dtype == like.dtype):
        return [torch.cat(pair, dim=1) for pair in zip(starts, project(layers, x), strict=True)]
    split = starts[0].shape[1]
    results = [start.new_empty((1, split + like.shape[1], start.shape[2])) for start in starts]
    for result in results:
        result[:, :split] = starts.pop(0)
    project_into([result[:, split:] for result in results], layers, x)
    return results


def after_activation(steps: Steps, layer: Any, given: Activated) -> Any:
    """It may overwrite `given.x`."""
    if _is_one_row(given) and (done := _in_int8([layer], given)):
        return done.results[0]
    out = _activated(steps, *given)
    del given
    return layer(out)


def _is_one_row(given: Activated) -> bool:
    alike = all(each is None or each.dtype == given.x.dtype for each in (given.factor, given.before))
    return alike and (given.before is None or given.before.shape[2] % 16 == 0)


def _activated(steps: Steps, x: Tensor, factor: Tensor | None, function: str, before: Tensor | None) -> Tensor:
    if before is None:
        out = x if x.is_contiguous() else x.new_empty(x.shape)
        steps.activate_(out, None if out is x else x, factor, function)
        return out
    out = x.new_empty((*x.shape[:2], before.shape[2] + x.shape[2]))
    copy_(out[..., : before.shape[2]], before)
    steps.activate_(out[..., before.shape[2] :], x, factor, function)
    return out


def swiglu(steps: Steps, gate: Any, value: Any, last: Any, x: Tensor | Normed) -> Any:
    """An MLP of three layers."""
    held = project((value, gate), x)
    return after_activation(steps, last, Activated(held.pop(), held.pop(), "silu"))


def mlp(steps: Steps, module: Module, known: Mlps, x: Tensor | Normed) -> Any:
    """Where its two layers may run in int8, does its work for it. The block's trial holds that to its own."""
    if steps.settings.precision == "fast" and not torch.compiler.is_compiling():
        parts = list(module.modules())[1:]
        layers, others = [each for each in parts if is_linear(each)], [each for each in parts if not is_linear(each)]
        function = known.get(tuple(map(type, others))) if len(layers) == 2 else None
        usual = all(getattr(each, "approximate", "tanh") == "tanh" and not getattr(each, "p", 0) for each in others)
        if function and usual and (steps.trial or _may_be_int8(layers)) and is_untouched(module):
            return after_activation(steps, layers[1], activated(project(layers[:1], x).pop(), function))
    return module(x.take() if isinstance(x, Normed) else x)


def activated(hidden: Tensor, function: str) -> Activated:
    if function == "swiglu":
        gate, value = hidden.chunk(2, dim=2)
        return Activated(gate, value, "silu")
    return Activated(hidden, None, function)
