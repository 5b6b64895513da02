"""Outlives a read from a mapped file that has shrunk, or whose drive has gone.

Linux answers such a read with SIGBUS, which ends the process, and no check beforehand can rule it out. The handler here
puts zeros in the mapping's place and says so, and whoever was reading throws the result away. Windows lets no mapped
file shrink.
"""

import ctypes
import functools
import mmap
import signal
import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

_SA_SIGINFO, _MAP_FIXED, _MAP_NORESERVE = 4, 0x10, 0x4000


@dataclass(eq=False)
class _Region:
    start: int
    end: int
    on_fault: Callable[[], None]


class _Info(ctypes.Structure):
    _fields_ = (("number", ctypes.c_int), ("errno", ctypes.c_int), ("code", ctypes.c_int), ("address", ctypes.c_size_t))


# Python's own handlers run only between bytecodes, which a thread that faults never reaches.
_Handler = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.POINTER(_Info), ctypes.c_void_p)


class _Action(ctypes.Structure):
    _fields_ = (("run", _Handler), ("mask", ctypes.c_byte * 128), ("flags", ctypes.c_int), ("restore", ctypes.c_void_p))


_regions: weakref.WeakSet[_Region] = weakref.WeakSet()


def protect(owner: Any, start: int, nbytes: int, on_fault: Callable[[], None]) -> None:
    """For as long as `owner` lives, which must keep these addresses from being reused."""
    if sys.platform == "linux":
        _install()
        owner._sear_region = _Region(start, start + nbytes, on_fault)
        _regions.add(owner._sear_region)


@functools.cache
def _install() -> _Action:
    """The cache keeps the handler alive."""
    libc, previous = ctypes.CDLL(None), _Action()
    libc.mmap.argtypes = (ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long)
    libc.mmap.restype = ctypes.c_size_t
    zeros = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED | _MAP_NORESERVE

    def handle(number: int, info: Any, _: Any) -> None:
        fault = info.contents
        for region in list(_regions) if fault.code > 0 else ():  # another code is a signal that somebody sent
            # A copy may load a little to either side of its bytes, within their pages.
            start, end = region.start - region.start % mmap.PAGESIZE, region.end + -region.end % mmap.PAGESIZE
            if start <= fault.address < end:
                region.on_fault()
                if libc.mmap(start, end - start, mmap.PROT_READ | mmap.PROT_WRITE, zeros, -1, 0) == start:
                    return
        libc.sigaction(number, ctypes.byref(previous), None)
        signal.raise_signal(number)

    action = _Action(run=_Handler(handle), flags=_SA_SIGINFO)
    libc.sigaction(signal.SIGBUS, ctypes.byref(action), ctypes.byref(previous))
    return action
