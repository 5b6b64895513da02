"""compile_for.py SM SHARED_BYTES SCOPE: compiles the Triton candidates that the gates admit on such a card.

Needs no GPU. The real launchers run on CPU tensors with their launches turned into compiles, so each kernel is
specialised as it would be in use. Prints one JSON record per kernel. SCOPE is `all`; `first`, for one small
configuration of each kernel; or `recent`, which adds to those every candidate that needs sm_90 or later.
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

from comfy_sear.dispatch import Settings, gates
from comfy_sear.dispatch.environment import Device
from comfy_sear.fused.conv.channels_last import channels_last
from comfy_sear.fused.conv.conv3d import Conv
from comfy_sear.fused.conv.norm_pad import NormPad
from comfy_sear.fused.runtime import launch_triton
from comfy_sear.fused.transformer.activate import Activate
from comfy_sear.fused.transformer.add_norm import AddNorm
from comfy_sear.fused.transformer.rms_rope import RmsRope
from comfy_sear.gguf import BLOCK_TYPES
from comfy_sear.ops import (
    activate,
    add_norm,
    append,
    attend,
    conv3d,
    decode,
    delta,
    linear,
    look_up,
    norm_pad,
    prism,
    project,
    rms_rope,
    sample,
)

RECENT = {(case, (9, 0)) for case in ("linear", "fp16", "bf16")}


def calls(size, small):
    def empty(*shape, dtype=torch.float16):
        return torch.empty(shape, dtype=dtype)

    if small:
        raw, x = empty(256, BLOCK_TYPES["Q8_0"].nbytes(256), dtype=torch.uint8), empty(1, 32, 1, 4, 4)
        yield "linear", linear.OP, (empty(size + 2200, 256), raw, "Q8_0", None, None, None)
        yield "fp16", conv3d.OP, Conv(channels_last(x), empty(16, 32, 1, 3, 3))
    for name, kind in BLOCK_TYPES.items():
        yield name, decode.OP, (empty(size, kind.nbytes(512), dtype=torch.uint8), name, torch.bfloat16)
    for name in ("Q4_K", "Q8_0"):  # the second has the largest blocks, and here rows that are not aligned
        k = 4096 if name == "Q4_K" else 4160
        raw = empty(256, BLOCK_TYPES[name].nbytes(k), dtype=torch.uint8)
        for m in (size // 20 + 3, size + 30, size + 2000, size + 70, size + 260) if name == "Q4_K" else (size + 70,):
            yield "linear", linear.OP, (empty(m, k), raw, name, empty(256), empty(32, k), empty(256, 32))
    x, vector = channels_last(empty(1, 128, size // 4, size, size + 2)), empty(128)
    ring, frame = (1, 1, 1, 1), x[:, :, :1]
    yield "norm", norm_pad.OP, NormPad(x, vector, vector, "frame", 32, 1e-6, True, ring, "reflect")
    yield "rms", norm_pad.OP, NormPad(x[:, :96], vector[:96], None, "rms", 1, 1e-6, True, ring)
    yield "pad", norm_pad.OP, NormPad(x, pad=(0, 1, 0, 1), upsample=(2, 2, 1))
    weight, bias = empty(256, 128, 3, 3, 3), empty(256)
    yield "fp16", conv3d.OP, Conv(x, weight, bias, older=frame, newer=frame)
    yield "bf16", conv3d.OP, Conv(x[:, :96].bfloat16(), weight[:96, :96].bfloat16(), bias[:96].bfloat16(), zeros=2)
    yield "narrow", conv3d.OP, Conv(x[:, :16], weight[:192, :16], bias[:192], None, (1, 2, 2))
    yield "rope", rms_rope.OP, RmsRope(*empty(1, size, 32, 3, 64).unbind(3)[:2], empty(1, size, 1, 24, 2, 2))
    (q, k), scale, table = empty(2, 1, size, 40, 128), empty(5120), empty(1, size, 1, 64, 2, 2, dtype=torch.float32)
    yield "rope", rms_rope.OP, RmsRope(q, k, table, scale, scale, 1e-6, True, True)
    stream, row = q.flatten(2), scale.view(1, 1, -1)
    yield "residual", add_norm.OP, AddNorm(stream, stream, row, row, row, plus_one=True)
    yield "mlp", activate.OP, Activate(stream[0], None, stream[0], "silu")
    yield from (("language", *call) for call in language_calls(size))


def language_calls(size):
    sys.path.insert(0, str(Path(__file__).parent.parent))
    from support import token_calls as make

    heads = {"run": 128, "gate": True, "block": 1024, "grouped": (4, 2, 128), "add": True}
    rotated = make.projection("PTQ1_0", size, 1024, **heads)
    yield prism.OP, (*rotated, *prism.Path("triton", "triton.ternary_int8", "tile2"))
    yield project.OP, make.projection("BF16", size, 256, run=256)
    yield look_up.OP, (rotated.staged, make.whole(0), rotated.raw, "PTQ1_0")
    yield append.OP, make.append_call(size, 4, 2, 256, 32, torch.bfloat16)
    yield attend.OP, make.attend_call(24, 4, 256, size, torch.bfloat16)
    yield attend.OP, make.attend_call(24, 4, 256, size, torch.float32)
    yield delta.OP, make.delta_call(size, 2, 4, 128, torch.bfloat16)
    yield sample.OP, make.sample_call(torch.zeros(size, device=rotated.raw.device))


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


def main(sm, shared_memory, scope):
    def first_only():
        return scope == "first" or (scope == "recent" and (case, candidate.needs.capability) not in RECENT)

    card = Device("cuda", f"sm_{sm}", divmod(sm, 10), shared_memory)
    compiled, seen = compile_instead_of_launching(sm, first_only), set()
    for size in (16, 23) if scope == "all" else (16,):
        for case, op, args in calls(size, scope != "all"):
            for candidate in op.candidates:
                if candidate.backend != "triton" or gates.refusal(
                    candidate, [], op.describe(*args), card, Settings("fast")
                ):
                    continue
                candidate.run(*args)
                while compiled:
                    kernel = compiled.pop()
                    if first_only() and kernel.hash in seen:
                        continue
                    ptx = kernel.asm["ptx"]
                    record = {
                        "kernel": kernel.name,
                        "op": op.name,
                        "case": case,
                        "candidate": candidate.name,
                        "size": size,
                    }
                    record.update(new=kernel.hash not in seen, shared=kernel.metadata.shared)
                    record.update(
                        declared=candidate.needs.shared_memory, atomics=bool(re.search(r"\s(atom|red)\.", ptx))
                    )
                    record.update(
                        tensor_cores="mma" in ptx, async_loads="cp.async" in ptx, wide_stores="st.global.v4" in ptx
                    )
                    record.update(
                        wide_loads="ld.global.v4" in ptx,
                        byte_products="dp4a" in ptx,
                        overlapped=registers_stay_in_use(ptx),
                        handed_over="wgmma.wait_group.sync.aligned 0; //" in ptx,
                        waits="griddepcontrol.wait" in ptx,
                        chained=getattr(kernel.metadata, "launch_pdl", False),
                    )
                    seen.add(kernel.hash)
                    print(json.dumps(record))


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
