"""What the dispatcher needs from the program around it. The defaults suit a plain script."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path

import torch


def free_memory(device: torch.device) -> float:
    if device.type != "cuda":
        return float("inf")
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


@dataclass(frozen=True)
class HostHooks:
    scratch_budget: Callable[[torch.device], float] = free_memory  # bytes
    check_cancel: Callable[[], None] = lambda: None  # raises to abandon a selection
    is_out_of_memory: Callable[[Exception], bool] = lambda error: isinstance(error, torch.OutOfMemoryError)
    cache_dir: Callable[[], Path | None] = lambda: None  # SEAR_CACHE_DIR overrides it; None saves nothing
    may_capture: Callable[[], bool] = lambda: True  # whether allocating during CUDA-graph capture is safe
    # A host may record a step's allocations to replay them. Tuning, and whatever outlives a layer, runs inside this.
    unrecorded: Callable[[], AbstractContextManager[object]] = nullcontext
    # Takes the op, its bucket, the step, and how many steps are done of how many. The last call has done them all.
    show_tuning: Callable[[str, str, str, int, int], None] = lambda *_: None
