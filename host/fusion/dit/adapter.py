"""How one class of transformer block is fused."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from ..replacement import Arguments
from .chunks import Chunking
from .schedule import Modulations
from .steps import Steps, unsupported_norm
from .twin import Noise


@dataclass(frozen=True, eq=False)
class BlockAdapter:
    block: type
    forward: Callable[..., Any]  # takes the steps, the block, and by name the arguments of the host's forward
    wanted: Callable[[Steps], bool]  # whether the switches leave anything to fuse in it
    bypassed: tuple[str, ...]  # children whose own forward it never calls
    called: tuple[str, ...]  # the other children that it knows
    # Short calls for the trial: a whole one, and then changes to it. A real call may only combine what these show.
    examples: Callable[[Any, Noise], Iterator[Arguments]]
    streams: tuple[str, ...] = ()  # the arguments to which it adds, in the order of its results
    passed_on: tuple[str, ...] = ()  # those that it never looks into, and which may therefore be of any kind
    # The patch points that it knows, each with a patch for the trial.
    patches: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    options: tuple[str, ...] = ()  # the other keys of `transformer_options` that it honours
    ignored: tuple[type, ...] = ()  # subclasses that have nothing to fuse, or an adapter of their own
    weight_centre: float = 1  # of the trial's made-up weights; 0 for a family whose norms add the 1 themselves
    unsupported: Callable[[Any], str | None] = unsupported_norm  # asked of the block and the bypassed modules
    declines: Callable[[Any, Arguments], str | None] = lambda block, arguments: None  # asked on each call
    chunking: Chunking | None = None  # if its forward takes a long clip in chunks
    modulations: Modulations | None = None  # if its forward gets them from `schedule.modulation`
