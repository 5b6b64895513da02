"""One token through a layer with rotated weights. Every candidate gives the same bits as the baseline.

That path rotates, and then runs the packed linear layer, which first quantises its input: three launches. A fused
candidate rotates and quantises in one, and multiplies as that layer's kernel does, with 1, 2 or 4 rows to a thread.
"""

import dataclasses
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..dispatch.dispatcher import DISPATCHER
from ..dispatch.entry import expose
from ..dispatch.op import Candidate, Needs, Op, Traits
from ..dispatch.policy import Settings, one_of
from ..dispatch.records import Choice
from ..dispatch.tuning.selection import MARGIN
from ..fused.token.project import Projection
from ..gguf import BLOCK_TYPES
from . import feed, project
from .common import aligned, contiguous, expect, holding

TILES = (2, 4, 1)
DECODES = ("auto", "unfused", *(f"tile{rows}" for rows in sorted(TILES)))
FUSABLE = "Triton's rotation, and a linear kernel that quantises its input"
REPACKED = "the 2-bit repack"


class Path(NamedTuple):
    """The op's arguments that follow a Projection's."""

    rotation: str  # the baseline's candidates of `feed` and of `project`
    linear: str
    decode: str = "auto"
    repacked: Tensor | None = None  # PTQ1_0's rows as PQ2_0


def _split(args: tuple[Any, ...]) -> tuple[Projection, Path]:
    return Projection(*args[: len(Projection._fields)]), Path(*args[len(Projection._fields) :])


def baseline_path(settings: Settings, call: Projection, decode: str) -> Path:
    """Selects the kernels of its two steps, on this input."""
    feed.run(settings, *call.feed)
    steps = (feed.OP, call.feed), (project.OP, call.after_feed)
    rotation, linear = (DISPATCHER.choose(op, settings, *args).chosen for op, args in steps)
    return Path(rotation, linear, decode)


def may_repack(call: Projection, path: Path) -> bool:
    return call.type_name == "PTQ1_0" and path.decode != "unfused" and _fusable(path)


def repack_pays(choice: Choice) -> bool:
    """Whether the chosen candidate reads the repack, and is clearly faster than all that do without its memory."""
    times = {verdict.name: verdict.us for verdict in choice.candidates if verdict.us is not None}
    without = [us for name, us in times.items() if not name.endswith("_repacked")]
    return choice.chosen in times and times[choice.chosen] < min(without) * (1 - MARGIN)


def _fusable(path: Path) -> bool:
    return path.rotation == "triton" and path.linear in project.PLANS and project.PLANS[path.linear].digits > 0


def _unfused(*args: Any) -> None:
    call, path = _split(args)
    feed.OP.named(path.rotation).run(*call.feed)
    project.OP.named(path.linear).run(*call.after_feed)


def _fused(rows: int, repacked: bool) -> Candidate:
    def run(*args: Any) -> None:
        call, path = _split(args)
        if repacked and path.repacked is not None:
            call = call._replace(raw=path.repacked, type_name="PQ2_0")
        project.launch(project.PLANS[path.linear]._replace(rows=rows), call)

    needs = Needs(layout=(_allowing(rows), FUSABLE, *[REPACKED] * repacked), epilogues=feed.NEEDS.epilogues)
    return Candidate(f"triton.tile{rows}{'_repacked' * repacked}", run, needs, workspace=0)


def _allowing(rows: int) -> str:
    return f"decode set to auto or tile{rows}"


def _describe(*args: Any) -> Traits:
    call, path = _split(args)
    traits = project.describe(call)
    one_of("decode", path.decode, DECODES)
    shape = len(call.raw), BLOCK_TYPES["PQ2_0"].nbytes(call.x.shape[1])
    expect("the repack", path.repacked, shape, torch.uint8)
    repacked = path.repacked is not None and may_repack(call, path)
    layout = {_allowing(rows): path.decode in ("auto", f"tile{rows}") for rows in TILES}
    layout |= {FUSABLE: _fusable(path), REPACKED: repacked and contiguous(path.repacked) and aligned(path.repacked)}
    return dataclasses.replace(
        traits,
        bucket=f"{traits.bucket}, on {path.linear}, decode {path.decode}{', repack at hand' * repacked}",
        layout=traits.layout + holding(layout),
        imposed="" if path.decode == "auto" else f"decode is set to {path.decode}",
    )


OP = Op(
    "prism",
    Candidate("unfused", _unfused),
    tuple(_fused(rows, repacked) for repacked in (False, True) for rows in TILES),
    _describe,
    probe=None,
    overwrites=project.OP.overwrites,
    scratch=project.OP.scratch,
)
run = expose(OP, f"{project.PARAMETERS}, str rotation, str linear, str decode, Tensor? repacked", "()", lambda *_: None)
