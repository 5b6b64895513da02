"""What a back end tells the gates, the tuner, the report and the doctor."""

import functools
import importlib
import importlib.metadata
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Problem:
    reason: str  # goes on from the name of a back end or a kernel
    remedy: str | None = None  # a sentence with no full stop, since many end in a command
    expected: bool = False  # on such a machine, so that the doctor does not call it a failure

    def __str__(self) -> str:
        return f"{self.reason}. {self.remedy}" if self.remedy else self.reason


@dataclass(frozen=True)
class Backend:
    """Only `precompile` and `self_test` may launch or compile anything."""

    name: str
    version: Callable[[], str | None]  # part of every saved choice's key
    # What keeps it from running kernels or, given names of functions in its library, those that call them.
    problem: Callable[..., Problem | None]
    remedy: Callable[[], str]  # for one that has no problem, but whose kernel raised or was wrong
    self_test: Callable[["torch.device"], float]  # runs one small kernel, and gives its relative error
    # For one that compiles at run time: compiles the kernels of these calls side by side, and launches none.
    # Back ends that name the same function compile beside each other too.
    precompile: Callable[[Sequence[Callable[[], object]]], None] | None = None
    # Never gates a kernel, which may be in a cache. But no choice is saved in which one failed meanwhile.
    compiler_problem: Callable[[], Problem | None] = lambda: None
    mismatch: Callable[[], Problem | None] = lambda: None  # with torch's version; its kernels are tried anyway
    functions: tuple[str, ...] = ()  # all that its candidates name in `Needs.function`
    needs_gpu: bool = True
    optional: bool = False  # a package that few have: it is shown only where it is installed, and cannot be imposed
    capability: tuple[int, int] | None = None  # of the only cards that it serves. On others, the report leaves it out
    tolerance: float = 2e-3  # of `self_test`. An exact kernel in fp16 is about 4e-4 from the reference
    interpreted: Callable[[], bool] = lambda: False  # whether its kernels run on the CPU in this process, slowly
    # For the doctor: leaves it as ComfyUI would. Takes a function that imports ComfyUI and tells whether there is one.
    set_up: Callable[[Callable[[], bool]], None] = lambda _: None

    def state(self, device_type: str) -> tuple[bool, Problem | None]:
        """Whether its kernels are tried. They can be, beside a problem that costs it some of them."""
        if problem := (gpu_problem(device_type) if self.needs_gpu else None) or self.problem():
            return False, problem
        return True, self.compiler_problem() or self.problem(*self.functions) or self.mismatch()


@functools.cache
def load(name: str) -> tuple[Any, str]:
    """The module, or why it cannot be imported."""
    try:
        return importlib.import_module(name), ""
    except Exception as error:  # a broken install raises all sorts
        return None, f"{type(error).__name__}: {error}"


@functools.cache
def installed_version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def pip_install(arguments: str) -> str:
    # A bare `pip` is often another Python's, and always so beside ComfyUI portable.
    python = f'"{sys.executable}"' if " " in sys.executable else sys.executable
    return f"{python} -m pip install {arguments}"


def gpu_problem(device_type: str) -> Problem | None:
    import torch

    if device_type == "cuda":
        return None
    reason = f"needs a CUDA GPU, got {device_type}"
    if device_type != "cpu" or sys.platform == "darwin":
        return Problem(reason)
    if torch.cuda.is_available():
        return Problem(reason, "Start ComfyUI without --cpu")
    if torch.version.cuda or torch.version.hip:
        return Problem(reason, "If this machine has a GPU, update its driver and check CUDA_VISIBLE_DEVICES")
    return Problem(reason, "If this machine has an NVIDIA GPU, replace this CPU build of torch with a CUDA build")
