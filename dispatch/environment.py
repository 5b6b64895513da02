"""The device and the library versions that a choice depends on."""

import functools
from dataclasses import asdict, dataclass
from typing import Any

import torch

from ..fused.runtime import card
from . import backends, sources


@dataclass(frozen=True)
class Device:
    type: str
    name: str
    capability: tuple[int, int] | None = None  # NVIDIA only: ROCm also calls itself "cuda"
    shared_memory: int = 0
    l2_cache: int = 0
    memory: int = 0
    multiprocessors: int = 1


@functools.cache
def describe_device(device: torch.device) -> Device:
    if device.type != "cuda":
        return Device(device.type, device.type)
    own = torch.cuda.get_device_properties(device)
    return Device(
        "cuda",
        f"{own.name} (portable kernels)" if card.portable() else own.name,  # which also keeps their choices apart
        card.capability(device),
        card.shared_memory(device) or 64 << 10,
        own.L2_cache_size,
        own.total_memory,
        own.multi_processor_count,
    )


@functools.cache
def _torchs_libraries() -> dict[str, Any]:
    cudnn = torch.backends.cudnn.version() if torch.cuda.is_available() else None
    return {"cuda": torch.version.cuda or torch.version.hip, "cudnn": cudnn}


def versions() -> dict[str, Any]:
    found = dict(_torchs_libraries())
    for name, backend in backends.shown().items():
        found[f"{name} back end" if name in found else name] = backend.version()
    return found


def fingerprint(device: Device) -> dict[str, Any]:
    return {"device": device.name, **versions(), "source": sources.digest()}


_MATMUL: Any = torch.backends.cuda.matmul
_CUDNN: Any = torch.backends.cudnn
_C: Any = torch._C
# From torch 2.9 on, reading the older TF32 switches raises once anyone has set the newer ones.
_NEW_TF32_SWITCHES = hasattr(_CUDNN, "conv")
# Every call reads the switches, and the getters behind them take a quarter of the time.
_GETTERS = hasattr(_C, "_get_fp32_precision_getter") and hasattr(_C, "_get_cublas_allow_fp16_accumulation")
FLAG_NAMES = ("tf32 matmul", "tf32 conv", "fp16 accumulation")


def host_flags() -> tuple[bool, bool, bool]:
    """Process-wide switches that change what torch's own path computes, in the order of FLAG_NAMES."""
    if _GETTERS:
        get = _C._get_fp32_precision_getter
        return get("cuda", "matmul") == "tf32", get("cuda", "conv") == "tf32", _C._get_cublas_allow_fp16_accumulation()
    if _NEW_TF32_SWITCHES:
        matmul, conv = _MATMUL.fp32_precision == "tf32", _CUDNN.conv.fp32_precision == "tf32"
    else:
        matmul, conv = _MATMUL.allow_tf32, _CUDNN.allow_tf32
    return matmul, conv, _MATMUL.allow_fp16_accumulation


def device_report(device: Device) -> dict[str, Any]:
    return {**asdict(device), "capability": list(device.capability) if device.capability else None}


def backends_report(device: Device) -> dict[str, Any]:
    report: dict[str, dict[str, Any]] = {}
    for name, backend in backends.shown().items():
        if backend.capability not in (None, device.capability):
            continue
        available, problem = backend.state(device.type)
        advice = {"reason": problem and problem.reason, "remedy": problem and problem.remedy}
        report[name] = {"available": available, "version": backend.version(), **advice}
    report[backends.TORCH.name].update(_torchs_libraries())
    return report
