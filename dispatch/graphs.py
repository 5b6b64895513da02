"""Capturing CUDA graphs, as a guest in the host's process."""

import contextlib
import ctypes
import functools
import gc
import os
import traceback
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .hooks import HostHooks

releases = 0  # from 2.11, torch frees the cuBLAS workspace of a graph's stream with the graph, and others may use it


def may_allocate(hooks: HostHooks) -> bool:
    """Whether short work may allocate when captured. With cudaMallocAsync, every replay would allocate again."""
    return hooks.may_capture() and torch.cuda.is_available() and torch.cuda.get_allocator_backend() == "native"


@functools.cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    """Reused: cuBLAS keeps a workspace for each."""
    return torch.cuda.Stream(device)


def _released() -> None:
    global releases
    releases += 1


@contextlib.contextmanager
def uncollected() -> Iterator[None]:
    """An older object that waits for the GPU as it is freed would end a capture."""
    enabled = gc.isenabled()
    gc.collect(0)
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@contextlib.contextmanager
def waits_are(mode: str, device: torch.device) -> Iterator[None]:
    if device.type != "cuda":
        yield
        return
    before = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode(mode)
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


def _leaving_nothing(run: Callable[[], Any]) -> None:
    """Under cudaMallocAsync, freeing a tensor of a graph that has never run ends the process."""
    try:
        run()
    except BaseException as error:
        cause: BaseException | None = error
        while cause is not None:
            traceback.clear_frames(cause.__traceback__)
            cause = cause.__context__
        raise
    finally:
        gc.collect(0)


def _recover(device: torch.device, pool: Any) -> None:
    """After CUDA has ended a capture, torch's allocator and generator still wait for its end."""
    with contextlib.suppress(RuntimeError):  # later versions have done this
        torch._C._cuda_endAllocateToPool(device.index, pool)
    graph, counter = torch.cuda.CUDAGraph(), torch.empty(1, device=device)
    graph.capture_begin(capture_error_mode="thread_local")
    counter.zero_()
    graph.capture_end()
    _released()


def capture(
    device: torch.device, run: Callable[[], Any], pool: Any = None, warm_up: Callable[[], Any] | None = None
) -> torch.cuda.CUDAGraph:
    """Records the work. It runs once before, so that libraries set up their state for the stream.

    `warm_up` does that in its place, on tensors of its own, and the GPU may then go on with earlier work meanwhile.
    """
    stream, graph, pool = _stream(device), torch.cuda.CUDAGraph(), pool or torch.cuda.graph_pool_handle()
    weakref.finalize(graph, _released)
    if warm_up is None:
        stream.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(stream), uncollected():
        (warm_up or run)()
        stream.synchronize()
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            _leaving_nothing(run)
        finally:
            try:
                graph.capture_end()
            except RuntimeError:
                _recover(device, pool)
                raise
    return graph


def give_back(device: torch.device) -> None:
    """The memory of the graphs that are gone. The driver and torch would each keep theirs for the next."""
    if torch.cuda.get_allocator_backend() == "native":
        torch.cuda.empty_cache()
    else:
        torch.cuda.synchronize(device)
        ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1").cuDeviceGraphMemTrim(device.index)
