"""What an op and its candidates declare to the dispatcher."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ..fused.runtime.arguments import Role
from . import backends, schema
from .backends import Backend
from .policy import Bound

Call = Any  # an op's arguments, in its own named tuple, of which the first is a tensor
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
    autograd: bool = False  # whether gradients flow through it
    function: str | None = None  # of its back end's library, if some versions lack it


@dataclass(frozen=True, eq=False)
class Candidate:
    name: str
    kernel: Callable[[Call], Any]
    needs: Needs = Needs()
    bound: Bound | None = None  # declares it lossy; None holds it to the baseline's own error
    allocates: bool = True  # False lets a CUDA graph hold it under any allocator
    workspace: float = 1.0  # its peak allocation if it does, in units of `Traits.scratch`
    rounding: str = ""  # lossy candidates that name the same miss their bound on the same inputs
    hidden_us: float = 0.0  # of its time alone, that it spends beside the kernels ahead of it when it is in use
    arguments: Any = None  # its op fills this in

    def __post_init__(self) -> None:
        if not self.allocates:
            object.__setattr__(self, "workspace", 0)

    def run(self, *args: Any) -> Any:
        """With no gate and no check."""
        return self.kernel(self.arguments(*args))

    @property
    def lossy(self) -> bool:
        return self.bound is not None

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
    name: str
    arguments: Any  # the named tuple, with what is changed in place marked Written or Scratch
    baseline: Candidate  # the stock torch path: never gated, and the measure of error and time
    candidates: tuple[Candidate, ...]  # in the order that SEAR_TUNE=off prefers
    describe: Callable[[Call], Traits]  # raises ValueError for arguments that do not fit together
    probe: Callable[[Call], Probe] | None  # None holds candidates to the baseline's bits; see tuning/bit_exact.py
    empty_result: Callable[[Call], Any] | None = None  # with its shape and strides, unless the op returns nothing
    # Takes a share, and gives a call on about that share of the rows, for `large_calls`.
    part: Callable[[float, Call], Call] | None = None
    # Takes whether lossy candidates take part, and gives a short call to choose on, and its share of the whole one.
    rehearsal: Callable[[bool, Call], tuple[Call, float]] | None = None
    # For the tests, which require both; see ops/examples.py.
    example: Callable[..., Call] | None = None
    variants: Callable[[Any, int], Mapping[str, Call]] | None = None

    def __post_init__(self) -> None:
        baseline, *others = (replace(each, arguments=self.arguments) for each in (self.baseline, *self.candidates))
        object.__setattr__(self, "baseline", baseline)
        object.__setattr__(self, "candidates", tuple(others))

    @functools.cached_property
    def overwrites(self) -> tuple[int, ...]:
        return schema.positions(self.arguments, Role.WRITTEN)

    @functools.cached_property
    def scratch(self) -> tuple[int, ...]:
        return schema.positions(self.arguments, Role.SCRATCH)

    def named(self, name: str) -> Candidate:
        return next(candidate for candidate in (self.baseline, *self.candidates) if candidate.name == name)
