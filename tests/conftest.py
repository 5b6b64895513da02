import gc
import importlib.util
import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parent.parent
# With the root on the path, gguf/ and nodes/ would shadow the PyPI package and ComfyUI's module.
sys.path[:] = [entry for entry in sys.path if Path(entry or ".").resolve() != ROOT.resolve()]

gc.set_threshold(50_000, 10, 10)  # importing ComfyUI and interpreting Triton make objects by the million
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
os.environ.pop("SEAR_TUNE", None)
os.environ.pop("SEAR_CACHE_DIR", None)
# A run in the background or under nohup ignores these, and so would the commands that the tests stop with them.
signal.signal(signal.SIGINT, signal.default_int_handler)
if sys.platform != "win32":
    signal.signal(signal.SIGHUP, signal.SIG_DFL)

spec = importlib.util.spec_from_file_location("comfy_sear", ROOT / "__init__.py")
sys.modules["comfy_sear"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules["comfy_sear"])

from comfy_sear.dispatch import DISPATCHER  # noqa: E402
from comfy_sear.dispatch.backends import CUDA  # noqa: E402
from comfy_sear.headless.locate import import_comfyui  # noqa: E402
from support import fast_interpreter  # noqa: E402

BASE = tempfile.TemporaryDirectory(prefix="sear-tests-", ignore_cleanup_errors=True)
import_comfyui(Path(BASE.name))
fast_interpreter.install()

# Processes end together if the longest files start first, and the shortest come last.
FIRST = [
    "test_other_cards.py",
    "test_browser.py",
    "test_vae_drift.py",
    "test_vae_families.py",
    "test_installations.py",
    "test_benchmark.py",
    "test_run_ray.py",
    "test_server.py",
    "test_real_smollm2.py",
    "test_real_t5.py",
]
LAST_FOLDERS = ["dispatch", "tuning", "gguf", "types", "models"]


def pytest_configure(config):
    config.option.loadscopereorder = False  # xdist would start the files with the most tests first


def pytest_collection_modifyitems(config, items):
    def place(item):
        return FIRST.index(item.path.name) if item.path.name in FIRST else len(FIRST)

    if hasattr(config, "workerinput"):
        items.sort(key=lambda item: (place(item), item.path.parent.name in LAST_FOLDERS))


def pytest_collection_finish():
    gc.collect()
    gc.freeze()  # later collections need not walk torch's and ComfyUI's modules


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    if item.get_closest_marker("hopper") and not (torch.cuda.is_available() and CUDA.problem() is None):
        pytest.skip("needs a Hopper GPU and NVRTC")
    if item.get_closest_marker("slow") and not (torch.cuda.is_available() or os.environ.get("SEAR_SLOW_TESTS")):
        pytest.skip("needs a CUDA GPU, or SEAR_SLOW_TESTS=1")
    if item.get_closest_marker("cpu") and torch.cuda.is_available():
        pytest.skip("needs a machine without a GPU")


@pytest.fixture(scope="module")
def module_folder(tmp_path_factory):
    """Makes a new folder of this name. All are deleted after the file's last test."""
    root = tmp_path_factory.mktemp("module")

    def make(name):
        (folder := Path(tempfile.mkdtemp(dir=root), name)).mkdir()
        return folder

    yield make
    shutil.rmtree(root, ignore_errors=True)


@pytest.fixture(autouse=True)
def fresh_dispatcher(monkeypatch, tmp_path):
    monkeypatch.setenv("SEAR_CACHE_DIR", str(tmp_path / "choices"))
    monkeypatch.setattr(DISPATCHER, "_stores", {})  # pytest before 9.2 can hand out an earlier test's tmp_path again
    DISPATCHER.forget()


@pytest.fixture(autouse=True, scope="session")
def patches_in_float32():
    """On a GPU the host merges them in fp16, whose error of 1e-3 would hide ours."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("comfy.model_management.lora_compute_dtype", lambda device: torch.float32)
        yield
