"""What the dispatcher's look-up adds to a call whose signature it has seen, on the CPU's clock."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..dispatch import Dispatcher, Settings
from ..dispatch.op import Call, Candidate, Op
from ..dispatch.tuning.timing import compare, wall_clock
from ..fused.conv.conv3d import Conv
from ..fused.linear.reference import Linear
from ..fused.transformer.add_norm import AddNorm
from ..ops import add_norm, conv3d, linear
from . import measure

CALLS, MAX_ADDED_S = 2000, 5e-6


def _nothing(*_: Any) -> None:
    pass


def _repeat(function: Callable[..., Any], *args: Any) -> None:
    for _ in range(CALLS):
        function(*args)


def _row(op: Op, call: Call) -> measure.Row:
    dispatcher, idle = Dispatcher(), dataclasses.replace(op, baseline=Candidate("torch", _nothing), candidates=())
    runs = {"ours": (dispatcher.call, idle, Settings(), call), "direct": (_nothing, *call)}
    us = compare({name: wall_clock(functools.partial(_repeat, *run)) for name, run in runs.items()})
    tensors = sum(isinstance(arg, torch.Tensor) for arg in call)
    return measure.Row(
        f"Look-up for {op.name}, {tensors} tensors", "a direct call", us["ours"] / CALLS / 1e3,
        us["direct"] / CALLS / 1e3, None, None, max_added_s=MAX_ADDED_S, ops=dispatcher.report(call[0].device)["ops"],
    )  # fmt: skip


def run(job: measure.Job) -> Iterator[measure.Row]:
    empty = functools.partial(torch.empty, dtype=torch.bfloat16, device=job.device)
    (stream, branch), rows, (clip, older, newer) = empty(2, 1, 64, 256), empty(3, 1, 1, 256), empty(3, 1, 8, 1, 6, 6)
    yield _row(linear.OP, Linear(stream, empty(8, 144, dtype=torch.uint8), "Q4_K", empty(8)))
    yield _row(add_norm.OP, AddNorm(stream, branch, *rows))
    yield _row(conv3d.OP, Conv(clip, empty(8, 8, 3, 3, 3), empty(8), empty(1, 8, 1, 4, 4), older=older, newer=newer))
