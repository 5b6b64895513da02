"""The state of one encode or decode. Other nodes reach a VAE's modules directly, so Sear acts only inside a run."""

import contextlib
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor


@dataclass
class Run:
    trial: bool = False  # which uses the ops' torch paths, and so tunes nothing for its sizes
    precompiling: bool = False  # a trial in which the ops only compile their kernels, and its result means nothing
    output: Callable[[Iterable[Tensor]], Tensor] | None = None  # fills the host's buffer, until a decoder takes it
    reviewed: set[object] = field(default_factory=set)  # patches
    tables: dict[Hashable, Tensor] = field(default_factory=dict)  # rotations, which the tiles of one shape share
    options: dict[str, Any] | None = None  # for ComfyUI's attention function


CURRENT: ContextVar[Run | None] = ContextVar("sear_run", default=None)


@contextlib.contextmanager
def fused_run(trial: bool = False, precompiling: bool = False) -> Iterator[None]:
    token = CURRENT.set(Run(trial or precompiling, precompiling))
    try:
        yield
    finally:
        CURRENT.reset(token)


def current_run() -> Run:
    run = CURRENT.get()
    assert run is not None, "a VAE's replacements only run inside fused_run"
    return run
