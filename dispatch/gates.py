"""Holds a candidate's declared needs against one call. A refusal is a sentence."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from .environment import FLAG_NAMES, Device, host_flags
from .op import Call, Candidate, Needs, Op, Traits
from .policy import Settings
from .records import Verdict


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@dataclass(frozen=True)
class Admission:
    """The gates' result for one exact signature."""

    op: Op
    settings: Settings
    traits: Traits
    card: Device
    eligible: list[Candidate]
    refused: list[Verdict]

    @property
    def by_name(self) -> dict[str, Candidate]:
        return {candidate.name: candidate for candidate in (self.op.baseline, *self.eligible)}

    @property
    def key(self) -> dict[str, Any]:
        """Signatures share a choice when they agree in all of this, down to which candidates can serve them."""
        return {
            "op": self.op.name,
            "bucket": ", ".join((self.traits.bucket, dtype_name(self.traits.dtype), *self.traits.epilogues)),
            "layout": list(self.traits.layout),
            "candidates": list(self.by_name),
            "flags": dict(zip(FLAG_NAMES, host_flags(), strict=True)),
            **self.settings._asdict(),
        }

    @property
    def slot(self) -> tuple[Device, str]:
        """Where a process keeps that choice."""
        return self.card, repr(self.key)


def admit(op: Op, settings: Settings, call: Call, card: Device) -> Admission:
    settings.check()
    tensors = [arg for arg in call if isinstance(arg, torch.Tensor)]
    if len(devices := {str(tensor.device) for tensor in tensors}) > 1:
        raise ValueError(f"{op.name} needs its tensors on one device, got {' and '.join(sorted(devices))}")
    admission = Admission(op, settings, op.describe(call), card, [], [])
    for candidate in op.candidates:
        if reason := refusal(candidate, tensors, admission.traits, card, settings):
            admission.refused.append(Verdict(candidate.name, "refused", reason))
        else:
            admission.eligible.append(candidate)
    return admission


def refusal(
    candidate: Candidate, tensors: Sequence[torch.Tensor], traits: Traits, device: Device, settings: Settings
) -> str | None:
    needs = candidate.needs
    if settings.backend == "torch":
        return "backend is set to torch"
    if candidate.lossy and settings.precision != "fast":
        return "is lossy, so it needs precision fast"
    if not needs.autograd and torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        return "has no gradient, and the input requires one"
    if any(tensor.numel() == 0 for tensor in tensors):
        return "needs a non-empty input"
    # An interpreter is slow, so it is only for those who ask for its back end by name.
    interpreted = candidate.backend == settings.backend and candidate.library.interpreted()
    return (
        (None if interpreted else _device_refusal(needs, device))
        or _library_refusal(candidate)
        or next(_call_refusals(needs, traits), None)
    )


def at_any_size(candidate: Candidate) -> Candidate:
    """The candidate without the limits that only save time, for tests and the benchmark."""
    return replace(candidate, needs=replace(candidate.needs, worthwhile={}))


def _device_refusal(needs: Needs, device: Device) -> str | None:
    if needs.gpu and device.type != "cuda":
        return f"needs a CUDA GPU, got {device.type}"
    if needs.capability and (device.capability or (0, 0)) < needs.capability:
        got = "sm_{}{}".format(*device.capability) if device.capability else device.name
        return "needs an NVIDIA GPU of sm_{}{} or later, got {}".format(*needs.capability, got)
    if needs.only_that_generation and needs.capability and device.capability and device.capability > needs.capability:
        return "needs an NVIDIA GPU of sm_{}{}, got sm_{}{}".format(*needs.capability, *device.capability)
    if needs.shared_memory > device.shared_memory:
        return f"needs {needs.shared_memory >> 10} KB of shared memory, got {device.shared_memory >> 10}"
    return None


def _library_refusal(candidate: Candidate) -> str | None:
    problem = candidate.library.problem(*filter(None, [candidate.needs.function]))
    return problem.reason if problem else None


def _call_refusals(needs: Needs, traits: Traits) -> Iterator[str]:
    if traits.dtype not in needs.dtypes:
        yield f"needs {' or '.join(map(dtype_name, needs.dtypes))}, got {dtype_name(traits.dtype)}"
    for name, factor in needs.multiples.items():
        if traits.sizes[name] % factor:
            yield f"needs {name} to be a multiple of {factor}, got {traits.sizes[name]}"
    least, most = ([(name, span[i]) for name, span in needs.worthwhile.items()] for i in (0, 1))
    for name, limit in (*needs.at_least.items(), *least):
        if traits.sizes[name] < limit:
            yield f"needs {name} to be at least {limit}, got {traits.sizes[name]}"
    for name, limit in (*needs.at_most.items(), *most):
        if traits.sizes[name] > limit:
            yield f"needs {name} to be at most {limit}, got {traits.sizes[name]}"
    yield from (f"needs {required}" for required in needs.layout if required not in traits.layout)
    yield from (f"cannot fuse the {epilogue}" for epilogue in traits.epilogues if epilogue not in needs.epilogues)
