"""The user's settings, and how much error each precision allows."""

import math
from collections.abc import Collection
from typing import NamedTuple

import torch

from . import backends

PRECISIONS = ("strict", "fast")
BACKENDS = ("auto", *(name for name, backend in backends.TABLE.items() if not backend.optional))

L2_FACTOR, L2_FLOOR = 1.1, 1e-5
WORST_FACTOR, WORST_FLOOR = 2.0, 1e-4


def one_of(name: str, value: str, allowed: Collection[str]) -> None:
    if value not in allowed:
        raise ValueError(f"{name} must be one of {', '.join(allowed)}, got {value!r}")


class Settings(NamedTuple):
    precision: str = "strict"
    backend: str = "auto"

    def check(self) -> None:
        one_of("precision", self.precision, PRECISIONS)
        one_of("backend", self.backend, BACKENDS)


class Error(NamedTuple):
    l2: float  # relative
    worst: float  # the worst element, relative to the reference's RMS
    worst_row: float  # relative L2 of the worst row


class Bound(NamedTuple):
    """The most relative L2 error that a lossy candidate may have."""

    row: float  # in each sampled row, which for most ops is a token
    overall: float | None = None  # in all of them together


def decidable(reference: torch.Tensor) -> bool:
    return bool(reference.isfinite().all() and reference.any())


def measure(got: torch.Tensor, reference: torch.Tensor) -> Error:
    """Compare [rows, columns] samples with their float64 reference."""
    difference = got.double() - reference
    norm = reference.norm()
    row_errors = difference.norm(dim=1)
    # A row that should be zero, as padding is, passes only if it is zero.
    rows = torch.where(row_errors == 0, 0.0, row_errors / reference.norm(dim=1))
    worst = difference.abs().max() * math.sqrt(reference.numel()) / norm
    return Error(*torch.stack([difference.norm() / norm, worst, rows.max()]).tolist())


class Excess(NamedTuple):
    """The torch path's errors, as multiples of those of the correctly rounded reference."""

    l2: float
    worst: float


def excess(stock: Error, rounding: Error) -> Excess:
    return Excess(*(ours / least if least else 1.0 for ours, least in zip(stock[:2], rounding[:2], strict=True)))


def carried(excess: Excess, rounding: Error) -> Error:
    """The torch path's errors on a sample that it has not run on, given that sample's own rounding."""
    return Error(excess.l2 * rounding.l2, max(excess.worst, 1) * rounding.worst, math.nan)


def limits(error: Error, stock: Error, bound: Bound | None) -> list[tuple[str, float, float]]:
    """What is bounded, its value, and its limit."""
    if bound is not None:
        overall = [] if bound.overall is None else [("relative error", error.l2, bound.overall)]
        return [*overall, ("the worst row's error", error.worst_row, bound.row)]
    return [
        ("relative error", error.l2, max(L2_FACTOR * stock.l2, L2_FLOOR)),
        ("the worst element's error", error.worst, max(WORST_FACTOR * stock.worst, WORST_FLOOR)),
    ]


def violation(error: Error, stock: Error, bound: Bound | None) -> str | None:
    """Why this error is too large, if it is. Written so that NaN fails."""
    for what, value, limit in limits(error, stock, bound):
        if not value <= limit:
            return f"{what} is {value:.2e}, above the limit of {limit:.2e}"
    return None
