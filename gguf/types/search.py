"""Finds the scales and codes that bring a block closest to its weights, by weighted least squares.

A block is [groups, size]. Each group decodes as `d * scale * level - dmin * minimum`, where `d` and `dmin` are the
block's two fp16 numbers, `scale` and `minimum` the group's small integers, and `level` is what a weight's code stands
for. A type with one group has both integers fixed at 1.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .codebooks import codebook

FP16_MAX, FP16_STEP = 65504.0, 2.0**-24
REFITS = 2  # of each start, and of the block's two numbers


@dataclass(frozen=True)
class Grid:
    groups: int
    levels: tuple[int, int]  # the least and the most
    scales: tuple[int, int] = (1, 1)
    minima: tuple[int, int] | None = None  # None if it has none
    codebook: str | None = None  # if the levels are that table's, and not all the integers

    @property
    def largest(self) -> float:
        """Of the weights that it can hold."""
        return FP16_MAX * self.scales[1] * self.levels[1]

    def nearest(self, values: Tensor) -> Tensor:
        """The levels. It may overwrite `values`."""
        if self.codebook is None:
            return values.round_().clamp_(*self.levels)
        least, most = self.levels
        at = values.mul_(2).ceil_().nan_to_num_().clamp_(2 * least, 2 * most).sub_(2 * least).int()
        return self.nearest_by_half_step(values.device).index_select(0, at.flatten()).view_as(at)

    def nearest_by_half_step(self, device: torch.device) -> Tensor:
        """A codebook's levels are integers, so all values within a half-step share theirs, and none needs a search."""
        least, most = self.levels
        halves = torch.arange(2 * least, 2 * most + 1, device=device) / 2
        return self._table(halves)[self.codes(halves)]

    def codes(self, values: Tensor) -> Tensor:
        """Of the nearest levels, counted from the least."""
        if self.codebook is None:
            return values.round().clamp_(*self.levels).long() - self.levels[0]
        table = self._table(values)
        return torch.bucketize(values, (table[1:] + table[:-1]) / 2)

    def _table(self, like: Tensor) -> Tensor:
        return codebook(str(self.codebook), like.device).flatten().float()


class Fit(NamedTuple):
    """All are [blocks, groups or 1, size or 1], and `error` is each group's."""

    error: Tensor
    scale: Tensor
    minimum: Tensor
    levels: Tensor

    def or_better(self, other: "Fit") -> "Fit":
        better = other.error < self.error
        return Fit(*(torch.where(better, new, old) for new, old in zip(other, self, strict=True)))


class Blocks(NamedTuple):
    """What a type's packer takes: [blocks, 1] in fp16, [blocks, groups], and [blocks, weights] counted from 0."""

    d: Tensor
    dmin: Tensor
    scales: Tensor
    minima: Tensor
    codes: Tensor


def _sum(values: Tensor, axes: int | tuple[int, ...] = 2) -> Tensor:
    return values.sum(axes, keepdim=True)


def _over(top: Tensor, bottom: Tensor) -> Tensor:
    return torch.where(bottom == 0, 0, top / bottom)


def _least_squares(x: Tensor, w: Tensor, a: Tensor, b: Tensor | None, axes: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """The p and q for which `p * a - q * b` is closest to x. Where a and b are alike, q is 0."""
    aa, ax = _sum(w * a * a, axes), _sum(w * a * x, axes)
    if b is None:
        return _over(ax, aa), torch.zeros_like(aa)
    rest = b - a * (along := _over(_sum(w * a * b, axes), aa))
    size = _sum(w * rest * rest, axes)
    q = torch.where(size > 1e-6 * _sum(w * b * b, axes), -_over(_sum(w * rest * x, axes), size), 0)
    return _over(ax, aa) + q * along, q


def _rounded(grid: Grid, x: Tensor, w: Tensor, scale: Tensor, minimum: Tensor) -> Fit:
    shifted = x + minimum
    levels = grid.nearest(shifted * _over(torch.ones_like(scale), scale))
    return Fit(_sum(shifted.sub_(scale * levels).square_().mul_(w)), scale, minimum, levels)


def _starts(grid: Grid, x: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Scales and minima that put a group's extreme weights on, a little inside or a little beyond the end levels."""
    least, most = grid.levels
    if grid.minima is None:
        extreme = x.gather(2, x.abs().argmax(2, keepdim=True))
        step = 6 if grid.codebook else 1 / 3  # a third of the outermost gap
        for end, by in itertools.product((least, most), range(-2, 4)):
            yield extreme / (end + by * step * (1 if end > 0 else -1)), torch.zeros_like(extreme)
        return
    low, high = x.aminmax(dim=2, keepdim=True)
    low = low if grid.groups == 1 else low.clamp(max=0)  # since the integer minima are not negative
    for below, above in itertools.product((-0.3, 0, 0.3, 0.6), repeat=2):
        scale = (high - low) / (most + below + above)
        yield scale, -(low + below * scale) if grid.groups == 1 else (-(low + below * scale)).clamp(min=0)


def _free_fit(grid: Grid, x: Tensor, w: Tensor) -> Fit:
    """Each group's best scale and minimum, as if they could be any numbers."""
    ones = None if grid.minima is None else torch.ones_like(x)

    def refitted(levels: Tensor) -> Fit:
        scale, minimum = _least_squares(x, w, levels, ones, (2,))
        if ones is not None and grid.groups > 1:
            scale = torch.where(minimum < 0, _least_squares(x, w, levels, None, (2,))[0], scale).clamp(min=0)
            minimum = minimum.clamp(min=0)
        return _rounded(grid, x, w, scale, minimum)

    best = None
    for start in _starts(grid, x):
        fit = _rounded(grid, x, w, *start)
        fit = fit.or_better(refitted(fit.levels))
        best = fit if best is None else best.or_better(fit)
    assert best is not None
    for _ in range(REFITS):
        best = best.or_better(refitted(best.levels))
    return best


def _half(value: Tensor) -> Tensor:
    return value.clamp(-FP16_MAX, FP16_MAX).half().float()


def _unit(values: Tensor, integers: tuple[int, int] | None) -> Tensor:
    """The number of which the largest of a block's values is the largest multiple."""
    return values.gather(1, values.abs().argmax(1, keepdim=True)) / max(integers or (1,), key=abs)


def _around(values: Tensor, unit: Tensor, integers: tuple[int, int] | None) -> list[Tensor]:
    if integers is None or integers[0] == integers[1]:
        return [torch.full_like(values, integers is not None)]
    nearest = _over(values, unit.expand_as(values)).round()
    return [(nearest + by).clamp(*integers) for by in (0, -1, 1)]


def _integer_fit(grid: Grid, x: Tensor, w: Tensor, free: Fit, d: Tensor, dmin: Tensor) -> Fit:
    """With the groups' integers as its scale and minimum."""
    best = None
    for scale, minimum in itertools.product(
        _around(free.scale, d, grid.scales), _around(free.minimum, dmin, grid.minima)
    ):
        fit = _rounded(grid, x, w, d * scale, dmin * minimum)._replace(scale=scale, minimum=minimum)
        best = fit if best is None else best.or_better(fit)
    assert best is not None
    return best


def search(grid: Grid, x: Tensor, w: Tensor) -> Blocks:
    """x and its weights w are float32 [blocks, weights]."""
    x, w = x.unflatten(1, (grid.groups, -1)), w.unflatten(1, (grid.groups, -1))
    free = _free_fit(grid, x, w)
    units = _unit(free.scale, grid.scales), _unit(free.minimum, grid.minima)
    d, dmin = map(_half, units)
    best = _integer_fit(grid, x, w, free, d, dmin)
    # Among fp16's subnormals the steps are so coarse that the nearest may cut the largest weights off.
    units = units[0] + units[0].sign() * FP16_STEP / 2, units[1] + units[1].sign() * FP16_STEP / 2
    for attempt in range(1 + REFITS):
        if attempt:
            minima = None if grid.minima is None else best.minimum.expand_as(x)
            units = _least_squares(x, w, best.scale * best.levels, minima, (1, 2))
        new_d, new_dmin = map(_half, units)
        fit = _integer_fit(grid, x, w, free, new_d, new_dmin)
        better = _sum(fit.error, 1) < _sum(best.error, 1)
        best = Fit(*(torch.where(better, new, old) for new, old in zip(fit, best, strict=True)))
        d, dmin = torch.where(better, new_d, d), torch.where(better, new_dmin, dmin)
    scales, minima = best.scale.flatten(1).long(), best.minimum.flatten(1).long()
    return Blocks(d.flatten(1).half(), dmin.flatten(1).half(), scales, minima, grid.codes(best.levels).flatten(1))
