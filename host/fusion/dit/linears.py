"""Calls a block's linear layers with fewer passes around them. One that another pack has patched is just called.

In int8, layers that share an input quantise it once, straight from its norm or activation.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import comfy.ops
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module

from ....fused.linear.int8_inputs import Activated, Input, Onto
from ....fused.linear.reference import Rows
from ...int8.group import Products
from ...int8.run import CURRENT
from ...packed.layers import PackedLayer
from ...packed.tensor import is_packed
from ..refusals import is_untouched
from ..replacement import is_linear
from . import epilogues
from .steps import Normed, Steps, copy_

Stream = tuple[Sequence[Any], Tensor | Normed]  # layers, and their input of [B, S, K]
# The activations of a family's MLPs, by the classes of their other modules. With `swiglu`, the gate comes first.
Mlps = Mapping[tuple[type, ...], str]


def _may_be_int8(layers: Sequence[Any]) -> bool:
    run = None if torch.compiler.is_compiling() else CURRENT.get()
    return run is not None and all(map(run.takes, layers))


def _in_int8(
    layers: Sequence[Any], given: Input, outs: Sequence[Tensor] = (), onto: Onto | None = None
) -> Products | None:
    if not (_may_be_int8(layers) and all(map(is_untouched, layers)) and (run := CURRENT.get())):
        return None
    direct = all(out.is_contiguous() and out.dtype == given.x.dtype for out in outs)
    done = run.products(tuple(layers), given, outs if direct else (), onto)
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


def may_split(steps: Steps, layer: Any, x: Tensor) -> bool:
    """Whether `columns` is worth trying. An int8 layer multiplies by all of its rows."""
    return steps.settings.precision == "strict" and (steps.trial or epilogues.serves(steps, layer, x))


def columns(steps: Steps, layer: Any, x: Tensor, parts: Sequence[slice]) -> list[Tensor] | None:
    """Parts of a layer's exact result, each from its own rows of the weight. None if it gives only the whole."""

    def use(rows: Rows, bias: Tensor | None) -> list[Tensor]:
        return [F.linear(x, rows(at), None if bias is None else bias[at]) for at in parts]

    if steps.trial:
        whole = layer(x)
        return [whole[..., at] for at in parts]
    # Choosing a kernel for all the tokens would make the whole result.
    return epilogues.with_whole_weight(steps, layer, x[:1, : steps.chunk_tokens], use)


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


def _ended(steps: Steps, y: Any, onto: Onto | None) -> Any:
    return y if onto is None else steps.gated(onto.stream, y, onto.gate, onto.out)


def after_activation(steps: Steps, layer: Any, given: Activated, onto: Onto | None = None) -> Any:
    """The layer's result or, with `onto`, the new stream. It may overwrite `given.x`."""
    may_add = steps.elementwise and _may_be_int8([layer])  # another pack's stand-in for a layer need not know its width
    fused = onto if onto and may_add and onto.suits_a_gemm(given.x, layer.out_features) else None
    if _is_one_row(given) and (done := _in_int8([layer], given, onto=fused)):
        return done.results[0] if done.added else _ended(steps, done.results[0], onto)
    x = _activated(steps, *given) if given.function else given.x
    del given
    x = layer(x)
    return _ended(steps, x, onto)


def before_gelu(
    steps: Steps, layer: Any, x: Tensor | Normed, plain: int = 0, room: int = 0
) -> tuple[Tensor, Activated]:
    """The layer's first `plain` columns, and the GELU of the others. If that is made already, `room` precedes it."""
    got = _of([layer], x)
    if isinstance(got, Tensor) and (made := epilogues.with_gelu(steps, layer, got, plain, room)):
        return made[0], Activated(made[1])
    y = layer(got) if isinstance(got, Tensor) else got.pop()
    return y[..., :plain], Activated(y[..., plain:], None, "gelu_tanh")


def before_swiglu(steps: Steps, layers: Sequence[Any], x: Tensor | Normed) -> Activated:
    """Of the gate's layer and the value's, or of one that is both, in that order."""
    got = _of(layers, x)
    if isinstance(got, Tensor) and (made := epilogues.with_swiglu(steps, layers, got)) is not None:
        return Activated(made)
    results = [layer(got) for layer in layers] if isinstance(got, Tensor) else got
    gate, value = results if len(results) == 2 else results[0].chunk(2, dim=2)
    return Activated(gate, value, "silu")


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


def _onto(x: Tensor | Normed, gate: Tensor | None, out: Tensor | Normed | None = None) -> Onto | None:
    """Once `x` has been used. As `out`, it stands for its own stream."""
    if gate is None or not isinstance(x, Normed):
        return None
    return Onto(x.stream, gate, out.stream if isinstance(out, Normed) else out)


def swiglu(steps: Steps, first: Any, value: Any, last: Any, x: Tensor | Normed, gate: Tensor | None = None) -> Any:
    """An MLP of three layers. With a `gate`, gives the norm's stream with that much of the result added."""
    return after_activation(steps, last, before_swiglu(steps, (first, value), x), _onto(x, gate))


def _layers_of(steps: Steps, module: Module, known: Mlps, x: Tensor) -> tuple[Any, Any, str] | None:
    """An MLP's two layers and its activation, if that is all that it does, and those could be fused."""
    if torch.compiler.is_compiling():
        return None
    parts = list(module.modules())[1:]
    layers, others = [each for each in parts if is_linear(each)], [each for each in parts if not is_linear(each)]
    function = known.get(tuple(map(type, others))) if len(layers) == 2 else None
    usual = all(getattr(each, "approximate", "tanh") == "tanh" and not getattr(each, "p", 0) for each in others)
    if not (function and usual and (steps.trial or _may_be_int8(layers) or epilogues.serves(steps, layers[0], x))):
        return None
    return (layers[0], layers[1], function) if is_untouched(module) else None


def mlp(
    steps: Steps,
    module: Module,
    known: Mlps,
    x: Tensor | Normed,
    gate: Tensor | None = None,
    out: Tensor | Normed | None = None,
) -> Any:
    """As `swiglu`. Where it can fuse, it does the module's work for it. The block's trial holds that to its own."""
    if (found := _layers_of(steps, module, known, x.stream if isinstance(x, Normed) else x)) is None:
        return _ended(steps, module(x.take() if isinstance(x, Normed) else x), _onto(x, gate, out))
    first, last, function = found
    held = [before_gelu(steps, first, x)[1] if function == "gelu_tanh" else before_swiglu(steps, [first], x)]
    return after_activation(steps, last, held.pop(), _onto(x, gate, out))
