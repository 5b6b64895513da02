"""The limits that kernels plan for, which SEAR_PORTABLE=1 lowers to those of a GeForce card."""

import functools
import os

import torch

PORTABLE_CAPABILITY, PORTABLE_SHARED_MEMORY = (8, 9), 99 << 10


def portable() -> bool:
    """Set it before the first kernel runs: plans are cached."""
    return os.environ.get("SEAR_PORTABLE") == "1"


def capability(device: torch.device) -> tuple[int, int] | None:
    """NVIDIA only: ROCm also calls itself "cuda"."""
    if device.type != "cuda" or torch.version.hip:
        return None
    own = torch.cuda.get_device_capability(device)
    return min(own, PORTABLE_CAPABILITY) if portable() else own


def shared_memory(device: torch.device) -> int:
    """The most that one program can have, or 0 if that is not known."""
    card = torch.cuda.get_device_properties(device) if device.type == "cuda" else None
    own = getattr(card, "shared_memory_per_block_optin", 0)
    return min(own, PORTABLE_SHARED_MEMORY) if portable() else own


@functools.cache
def multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 4


def memory(device: torch.device | None = None) -> int | None:
    """In bytes, of the current card by default. None without one."""
    on_a_card = torch.cuda.is_available() and (device is None or device.type == "cuda")
    return int(torch.cuda.get_device_properties(device).total_memory) if on_a_card else None
