"""What an op and its candidates declare to the dispatcher."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from . import backends
from .backends import Backend

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
HALVES = (torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class Needs:
    """A candidate's requirements. The keys of its mappings name entries of `Traits.sizes`."""

    gpu: bool = True
    capability: tuple[int, int] | None = None  # an NVIDIA compute capability, or later
    only_that_generation: bool = False  # its instructions were dropped again
    shared_memory: int = 0
    dtypes: tuple[torch.dtype, ...] = FLOATS
    multiples: Mapping[str, int] = field(default_factory=dict)
    at_least: Mapping[str, int] = field(default_factory=dict)
    at_most: Mapping[str, int] = field(default_factory=dict)
    # Least and most sizes at which it can win. Elsewhere it is correct, but not worth compiling and timing.
    worthwhile: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    layout: tuple[str, ...] = ()
    epilogues: tuple[str, ...] = ()  # those that it can fuse
    lossy: bool = False
    autograd: bool = False  # whether gradients flow through it
    function: str | None = None  # of its back end's library, if some versions lack it


@dataclass(frozen=True, eq=False)
class Candidate:
    name: str
    run: Callable[..., Any]
    needs: Needs = Needs()
    workspace: float = 1.0  # its peak allocation, in units of `Traits.scratch`

    @property
    def backend(self) -> str:
        return self.name.partition(".")[0]

    @property
    def library(self) -> Backend:
        """Its back end's record. What has none, such as cuDNN, comes with torch."""
        return backends.TABLE.get(self.backend, backends.TORCH)


@dataclass(frozen=True)
class Traits:
    """One call, as the gates see it."""

    bucket: str  # calls with the same text share a choice
    dtype: torch.dtype
    sizes: Mapping[str, int] = field(default_factory=dict)
    layout: tuple[str, ...] = ()  # the properties that hold
    epilogues: tuple[str, ...] = ()
    scratch: int = 0  # bytes
    imposed: str = ""  # why a candidate that passes need not be faster, if the user asked for it


@dataclass(frozen=True)
class Probe:
    """A float64 reference for sampled [rows, columns] of the output, and the way to take that sample."""

    reference: torch.Tensor
    sample: Callable[..., torch.Tensor]  # takes the results, or the arguments that the op overwrites


@dataclass(frozen=True, eq=False)
class Op:
    """Candidates, `describe` and `probe` all take the op's arguments, of which the first is a tensor."""

    name: str
    baseline: Candidate  # the stock torch path: never gated, and the measure of error and time
    candidates: tuple[Candidate, ...]  # in the order that SEAR_TUNE=off prefers
    describe: Callable[..., Traits]  # raises ValueError for arguments that do not fit together
    probe: Callable[..., Probe] | None  # None holds candidates to the baseline's bits; see tuning/bit_exact.py
    overwrites: tuple[int, ...] = ()  # positions of the arguments changed in place
    scratch: tuple[int, ...] = ()  # and of those left with no meaning
    # Takes a share and the arguments, and gives those of a call on about that share of the rows, for `large_calls`.
    part: Callable[..., Sequence[Any]] | None = None

    def named(self, name: str) -> Candidate:
        return next(candidate for candidate in (self.baseline, *self.candidates) if candidate.name == name)
