"""Machines without a working Triton, or with little memory."""

import json

import comfy.model_management
import comfy.ops
import pytest
import torch

from comfy_sear.bench import measure
from comfy_sear.dispatch import Settings
from comfy_sear.fused.conv.channels_last import channels_last
from comfy_sear.fused.conv.conv3d import Conv
from comfy_sear.host import bridge
from comfy_sear.ops import conv3d
from support import DEVICE, ROOT, assert_triton_ran, error, noise, ops, run_python
from support.imports import import_gives


@pytest.mark.parametrize("device, messages", [("cuda", 1), ("cpu", 0)])
def test_a_missing_triton_is_logged_where_it_would_have_helped(device, messages, monkeypatch, caplog):
    import_gives(monkeypatch, "triton", None)
    monkeypatch.setattr(comfy.model_management, "get_torch_device", lambda: torch.device(device))
    bridge.connect()
    assert len(caplog.messages) == messages
    assert all("needs Triton (ModuleNotFoundError" in text and "Install the triton" in text for text in caplog.messages)


WITHOUT_A_COMPILER = """
import json, sys, torch
sys.path.insert(0, sys.argv[1])
from comfy_sear.bench.weights import random_packed
from comfy_sear.dispatch import Settings
from comfy_sear.ops import linear
from support import DEVICE, error, noise, ops, oracle_decode
for type_name, m in (("Q4_K", 1), ("IQ4_XS", 40), ("Q8_0", 600)):
    x, raw = noise(m, 256, dtype=torch.float16), random_packed("w", (64, 256), type_name, DEVICE)
    y = linear.run(Settings(), x, raw, type_name, None, None, None)
    assert error(y, x.cpu().float() @ oracle_decode(raw, type_name).T) < 1e-3
print(json.dumps(ops()))
"""


@pytest.mark.gpu
def test_a_triton_that_cannot_compile_costs_one_message_and_no_accuracy(tmp_path):
    broken = {"CC": str(tmp_path / "no-compiler"), "TRITON_CACHE_DIR": str(tmp_path / "triton")}
    done = run_python(tmp_path, "-c", WITHOUT_A_COMPILER, ROOT / "tests", **broken)
    assert done.returncode == 0, done.stderr[-3000:]
    assert [(op["chosen"], op["source"]) for op in json.loads(done.stdout)] == [("torch", "provisional")] * 3
    (message,) = [line for line in done.stderr.splitlines() if "Sear" in line]
    assert "no-compiler" in message and "Unset CC" in message


@pytest.mark.gpu
def test_a_half_precision_convolution_of_a_clip_peaks_no_higher_than_stock(monkeypatch):
    monkeypatch.setenv("SEAR_TUNE", "off")
    x = torch.randn((1, 128, 11, 362, 642), dtype=torch.float16, device=DEVICE)
    stock = comfy.ops.disable_weight_init.Conv3d(128, 128, 3, dtype=x.dtype, device=DEVICE)
    stock.load_state_dict({"weight": noise(128, 128, 3, 3, 3) / 60, "bias": noise(128)})
    call = Conv(channels_last(x), stock.weight, stock.bias)
    conv3d.run(Settings(), *call)  # the first call also verifies the kernel
    (result, peak), (expected, stock_peak) = map(
        measure.with_peak, (lambda: conv3d.run(Settings(), *call), lambda: stock(x))
    )
    assert peak <= stock_peak and error(result[:, :, -1], expected[:, :, -1]) < 1e-3
    assert_triton_ran(ops())
