"""Sear's CUDA C++, compiled for Hopper by the NVRTC that comes with torch."""

import functools
from typing import TYPE_CHECKING

from .record import Backend, Problem, installed_version, load, pip_install
from .triton import COMPILE_TOGETHER

if TYPE_CHECKING:
    import torch

HOPPER = (9, 0)


def _install() -> str:
    import torch

    major = str(torch.version.cuda).split(".")[0]
    nvrtc = "nvidia-cuda-nvrtc-cu12" if major == "12" else "nvidia-cuda-nvrtc"
    return pip_install(f'"cuda-bindings=={major}.*" "{nvrtc}=={major}.*"')


def _has_hopper() -> bool:
    import torch

    from ...fused.runtime import card

    return any(card.capability(torch.device("cuda", i)) == HOPPER for i in range(torch.cuda.device_count()))


@functools.cache
def _lacks_nvrtc() -> str:
    from ...fused.runtime import nvrtc

    try:
        return load("cuda.bindings.driver")[1] or "it is older than CUDA 12.2" * (nvrtc.version() < (12, 2))
    except Exception as error:  # the bindings look for the library on their first call
        return f"{type(error).__name__}: {error}".splitlines()[0]


def _problem(*functions: str) -> Problem | None:
    if not _has_hopper():
        return Problem("needs a Hopper GPU, such as an H100", expected=True)
    if cause := _lacks_nvrtc():
        return Problem(f"needs NVRTC and its Python bindings ({cause})", f"Install them: {_install()}", expected=True)
    return None


def _self_test(device: "torch.device") -> float:
    import torch

    from ...fused.linear import gemm_cuda
    from ...fused.linear.dense import Dense

    x, weight = torch.randn(2, 96, 128, generator=torch.Generator().manual_seed(0)).half()
    gemm_cuda.dense(Dense(got := x.new_zeros((96, 96), device=device), x.to(device), weight.to(device)))
    wanted = torch.nn.functional.gelu(x.double() @ weight.double().T, approximate="tanh")
    return float((got.cpu() - wanted).norm() / wanted.norm())


CUDA = Backend(
    "cuda",
    lambda: installed_version("cuda-bindings"),
    _problem,
    lambda: f"Update the GPU's driver, and install the NVRTC that matches torch: {_install()}",
    _self_test,
    precompile=COMPILE_TOGETHER,
    capability=HOPPER,
)
