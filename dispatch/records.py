"""What was decided and why: the records behind the report and the saved choices."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

Status = Literal["chosen", "passed", "refused", "wrong", "raised", "skipped"]
BlockStatus = Literal["fused", "passed through", "native", "switched off"]  # the last, only within a prompt
Source = Literal["timed", "saved", "fixed order", "only candidate", "provisional", "undecided"]


@dataclass
class Verdict:
    name: str
    status: Status
    reason: str
    error: float | None = None  # relative L2 against float64
    us: float | None = None


def winner(verdicts: list[Verdict]) -> str:
    return next(verdict.name for verdict in verdicts if verdict.status == "chosen")


@dataclass
class Choice:
    op: str
    key: str
    precision: str
    backend: str
    chosen: str
    source: Source
    calls: int = 0
    candidates: list[Verdict] = field(default_factory=list)
    allocates: bool = True  # what the chosen candidate declares

    def reported(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if name != "allocates"}


@dataclass(frozen=True)
class BlockNote:
    """Whether a part of a model was taken over."""

    model: str
    block: str
    status: BlockStatus
    reason: str
    file: str = ""  # the model's, where that is known
    instance: int = 0  # tells models of one family apart
