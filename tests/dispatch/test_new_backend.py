"""A back end is one record: a copy of the pack gets a third, and nothing else is edited."""

import json
import os
import subprocess
import sys

import pytest

from comfy_sear.headless.scratch_install import copy_pack
from support import ROOT

# Its name is also the one under which torch's CUDA version goes into the key.
RECORD = """
import os
from .record import Problem

COMPILED = []

def _problem(*functions):
    if "NO_NVRTC" in os.environ:
        return Problem("needs NVRTC", "Install NVRTC")
    return Problem("needs a newer NVRTC", "Update NVRTC") if "wgmma" in functions else None

TABLE["cuda"] = Backend(
    "cuda", lambda: os.environ.get("NVRTC", "1.0"), _problem, lambda: "Reinstall NVRTC",
    self_test=lambda device: float(os.environ.get("NVRTC_ERROR", 0)), precompile=COMPILED.extend,
    functions=("wgmma",), needs_gpu=False,
)
"""
USE = """
import dataclasses, json, os, pathlib, sys
sys.path.insert(0, sys.argv[1])
from comfy_sear.cli import checks, doctor
assert "torch" not in sys.modules
from comfy_sear.dispatch import BACKENDS, backends, environment
from support.injected import CARD, Rig, kernel, raising

def restarted(backend="auto"):
    rig = Rig(
        kernel("cuda.a", 60), kernel("cuda.b", 50), kernel("cuda.new", 1, function="wgmma"),
        kernel("cuda.broken", 1, raising(ValueError("bad kernel"))), kernel("other", 40),
    )
    rig.call(backend=backend)
    finding = checks.CHECKS["cuda"](checks.Place(None, None))
    return {"report": rig.report, "doctor": dataclasses.asdict(finding), "compiled": len(backends.COMPILED)}

seen = {"inputs": BACKENDS, "checks": list(doctor.CHECKS), "key": environment.fingerprint(CARD)}
seen |= {"first": restarted(), "again": restarted(), "imposed": restarted("cuda")}
for name, value in (("NVRTC", "2.0"), ("NVRTC_ERROR", "0.1"), ("NO_NVRTC", "1")):
    os.environ[name] = value
    seen[name] = restarted()
print(json.dumps(seen))
"""


@pytest.fixture(scope="module")
def seen(module_folder):
    folder = module_folder("backend")
    with (copy_pack(folder / "comfy_sear") / "dispatch/backends/__init__.py").open("a", encoding="utf-8") as table:
        table.write(RECORD)
    environment = os.environ | {"SEAR_CACHE_DIR": str(folder / "choices")}
    command = [sys.executable, "-c", USE, ROOT / "tests"]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout) | {"log": done.stderr}


def choice(run):
    return run["report"]["ops"][0]


def refusals(run):
    return {each["name"]: each["reason"] for each in choice(run)["candidates"] if each["status"] == "refused"}


def test_it_is_gated(seen):
    assert refusals(seen["first"]) == {"cuda.new": "needs a newer NVRTC"}
    assert refusals(seen["NO_NVRTC"]) == dict.fromkeys(["cuda.a", "cuda.b", "cuda.new", "cuda.broken"], "needs NVRTC")


def test_its_admitted_kernels_are_compiled_together_and_a_failure_gets_its_remedy(seen):
    assert seen["first"]["compiled"] == seen["again"]["compiled"] == 3
    assert "bad kernel. Reinstall NVRTC" in seen["log"]


def test_its_version_is_in_the_key_beside_all_the_others(seen):
    assert [choice(seen[run])["source"] for run in ("first", "again", "NVRTC")] == ["timed", "saved", "timed"]
    assert seen["key"]["cuda"] == seen["first"]["report"]["backends"]["torch"]["cuda"] != "1.0"


def test_it_can_be_selected(seen):
    assert seen["inputs"] == ["auto", "triton", "kitchen", "torch", "cuda"]
    assert [choice(seen[run])["chosen"] for run in ("first", "imposed")] == ["other", "cuda.b"]


def test_it_is_reported(seen):
    assert [seen[run]["report"]["backends"]["cuda"] for run in ("first", "NO_NVRTC")] == [
        {"available": True, "version": "1.0", "reason": "needs a newer NVRTC", "remedy": "Update NVRTC"},
        {"available": False, "version": "2.0", "reason": "needs NVRTC", "remedy": "Install NVRTC"},
    ]


def test_the_doctor_checks_it(seen):
    assert seen["checks"][:4] == ["torch", "triton", "kitchen", "cuda"]
    findings = [seen[run]["doctor"] for run in ("first", "NVRTC_ERROR", "NO_NVRTC")]
    assert [(each["status"], each["remedy"]) for each in findings] == [
        ("works", "Update NVRTC"), ("fails", "Reinstall NVRTC"), ("fails", "Install NVRTC"),
    ]  # fmt: skip
