"""Layers that share an input, in one sampling run: their balance, their checks, and their weights in int8."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...dispatch import Settings
from ...fused.linear import int8_inputs
from ...fused.linear.int8_inputs import Input, Onto
from ...fused.linear.reference import Codes, Int8Plan
from ...fused.runtime import launcher
from .. import spare
from . import layers

SAMPLED_TOKENS = 256  # half of them give the balance, and the others check it
SLACK = 1.25  # times the bound, which a layer must seem to have reached before it is checked again
SAMPLED_ROWS = 16  # of a weight, for the typical length of its codes
_balance = launcher("linear.int8_balance_triton", "balance_")
_quantize_weight = launcher("linear.int8_quantize_triton", "quantize_weight")
_quantize_input = launcher("linear.int8_quantize_triton", "quantize_input")
_multiply = launcher("linear.int8_triton", "multiply")
_read_noise = launcher("linear.int8_triton", "read_noise")


class Products(NamedTuple):
    results: list[Tensor]  # [B, S, N] for each layer
    total: Tensor | None  # the stream, where the input is a norm with a branch
    added: bool = False  # whether the result is the new stream


class _Seen(NamedTuple):
    """At a check."""

    share: float  # of its bound, that the worst layer used
    noise: float  # how much of that comes from int8, and so grows with the reading. 16-bit rounding is the rest
    reading: float | None = None


class Group:
    def __init__(self, members: Sequence[Any], settings: Settings, readings: Tensor) -> None:
        self.members, self._settings, self._readings = members, settings, readings
        self.missed: list[Any] = []  # the layers that keep it out of int8 for the rest of the run
        self.nbytes = sum(each.out_features * each.in_features for each in members)
        self._kept: tuple[list[Codes], list[Hashable]] | None = None
        self._balance: Tensor | None = None
        self._checked: set[Hashable] = set()
        self._turn = 0
        self._seen: dict[Hashable, _Seen] = {}  # by prompts

    def give_back(self) -> int:
        kept, self._kept = self._kept, None
        return 0 if kept is None else self.nbytes

    def has_other_weights(self) -> bool:
        return self._kept is not None and self._kept[1] != list(map(spare.version, self.members))

    def is_due(self, prompts: Hashable, given: Input, onto: Onto | None) -> bool:
        return (prompts, _kind(given), onto is None) not in self._checked

    def has_drifted(self, prompts: Hashable, reading: float) -> bool:
        """If so, its next call is balanced and checked anew."""
        if prompts not in self._seen:
            return False
        share, noise, first = self._seen[prompts]
        if first is None:
            self._seen[prompts] = _Seen(share, noise, reading)
        elif not share + noise * (reading / first - 1) <= SLACK:
            self._checked.clear()
            self._seen.clear()
        return not self._seen

    def check(
        self, plan: Int8Plan, given: Input, prompts: Hashable, keep: Callable[[], bool], onto: Onto | None
    ) -> list[Codes]:
        """On a sample of the tokens. Gives the weights for this call. `keep` is asked whether they may outlast it."""
        batch, length = given.x.shape[:2]
        every, self._turn = (
            max(batch * length // SAMPLED_TOKENS, 1) | 1,
            self._turn + 1,
        )  # odd, unlike a picture's width
        sample = int8_inputs.tokens(given, slice((self._turn - 1) % min(every, length), None, every))
        rows, *totals = (each.flatten(0, 1) for each in int8_inputs.made(sample))
        tested = rows[::2].contiguous()
        expected, squares = zip(*(layers.exactly(each, tested, self._settings) for each in self.members), strict=True)
        if self._balance is None:
            self._make_room(rows, keep)
        if not self._checked:  # a later balance takes the first one's place, which a CUDA graph may read
            _balance(self._balance, rows[1::2], sum(squares[1:], squares[0]))
        weights = self._quantized(rows, again=not self._checked)
        got, codes = self._products(plan, sample, weights, ())
        pairs = [*zip(got.results, expected, strict=True), *((got.total, total[::2]) for total in totals)]
        if onto is not None:  # added to the layer's own result, since the stream's size would hide a fault
            y, gate = got.results[0], onto.in_rows()[1]
            _multiply(plan, (gated := torch.empty_like(y)).flatten(0, 1), codes, weights[0], y.flatten(0, 1), gate)
            pairs.append((gated, torch.addcmul(y, y, gate).flatten(0, 1)[::2]))
        shares, noise = _shares_of_bounds(pairs, [*self.members, *[self.members[0]] * 2], codes, weights)
        self.missed = [each for each, share in zip(self.members, shares, strict=False) if not share <= 1]
        self.missed = self.missed if all(share <= 1 for share in shares[len(self.members) :]) else list(self.members)
        self._checked.add((prompts, _kind(given), onto is None))
        self._seen[prompts] = _Seen(max(shares), min(noise, max(shares)))
        return weights

    def products(
        self, plan: Int8Plan, given: Input, weights: Sequence[Codes], outs: Sequence[Tensor], onto: Onto | None
    ) -> Products:
        """`weights` are those that a check has just made, if any. `outs` are contiguous places for the results."""
        products, codes = self._products(plan, given, weights or (self._kept[0] if self._kept else ()), outs, onto)
        _read_noise(self._readings, codes.terms[2, :, None] if onto else products.results[0].flatten(0, 1), codes)
        return products

    def _make_room(self, rows: Tensor, keep: Callable[[], bool]) -> None:
        self._balance = rows.new_empty((3, rows.shape[1]), dtype=torch.float16)
        if None not in (versions := list(map(spare.version, self.members))) and keep():
            self._kept = [_room_for(layer, rows.device) for layer in self.members], versions

    def _weight(self, layer: Any, like: Tensor, codes: Codes | None = None) -> Codes:
        codes = codes or _room_for(layer, like.device)
        layers.with_operands(layer, like, functools.partial(_quantize_weight, codes, self._balance))
        return codes

    def _quantized(self, like: Tensor, again: bool) -> list[Codes]:
        if self._kept is None:
            return [self._weight(layer, like) for layer in self.members]
        pairs = zip(self.members, self._kept[0], strict=True)
        return [self._weight(layer, like, codes) if again else codes for layer, codes in pairs]

    def _products(
        self, plan: Int8Plan, given: Input, weights: Sequence[Codes], outs: Sequence[Tensor], onto: Onto | None = None
    ) -> tuple[Products, Codes]:
        (codes, total), x, results = _quantize_input(given, self._balance), given.x, []
        for at, layer in enumerate(self.members):
            results.append(outs[at] if outs else x.new_empty((*x.shape[:2], layer.out_features)))
            weight = weights[at] if weights else self._weight(layer, x)
            _multiply(plan, results[-1].flatten(0, 1), codes, weight, *(onto.in_rows() if onto else ()))
            del weight
        return Products(results, total, onto is not None), codes


def _room_for(layer: Any, device: torch.device) -> Codes:
    return Codes.empty(layer.out_features, layer.in_features, device)


def _kind(given: Input) -> Hashable:
    """Inputs that agree in this take the same kernel."""
    return given.x.dtype, *[type(each) if isinstance(each, Tensor) else each for each in given]


def _shares_of_bounds(
    pairs: Sequence[tuple[Any, Tensor]], members: Sequence[Any], x: Codes, weights: Sequence[Codes]
) -> tuple[list[float], float]:
    """Each pair is a result on the whole sample, and what every other row of it should be. This waits for the GPU.

    Also gives the largest share that the operands' rounding accounts for: a twelfth of a step squared in each value.
    """
    norm = functools.partial(torch.linalg.vector_norm, dtype=torch.float32)
    both = (each for got, expected in pairs for each in (got.flatten(0, 1)[::2] - expected, expected))
    rows = [x.terms[0, ::2], *(norm(each, dim=1) for each in (x.values[::2].float(), *both))]
    sizes = [norm(part) for each in weights for part in (each.terms[0], each.values[:SAMPLED_ROWS].float())]
    fetched = torch.stack([*rows, *(each.expand_as(rows[0]) for each in sizes)]).cpu().numpy().astype(np.float64)
    ((step, length),), norms, of_weights = np.split(fetched.reshape(-1, 2, len(rows[0])), [1, 1 + len(pairs)])
    noises = [step * steps * np.sqrt((length**2 + codes**2 / SAMPLED_ROWS) / 12) for steps, codes in of_weights]
    errors, results = norms[:, 0], norms[:, 1] + 1e-100  # a row of padding passes if it is exactly zero
    return list(map(_share, errors, results, members)), max(map(_share, noises, results, members))


def _share(errors: Any, sizes: Any, layer: Any) -> float:
    row, overall = layers.bound(layer)
    with np.errstate(all="ignore"):
        whole = np.linalg.norm(errors) / np.linalg.norm(sizes) / (overall or row)
        return float(np.append(errors / sizes / row, whole).max())
