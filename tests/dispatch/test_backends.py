"""The state of each back end, and its remedies."""

import functools
import importlib
import importlib.metadata
import sys
import sysconfig
import types

import pytest
import torch
from packaging.requirements import Requirement
from triton.runtime import build

from comfy_sear.dispatch import Settings, backends, gates
from comfy_sear.dispatch.backends import cuda
from comfy_sear.dispatch.environment import Device, backends_report
from support.examples import MODULES, example
from support.imports import import_gives

CARD = Device("cuda", "card", (8, 9))


def state(name, device=CARD):
    report = backends_report(device)[name]
    return report["available"], report["reason"], report["remedy"]


@pytest.fixture
def importing(monkeypatch):
    return functools.partial(import_gives, monkeypatch)


@pytest.mark.parametrize(
    "visible, cuda, words", [(True, "13.0", "--cpu"), (False, "13.0", "driver"), (False, None, "CPU build")]
)
def test_no_gpu(monkeypatch, visible, cuda, words):
    backends_report(CARD)
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: visible)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    for name in ("triton", "kitchen"):
        available, reason, remedy = state(name, Device("cpu", "cpu"))
        assert (available, reason) == (False, "needs a CUDA GPU, got cpu") and words in remedy
    assert state("torch", Device("cpu", "cpu")) == (True, None, None)


@pytest.mark.parametrize(
    "windows, version, words",
    [
        (True, "2.9.1+cu130", '"triton-windows==3.5.*"'),
        (True, "2.10.0", '"triton-windows==3.6.*"'),
        (True, "3.1.0", "the triton-windows version that matches torch 3.1"),
        (False, "2.8.0", '"triton==3.4.*"'),
    ],
)
@pytest.mark.parametrize("module", [None, types.ModuleType("triton")], ids=["absent", "an empty folder"])
def test_no_triton(monkeypatch, importing, module, windows, version, words):
    importing("triton", module)
    monkeypatch.setattr(backends.triton, "_on_windows", lambda: windows)
    monkeypatch.setattr(torch, "__version__", version)
    available, reason, remedy = state("triton")
    assert not available and reason.startswith("needs Triton") and words in remedy


@pytest.mark.parametrize(
    "windows, version, advised",
    [(True, "2.9.1", True), (True, "2.14.0", False), (True, "3.1", False), (False, "2.9", False)],
)
def test_a_triton_for_another_torch_is_named_before_it_fails(monkeypatch, importing, windows, version, advised):
    importing("triton", types.SimpleNamespace(jit=None, __version__="3.8.0"))
    monkeypatch.setattr(backends.triton, "_on_windows", lambda: windows)
    monkeypatch.setattr(backends.triton, "_missing_headers", lambda: None)
    monkeypatch.setattr(torch, "__version__", version)
    available, reason, remedy = state("triton")
    assert available and reason == ("is version 3.8, and torch 2.9 is made for 3.5" if advised else None)
    assert ('"triton-windows==3.5.*"' in (remedy or "")) == advised


def test_the_triton_that_is_advised_is_the_one_that_torch_asks_for():
    (wanted,) = [each for each in map(Requirement, importlib.metadata.requires("torch")) if each.name == "triton"]
    advised = backends.triton.TRITON_FOR_TORCH[".".join(torch.__version__.split(".")[:2])]
    assert any(f"{advised}.{patch}" in wanted.specifier for patch in range(3))


@pytest.fixture
def python_home(monkeypatch, tmp_path):
    """Makes the running Python seem to live in an empty folder, to Triton as well."""
    paths = {**sysconfig.get_paths(), "include": str(tmp_path / "include"), "platlib": str(tmp_path / "site")}
    monkeypatch.setattr(sysconfig, "get_paths", lambda *args, **kwargs: paths)
    monkeypatch.setattr(sys, "exec_prefix", str(tmp_path))
    return tmp_path


@pytest.mark.parametrize(
    "fault, words", [(None, None), ("CC", "Unset CC"), ("PATH", "install gcc"), ("headers", "-dev")]
)
@pytest.mark.skipif(sys.platform != "linux", reason="triton-windows brings its own compiler")
def test_a_missing_compiler_is_seen_exactly_when_tritons_build_fails(monkeypatch, request, tmp_path, fault, words):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    if fault == "headers":
        request.getfixturevalue("python_home")
    elif fault:
        monkeypatch.delenv("CC", raising=False)
        monkeypatch.setenv(fault, str(tmp_path / "nothing"))
    if hasattr(build, "_find_compiler"):
        monkeypatch.setattr(build, "_find_compiler", build._find_compiler.__wrapped__)
    source = """#include <Python.h>
    static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "probe"};
    PyMODINIT_FUNC PyInit_probe(void) { return PyModule_Create(&definition); }"""
    try:
        built = bool(build.compile_module_from_src(source, "probe"))
    except Exception:
        built = False
    available, reason, remedy = state("triton")
    assert available, "a guess must not switch kernels off"
    assert built == (reason is None) and not (fault and built)
    assert fault is None or words in remedy


def test_comfyui_portable(monkeypatch, python_home):
    def add(name):
        (python_home / name).parent.mkdir(parents=True)
        (python_home / name).touch()

    monkeypatch.setattr(backends.triton, "_on_windows", lambda: True)
    monkeypatch.setenv("PATH", "")
    for name in ("CC", "CPATH", "C_INCLUDE_PATH", "INCLUDE"):
        monkeypatch.delenv(name, raising=False)
    assert "no C compiler and this Python lacks" in state("triton")[1]
    add("site/triton/runtime/tcc/tcc.exe")
    add("include/Python.h")
    _, reason, remedy = state("triton")
    assert "compiler" not in reason and remedy.startswith("Copy") and remedy.endswith(str(python_home))
    add("libs/python313.lib")
    assert state("triton") == (True, None, None)


def test_no_kitchen(importing):
    importing("comfy_kitchen", None)
    available, reason, remedy = state("kitchen")
    assert not available and "needs comfy-kitchen (ModuleNotFoundError" in reason and "requirements.txt" in remedy


@pytest.fixture
def registry(importing):
    """A registry of kitchen's own, in which the installed version has registered its CUDA back end."""
    from comfy_kitchen.backends import cuda

    fresh = type(cuda.registry)()
    fresh.register("cuda", cuda, cuda._build_constraints())
    importing("comfy_kitchen", types.SimpleNamespace(registry=fresh))
    return fresh


def test_kitchen_switched_off_or_not_loaded(registry, importing):
    registry.disable("cuda")
    available, reason, remedy = state("kitchen")
    assert not available and "ComfyUI turns off" in reason and "cu130" in remedy
    unloaded = type(registry)()
    unloaded.mark_unavailable("cuda", "libcublasLt.so.13 is missing")
    importing("comfy_kitchen", types.SimpleNamespace(registry=unloaded))
    available, reason, remedy = state("kitchen")
    assert not available and "libcublasLt.so.13" in reason and "reinstall comfy-kitchen" in remedy


@pytest.mark.skipif(backends.KITCHEN.version() != "0.2.26", reason="needs the kitchen that ComfyUI 0.30 pins")
def test_an_old_kitchen_stays_available_and_names_what_it_lacks(registry):
    available, reason, remedy = state("kitchen")
    assert (
        available
        and reason == "needs a comfy-kitchen with fp16_conv3d, group_norm_silu_pad3d, int8_attention, got 0.2.26"
    )
    assert remedy.startswith("Update ComfyUI")


def test_every_candidate_has_a_back_end_and_every_function_that_one_needs_is_asked_for():
    candidates = [candidate for module in MODULES.values() for candidate in module.OP.candidates]
    assert {candidate.backend for candidate in candidates} - set(backends.TABLE) == {"cublas", "cudnn", "sdpa"}
    for backend in backends.TABLE.values():
        needed = {candidate.needs.function for candidate in candidates if candidate.library is backend}
        assert needed - {None} == set(backend.functions)


class TestCuda:
    @pytest.fixture
    def hopper(self, monkeypatch):
        monkeypatch.setattr(cuda, "_has_hopper", lambda: True)
        cuda._lacks_nvrtc.cache_clear()
        yield Device("cuda", "H100", (9, 0), 227 << 10)
        cuda._lacks_nvrtc.cache_clear()

    def test_the_report_has_it_only_on_hopper(self, hopper):
        assert backends_report(hopper)["cuda"]["available"]
        assert "cuda" not in backends_report(Device("cuda", "RTX 4090", (8, 9), 99 << 10))

    def test_without_nvrtc_its_kernels_are_refused_with_a_remedy_and_tritons_are_not(self, hopper, monkeypatch):
        def missing():
            raise RuntimeError("Failed to find libnvrtc\nin these folders")

        monkeypatch.setattr("comfy_sear.fused.runtime.nvrtc.version", missing)
        module, call = example("conv3d")
        admission = gates.admit(module.OP, Settings(), call, hopper)
        (reason,) = (verdict.reason for verdict in admission.refused if verdict.name == "cuda.wgmma")
        assert reason == "needs NVRTC and its Python bindings (RuntimeError: Failed to find libnvrtc)"
        assert "triton.tma_256x96" in admission.by_name
        assert "pip install" in backends_report(hopper)["cuda"]["remedy"]
