"""Capturing CUDA graphs, as a guest in the host's process."""

from collections.abc import Callable
from typing import Any

import torch

from .hooks import HostHooks

_streams: dict[torch.device, torch.cuda.Stream] = {}  # reused: cuBLAS keeps a workspace per stream


def may_allocate(hooks: HostHooks) -> bool:
    """Whether captured work may allocate. With cudaMallocAsync, every replay would allocate again."""
    return hooks.may_capture() and torch.cuda.is_available() and torch.cuda.get_allocator_backend() == "native"


def capture(device: torch.device, run: Callable[[], Any], pool: Any = None) -> torch.cuda.CUDAGraph:
    """Runs the work once, so that libraries set up their state for the stream, and then records it."""
    if device not in _streams:
        _streams[device] = torch.cuda.Stream(device)
    stream, graph = _streams[device], torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        run()
        stream.synchronize()
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            run()
        finally:
            graph.capture_end()
    return graph
