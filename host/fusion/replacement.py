"""What an adapter asks for: one method of one block, and what must hold for Sear's version to run in its place."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from torch.nn import Module

from ...dispatch.records import BlockStatus
from .source import Source

Arguments = dict[str, Any]  # of one call, by name


class Refusal(NamedTuple):
    reason: str
    status: BlockStatus = "passed through"


# Takes the block and a call's arguments, and gives None if Sear's version may serve it.
Gate = Callable[[Any, Arguments], Refusal | None]


@dataclass(frozen=True)
class Survey:
    """A block as it stands, with all other packs' patches in place."""

    mirrored: Source  # the host's code whose work Sear's version does
    reached: Source  # all that a trial would run
    modules: list[Module]  # the block, and those that Sear's version bypasses


class Trial(Protocol):
    def gate(self, block: Any, replacement: "Replacement", survey: Survey) -> Gate | Refusal:
        """Asked before each run. The trial itself may wait for the first call."""


@dataclass(frozen=True)
class Replacement:
    path: str  # of the block; empty for the model itself
    expected: type  # the block's exact class
    function: Callable[..., Any]  # takes the block, and by name those arguments of the host's method that it knows
    trial: Trial
    bypassed: tuple[str, ...] = ()  # children whose own forward it never calls, nor their descendants'
    method: str = "forward"
    known: Collection[type] | None = None  # if given, all the classes that those may be
    called: tuple[type, ...] = ()  # classes among them that it does call, and need not look into
    apart: tuple[str, ...] = ()  # children that the method has nothing to do with
    unsupported: Callable[[Any], str | None] = lambda module: None  # asked of the block and of those

    @property
    def key(self) -> str:
        return join(self.path, self.method)


class StandIn:
    """A block with some attributes swapped, on which the host's own method can run."""

    def __init__(self, block: Any, **swapped: Any) -> None:
        self._block = block
        for name, value in swapped.items():
            setattr(self, name, value)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._block, name)


def join(*parts: str) -> str:
    return ".".join(filter(None, parts))


def is_linear(module: Module) -> bool:
    """Of any pack or format. Sear's versions call such a layer as it is."""
    return "out_features" in module.__dict__ and "in_features" in module.__dict__
