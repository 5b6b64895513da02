"""Runs an adapter beside the host's own network on a little noise, before it first replaces that.

A later ComfyUI can change its maths and keep its signatures, and the checks on each kernel would not notice.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import comfy.model_management
import torch
from torch import Tensor

from .patch import fused_run, run_state

# On random weights, the two differ by under 0.02 in bfloat16.
TOLERANCE = 0.1


def under_way() -> bool:
    """A trial uses the ops' torch paths, and so tunes nothing for its sizes."""
    return __name__ in run_state()


class Trial:
    def __init__(self, frames: int, side: int, tidy: Callable[[Any], None] = lambda block: None) -> None:
        """The noise has enough frames for several of the host's chunks. `tidy` clears what its run leaves behind."""
        self._frames, self._side, self._tidy = frames, side, tidy
        self._verdicts: dict[bool, str | None] = {}

    def __call__(
        self, block: Any, methods: Sequence[Callable[..., Any]], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> str | None:
        """A refusal, given a real call. `methods` are the host's and ours."""
        if not args:
            return None
        x, *rest = args
        clip = x.dim() == 5 and x.shape[2] > 1
        if clip not in self._verdicts:
            shape = (1, x.shape[1], *[self._frames if clip else 1] * (x.dim() - 4), self._side, self._side)
            noise = (torch.randn(shape, generator=torch.Generator().manual_seed(0)) / 2).to(x)
            options = {name: value for name, value in kwargs.items() if name != "output_buffer"}
            expected, result = (_attempt(partial(method, block), noise, rest, options) for method in methods)
            self._tidy(block)
            if isinstance(expected, Exception):  # as on another model's latent, so the next call has its own trial
                return None
            self._verdicts[clip] = _refusal(result, expected)
        return self._verdicts[clip]


def _attempt(run: Callable[..., Any], x: Tensor, rest: Sequence[Any], options: Mapping[str, Any]) -> Tensor | Exception:
    devices = [x.device] if x.is_cuda else []
    with fused_run(), torch.random.fork_rng(devices):  # both draw the same noise, and the user's stays as it was
        run_state()[__name__] = True
        try:
            result: Tensor = run(x.clone(), *rest, **options).float()
        except Exception as error:
            if comfy.model_management.is_oom(error):
                raise
            return error
    return result


def _refusal(result: Tensor | Exception, expected: Tensor) -> str | None:
    if not expected.isfinite().all():
        return None  # which decides nothing
    if isinstance(result, Exception):
        return f"is built differently in this ComfyUI ({type(result).__name__}: {str(result)[:200]})"
    if result.shape != expected.shape or not (result - expected).norm() <= TOLERANCE * expected.norm():
        return "computes something else in this ComfyUI than Sear knows"
    return None
