import contextlib
import json
import os
import re
import shutil
import subprocess
from xml.etree import ElementTree

import comfy.model_management
import comfy.sd
import pytest
import torch
import torch.nn.functional as F

from comfy_sear.bench import (
    STEP_MODELS,
    SUITES,
    ceiling,
    chart,
    incumbent,
    language_models,
    measure,
    models,
    prefill,
    sampling,
    weights,
)
from comfy_sear.bench.layers import Layer
from comfy_sear.cli import main
from comfy_sear.gguf import GGUFFile
from comfy_sear.ops import linear
from support import DEVICE, GPU, ROOT, error, oracle_weights, run_python
from support.figures import Docs
from support.layers import CANDIDATES

# ComfyUI fixes the widths of the others. test_benchmark_steps.py has them.
ON_A_CPU = ["--families", "sd", "h3", "--models", *(name for name in STEP_MODELS if name not in ("qwen", "z-image"))]


@pytest.mark.parametrize("suite", SUITES if GPU else ["all"])  # on a GPU, each compiles for up to minutes
def test_the_benchmark(suite, tmp_path):
    flags = ["--miniature", "--json", "out.json", "--chart", "a.svg", *([] if GPU else ON_A_CPU)]
    done = run_python(tmp_path, "-m", "comfy_sear.cli", "bench", suite, *flags)
    assert done.returncode == 0, done.stderr[-3000:]
    results = json.loads((tmp_path / "out.json").read_text())
    assert {row["suite"] for row in results["rows"]} == ({suite} if GPU else set(SUITES) - {"startup", "defaults"})
    assert results["device"]["name"] in done.stdout and f"torch {torch.__version__}" in done.stdout
    for row in results["rows"]:
        assert row["work"] in done.stdout
        assert bool(row["ops"]) != row["work"].endswith(
            ("int8 file", "blocks compiled", "file to file")
        )  # nothing of Sear's runs there, or not in this process
        assert row["ratio"] == pytest.approx(row["ours_ms"] / row["baseline_ms"])
        assert row["suite"] in ("lookup", "startup", "quantize") or row["ceiling_ms"] > 0
    drawn = [row for row in results["rows"] if row["suite"] in chart.SUITES]
    svg = ElementTree.parse(tmp_path / "a.svg")
    widths = [float(bar.get("width")) for bar in svg.findall("{*}rect")[1:]]
    longest = max([1, *(row["ratio"] for row in drawn)])
    assert widths == pytest.approx([chart.BARS * row["ratio"] / longest for row in drawn], abs=0.06)
    assert {row["work"] for row in drawn} < {label.text for label in svg.findall("{*}text")}

    assert results["finished"] == ([suite] if GPU else list(SUITES)) and results["cpu"]["name"]
    assert results["changed"] == ["shapes", "tokens", "samples", *([] if GPU else ["families", "models"])]
    docs = Docs(tmp_path / "published")
    assert "--miniature" in docs.publish(results).stderr
    done = docs.publish(results | {"miniature": False, "changed": [], "device": {"name": docs.gpu}})
    assert done.returncode == 0, done.stderr
    assert [row["work"] for row in results["rows"] if f"| {row['work']} |" not in docs.tables] == []


@pytest.mark.cpu
@pytest.mark.slow
def test_the_prefill_benchmark_under_the_interpreter(tmp_path):
    flags = ["--types", "Q5_K", "--shapes", "8x256", "--tokens", "5", "70", "--samples", "1", "--json", "out.json"]
    command = ROOT / "tests/support/fast_interpreter.py", "comfy_sear.cli", "bench", "prefill", "--miniature"
    done = run_python(tmp_path, *command, *flags, TRITON_INTERPRET="1")
    assert done.returncode == 0, done.stderr[-3000:]
    cases = [case for row in json.loads((tmp_path / "out.json").read_text())["rows"] for case in row["cases"]]
    checked = {name: kernel for case in cases for name, kernel in case["kernels"].items() if name != "dense"}
    assert {name.removeprefix("triton.") for name in checked} == {
        "gemv", "gemv_int8", "fused_32", "fused_tma_32", "fused_128", "fused_tma_128", "decode+cublas",
    }  # fmt: skip
    assert all(0 < kernel["budget_used"] <= 1 and kernel["gops"] > 0 for kernel in checked.values())


def test_a_tiny_layer_is_not_copied_until_it_fills_l2(monkeypatch):
    monkeypatch.setattr(measure, "flush_bytes", lambda device: 100 << 20)
    counts = [len(measure.cold_copies(torch.empty(size, dtype=torch.uint8))) for size in (1152, 6 << 20, 101 << 20)]
    assert counts == [measure.MAX_COLD_COPIES, 17, 1]


@pytest.mark.parametrize("fault", ["wrote outside", "error limits"])
def test_the_prefill_check_catches(fault, monkeypatch):
    layer, sound = Layer("Q4_K", 8, 256, DEVICE), linear.KERNELS["triton.gemv"]

    def faulty(out, *args):
        sound(out, *args)
        out.as_strided((9,), (1,))[8 if fault == "wrote outside" else 0] += 1

    monkeypatch.setitem(linear.KERNELS, "triton.gemv", faulty)
    with pytest.raises(measure.WrongResult, match=fault):
        prefill.check(CANDIDATES["triton.gemv"], layer, layer.activations(2))


def test_the_prefill_check_holds_int8_to_its_own_operands(monkeypatch):
    layer, sound = Layer("Q4_K", 8, 256, DEVICE), linear.KERNELS["triton.gemv_int8"]

    def faulty(out, *args):
        sound(out, *args)
        out *= 1.001  # far inside the policy's bound

    monkeypatch.setitem(linear.KERNELS, "triton.gemv_int8", faulty)
    with pytest.raises(measure.WrongResult, match="error limits"):
        prefill.check(CANDIDATES["triton.gemv_int8"], layer, layer.activations(2))


@pytest.mark.skipif("SEAR_INCUMBENT" not in os.environ, reason="needs SEAR_INCUMBENT to name a ComfyUI-GGUF checkout")
@pytest.mark.parametrize("suite", ["steps --models flux sdxl wan", "flux", "encoder", "linear", "prefill"])
def test_the_incumbent_is_timed(suite, tmp_path):
    flags = ["--miniature", "--json", "out.json", "--incumbent", os.environ["SEAR_INCUMBENT"]]
    done = run_python(tmp_path, "-m", "comfy_sear.cli", "bench", *suite.split(), *flags)
    assert done.returncode == 0, done.stderr[-3000:]
    rows = json.loads((tmp_path / "out.json").read_text())["rows"]
    assert rows and all(f"ComfyUI-GGUF {row['incumbent_ms']:.4g} ms" in done.stdout for row in rows)


@pytest.mark.parametrize(
    "source, cause", [(None, "has no __init__.py"), ("1 / 0", "ZeroDivisionError"), ("", "does not")]
)
def test_a_folder_that_is_not_the_incumbent_is_named(source, cause, tmp_path):
    for name in () if source is None else ("__init__.py", "nodes.py", "ops.py"):
        (tmp_path / name).write_text(source)
    with pytest.raises(incumbent.Unusable, match=f"{re.escape(str(tmp_path))} .*{cause}.*give --incumbent"):
        incumbent.Incumbent(tmp_path)


@pytest.mark.parametrize("name, fails", [("triton.gemv", True), ("cuda.wgmma", True), ("sdpa.efficient", False)])
def test_a_wrong_kernel_of_sears_fails_its_row_even_if_it_lost(name, fails, monkeypatch):
    op = {"key": "a layer", "precision": "strict", "candidates": [{"name": name, "status": "wrong", "reason": "off"}]}
    monkeypatch.setattr(measure.DISPATCHER, "report", lambda _: {"ops": [op]})
    with pytest.raises(measure.WrongResult, match=name) if fails else contextlib.nullcontext():
        assert measure.ops_used(DEVICE) == [op]


def test_the_benchmark_refuses_a_wrong_result():
    reference = torch.ones(9)
    assert measure.checked_errors("work", reference * 1.01, reference * 0.99, reference) == pytest.approx(
        (0.01, 0.01), 1e-3
    )
    for wrong in (reference * 1.012, reference * torch.nan):
        with pytest.raises(measure.WrongResult, match="work"):
            measure.checked_errors("work", wrong, reference * 0.99, reference)


@pytest.mark.parametrize("flag, stored", [("fp32_unet", torch.float32), ("bf16_unet", torch.bfloat16)])
def test_a_packed_models_reference_has_the_exactly_decoded_weights(flag, stored, tmp_path, monkeypatch):
    """Its biases and norms keep the model's dtype, as those of the model that is measured do."""
    monkeypatch.setattr(comfy.model_management.args, flag, True)
    path = weights.write_gguf(tmp_path / "flux.gguf", models.flux(True), "Q8_0", "flux")
    values = {key: value if value.dim() > 1 else value.to(stored) for key, value in oracle_weights(path).items()}
    stock = comfy.sd.load_diffusion_model_state_dict(values, {"dtype": torch.float32})
    sampler = sampling.Sampler((1, 16, 8, 8), models.MINIATURE_TEXT_WIDTH)
    assert error(sampler.sample(sampling.exact_twin(GGUFFile(path))), sampler.sample(stock)) < 1e-5


def test_the_benchmark_refuses_a_check_that_anything_would_pass():
    with pytest.raises(measure.WrongResult, match="too large to check by"):
        measure.checked_errors("work", torch.full((9,), 1.5), torch.full((9,), 1.5), torch.ones(9))


def test_the_ceiling_counts_linear_layers_apart_from_other_products(monkeypatch):
    def work():
        F.linear(torch.ones(2, 3, 8), torch.ones(5, 8), torch.ones(5))
        F.conv3d(torch.ones(1, 2, 3, 4, 4), torch.ones(7, 2, 3, 3, 3))

    with torch.inference_mode():
        assert ceiling.counted(work)[1] == (2 * 6 * 8 * 5, 2 * 4 * 7 * 2 * 27)
    monkeypatch.setattr(ceiling, "gemm_rate", lambda _, dtype: 1 if dtype == torch.float32 else 10)
    cases = [(dtype, precision) for dtype in (torch.bfloat16, torch.float32) for precision in ("strict", "fast")]
    assert [ceiling.Products(100, 10).least_ms(DEVICE, *case) for case in cases] == [11, 6, 110, 20]


def test_the_command_explains_what_it_lacks(tmp_path, monkeypatch, capsys):
    assert main(["bench", "--json", str(tmp_path / "absent/out.json")]) == 1
    assert "a folder that exists" in capsys.readouterr().err
    with pytest.raises(SystemExit):
        main(["bench", "flux", "vea"])
    assert "'vea' is not all, or one of steps, defaults" in capsys.readouterr().err
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main(["bench", "flux", "vae"]) == 1 and "needs a CUDA GPU" in capsys.readouterr().err
    monkeypatch.setenv("COMFYUI_PATH", str(tmp_path))
    assert main(["bench"]) == 1 and "which is no ComfyUI" in capsys.readouterr().err


@pytest.mark.skipif(not shutil.which("llama-perplexity"), reason="needs llama-perplexity on PATH")
@pytest.mark.parametrize("name", ["qwen3_8b", "qwen3_vl_8b", "gemma3_12b", "qwen3_30b_a3b"])
def test_llama_cpp_runs_the_benchmarks_language_model(name, tmp_path):
    path = language_models.write(tmp_path / "model.gguf", getattr(language_models, name)(True), torch.device("cpu"))
    (tmp_path / "text.txt").write_text("a copper pan " * 20)
    command = ["llama-perplexity", "-m", path, "-f", tmp_path / "text.txt", "-c", "64", "--chunks", "1", "-t", "1"]
    logits = tmp_path / "logits"  # since it may exit before its log has printed the result
    done = subprocess.run([*command, "--save-all-logits", logits], capture_output=True, text=True, errors="replace")
    assert done.returncode == 0 and logits.stat().st_size > 31 * 320 * 2, done.stderr[-2000:]
