"""compile_for.py SM SHARED_BYTES SCOPE: compiles the candidates that the gates admit on such a card.

Needs no GPU. The real launchers run on CPU tensors with their launches turned into compiles, so each kernel is
specialised as it would be in use. Prints one JSON record per kernel. SCOPE is `all`; `first`, for one small
configuration of each kernel; or `recent`, which adds to those every candidate that needs sm_90 or later.

The CUDA kernels, which are for one card only, are compiled by test_tiles.py.
"""

import json
import os
import re
import sys
import types
from pathlib import Path

import torch
import triton
import triton.runtime.cache
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from comfy_sear.dispatch.environment import Device
from comfy_sear.fused.runtime import launch_triton
from comfy_sear.gguf import BLOCK_TYPES

sys.path.insert(0, str(Path(__file__).parent.parent))
from support.every_kernel import launches
from support.examples import Inputs


class Blanks(Inputs):
    """Nothing reads their values."""

    def noise(self, *shape, dtype=torch.float32, seed=0):
        return torch.empty(shape, dtype=dtype)

    def packed(self, type_name, n, k):
        return torch.empty(n, BLOCK_TYPES[type_name].nbytes(k), dtype=torch.uint8)


def compile_instead_of_launching(sm, first_only=lambda: False):
    """Returns the list that each launch then adds its compiled kernel to, or its kernel's first configuration."""
    os.environ.update(TRITON_DISABLE_LINE_INFO="1", DISABLE_PTXAS_OPT="1")  # quicker, and the same PTX
    triton.runtime.cache.triton_key = lambda: triton.__version__  # which would hash hundreds of megabytes
    triton.runtime.driver.set_active(
        types.SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("hip" if torch.version.hip else "cuda", sm, 32),
        )
    )
    torch.nn.functional.linear = lambda x, weight, bias=None: x.new_empty((len(x), len(weight)))  # slow on a CPU
    launch, compiled, first = JITFunction.run, [], {}

    def only_compile(self, *args, warmup, **kwargs):
        kernel = (first_only() and first.get(self.fn)) or launch(self, *args, warmup=True, **kwargs)
        first.setdefault(self.fn, kernel)
        return kernel if warmup else compiled.append(kernel)

    JITFunction.run = only_compile
    launch_triton._loaded = lambda kernel, constants: (lambda *_: compiled.append(kernel), int, (), constants, kernel)
    return compiled


def registers_stay_in_use(ptx):
    """Whether the kernel goes on while a wgmma may still be reading its left operand from registers."""
    waits = re.findall(r"wgmma\.mma_async[^;]*\},\s*\{.*?wgmma\.wait_group\.sync\.aligned (\d+)", ptx, re.DOTALL)
    return any(pending != "0" for pending in waits)


def facts(kernel):
    ptx = kernel.asm["ptx"]
    return {
        "kernel": kernel.name,
        "shared": kernel.metadata.shared,
        "atomics": bool(re.search(r"\s(atom|red)\.", ptx)),
        "tensor_cores": "mma" in ptx,
        "async_loads": "cp.async" in ptx,
        "wide_stores": "st.global.v4" in ptx,
        "wide_loads": "ld.global.v4" in ptx,
        "byte_products": "dp4a" in ptx,
        "overlapped": registers_stay_in_use(ptx),
        "handed_over": "wgmma.wait_group.sync.aligned 0; //" in ptx,
        "waits": "griddepcontrol.wait" in ptx,
        "chained": getattr(kernel.metadata, "launch_pdl", False),
    }


def main(sm, shared_memory, scope):
    def first_only():
        return scope == "first" or (scope == "recent" and candidate.needs.capability != (9, 0))

    card = Device("cuda", f"sm_{sm}", divmod(sm, 10), shared_memory)
    compiled, seen = compile_instead_of_launching(sm, first_only), set()
    for size in (16, 23) if scope == "all" else (16,):
        for case, op, candidate, launch in launches(Blanks(torch.device("cpu")), card, size, scope != "all"):
            launch()
            assert compiled, f"{op.name}'s {candidate.name} compiled nothing"
            while compiled:
                kernel = compiled.pop()
                if first_only() and kernel.hash in seen:
                    continue
                record = {"op": op.name, "case": case, "candidate": candidate.name, "size": size, **facts(kernel)}
                print(json.dumps(record | {"new": kernel.hash not in seen, "declared": candidate.needs.shared_memory}))
                seen.add(kernel.hash)


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
