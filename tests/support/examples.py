"""Every op, and the inputs that their examples are made of."""

import importlib
import pkgutil

import torch

from comfy_sear import ops
from comfy_sear.bench.weights import random_packed
from comfy_sear.dispatch import Settings
from support import DEVICE, assert_triton_ran, noise
from support import ops as reported
from support.attention import offer

_FOUND = [importlib.import_module(f"{ops.__name__}.{each.name}") for each in pkgutil.iter_modules(ops.__path__)]
MODULES = {module.OP.name: module for module in _FOUND if hasattr(module, "OP")}
# Those that any diffusion model and VAE reach, and all whose examples take a dtype.
DIFFUSION_OPS = ["decode", "linear", "norm_pad", "conv3d", "rms_rope", "add_norm", "activate", "gated_add"]
DTYPE_OPS = [*DIFFUSION_OPS, "patch", "spread_add"]


class Inputs:
    def __init__(self, device):
        self.device = device

    def noise(self, *shape, dtype=torch.float32, seed=0):
        return noise(*shape, dtype=dtype, seed=seed).to(self.device)

    def unwritten(self, *shape, dtype=torch.float32):
        return torch.full(shape, torch.nan if dtype.is_floating_point else 0, dtype=dtype, device=self.device)

    def packed(self, type_name, n, k):
        return random_packed("w", (n, k), type_name, self.device)

    def integer(self, value):
        return torch.tensor([value], dtype=torch.int32, device=self.device)


MAKE = Inputs(DEVICE)


def on_triton(name, monkeypatch):
    """The settings under which an op's example takes our kernels. Attention's are only for long calls."""
    if name == "attention":
        offer(monkeypatch, "triton.fp16")
    return Settings("fast" if name in ("attention", "int8_linear") else "strict", "triton")


def assert_its_kernels_ran(name):
    """The baselines of two ops are other ops, and `dense` has no Triton kernel."""
    if name != "dense":
        assert_triton_ran(reported(name if name == "int8_linear" else None))


def example(name, *options):
    """The op's module, and its call."""
    return MODULES[name], MODULES[name].OP.example(MAKE, *options)
