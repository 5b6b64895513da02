"""Spends a number of bytes on the weights whose error they lower most."""

import heapq
import re
from collections.abc import Mapping

import torch
from torch import Tensor

from .encoder import Encoder, sample
from .mixes import MIXES, bits, takes, type_in
from .model import Weight
from .places import Grade, Place, wide_type

_LONG_BLOCKS = ("Q2_K", "Q3_K", "IQ4_XS", "Q4_K", "Q5_K", "Q6_K", "Q8_0")
_SHORT_BLOCKS = ("IQ4_NL", "Q4_1", "Q5_0", "Q5_1", "Q8_0")
_QUERIES_OR_KEYS = re.compile(r"(^|[._])([qk]|w\d?[qk]|query|key)(_proj)?\.weight$")


def options(weight: Weight, place: Place) -> list[str]:
    """The types that it may get, the smallest first. Of several, the last loses nothing to speak of."""
    if place.grade is not Grade.FREE:
        return [type_in(MIXES["Q8_0"], weight, place)]
    widest = wide_type(weight)
    ladder = _LONG_BLOCKS if takes(weight, "Q4_K") else _SHORT_BLOCKS if takes(weight, "Q8_0") else ()
    return [*(name for name in ladder if bits(name) < bits(widest)), widest]


def costs(encoder: Encoder, weight: Weight, place: Place, types: list[str]) -> dict[str, float]:
    """What each type would add to the squared error of the model's result, up to a common factor.

    That is estimated from the layer's own relative error, since norms make the scale of its output say little. The
    corrections below follow from back-propagating through SmolLM2, flan-t5-small, ViT-base and DINOv2-small.
    """
    if len(types) == 1:
        return {types[0]: 0.0}
    values = weight.read(sample(weight)).to(encoder.device).float()
    # By the importance itself, a few huge inputs would hide the error of all the others.
    columns = encoder.importance.get(weight.name, torch.ones(weight.width)).double().sqrt()

    def squares(rows: Tensor) -> Tensor:
        return rows.square().cpu().double() @ columns

    def error(type_name: str) -> float:
        """Row by row, or one huge row would likewise."""
        lost = squares(encoder.encode(weight, type_name, values)[1] - values)
        return float((lost / squares(values)).nan_to_num(0, 0).mean())

    # Larger layers matter more, and attention's queries and keys less, as they only weight its values.
    factor = weight.count**0.5 / (3 if _QUERIES_OR_KEYS.search(place.part) else 1)
    measured = {name: factor * error(name) for name in types[:-1]}
    return measured | {types[-1]: 0.0}


def spend(spare: int, weights: Mapping[str, Weight], losses: Mapping[str, Mapping[str, float]]) -> dict[str, str]:
    """From each weight's first type, and `spare` bytes beyond those, always takes the step that gains most a byte."""
    chosen = {name: next(iter(own)) for name, own in losses.items()}
    steps: list[tuple[float, str, str, int]] = []

    def offer(name: str) -> None:
        own, now = losses[name], chosen[name]
        extra = {other: padded(weights[name], other) - padded(weights[name], now) for other in own}
        better = [other for other in own if 0 < extra[other] <= spare and own[other] < own[now]]
        if better:
            heapq.heappush(steps, min(((own[to] - own[now]) / extra[to], name, to, extra[to]) for to in better))

    for name in losses:
        offer(name)
    while steps:
        _, name, to, extra = heapq.heappop(steps)
        if extra <= spare:
            chosen[name], spare = to, spare - extra
        offer(name)
    return chosen


def padded(weight: Weight, type_name: str) -> int:
    return -(-weight.nbytes(type_name) // 32) * 32
