"""Compiles the CUDA sources in fused/ with NVRTC, which needs no toolkit, headers or host compiler."""

import contextlib
import functools
import hashlib
import os
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

SOURCES = Path(__file__).parent.parent
OPTIONS = (b"--gpu-architecture=sm_90a", b"--std=c++17", b"--device-as-default-execution-space")
FOLDER = "cuda"
saved_in: Callable[[], Path | None] = lambda: None  # noqa: E731 (the dispatcher gives the folder of its saved choices)


class CudaError(RuntimeError):
    pass


def checked(returned: tuple[Any, ...]) -> Any:
    """NVIDIA's bindings give a status, and then any results."""
    status, *results = returned
    if status != 0:
        raise CudaError(status.name)
    return results[0] if len(results) == 1 else results


@functools.cache
def version() -> tuple[int, int]:
    from cuda.bindings import nvrtc

    major, minor = checked(nvrtc.nvrtcVersion())
    return major, minor


def texts(name: str, header: str) -> dict[str, str]:
    """A source below fused/, and then all that it may include. `header` is the text of "tile.cuh"."""
    paths = SOURCES / name, *sorted(SOURCES.rglob("*.cuh"))
    return {path.name: path.read_text(encoding="utf-8") for path in paths} | {"tile.cuh": header}


def compiled(files: dict[str, str], output: str = "CUBIN") -> bytes:
    """The first of `files`, as a CUBIN or as PTX."""
    from cuda.bindings import nvrtc

    (name, *names), (source, *headers) = ([text.encode() for text in each] for each in (files, files.values()))
    program = checked(nvrtc.nvrtcCreateProgram(source, name, len(names), headers, names))

    def fetched(what: str) -> bytes:
        data = bytes(checked(getattr(nvrtc, f"nvrtcGet{what}Size")(program)))
        checked(getattr(nvrtc, f"nvrtcGet{what}")(program, data))
        return data

    try:
        if nvrtc.nvrtcCompileProgram(program, len(OPTIONS), list(OPTIONS))[0] != 0:
            raise CudaError(fetched("ProgramLog").rstrip(b"\0").decode(errors="replace"))
        return fetched(output)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def binary(name: str, header: str) -> bytes:
    """A saved one starts with its own digest, since the driver would run a damaged one."""
    files, root = texts(name, header), saved_in()
    if root is None:
        return compiled(files)
    path = root / FOLDER / f"{hashlib.sha256(repr((files, OPTIONS, version())).encode()).hexdigest()[:32]}.cubin"
    with contextlib.suppress(OSError):
        saved = path.read_bytes()
        if saved[:32] == hashlib.sha256(saved[32:]).digest():
            return saved[32:]
    code, draft = compiled(files), path.with_name(f"{uuid.uuid4().hex}.tmp")
    with contextlib.suppress(OSError):  # the saved choices tell the user of such a folder
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_bytes(hashlib.sha256(code).digest() + code)
            os.replace(draft, path)
        finally:
            draft.unlink(missing_ok=True)
    return code
