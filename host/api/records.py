"""What is kept of a node's run. None of it refers to a model or a tensor."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Literal

from ...dispatch.records import BlockNote, Choice

ModelKind = Literal["diffusion_model", "vae", "text_encoder", "language_model"]
Work = Literal["sample", "decode", "generate", "other"]


@dataclass(frozen=True, eq=False)
class Origin:
    """A model as one Sear node returned it."""

    signature: str  # of that node
    kind: ModelKind
    family: str
    file: str
    bytes: int
    blocks: list[BlockNote]  # as far as is known before it runs
    switched_off: list[str]  # the node's inputs that were
    backend: str
    sources: tuple["Origin", ...]  # the Sear nodes that the model had come through


@dataclass
class Use:
    """Of one model by one node."""

    blocks: list[BlockNote] = field(default_factory=list)
    ops: dict[Hashable, Choice] = field(default_factory=dict)  # each with this node's calls alone
    tuned: bool = False
    resident: int | None = None  # bytes of its weights in VRAM at the end
    clearings: int = 0  # the dispatcher's at the time


@dataclass
class Record:
    prompt_id: str
    work: Work = "other"
    seconds: float | None = None  # until the node has ended
    steps: int = 0
    seconds_per_step: float | None = None
    peak_vram: int | None = None
    made: Origin | None = None
    uses: dict[Origin, Use] = field(default_factory=dict)
