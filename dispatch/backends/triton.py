"""Triton, and the C compiler that it needs."""

import os
import shutil
import sys
import sysconfig
from pathlib import Path

from ...fused.runtime import launcher
from .pytorch import TORCH
from .record import Backend, Problem, load, pip_install
from .self_test import rms_rope_error

COMPILE_TOGETHER = launcher("runtime.launch_triton", "compile_together")
# torch's Windows wheels do not name their Triton, as the Linux ones do.
TRITON_FOR_TORCH = {
    "2.8": "3.4",
    "2.9": "3.5",
    "2.10": "3.6",
    "2.11": "3.6",
    "2.12": "3.7",
    "2.13": "3.7",
    "2.14": "3.8",
}


def _on_windows() -> bool:
    return sys.platform == "win32"


def _problem(*functions: str) -> Problem | None:
    module, failure = load("triton")
    if hasattr(module, "jit"):
        return None
    # pip can leave a folder behind, which imports as an empty package.
    return Problem(f"needs Triton ({failure or 'only its folder is left'})", _matching_triton())


def _release(version: str | None) -> str:
    return ".".join(str(version).split(".")[:2])


def _mismatch() -> Problem | None:
    """pip installs the newest triton-windows beside any torch, since nothing ties the two."""
    own, release = _release(TRITON.version()), _release(TORCH.version())
    if not _on_windows() or TRITON_FOR_TORCH.get(release, own) == own:
        return None
    return Problem(f"is version {own}, and torch {release} is made for {TRITON_FOR_TORCH[release]}", _matching_triton())


def _matching_triton() -> str:
    package, release = "triton-windows" if _on_windows() else "triton", _release(TORCH.version())
    if release not in TRITON_FOR_TORCH:
        return f"Install the {package} version that matches torch {release}"
    command = pip_install(f'--force-reinstall --no-deps "{package}=={TRITON_FOR_TORCH[release]}.*"')
    return f"Install the {package} that matches torch {release}: {command}"


def _compiler_problem() -> Problem | None:
    """Triton builds its launchers from C."""
    problems = [problem for problem in (_missing_compiler(), _missing_headers()) if problem]
    if not problems:
        return None
    return Problem(
        f"cannot build what is not in its cache, because {' and '.join(problem.reason for problem in problems)}",
        ". ".join(str(problem.remedy) for problem in problems),
    )


def _missing_compiler() -> Problem | None:
    if (named := os.environ.get("CC")) is not None:
        if shutil.which(named):
            return None
        return Problem(f"CC is '{named}', which is no program", "Unset CC, or set it to the path of a C compiler")
    if _on_windows():
        bundled = Path(sysconfig.get_path("platlib"), "triton", "runtime", "tcc", "tcc.exe")
        if bundled.is_file() or any(map(shutil.which, ("cl", "gcc", "clang"))):
            return None
        return Problem("there is no C compiler", f"triton-windows comes with one. {_matching_triton()}")
    if any(map(shutil.which, ("gcc", "clang"))):
        return None
    return Problem(
        "neither gcc nor clang is on PATH", "Install a C compiler, on Debian or Ubuntu with: apt install gcc"
    )


def _missing_headers() -> Problem | None:
    scheme = sysconfig.get_default_scheme()
    # Debian's own scheme points into /usr/local, and its headers are not there.
    include = Path(sysconfig.get_path("include", "posix_prefix" if scheme == "posix_local" else scheme))
    searched = os.pathsep.join(os.environ.get(name, "") for name in ("CPATH", "C_INCLUDE_PATH", "INCLUDE"))
    found = any(
        Path(folder, "Python.h").is_file() for folder in (str(include), *filter(None, searched.split(os.pathsep)))
    )
    version = sysconfig.get_python_version()
    if not _on_windows():
        remedy = f"Install Python's headers, on Debian or Ubuntu with: apt install python{version}-dev"
        return None if found else Problem(f"{include} has no Python.h", remedy)
    homes = (sys.exec_prefix, sys.base_exec_prefix, os.path.dirname(sys.executable))
    if found and any(any(Path(home, "libs").glob("python3*.lib")) for home in homes):
        return None
    # ComfyUI portable's embedded Python comes without either.
    return Problem(
        "this Python lacks its include or libs folder",
        f"Copy the folders include and libs (not Lib) of a full Python {version} into {include.parent}",
    )


def _remedy() -> str:
    problem = _compiler_problem()
    return (problem and problem.remedy) or f"Update the GPU's driver, and delete Triton's cache. {_matching_triton()}"


TRITON = Backend(
    "triton",
    lambda: getattr(load("triton")[0], "__version__", None),
    _problem,
    _remedy,
    lambda device: rms_rope_error(launcher("transformer.rms_rope_triton", "rms_rope_"), device),
    precompile=COMPILE_TOGETHER,
    compiler_problem=_compiler_problem,
    mismatch=_mismatch,
    interpreted=lambda: os.environ.get("TRITON_INTERPRET") == "1",
)
