"""Loads and starts CUDA kernels on torch's current stream. Each takes one struct, which a CUDA graph copies."""

import ctypes
import functools
import struct
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

import torch
from cuda.bindings import driver
from torch import Tensor

from . import nvrtc
from .compiling import COMPILERS
from .nvrtc import checked

_TYPES = {1: "UINT8", 2: "UINT16", 4: "UINT32"}
_SWIZZLES = {32: "32B", 64: "64B", 128: "128B"}


@functools.cache
def _context(device: int) -> Any:
    return checked(driver.cuDevicePrimaryCtxRetain(checked(driver.cuDeviceGet(device))))


def _enter(device: int) -> None:
    """A thread on which torch has only reused memory has no context yet."""
    checked(driver.cuCtxSetCurrent(_context(device)))


@functools.lru_cache(maxsize=4096)
def _encoded(
    device: int, at: int, size: int, shape: tuple[int, ...], strides: tuple[int, ...], box: tuple[int, ...]
) -> bytes:
    _enter(device)
    encoded = checked(
        driver.cuTensorMapEncodeTiled(
            getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{_TYPES[size]}"),
            len(shape),
            at,
            [driver.cuuint64_t(length) for length in reversed(shape)],
            [driver.cuuint64_t(stride * size) for stride in reversed(strides[:-1])],
            [driver.cuuint32_t(length) for length in reversed(box)],
            [driver.cuuint32_t(1)] * len(shape),
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{_SWIZZLES.get(box[-1] * size, 'NONE')}"),
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    )
    return ctypes.string_at(encoded.getPtr(), 128)


def tensor_map(x: Tensor, *box: int) -> bytes:
    """For the copy engine, which swizzles a box whose rows are 32, 64 or 128 bytes. x's rows are aligned to 16."""
    return _encoded(x.get_device(), x.data_ptr(), x.element_size(), x.shape, x.stride(), box)


class Kernel:
    def __init__(self, source: str, name: str, header: str, threads: int, shared_bytes: int = 0) -> None:
        self._source, self._name, self._header = source, name, header
        self._threads, self._shared_bytes = threads, shared_bytes
        self._functions: dict[int, Any] = {}
        self._ahead: Future[bytes] | None = None  # gives None if it has failed

    def _load(self, device: int) -> Any:
        code = (self._ahead and self._ahead.result()) or nvrtc.binary(self._source, self._header)
        module = checked(driver.cuModuleLoadData(code))
        function = checked(driver.cuModuleGetFunction(module, self._name.encode()))
        most = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        checked(driver.cuFuncSetAttribute(function, most, self._shared_bytes))
        return self._functions.setdefault(device, function)

    def __call__(
        self, device: torch.device, blocks: int, maps: Sequence[bytes], tensors: Sequence[Tensor | None], *numbers: int
    ) -> None:
        """The struct has the tensor maps, a pointer for each tensor, and then the numbers as `int`."""
        if compilers := COMPILERS.get():
            if not (self._functions or self._ahead):
                self._ahead = compilers.submit(nvrtc.binary, self._source, self._header)
            return
        _enter(device.index)
        function = self._functions.get(device.index) or self._load(device.index)
        pointers = (0 if tensor is None else tensor.data_ptr() for tensor in tensors)
        fields = b"".join(maps) + struct.pack(f"{len(tensors)}Q{len(numbers)}i64x", *pointers, *numbers)
        stream, arguments = torch._C._cuda_getCurrentRawStream(device.index), ctypes.c_char_p(fields)
        config = _config(blocks, self._threads, self._shared_bytes, stream)
        checked(driver.cuLaunchKernelEx(config, function, ctypes.addressof(arguments), 0))


@functools.lru_cache(maxsize=1024)
def _config(blocks: int, threads: int, shared_bytes: int, stream: int) -> Any:
    """The kernel may start before the one ahead of it has ended."""
    chained, config = driver.CUlaunchAttribute(), driver.CUlaunchConfig()
    chained.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    chained.value.programmaticStreamSerializationAllowed = 1
    config.gridDimX, config.blockDimX, config.sharedMemBytes = blocks, threads, shared_bytes
    config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
    config.hStream, config.attrs, config.numAttrs = driver.CUstream(stream), [chained], 1
    return config
