"""A first run compiles its slow kernels all at once, and that leaves no trace in its result."""

import json

import pytest
import torch

from comfy_sear.bench import vaes
from comfy_sear.dispatch import Dispatcher, precompile
from support import DEVICE, ROOT, error, run_python
from support.vaes import decoded, fused, miniature, notes, photograph


def first_run(name, folder):
    done = run_python(folder, ROOT / "tests/support/first_run.py", name, CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout.splitlines()[-1])


def test_a_vae_leaves_no_convolution_or_norm_for_later(tmp_path):
    run = first_run("vae", tmp_path)
    assert {"conv_kernel", "apply_kernel", "cell_filters_kernel"} <= set(run["ahead"])
    assert set(run["later"]) <= {"weights_kernel"} and run["error"] < 0.02


def test_the_first_int8_layer_compiles_for_every_width(tmp_path):
    run = first_run("int8", tmp_path)
    assert run["ahead"].count("int8_weight_kernel") == 3 and "int8_normed_kernel" in run["ahead"]
    assert "int8_weight_kernel" not in run["later"] and run["error"] < 0.02


@pytest.mark.usefixtures("exact_float32")
@pytest.mark.parametrize("family", vaes.FAMILIES)
def test_every_vae_gets_through_its_blank_run_and_then_gives_stocks_result(family, monkeypatch):
    finished, candidates = [], precompile.candidates

    def blank(*args):
        result = candidates(*args)
        for each in result if isinstance(result, list) else [result] * (result is not None):
            each.fill_(torch.nan)
        return result

    monkeypatch.setattr(precompile, "DEVICES", (DEVICE.type,))
    monkeypatch.setattr(precompile, "candidates", blank)
    monkeypatch.setattr(Dispatcher, "needs_selection", lambda *_: False)
    monkeypatch.setattr(precompile, "COMPILE_TOGETHER", lambda calls: finished.extend(call() for call in calls))
    stock, pixels = miniature(family), photograph(9, 64, 64)
    ours, latent = fused(stock), stock.encode(pixels)
    assert error(ours.encode(pixels), latent) < 1e-4 and (encoding := len(finished))
    assert error(decoded(ours, latent), decoded(stock, latent)) < 1e-4 and len(finished) > encoding
    assert not notes("passed through")
