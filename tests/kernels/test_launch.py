"""Sear starts its linear kernels without Triton's front end, and must still tell apart all that it tells apart."""

import pytest
import torch

from comfy_sear.fused.decode import decode
from support import DEVICE, ROOT, error, noise, run_python
from support.layers import HALF, arguments, run

KEY_AFTER = """
import runpy, sys, torch
tools = runpy.run_path(sys.argv[1])
compiled = tools["compile_instead_of_launching"](86)
raw, x = torch.empty(64, 144, dtype=torch.uint8), torch.empty(2, 256).half()
for name in sys.argv[2:]:
    next(c for c in tools["linear"].OP.challengers if c.name == name).run(x, raw, "Q4_K", None, None, None)
print([kernel.hash for kernel in compiled if kernel.name == "gemm_kernel"])
"""


def test_a_kernels_cache_key_does_not_depend_on_what_ran_before(tmp_path):
    runs = [
        run_python(tmp_path, "-c", KEY_AFTER, ROOT / "tests/support/compile_for.py", *earlier, "triton.fused_32")
        for earlier in ([], ["triton.decode+cublas"])
    ]
    assert runs[0].returncode == runs[1].returncode == 0, runs[0].stderr[-2000:]
    assert runs[0].stdout == runs[1].stdout != "[]\n"


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["gemv", "fused_32", "int8"])
def test_calls_that_need_different_variants_get_them(name):
    """Sizes of 1 and multiples of 16, aligned pointers and absent arguments each compile to their own code."""
    for n, shift, with_bias in [(32, 0, True), (32, 1, True), (21, 0, True), (1, 0, True), (32, 0, False)]:
        raw = arguments("Q4_K", 3, HALF, n=n, k=512)[1]
        x = noise(3 * 512 + 1, dtype=HALF)[shift:][: 3 * 512].view(1, 3, 512)
        bias = noise(n + 1, dtype=HALF)[shift:][:n] if with_bias else torch.zeros(n, device=DEVICE)
        y = run(name, (x, raw, "Q4_K", bias if with_bias else None, None, None))
        assert error(y, x[0].double() @ decode(raw, "Q4_K", torch.float64).T + bias) < 2e-2
