"""Helpers for declaring ops."""

import itertools
import random
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ..dispatch.policy import Bound
from ..fused.conv.channels_last import channels_last

UNIT_STEP = "contiguous rows"
ALIGNED = "16-byte alignment"
DENSE_VECTORS = "contiguous scales and biases"
ROW_BOUND = Bound(row=2e-2)
INT32_MAX = 2**31 - 1
TENSOR_CORES = (8, 0)  # before sm_80, Triton's dot does without them
HOPPER: dict[str, Any] = {"capability": (9, 0), "only_that_generation": True, "shared_memory": 227 << 10}
# float64 elements that a reference may expand at once: 32 MiB.
REFERENCE_CHUNK = 1 << 22


def ceiling(size: int) -> int:
    """The power of two that stands for `size` in a bucket."""
    return 1 << max(size - 1, 0).bit_length()


def up_to(size: int, unit: str) -> str:
    """A bucket's words for a size."""
    return f"one {unit}" if size == 1 else f"up to {ceiling(size)} {unit}s"


def phase(tokens: int) -> str:
    """A language model's two buckets, for ops whose best kernel does not depend on a prompt's length."""
    return "one token" if tokens == 1 else "a prompt"


def holding(properties: Mapping[str, bool]) -> tuple[str, ...]:
    return tuple(text for text, holds in properties.items() if holds)


def present(**tensors: torch.Tensor | None) -> tuple[str, ...]:
    return tuple(name for name, tensor in tensors.items() if tensor is not None)


def aligned(*tensors: torch.Tensor | None) -> bool:
    return all(tensor is None or tensor.data_ptr() % 16 == 0 for tensor in tensors)


def contiguous(*tensors: torch.Tensor | None) -> bool:
    return all(tensor is None or tensor.is_contiguous() for tensor in tensors)


def unit_step(*tensors: torch.Tensor | None) -> bool:
    return all(tensor is None or tensor.stride(-1) == 1 for tensor in tensors)


def in_aligned_rows(*matrices: torch.Tensor | None) -> bool:
    """As the copy engine needs them."""
    strides = (matrix.stride(0) * matrix.itemsize for matrix in matrices if matrix is not None)
    return aligned(*matrices) and unit_step(*matrices) and not any(stride % 16 for stride in strides)


def expect(name: str, tensor: torch.Tensor | None, shape: Sequence[int], dtype: torch.dtype) -> None:
    """Kernels trust their arguments' shapes, so a mismatch must stop here."""
    if tensor is not None and (tuple(tensor.shape) != tuple(shape) or tensor.dtype != dtype):
        raise ValueError(f"{name} must be {dtype} {list(shape)}, got {tensor.dtype} {list(tensor.shape)}")


def middle(size: int, share: float, least: int = 1) -> slice:
    """An image's edge is likelier to be blank."""
    count = min(max(int(size * share), least), size)
    return slice((size - count) // 2, (size + count) // 2)


def strip(clip: torch.Tensor | None, rows: slice) -> torch.Tensor | None:
    """Those rows of a [B, C, T, H, W] clip, dense and in its layout."""
    if clip is None:
        return None
    return channels_last(clip[:, :, :, rows]) if clip.stride(1) == 1 else clip[:, :, :, rows].contiguous()


def sample_points(sizes: Sequence[int], scattered: int, device: torch.device) -> tuple[torch.Tensor, ...]:
    """One index tensor per axis: every mix of each axis's two ends and middle, then some points anywhere."""
    marks = [sorted({0, min(1, size - 1), size // 2, max(size - 2, 0), size - 1}) for size in sizes]
    own = random.Random(0)  # leaves the global generators alone
    points = [*itertools.product(*marks), *([own.randrange(size) for size in sizes] for _ in range(scattered))]
    return torch.tensor(points, device=device).unbind(1)
