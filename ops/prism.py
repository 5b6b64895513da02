"""One token through a layer with rotated weights. Every candidate gives the same bits as the baseline.

That path rotates, and then runs the packed linear layer, which first quantises its input: three launches. A fused
candidate rotates and quantises in one, and multiplies as that layer's kernel does, with 1, 2 or 4 rows to a thread.
"""

import dataclasses
from typing import Any, NamedTuple

from ..dispatch.dispatcher import DISPATCHER
from ..dispatch.entry import expose
from ..dispatch.op import Candidate, Needs, Op, Traits
from ..dispatch.policy import Settings, one_of
from ..fused.token.project import Projection
from . import feed, project
from .common import holding

TILES = (2, 4, 1)
DECODES = ("auto", "unfused", *(f"tile{rows}" for rows in sorted(TILES)))
FUSABLE = "Triton's rotation, and a linear kernel that quantises its input"


class Path(NamedTuple):
    """The op's arguments that follow a Projection's."""

    rotation: str  # the baseline's candidates of `feed` and of `project`
    linear: str
    decode: str = "auto"


def _split(args: tuple[Any, ...]) -> tuple[Projection, Path]:
    return Projection(*args[: len(Projection._fields)]), Path(*args[len(Projection._fields) :])


def baseline_path(settings: Settings, call: Projection, decode: str) -> Path:
    """Selects the kernels of its two steps, on this input."""
    feed.run(settings, *call.feed)
    steps = (feed.OP, call.feed), (project.OP, call.after_feed)
    rotation, linear = (DISPATCHER.choose(op, settings, *args).chosen for op, args in steps)
    return Path(rotation, linear, decode)


def _fusable(path: Path) -> bool:
    return path.rotation == "triton" and path.linear in project.PLANS and project.PLANS[path.linear].digits > 0


def _unfused(*args: Any) -> None:
    call, path = _split(args)
    feed.OP.named(path.rotation).run(*call.feed)
    project.OP.named(path.linear).run(*call.after_feed)


def _fused(rows: int) -> Candidate:
    def run(*args: Any) -> None:
        call, path = _split(args)
        project.launch(project.PLANS[path.linear]._replace(rows=rows), call)

    needs = Needs(layout=(_allowing(rows), FUSABLE), epilogues=feed.NEEDS.epilogues)
    return Candidate(f"triton.tile{rows}", run, needs, workspace=0)


def _allowing(rows: int) -> str:
    return f"decode set to auto or tile{rows}"


def _describe(*args: Any) -> Traits:
    call, path = _split(args)
    traits = project.describe(call)
    one_of("decode", path.decode, DECODES)
    layout = {_allowing(rows): path.decode in ("auto", f"tile{rows}") for rows in TILES} | {FUSABLE: _fusable(path)}
    return dataclasses.replace(
        traits,
        bucket=f"{traits.bucket}, on {path.linear}, decode {path.decode}",
        layout=traits.layout + holding(layout),
        imposed="" if path.decode == "auto" else f"decode is set to {path.decode}",
    )


OP = Op(
    "prism",
    Candidate("unfused", _unfused),
    tuple(map(_fused, TILES)),
    _describe,
    probe=None,
    overwrites=project.OP.overwrites,
    scratch=project.OP.scratch,
)
run = expose(OP, f"{project.PARAMETERS}, str rotation, str linear, str decode", "()", lambda *_: None)
