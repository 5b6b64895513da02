import json
import runpy

import numpy as np
import skimage.data
import skimage.metrics
from PIL import Image

from support import GPU, ROOT, run_python
from support.examples import DIFFUSION_OPS
from support.vaes import trained_file


def demo(folder, **environment):
    """Its closing lines, and its report."""
    done = run_python(folder, ROOT / "scripts/demo.py", folder / "out", **environment)
    assert done.returncode == 0, done.stderr[-3000:]
    lines = done.stdout.strip().splitlines()
    assert [line.split(":")[0] for line in lines] == ["Model", "Picture", "Text", "Kernels", "The whole kernel report"]
    report = json.loads((folder / "out/report.json").read_text())
    assert {op["op"] for op in report["ops"]} == {*DIFFUSION_OPS, "attention"}
    # On a GPU, so small a VAE is timed against ComfyUI's own, and may lose.
    raced = [block for block in report["blocks"] if GPU and "ms fused by Sear" in (block["reason"] or "")]
    assert {block["status"] for block in report["blocks"] if block not in raced} == {"fused"}
    assert not [v for op in report["ops"] for v in op["candidates"] if v["status"] == "raised"]
    return lines, report


def test_the_demo_rebuilds_a_photograph(tmp_path):
    trained_file()
    _, report = demo(tmp_path)
    photo, rebuilt = np.hsplit(np.array(Image.open(tmp_path / "out/picture.png")), 2)
    assert np.abs(photo - skimage.data.astronaut().reshape(256, 2, 256, 2, 3).mean((1, 3))).max() <= 1
    assert 22 < skimage.metrics.peak_signal_noise_ratio(photo, rebuilt) < 40
    if GPU:
        ours = [(op["op"], v) for op in report["ops"] for v in op["candidates"] if v["name"].startswith("triton")]
        assert {op for op, verdict in ours if verdict["status"] in ("chosen", "passed")} >= set(DIFFUSION_OPS)
        # At the demo's sizes, a library's kernel may win the others.
        assert {op for op, verdict in ours if verdict["status"] == "chosen"} >= {"linear", "norm_pad"}


def test_the_demo_without_the_download(tmp_path):
    lines, _ = demo(tmp_path, HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(tmp_path / "empty"))
    assert "could not be downloaded" in lines[1] and not (tmp_path / "out/picture.png").exists()


def test_the_demo_counts_sears_cuda_kernels_as_its_own():
    ops = [{"chosen": name} for name in ("triton.gemv", "cuda.wgmma", "cudnn", "cublas.gelu", "torch")]
    report = {"ops": ops, "device": {"name": "H100"}, "backends": {"triton": {"reason": None}}}
    assert "chosen for 2 of 5 kinds" in runpy.run_path(str(ROOT / "scripts/demo.py"))["kernels"](report)
