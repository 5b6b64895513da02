"""Starting kernels cheaply: on the CPU, by skipping Triton's front end, and on the GPU, by overlapping launches.

`kernel[grid](...)` works out afresh which compiled variant a call needs, which takes longer than a small layer runs.
"""

import contextlib
import copy
import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from . import card
from .bytes_triton import PTX
from .compiling import COMPILERS


@triton.jit
def await_inputs(CHAINED: tl.constexpr, EARLY: tl.constexpr = True) -> tl.tensor:
    """A chained kernel starts while the one before it still runs, and must call this before it touches memory.

    If EARLY, the next kernel may start from here on. Returns a zero that the compiler cannot know: add it to `raw`,
    whose loads could otherwise be moved ahead.
    """
    if CHAINED:
        NEXT: tl.constexpr = "griddepcontrol.launch_dependents; " if EARLY else ""
        zero = tl.inline_asm_elementwise(
            "griddepcontrol.wait; " + NEXT + "mov.b32 $0, 0;", "=r", [], tl.int32, False, 1
        )
    else:
        zero = 0
    return zero * 16  # which keeps a pointer's known alignment


@triton.jit
def release_next(CHAINED: tl.constexpr) -> None:
    """Let the next kernel start, and prefetch, even before this one's inputs are ready. For short kernels."""
    if CHAINED:
        tl.inline_asm_elementwise("griddepcontrol.launch_dependents; // $0", "=r", [], tl.int32, False, 1)


@triton.jit
def prefetch(base: tl.tensor, start: tl.tensor, nbytes: tl.tensor, end: tl.tensor, CHAINED: tl.constexpr) -> None:
    """Start bringing these bytes into L2, but none from `end` on. Unlike a load, it may precede `await_inputs`."""
    if CHAINED:
        first = base.to(tl.int64) + start
        size = (base.to(tl.int64) + tl.minimum(start + nbytes, end) & ~15) - (first & ~15)
        tl.inline_asm_elementwise(
            "{ .reg .pred p; .reg .b32 t; mov.u32 t, %tid.x; setp.eq.u32 p, t, 0; setp.gt.and.s32 p, $2, 0, p; "
            "@p cp.async.bulk.prefetch.L2.global [$1], $2; } // $0",
            "=r,l,r",
            [first & ~15, size.to(tl.int32)],
            tl.int32,
            False,
            1,
        )


class Tiles(TensorDescriptor):
    """For the copy engine of sm_90 and later. The caller ensures that the base and the rows are 16-byte aligned."""

    def __post_init__(self) -> None:
        pass  # Triton's checks take as long as the launch


def tiles_of(x: Tensor, *tile: int) -> Tiles:
    return Tiles(x, list(x.shape), list(x.stride()), list(tile))


class _Variant(NamedTuple):
    run: Callable[..., None]
    current_stream: Callable[[int], int]
    handles: tuple[Any, ...]  # what `run` takes between the stream and the kernel's arguments
    constants: list[Any]
    compiled: Any  # Triton 3.8 unloads the function once nothing refers to this


_SKIPPED = _Variant(lambda *_: None, int, (), [], None)
MAX_COMPILERS = 16


class _Compilers(ThreadPoolExecutor):
    """A compile that fails gives None, which Triton takes for a kernel that it has yet to compile.

    Given an error, Triton 3.6 never leaves its asynchronous mode, so that nothing compiles again in the process. Later
    versions keep the error, and with it the call's tensors.
    """

    def submit(self, compile_one: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        def quietly() -> Any:
            compiled = None
            with contextlib.suppress(Exception):
                compiled = compile_one(*args, **kwargs)
                if isinstance(compiled, triton.compiler.CompiledKernel):  # up to Triton 3.6, this runs the C compiler
                    triton.runtime.driver.active.launcher_cls(compiled.src, compiled.metadata)
            return compiled

        return super().submit(quietly)


def compile_together(calls: Sequence[Callable[[], object]]) -> None:
    """Compile the kernels of these calls on several cores, CUDA's too. They run meanwhile, but launch nothing."""
    if not (PTX.value and hasattr(triton, "AsyncCompileMode")):
        return
    with _Compilers(min(os.cpu_count() or 1, MAX_COMPILERS)) as pool, triton.AsyncCompileMode(pool):
        token = COMPILERS.set(pool)
        try:
            for call in calls:
                with contextlib.suppress(Exception):  # the real call will report it
                    call()
        finally:
            COMPILERS.reset(token)


def _loaded(compiled: Any, constants: list[Any]) -> _Variant:
    run = compiled.run  # loads the function
    handles = (compiled.function, compiled.packed_metadata, None, None, None)
    return _Variant(run, triton.runtime.driver.active.get_current_stream, handles, constants, compiled)


def _with_more_shared(compiled: Any, nbytes: int) -> Any:
    """A copy that is loaded and launched with this much more shared memory, which Triton's own code leaves alone."""
    larger, shared = copy.copy(compiled), -(-compiled.metadata.shared // 16) * 16 + nbytes
    larger.metadata = compiled.metadata._replace(shared=shared)
    larger.packed_metadata = triton.compiler.make_backend(compiled.metadata.target).pack_metadata(larger.metadata)
    if shared not in larger.packed_metadata:
        raise RuntimeError("this version of Triton describes a kernel's shared memory in a way that Sear does not know")
    return larger


_hashed: dict[int, Any] = {}


def _hash_callees_first(function: Any) -> None:
    """Triton puts a callee's constants into its caller's cache key only if it has hashed the callee before.

    Left alone, the key would depend on which kernels ran first, and a restart could compile them all again.
    """
    if isinstance(function, triton.JITFunction) and id(function) not in _hashed:
        _hashed[id(function)] = function
        for name in function.fn.__code__.co_names:
            _hash_callees_first(function.fn.__globals__.get(name))
        function.hash = None  # it has one already if it has been a dictionary's key
        _ = function.cache_key


class Launch:
    """A kernel with its options and its constexpr parameters, which come last. CHAINED is filled in from the card."""

    def __init__(self, kernel: Any, own_shared: int = 0, **constants: Any) -> None:
        self._kernel, self._own_shared, self._constants = kernel, own_shared, constants
        self._variants: dict[tuple[Any, ...], _Variant] = {}

    def __call__(self, grid: tuple[int, int], *args: Any) -> None:
        """Arguments are tensors on the current device, tensor descriptors, numbers or None."""
        if not PTX.value:  # ROCm specialises on more than the key below, and the interpreter compiles nothing
            self._kernel[grid](*args, **self._constants, CHAINED=False)
            return
        key: list[Any] = []  # all that Triton specialises on
        values = []
        for arg in args:
            if type(arg) is int:
                key += (arg == 1, arg & 15 == 0, arg >> 31)
            elif arg is None or type(arg) is float:
                key.append(type(arg))
            elif isinstance(arg, Tensor):
                tensor, arg = arg, arg.data_ptr()
                key += (tensor.dtype, arg & 15 == 0)
            else:
                key.append((arg.base.dtype, *arg.block_shape))
            values.append(arg)
        device = tensor.get_device()
        found = (device, *key)
        run, stream, handles, constants, _ = self._variants.get(found) or self._compile(found, args)
        if not COMPILERS.get():  # a kernel that did run could take the output of one that did not for addresses
            run(*grid, 1, stream(device), *handles, *values, *constants)

    def _compile(self, key: tuple[Any, ...], args: tuple[Any, ...]) -> _Variant:
        chained = triton.runtime.driver.active.get_current_target().arch >= 90 and not card.portable()
        constants = {**self._constants, "CHAINED": chained}
        for function in (self._kernel, *constants.values()):
            _hash_callees_first(function)
        compiled = self._kernel.warmup(*args, grid=(1,), launch_pdl=chained, **constants)
        if COMPILERS.get():
            return _SKIPPED
        if self._own_shared:
            compiled = _with_more_shared(compiled, self._own_shared)
        if card.portable() and compiled.metadata.shared > card.PORTABLE_SHARED_MEMORY:
            raise triton.OutOfResources(compiled.metadata.shared, card.PORTABLE_SHARED_MEMORY, "shared memory")
        self._variants[key] = _loaded(compiled, [constants[name] for name in self._kernel.arg_names[len(args) :]])
        return self._variants[key]
