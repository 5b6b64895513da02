import json
import os
import runpy
import sys
import types

import comfy.ldm.chroma.model
import comfy.ldm.flux.layers
import comfy.ldm.wan.vae
import comfy.model_patcher
import comfy_kitchen
import numpy as np
import pytest
import torch
from comfy_kitchen.backends import eager
from PIL import Image

from comfy_sear.bench import vaes
from comfy_sear.cli import checks, main
from comfy_sear.dispatch import backends
from comfy_sear.fused.transformer import rms_rope, rms_rope_triton
from comfy_sear.headless.scratch_install import Server
from comfy_sear.host import stub
from comfy_sear.host.fusion.dit import trial
from support import ROOT, run_python
from support.drift import replaced, rewrite
from support.imports import import_gives


@pytest.fixture
def base(tmp_path):
    """As ComfyUI Desktop lays it out, with Sear installed."""
    (tmp_path / "base/models").mkdir(parents=True)
    stub.write(tmp_path / "base/custom_nodes" / stub.NAME)
    return tmp_path / "base"


def by_name(printed):
    return {check["name"]: check for check in json.loads(printed)["checks"]}


def without_a_compiler(folder):
    return {"CC": str(folder / "no-compiler"), "TRITON_CACHE_DIR": str(folder / "triton")}


@pytest.mark.gpu
def test_on_a_gpu_every_back_end_that_comfyui_leaves_on_works(base, tmp_path):
    done = run_python(tmp_path, "-m", "comfy_sear.cli", "doctor", base, "--json")
    print(done.stdout)
    assert done.returncode == 0, done.stdout + done.stderr
    found = by_name(done.stdout)
    assert [found[name]["status"] for name in ("torch", "triton", "nodes", "fusion")] == ["works"] * 4
    assert set(found["fusion"]["families"].values()) == {"fused"}
    assert "interpreted" not in found["triton"]["detail"] and found["triton"]["remedy"] is None
    available, problem = backends.KITCHEN.state("cuda")  # this process has imported ComfyUI
    assert found["kitchen"]["status"] == ("works" if available else "not run")
    assert found["kitchen"]["remedy"] == (problem and problem.remedy)


@pytest.mark.gpu
def test_on_a_gpu_a_triton_without_a_compiler_fails_alone(base, tmp_path):
    done = run_python(tmp_path, "-m", "comfy_sear.cli", "doctor", base, "--json", **without_a_compiler(tmp_path))
    print(done.stdout)
    found = by_name(done.stdout)
    assert done.returncode == 1 and [name for name in found if found[name]["status"] == "fails"] == ["triton"]
    assert "no-compiler" in found["triton"]["detail"] and "Unset CC" in found["triton"]["remedy"]


@pytest.mark.gpu
def test_on_a_gpu_a_workflow_gives_the_right_picture_without_a_compiler_and_the_report_says_why(tmp_path):
    base = tmp_path / "base"
    runpy.run_path(str(ROOT / "scripts/demo.py"))["write_files"](base)
    workflow = json.loads((ROOT / "scripts/demo_workflow.json").read_text(encoding="utf-8"))

    def picture(results):
        return np.asarray(Image.open(base / "output" / results["save"]["images"][0]["filename"]), dtype=float)

    nodes = [ROOT / "scripts/demo_nodes.py"]
    with Server(base, ["--fp32-unet"], nodes, without_a_compiler(tmp_path)) as server:
        results = server.run(workflow)
        for name in ("model", "clip", "fused"):
            workflow[name]["inputs"]["backend"] = "torch"
        got, expected = picture(results), picture(server.run(workflow))
    # Kitchen's and cuDNN's kernels may still win, and they round otherwise than torch's.
    assert expected.std() > 10 and np.abs(got - expected).mean() < 1
    report = json.loads(results["report"]["text"][0])
    assert "no-compiler" in report["backends"]["triton"]["reason"]
    assert "Unset CC" in report["backends"]["triton"]["remedy"]
    launching = [op for op in report["ops"] if not op["key"].startswith("F32")]  # those need no decoding
    verdicts = [v for op in launching for v in op["candidates"] if v["name"].startswith("triton")]
    assert {verdict["status"] for verdict in verdicts} - {"refused"} == {"raised"}, launching
    assert all("no-compiler" in verdict["reason"] for verdict in verdicts if verdict["status"] == "raised")


def check(name, base=None):
    return checks.CHECKS[name](checks.Place(base, None))


def with_triton_kernel(monkeypatch, kernel):
    monkeypatch.setattr(rms_rope_triton, "rms_rope_", kernel)


def test_a_real_kernel_is_launched(monkeypatch):
    real, calls = rms_rope_triton.rms_rope_, []
    with_triton_kernel(monkeypatch, lambda call: calls.append(real(call)))
    assert check("triton").status == check("torch").status == "works" and len(calls) == 1


@pytest.mark.parametrize(
    "kernel, words",
    [
        (lambda call: None, "wrong result"),
        (lambda call: (rms_rope.rms_rope_(call), call.k.mul_(1.01)), "wrong result"),
        (lambda call: call.q.fill_(float("nan")), "wrong result"),
        (lambda call: 1 / 0, "raised ZeroDivisionError"),
    ],
    ids=["does nothing", "1% off in k", "not finite", "raises"],
)
def test_a_kernel_that_is_wrong_or_raises_fails(monkeypatch, kernel, words):
    with_triton_kernel(monkeypatch, kernel)
    finding = check("triton")
    assert finding.status == "fails" and words in finding.detail and "Install the triton" in finding.remedy


@pytest.mark.cpu
def test_what_was_not_run_is_not_said_to_work(monkeypatch):
    assert "interpreted" in check("triton").detail
    monkeypatch.delenv("TRITON_INTERPRET")
    for finding in (check("triton"), check("kitchen")):
        assert (finding.status, finding.detail) == ("not run", "needs a CUDA GPU, got cpu")


@pytest.mark.parametrize(
    "cuda, loaded, status, words",
    [("12.8", False, "not run", "cu130"), ("13.0", False, "fails", "reinstall"), ("13.0", True, "works", "Update")],
)
def test_kitchen_is_judged_as_comfyui_would_leave_it(monkeypatch, cuda, loaded, status, words):
    """Its torch kernels stand in for its CUDA ones, and it lacks the newer of those."""
    registry = type(comfy_kitchen.registry)()
    if loaded:
        registry.register(
            "cuda", eager, {name: each for name, each in eager._build_constraints().items() if "apply_rope" in name}
        )
    else:
        registry.mark_unavailable("cuda", "libcublasLt.so.13 is missing")
    import_gives(monkeypatch, "comfy_kitchen", types.SimpleNamespace(registry=registry))
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(checks, "gpu_problem", lambda device_type: None)
    monkeypatch.setattr(checks, "_import_comfyui", lambda place: False)
    finding = check("kitchen")
    assert finding.status == status and words in finding.remedy, finding


def test_a_method_that_comfyui_has_lost_is_named(monkeypatch):
    assert check("names").status == "found"
    monkeypatch.delattr(comfy.model_patcher.ModelPatcher, "patch_weight_to_device")
    finding = check("names")
    assert finding.status == "fails" and "ModelPatcher.patch_weight_to_device" in finding.detail and finding.remedy


def test_each_family_is_listed_as_fused_or_not_with_the_reason(monkeypatch):
    monkeypatch.setattr(vaes, "FAMILIES", {name: vaes.FAMILIES[name] for name in ("sd", "wan2.1")})
    rewrite(monkeypatch, comfy.ldm.flux.layers.SingleStreamBlock.forward, replaced("mod.gate", "mod.gate.tanh()"))
    rewrite(monkeypatch, comfy.ldm.wan.vae.RMS_norm.forward, replaced("self.scale", "self.scale * 1.1"))
    monkeypatch.delattr(comfy.ldm.chroma.model, "Chroma")
    finding = check("fusion")
    assert finding.status == "works" and finding.detail.startswith("6 of 11") and finding.remedy
    assert finding.families["Flux"].startswith("partly fused: single_blocks.0: computes something else")
    assert finding.families["Wan 2.1 VAE"].startswith("not fused") and finding.families["Chroma"].startswith(
        "not tried"
    )
    assert finding.families["Wan"] == finding.families["SD/Flux VAE"] == "fused"

    monkeypatch.setattr(trial, "_outcomes", {})
    monkeypatch.setitem(trial.TOLERANCES, torch.float32, 10)  # as if the trial had missed it
    finding = check("fusion")
    assert finding.status == "fails" and "Flux" in finding.detail and "differs" in finding.families["Flux"]


def test_the_folder_of_choices(base, monkeypatch):
    monkeypatch.delenv("SEAR_CACHE_DIR")
    assert check("choices").status == "not run"
    finding = check("choices", base)
    assert finding.status == "found" and str(base / "user" / "__sear") in finding.detail
    (base / "user").write_text("a file in the way")
    finding = check("choices", base)
    assert finding.status == "fails" and "SEAR_CACHE_DIR" in finding.detail


def test_a_requirement_that_the_nodes_import_late_is_missed_at_once(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "gguf", None)
    checks.run_checks(["nodes"], None, tmp_path)
    finding = json.loads((tmp_path / "nodes.json").read_bytes())
    assert finding["status"] == "fails" and "gguf" in finding["detail"] and "requirements.txt" in finding["remedy"]


ACCIDENTS = """
import os, pathlib, time
diary = pathlib.Path(__file__).with_name("imports")
with diary.open("a") as file:
    file.write("x")
accidents = [lambda: time.sleep(600), lambda: os.write(2, b"last words") and os.abort(), lambda: os._exit(0)]
for accident in accidents[diary.stat().st_size - 1 :]:
    accident()
raise ImportError("DLL load failed")
"""


@pytest.fixture
def broken_torch(tmp_path, monkeypatch):
    """Its first import hangs, the second crashes, the third exits, and all others raise."""
    (tmp_path / "torch.py").write_text(ACCIDENTS)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.chdir(tmp_path)  # for any core dump


def test_a_hang_or_a_crash_costs_one_check(base, broken_torch, capsys):
    assert main(["doctor", str(base), "--json", "--timeout", "4"]) == 1
    found = by_name(capsys.readouterr().out)
    assert list(found) == ["comfyui", "torch", "triton", "kitchen", "cuda", "nodes", "choices", "names", "fusion"]
    assert [check["status"] for check in found.values()] == ["found", *["fails"] * 8]
    assert "no answer in 4 seconds" in found["torch"]["detail"] and "raise --timeout" in found["torch"]["remedy"]
    assert "crashed" in found["triton"]["detail"] and "last words" in found["triton"]["detail"]
    assert "status 0" in found["kitchen"]["detail"]
    assert "DLL load failed" in found["nodes"]["detail"] and "requirements.txt" in found["nodes"]["remedy"]


@pytest.mark.parametrize(
    "copies, status, words",
    [
        ([], 1, "comfy-sear install"),
        (["a"], 0, "Sear is in"),
        (["a", "b"], 1, "only one"),
        (["a", "b.disabled"], 0, ""),
    ],
)
def test_whether_comfyui_sees_sear(tmp_path, monkeypatch, capsys, copies, status, words):
    monkeypatch.setattr("comfy_sear.cli.doctor.CHECKS", {})
    for folder in ("models", "custom_nodes"):
        (tmp_path / folder).mkdir()
    for name in copies:
        stub.write(tmp_path / "custom_nodes" / name)
    assert main(["doctor", str(tmp_path)]) == status and words in capsys.readouterr().out


def test_a_folder_that_is_no_comfyui(tmp_path, capsys):
    assert main(["doctor", str(tmp_path)]) == 1 and f"{tmp_path} is no ComfyUI" in capsys.readouterr().err
