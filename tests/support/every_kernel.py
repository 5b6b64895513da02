"""Calls that reach each of Sear's kernels. As a script, runs them on the GPU and prints the Triton kernels' names."""

import functools
import re
import sys
from pathlib import Path

import torch

from comfy_sear.dispatch import Settings, gates
from comfy_sear.dispatch.environment import describe_device
from comfy_sear.fused.linear.int8_balance import neutral
from comfy_sear.fused.linear.int8_balance_triton import balance_
from comfy_sear.fused.linear.int8_inputs import Activated, AddNorm
from comfy_sear.fused.linear.int8_triton import multiply, quantize_input, read_noise
from comfy_sear.fused.linear.reference import Codes
from comfy_sear.fused.linear.sparse_triton import compress
from comfy_sear.fused.runtime import launch_triton
from comfy_sear.ops.int8_linear import PLANS

sys.path.insert(0, str(Path(__file__).parent.parent))
from support import DEVICE, ROOT
from support.examples import MAKE, MODULES

# Their kernels take long to compile at real widths, so where one configuration is enough, it is the example's.
SLOW = ("linear", "conv3d")


def in_the_source():
    source = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "fused").rglob("*_triton.py"))
    return set(re.findall(r"^def (\w+_kernel)\(", source, re.MULTILINE))


def _calls(make, size, small):
    for name in SLOW if small else ():
        yield "example", MODULES[name].OP, MODULES[name].OP.example(make)
    for module in MODULES.values():
        yield from ((case, module.OP, call) for case, call in module.OP.variants(make, size).items())


def _other_int8_stages(x):
    """Those that only a block calls."""
    balance, row, width = neutral(x.shape[2], x.device), x[:, :1], x.shape[2]
    ones = functools.partial(torch.ones, device=x.device)
    quantize_input(Activated(x[..., 1024:], x[..., 1024:], "silu", x[..., :1024]), balance)
    codes, _ = quantize_input(AddNorm(x, x, row, row, row, plus_one=True), balance)
    balance_(balance, ones(2, width), ones(width))
    read_noise(ones(32), x[0], codes)
    multiply(PLANS["triton.gather"], x[0], codes, Codes.empty(width, width, x.device), x[0], x[0, 0])


def _launch(case, op, candidate, call):
    candidate.kernel(call)
    if op.name == "decode" and case == "Q4_K":  # the stage of a CUDA kernel
        compress(call.raw, "Q4_K", torch.float16)
    if op.name == "int8_linear":
        _other_int8_stages(call.x[None])


def launches(make, card, size, small=False):
    """For each Triton candidate that the gates admit on such a card: the case, the op, it, and what runs it."""
    for case, op, call in _calls(make, size, small):
        for candidate in op.candidates:
            refusal = gates.refusal(candidate, [], op.describe(call), card, Settings("fast"))
            if candidate.backend == "triton" and not refusal:
                yield case, op, candidate, functools.partial(_launch, case, op, candidate, call)


def main():
    runs, loaded = [run for *_, run in launches(MAKE, describe_device(DEVICE), 23)], launch_triton._loaded
    launch_triton.compile_together(runs)
    launch_triton._loaded = lambda kernel, constants: print(kernel.name) or loaded(kernel, constants)
    for run in runs:
        run()
    torch.cuda.synchronize()


if __name__ == "__main__":
    main()
