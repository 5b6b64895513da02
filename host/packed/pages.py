"""RAM that the system gets back as soon as it is dropped."""

import mmap
import sys

import torch
from torch import Tensor


def copy_to_own_pages(tensor: Tensor) -> Tensor:
    """`clone` takes blocks of up to 32 MB from glibc's heap, which keeps most of them once they are freed."""
    if sys.platform != "linux":
        return tensor.clone()
    pages = mmap.mmap(-1, tensor.nbytes, access=mmap.ACCESS_COPY)
    return torch.frombuffer(pages, dtype=tensor.dtype).view(tensor.shape).copy_(tensor)
