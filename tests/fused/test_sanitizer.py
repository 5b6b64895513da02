"""Every kernel's memory accesses under compute-sanitizer, on ragged sizes and with an allocation for each tensor."""

import shutil

import pytest

from support import ROOT, run_python
from support.every_kernel import in_the_source

SANITIZER = shutil.which("compute-sanitizer")
pytestmark = [pytest.mark.gpu, pytest.mark.hopper, pytest.mark.skipif(not SANITIZER, reason="needs compute-sanitizer")]
OPTIONS = "--error-exitcode=1", "--report-api-errors=no", "--launch-timeout=0", "--padding=256"


def sanitized(folder, script, names):
    ours = f"--kernel-name=regex=^({'|'.join(names)})$"
    command = SANITIZER, *OPTIONS, "--target-processes=application-only", ours
    return run_python(folder, script, under=command, PYTORCH_NO_CUDA_MEMORY_CACHING="1")


def test_the_cuda_kernels(tmp_path):
    script = shutil.copy(ROOT / "tests/support/wgmma.py", tmp_path)
    done = sanitized(tmp_path, script, ["gemm", "gemv", "conv", "filters", *in_the_source()])
    assert done.returncode == 0 and "all done" in done.stdout, done.stdout[-3000:] + done.stderr[-3000:]


def test_the_triton_kernels(tmp_path):
    done = sanitized(tmp_path, ROOT / "tests/support/every_kernel.py", in_the_source())
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    assert in_the_source() <= set(done.stdout.split())


PAST_THE_END = """
import torch
from comfy_sear.fused.linear import sparse_triton
raw, values, kept = (torch.zeros(size, dtype=torch.uint8, device="cuda") for size in (63 * 272, 1 << 14, 1 << 11))
sparse_triton._launch("Q8_0")((4, 1), values.view(torch.float16), kept.view(torch.int32), 64, 256, raw, None)
torch.cuda.synchronize()
"""


def test_it_would_find_a_read_of_one_row_too_many(tmp_path):
    (script := tmp_path / "past_the_end.py").write_text(PAST_THE_END)
    done = sanitized(tmp_path, script, in_the_source())
    assert done.returncode != 0 and "Invalid __global__ read" in done.stdout
