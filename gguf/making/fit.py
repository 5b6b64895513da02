"""Spends a number of bytes on the weights whose error they lower most."""

import heapq
from collections.abc import Mapping

from .encoder import Encoder, sample
from .mixes import MIXES, bits, takes, type_in
from .model import Weight
from .places import Grade, Place, wide_type

_LONG_BLOCKS = ("Q2_K", "Q3_K", "IQ4_XS", "Q4_K", "Q5_K", "Q6_K", "Q8_0")
_SHORT_BLOCKS = ("IQ4_NL", "Q4_1", "Q5_0", "Q5_1", "Q8_0")


def options(weight: Weight, place: Place) -> list[str]:
    """The types that it may get, the smallest first. Of several, the last loses nothing to speak of."""
    if place.grade is not Grade.FREE:
        return [type_in(MIXES["Q8_0"], weight, place)]
    widest = wide_type(weight)
    ladder = _LONG_BLOCKS if takes(weight, "Q4_K") else _SHORT_BLOCKS if takes(weight, "Q8_0") else ()
    return [*(name for name in ladder if bits(name) < bits(widest)), widest]


def errors(encoder: Encoder, weight: Weight, types: list[str]) -> dict[str, float]:
    """Squared, and as a share of the layer's output: the scale of that says little, since norms follow."""
    values = weight.read(sample(weight)) if len(types) > 1 else None
    measured = {} if values is None else {name: encoder.encode(weight, name, values)[2].share for name in types[:-1]}
    return measured | {types[-1]: 0.0}


def spend(spare: int, weights: Mapping[str, Weight], costs: Mapping[str, Mapping[str, float]]) -> dict[str, str]:
    """From each weight's first type, and `spare` bytes beyond those, always takes the step that gains most a byte."""
    chosen = {name: next(iter(own)) for name, own in costs.items()}
    steps: list[tuple[float, str, str, int]] = []

    def offer(name: str) -> None:
        own, now = costs[name], chosen[name]
        extra = {other: padded(weights[name], other) - padded(weights[name], now) for other in own}
        better = [other for other in own if 0 < extra[other] <= spare and own[other] < own[now]]
        if better:
            heapq.heappush(steps, min(((own[to] - own[now]) / extra[to], name, to, extra[to]) for to in better))

    for name in costs:
        offer(name)
    while steps:
        _, name, to, extra = heapq.heappop(steps)
        if extra <= spare:
            chosen[name], spare = to, spare - extra
        offer(name)
    return chosen


def padded(weight: Weight, type_name: str) -> int:
    return -(-weight.nbytes(type_name) // 32) * 32
