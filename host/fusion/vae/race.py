"""Times a fused network against the host's, where that may have fused kernels of its own, or the input is small."""

import math
import statistics
import time
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any

import comfy.model_management
import torch
from torch import Tensor

from ....dispatch import DISPATCHER
from ....dispatch.dispatcher import tuning_enabled
from ....dispatch.records import Verdict, winner
from ....dispatch.tuning.timing import compare
from ..replacement import Refusal
from ..run import fused_run
from ..source import Source
from .adapter import Fusion

HOST, OURS = "ComfyUI", "Sear"
GAIN, ROUNDS = 0.97, 3  # the host keeps a tie
# A small input's time is the CPU's, which can vary by a third from one moment to the next.
SMALL_GAIN, SMALL_ROUNDS = 0.93, 15
DEVICES = ("cuda",)  # elsewhere Sear has no kernels, and fuses only to be tested
# Of the part of the input that is timed, in pixels: enough to keep a GPU busy, and a few seconds on a slow one.
IMAGE_SIDE, CLIP_SIDE, CLIP_FRAMES = 768, 384, 9
# In all frames together. The GPU is then done before the CPU has made the next call, and the host's calls are cheaper.
SMALL_PIXELS = 320 * 320
Method = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Entry:
    family: str
    fusion: Fusion
    ratios: tuple[int, int] = (1, 1)  # pixels to a cell of the input, in time and in space


def _part(x: Tensor, in_time: int, in_space: int) -> Tensor:
    clip = x.dim() == 5 and x.shape[2] > 1
    side = (CLIP_SIDE if clip else IMAGE_SIDE) // in_space
    return (x[:1, :, : 1 + (CLIP_FRAMES - 1) // in_time] if clip else x[:1])[..., :side, :side]


def is_small(entry: Entry, x: Tensor) -> bool:
    frames = 1 + (x.shape[2] - 1) * entry.ratios[0] if x.dim() == 5 else 1
    return len(x) * frames * x.shape[-2] * x.shape[-1] * entry.ratios[1] ** 2 <= SMALL_PIXELS


def _microseconds(method: Method, x: Tensor, device: torch.device) -> float:
    wait = partial(torch.cuda.synchronize, device) if device.type == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    with fused_run():
        method(x)
    wait()
    return (time.perf_counter() - start) * 1e6


def _verdicts(host: Method, ours: Method, x: Tensor, device: torch.device, small: bool) -> list[Verdict]:
    timers = {name: partial(_microseconds, method, x, device) for name, method in ((HOST, host), (OURS, ours))}
    for timer in timers.values():
        timer()  # compiles and tunes
    rounds = [compare(timers, 1) for _ in range(SMALL_ROUNDS if small else ROUNDS)]
    times = {name: statistics.median(each[name] for each in rounds) for name in timers}
    share = statistics.median(each[OURS] / each[HOST] for each in rounds)
    chosen = OURS if share < (SMALL_GAIN if small else GAIN) else HOST
    return [Verdict(name, "chosen" if name == chosen else "passed", "", us=us) for name, us in times.items()]


_decided: dict[Hashable, list[Verdict]] = {}


def refusal(
    entry: Entry,
    source: Source,
    method: str,
    host: Method,
    ours: Method,
    x: Tensor,
    device: torch.device,
    bare: Callable[[], AbstractContextManager[Any]],
) -> Refusal | None:
    """The choice is saved like a kernel's, so that a seed gives the same bytes after a restart."""
    fusion, x = entry.fusion, _part(x, *entry.ratios)
    if device.type not in DEVICES or fusion.settings.backend != "auto" or not tuning_enabled():
        return None
    cells = 4 ** math.ceil(math.log2(x[0, 0].numel()) / 2)
    bucket = f"{entry.family}, {method}, {x.shape[1]} channels of {x.dtype}, up to {cells} cells"
    switches, digest = [fusion.norm, fusion.conv, fusion.rope], "".join(sorted(source.digests.values()))
    key = {"op": "vae", "bucket": bucket, **fusion.settings._asdict(), "switches": switches, "host": digest}
    store = DISPATCHER.store(device)
    slot = repr(key), device, store, DISPATCHER.clearings
    if slot not in _decided:
        verdicts = store.load(key, (HOST, OURS)) if store else None
        if verdicts is None:
            try:
                with bare():
                    verdicts = _verdicts(host, ours, x, device, is_small(entry, x))
            except Exception as error:
                if not comfy.model_management.is_oom(error):
                    raise
                return Refusal("could not be timed against ComfyUI's own, for lack of memory")
            verdicts = store.save(key, verdicts) if store else verdicts
        _decided[slot] = verdicts
    if winner(_decided[slot]) == OURS:
        return None
    times = {verdict.name: (verdict.us or 0) / 1e3 for verdict in _decided[slot]}
    return Refusal(f"takes {times[HOST]:.1f} ms in this ComfyUI, and {times[OURS]:.1f} ms fused by Sear", "native")
