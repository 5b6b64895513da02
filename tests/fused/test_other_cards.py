"""Cards that the tests do not run on still get kernels that compile and fit."""

import json

import pytest

from comfy_sear.fused.conv.conv3d_plans import tile_widths
from comfy_sear.gguf import BLOCK_TYPES
from comfy_sear.ops import linear
from comfy_sear.ops.conv3d import PLANS
from support import ROOT, run_python, slow
from support.every_kernel import in_the_source
from support.examples import DIFFUSION_OPS, MODULES

SHARED_KB = {80: 163, 86: 99, 89: 99, 90: 227, 120: 99}
# Kernels for these have no less shared memory than for sm_86, and the same instructions, apart from the copy engine's.
LIKE_86 = {80: "first", 89: "first", 120: "recent"}
FOR_HOPPER_ALONE = {"flash_kernel"}


def compiled_for(sm, folder, scope="all"):
    done = run_python(folder, ROOT / "tests/support/compile_for.py", sm, SHARED_KB[sm] << 10, scope)
    assert done.returncode == 0, done.stderr[-3000:]
    return [json.loads(line) for line in done.stdout.splitlines()]


@pytest.mark.parametrize("sm", [slow(sm, when=sm in LIKE_86) for sm in SHARED_KB])
def test_every_admitted_kernel_compiles_and_fits(sm, tmp_path):
    kernels = compiled_for(sm, tmp_path)
    assert {kernel["op"] for kernel in kernels} == set(MODULES) - {"dense"}  # test_tiles.py compiles for CUDA
    assert {kernel["case"] for kernel in kernels if kernel["op"] == "decode"} == set(BLOCK_TYPES)
    if sm == 90:
        assert {kernel["candidate"] for kernel in kernels if kernel["op"] == "conv3d"} == {*PLANS, "triton.doubled"}
        assert {kernel["kernel"] for kernel in kernels} == in_the_source()
    names = {kernel["candidate"] for kernel in kernels if kernel["op"] == "linear"}
    everything = {candidate.name for candidate in linear.OP.candidates if candidate.backend == "triton"}
    everything.remove("triton.bf16+cublas")  # it only decodes
    assert names == everything if sm == 90 else names >= {name for name in everything if "tma" not in name}
    assert_sound(kernels, sm)


@pytest.mark.parametrize("sm", LIKE_86)
def test_one_configuration_of_each_kernel_compiles_and_fits(sm, tmp_path):
    kernels = compiled_for(sm, tmp_path, LIKE_86[sm])
    assert {kernel["kernel"] for kernel in kernels} == in_the_source() - FOR_HOPPER_ALONE
    assert (sm == 120) == ({"triton.fused_tma_64", "triton.tma_128x192"} <= {k["candidate"] for k in kernels})
    assert_sound(kernels, sm)


def assert_sound(kernels, sm):
    for kernel in kernels:
        assert kernel["shared"] <= (kernel["declared"] or 48 << 10) <= SHARED_KB[sm] << 10, kernel
        assert not kernel["atomics"], kernel
        assert not (kernel["new"] and kernel["size"] == 23), f"a second size compiled again: {kernel}"
        if kernel["kernel"] == "conv_kernel":
            assert kernel["tensor_cores"] and kernel["async_loads"], kernel
        rotates = kernel["kernel"] in ("int8_weight_kernel", "int8_activated_kernel", "int8_normed_kernel")
        assert not rotates or (kernel["shared"] <= 64 and kernel["wide_loads"]), kernel  # each thread keeps its values
        if rotates or kernel["kernel"] in ("gemm_kernel", "merge_kernel", "int8_gemm_kernel"):
            assert kernel["tensor_cores"], kernel
        assert kernel["handed_over"] == kernel["overlapped"], kernel  # see gemm_triton.add_product
        assert kernel["chained"] == kernel["waits"] == (sm >= 90), kernel
        if kernel["case"] in ("F32", "F16", "BF16"):
            assert kernel["wide_loads"], kernel
        if kernel["kernel"] == "ternary_kernel":
            assert kernel["byte_products"] and kernel["wide_loads"], kernel
        if kernel["op"] in DIFFUSION_OPS and kernel["op"] not in ("norm_pad", "linear"):
            assert kernel["wide_stores"], kernel


WIDTHS = """
import json, re, runpy, sys, torch
tools = runpy.run_path(sys.argv[1])
compiled, shapes = tools["compile_instead_of_launching"](90), {}
from comfy_sear.ops import conv3d
run = conv3d.OP.named(sys.argv[2]).run
for n in (96, 112, 160, 176, 192, 320, 384, 3, 24, 40):
    run(torch.empty(1, 64, 1, 4, 4).bfloat16(), torch.empty(n, 64, 1, 1, 1).bfloat16())
    shapes[n] = sorted({int(width) for width in re.findall(r"mma_async\\S*\\.m64n(\\d+)k16", compiled[-1].asm["ptx"])})
print(json.dumps(shapes))
"""


@pytest.mark.parametrize("name", ["triton.tma_256x192", slow("triton.gather_k32")])
def test_each_accumulator_is_one_instruction_wide_on_hopper(name, tmp_path):
    done = run_python(tmp_path, "-c", WIDTHS, ROOT / "tests/support/compile_for.py", name)
    assert done.returncode == 0, done.stderr[-3000:]
    for channels, widths in json.loads(done.stdout).items():
        assert widths == sorted(tile_widths(int(channels), PLANS[name].widest)[1]), channels


WITHOUT_TENSOR_CORES = """
import runpy, sys, torch
target = int(sys.argv[2]) if sys.argv[2].isdigit() else sys.argv[2]
torch.version.hip = None if target == 75 else "7.0"
tools = runpy.run_path(sys.argv[1])
from comfy_sear.dispatch import Settings, gates
from comfy_sear.ops import linear
compiled, op = tools["compile_instead_of_launching"](target), linear.OP
card = tools["Device"]("cuda", "card", (7, 5) if target == 75 else None, 64 << 10)
call = op.arguments(torch.empty(1, 4096).half(), torch.empty(64, 2176, dtype=torch.uint8), "IQ4_XS")
for candidate in gates.admit(op, Settings("fast"), call, card).eligible:
    candidate.kernel(call)
print(*sorted({kernel.name for kernel in compiled if kernel.metadata.shared <= card.shared_memory}))
"""


@pytest.mark.parametrize("target", [75, "gfx1100"])
def test_what_turing_and_rocm_are_left_with_compiles(target, tmp_path):
    done = run_python(tmp_path, "-c", WITHOUT_TENSOR_CORES, ROOT / "tests/support/compile_for.py", target)
    assert done.returncode == 0, done.stderr[-3000:]
    assert done.stdout.split() == ["decode_kernel", "gemv_kernel", "quantise_kernel"]


FLOAT32_OUTPUT = """
import runpy, sys, torch
tools = runpy.run_path(sys.argv[1])
compiled = tools["compile_instead_of_launching"](90)
from comfy_sear.fused.linear.int8_triton import Codes, multiply
from comfy_sear.ops.int8_linear import PLANS
multiply(PLANS["triton.tma"], torch.empty(64, 256), Codes.empty(64, 4096, "cpu"), Codes.empty(256, 4096, "cpu"))
print(compiled[0].metadata.shared)
"""


def test_the_int8_gemm_fits_with_a_float32_output(tmp_path):
    done = run_python(tmp_path, "-c", FLOAT32_OUTPUT, ROOT / "tests/support/compile_for.py")
    assert done.returncode == 0, done.stderr[-3000:]
    assert int(done.stdout) <= SHARED_KB[90] << 10
