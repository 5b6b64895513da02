"""Runs an adapter beside the host's own network on a little noise, before it first replaces that.

A later ComfyUI can change its maths and keep its signatures, and the checks on each kernel would not notice.
"""

import contextlib
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import comfy.model_management
import torch
from torch import Tensor

from ....dispatch import DISPATCHER, precompile
from ... import compat
from ..refusals import Ours, is_patch
from ..replacement import Arguments, Gate, Refusal, Replacement, Survey
from ..run import fused_run
from ..signature import signature
from ..source import Source
from . import race

# Within these the two agree. How much more is still rounding depends on the weights, and so is measured.
TOLERANCES = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}
# Ours is up to 1.2 times as far from the host's result as the host's own for an input one rounding step away.
MARGIN, MOST = 2, 0.1
DIFFERS = "computes something else in this ComfyUI than Sear knows"
Method = Callable[[Tensor], Tensor]


class _Undecided(Exception):
    """The host's own method gives no finite result, as for another model's latent."""


@contextlib.contextmanager
def _bare(block: Any, casting: bool = False) -> Iterator[None]:
    """Without the hooks and patches on it, since those may count their calls. `casting` fits layers to their input."""
    with contextlib.ExitStack() as stack:
        for module in block.modules():
            own = vars(module)
            methods = [name for name in own if hasattr(type(module), name)]
            patched = [name for name in methods if isinstance(own[name], Ours) or is_patch(module, name, own[name])]
            swaps: dict[str, Any] = {name: {} for name in ("_forward_hooks", "_forward_pre_hooks") if own[name]}
            if casting and compat.casts_weights(module):
                swaps["comfy_cast_weights"] = True
            stack.callback(own.update, {name: getattr(module, name) for name in (*swaps, *patched)})
            own.update(swaps)
            for name in patched:
                del own[name]
        yield


def _noise(shape: tuple[int, ...], seed: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), device="cpu", dtype=torch.float32)


def _error(result: Tensor, expected: Tensor) -> float:
    return float((result.to(expected) - expected).norm() / expected.norm()) if result.shape == expected.shape else 1


def _disagreement(host: Method, ours: Method, x: Tensor, device: torch.device) -> str | None:
    def outcome(method: Method, x: Tensor) -> Tensor | Exception:
        try:
            with fused_run(trial=True), DISPATCHER.frozen():
                return method(x).float()
        except Exception as error:
            if comfy.model_management.is_oom(error):
                raise
            return error

    expected = outcome(host, x)
    if isinstance(expected, Exception) or not expected.isfinite().all():
        raise _Undecided(str(expected)[:200] if isinstance(expected, Exception) else "the result is not finite")
    result = outcome(ours, x)
    if isinstance(result, Exception):
        return f"is built differently in this ComfyUI ({type(result).__name__}: {str(result)[:200]})"
    error = _error(result, expected)
    if error <= TOLERANCES.get(x.dtype, 0):
        return None
    # A GPU convolves float32 with no more bits than float16 has.
    step = torch.finfo(torch.float16 if x.dtype == torch.float32 and device.type == "cuda" else x.dtype).eps
    nearby = outcome(host, (x.float() * (1 + step * _noise(x.shape, 1).to(x.device) / 2)).to(x.dtype))
    return None if isinstance(nearby, Tensor) and error <= min(MARGIN * _error(nearby, expected), MOST) else DIFFERS


def _fits_in_float32(block: Any, device: torch.device) -> bool:
    """Layers are cast one at a time, and a convolution may lay its weight out anew."""
    return bool(3 * 4 * max(weight.numel() for weight in block.parameters()) <= DISPATCHER.hooks.scratch_budget(device))


@dataclass(frozen=True)
class NetworkTrial:
    """Runs on the first call of each kind. On a small input, or code new to Sear, the two are then also timed."""

    size: tuple[int, int, int]  # of the noise, with enough frames for several of the host's chunks
    timed: race.Entry | None = None  # None for what only arranges the work of other parts
    tidy: Callable[[Any], None] = lambda block: None  # clears what a run of the host's leaves behind
    _outcomes: dict[Hashable, str | None] = field(default_factory=dict, compare=False)

    def gate(self, block: Any, replacement: Replacement, survey: Survey) -> Gate:
        return partial(self._refusal, replacement, survey.mirrored)

    def _refusal(self, replacement: Replacement, source: Source, block: Any, arguments: Arguments) -> Refusal | None:
        (name, x), *rest = arguments.items()
        if not isinstance(x, Tensor) or x.dim() not in (4, 5):
            return Refusal(f"is called with a kind of {name} that Sear does not fuse")
        others = {other: None if other == "output_buffer" else value for other, value in rest}
        # A clip too short to be cut up may take other branches than a long one.
        device, frames = others.get("device") or x.device, tuple(min(count, self.size[0]) for count in x.shape[2:-2])
        bound = signature(getattr(type(block), replacement.method), replacement.function)

        def run(method: Callable[[Arguments], Tensor], x: Tensor) -> Tensor:
            # Both draw the same noise, and the user's stays as it was.
            with torch.random.fork_rng([device] if device.type == "cuda" else []):
                try:
                    return method({name: x.clone(), **others})
                finally:
                    self.tidy(block)

        host = partial(run, partial(bound.call_host, block))
        ours = partial(run, lambda given: replacement.function(block, **given))
        key = source, x.dtype, x.shape[1], frames, tuple(value is None for value in others.values())
        if key not in self._outcomes:
            noise = (_noise((1, x.shape[1], *frames, *self.size[1:]), 0) / 2).to(x)
            try:
                self._outcomes[key] = _try(block, host, ours, noise, device, source.known)
            except _Undecided as cause:
                return Refusal(f"could not be tried ({cause})")
            if self.timed is not None and self._outcomes[key] is None:
                precompile.during(partial(_precompile, block, ours, x[:1, :, : frames[0]] if frames else x[:1]), device)
        if reason := self._outcomes[key]:
            return Refusal(reason)
        if self.timed is None or (source.known and not race.is_small(self.timed, x)):
            return None
        return race.refusal(self.timed, source, replacement.key, host, ours, x, device, partial(_bare, block))


def _precompile(block: Any, ours: Method, x: Tensor) -> None:
    with _bare(block), fused_run(precompiling=True):
        ours(x)


def _try(block: Any, host: Method, ours: Method, noise: Tensor, device: torch.device, known: bool) -> str | None:
    with _bare(block):
        reason = _disagreement(host, ours, noise, device)
    # Rounding in 16 bits would hide a change of a percent or two.
    if reason is None and not known and noise.dtype != torch.float32 and _fits_in_float32(block, device):
        try:
            with _bare(block, casting=True):
                reason = _disagreement(host, ours, noise.float(), device)
        except Exception as error:
            if not (isinstance(error, _Undecided) or comfy.model_management.is_oom(error)):
                raise
    return reason
