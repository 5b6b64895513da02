"""A stream whose tokens have several modulations, such as a picture's and its reference images'."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from .steps import Normed, Steps

Span = tuple[int, int]


class Part(NamedTuple):
    """Some of a stream's tokens, which have a modulation of their own. The vectors are [B or 1, 1, C]."""

    start: int
    stop: int
    scale: Tensor | None = None
    shift: Tensor | None = None
    gate: Tensor | None = None


def spans_of(x: Tensor, first_reference: int | None) -> list[Span]:
    """The host puts the references' timesteps after the others, in a batch of twice the size."""
    return [(0, x.shape[1])] if first_reference is None else [(0, first_reference), (first_reference, x.shape[1])]


def block_parts(spans: Sequence[Span], modulations: Sequence[Sequence[Tensor | None]]) -> tuple[list[Part], ...]:
    """For before the attention, between it and the MLP, and after. A span has a scale, a shift and a gate for each."""
    pairs = list(zip(spans, modulations, strict=True))
    return (
        [Part(*span, each[0], each[1]) for span, each in pairs],
        [Part(*span, each[3], each[4], each[2]) for span, each in pairs],
        [Part(*span, gate=each[5]) for span, each in pairs],
    )


def in_parts(
    modulated: Callable[..., tuple[Tensor, Tensor]], x: Tensor, parts: Sequence[Part], branch: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """`Steps.modulated` with its norm given, for parts that cover the stream.

    The longest part's modulation is applied to all tokens and the others are done again, which moves less than a join.
    """
    longest = parts[0]
    for part in parts:  # torch 2.11 cannot trace `max` with a key
        longest = part if part.stop - part.start > longest.stop - longest.start else longest
    normed, total = modulated(x, longest.scale, longest.shift, branch, longest.gate)
    for part in parts:
        if part is not longest and part.stop > part.start:
            at = slice(part.start, part.stop)
            own = modulated(x[:, at], part.scale, part.shift, None if branch is None else branch[:, at], part.gate)
            normed[:, at] = own[0]
            if branch is not None:
                total[:, at] = own[1]
    return normed, total


def normed_in_parts(
    steps: Steps, normed: Callable[..., Normed], x: Tensor, parts: Sequence[Part], branch: Tensor | None = None
) -> Normed:
    """The same for `Steps.normed`."""
    if len(parts) == 1:
        return normed(x, parts[0].scale, parts[0].shift, branch, parts[0].gate)

    def modulated(*arguments: Any) -> tuple[Tensor, Tensor]:
        own = normed(*arguments)
        return own.take(), own.stream

    return Normed(steps, *in_parts(modulated, x, parts, branch))


def with_mlp(steps: Steps, mlp: Callable[..., Tensor], x: Normed, parts: Sequence[Part]) -> Tensor:
    """The stream with its MLP's result added. `mlp` takes `x`, and a gate if it is to add that itself."""
    if len(parts) == 1:
        return mlp(x, parts[0].gate)
    branch = mlp(x)
    return gated(steps, x.stream, branch, parts)


def gated(steps: Steps, x: Tensor, branch: Tensor, parts: Sequence[Part]) -> Tensor:
    out = x.new_empty(x.shape)
    for part in parts:
        at = slice(part.start, part.stop)
        assert part.gate is not None
        if part.stop > part.start:
            steps.gated(x[:, at], branch[:, at], part.gate, out[:, at])
    return out
