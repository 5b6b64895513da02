"""One token through a layer with rotated weights. Every candidate gives the same bits as the baseline.

That path rotates, and then runs the packed linear layer, which first quantises its input: three launches. A fused
candidate rotates and quantises in one, and multiplies as that layer's kernel does, with 1, 2 or 4 rows to a thread.
"""

import dataclasses
from typing import NamedTuple, get_type_hints

from ..dispatch.dispatcher import DISPATCHER
from ..dispatch.entry import expose
from ..dispatch.op import Candidate, Needs, Op, Traits
from ..dispatch.policy import Settings, one_of
from ..fused.token.project import Projection
from . import feed, project
from .common import holding
from .examples import Inputs

TILES = (2, 4, 1)
DECODES = ("auto", "unfused", *(f"tile{rows}" for rows in sorted(TILES)))
FUSABLE = "Triton's rotation, and a linear kernel that quantises its input"


class Path(NamedTuple):
    """The op's arguments that follow a Projection's."""

    rotation: str  # the baseline's candidates of `feed` and of `project`
    linear: str
    decode: str = "auto"


_FIELDS = [field for part in (Projection, Path) for field in get_type_hints(part, include_extras=True).items()]
Prism = NamedTuple("Prism", _FIELDS)  # type: ignore[misc]
_OWN = len(Projection._fields)


def _split(whole: Prism) -> tuple[Projection, Path]:
    return Projection._make(whole[:_OWN]), Path._make(whole[_OWN:])


def baseline_path(settings: Settings, call: Projection, decode: str) -> Path:
    """Selects the kernels of its two steps, on this input."""
    feed.run(settings, *call.feed)
    steps = (feed.OP, call.feed), (project.OP, call.after_feed)
    rotation, linear = (DISPATCHER.choose(op, settings, step).chosen for op, step in steps)
    return Path(rotation, linear, decode)


def _fusable(path: Path) -> bool:
    return path.rotation == "triton" and path.linear in project.PLANS and project.PLANS[path.linear].digits > 0


def _unfused(whole: Prism) -> None:
    call, path = _split(whole)
    feed.OP.named(path.rotation).kernel(call.feed)
    project.OP.named(path.linear).kernel(call.after_feed)


def _fused(rows: int) -> Candidate:
    def run(whole: Prism) -> None:
        call, path = _split(whole)
        project.launch(project.PLANS[path.linear]._replace(rows=rows), call)

    needs = Needs(layout=(_allowing(rows), FUSABLE), epilogues=feed.NEEDS.epilogues)
    return Candidate(f"triton.tile{rows}", run, needs, allocates=False)


def _allowing(rows: int) -> str:
    return f"decode set to auto or tile{rows}"


def _describe(whole: Prism) -> Traits:
    call, path = _split(whole)
    traits = project.describe(call)
    one_of("decode", path.decode, DECODES)
    layout = {_allowing(rows): path.decode in ("auto", f"tile{rows}") for rows in TILES} | {FUSABLE: _fusable(path)}
    return dataclasses.replace(
        traits,
        bucket=f"{traits.bucket}, on {path.linear}, decode {path.decode}",
        layout=traits.layout + holding(layout),
        imposed="" if path.decode == "auto" else f"decode is set to {path.decode}",
    )


def example(make: Inputs) -> Prism:
    return Prism._make(project.sized(make, "PTQ1_0", 8, 128, block=64, add=True) + Path("triton", "triton.ternary"))


def _variants(make: Inputs, size: int) -> dict[str, Prism]:
    call = project.sized(make, "PTQ1_0", size, 1024, add=True, run=128, gate=True, block=1024, grouped=(4, 2, 128))
    return {"Bonsai": Prism._make(call + Path("triton", "triton.ternary_int8", "tile2"))}


OP = Op(
    "prism",
    Prism,
    Candidate("unfused", _unfused, allocates=False),  # of itself: its two steps are choices of their own
    tuple(map(_fused, TILES)),
    _describe,
    probe=None,
    example=example,
    variants=_variants,
)
run = expose(OP)
