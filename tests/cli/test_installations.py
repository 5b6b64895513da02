"""Each way to install Sear, in a venv of its own outside the checkout, up to the demo's picture."""

import asyncio
import json
import os
import runpy
import shutil
import subprocess
import sys
import sysconfig
import urllib.request
import venv
import zipfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from comfy_sear import __version__
from comfy_sear.headless.locate import require_comfyui
from comfy_sear.headless.process import Process
from support import ROOT

pytestmark = pytest.mark.cpu
WORKFLOW = ROOT / "scripts/demo_workflow.json"
NEWEST_KITCHEN = ROOT / ".dev/newest-kitchen"
FLAGS = ["--cpu", "--disable-api-nodes"]
OFFLINE = ["--no-index", "--no-build-isolation"]
NOT_INHERITED = ("PYTHONPATH", "TRITON_INTERPRET", "SEAR_CACHE_DIR")


def call(*command, cwd, **environment):
    inherited = {name: value for name, value in os.environ.items() if name not in NOT_INHERITED}
    # As a Windows console that is redirected to a file.
    environment = {**inherited, "COMFYUI_PATH": str(require_comfyui()), "PYTHONIOENCODING": "cp1252", **environment}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, encoding="cp1252", timeout=600)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout + done.stderr


class Installation:
    """A base folder with its own Python, as ComfyUI Desktop has. It borrows this one's packages, except for Sear."""

    def __init__(self, base, without=(), ahead=()):
        self.base, home = base, base / ".venv"
        venv.create(home, symlinks=os.name != "nt")
        paths = {"base": str(home), "platbase": str(home)}
        scheme = "nt" if os.name == "nt" else "posix_prefix"
        self.site, self.scripts = (Path(sysconfig.get_path(name, scheme, paths)) for name in ("purelib", "scripts"))
        self.python = shutil.which("python", path=self.scripts)
        # A .pth file would name all of a folder's packages, so this folder has links to some.
        borrowed = base.parent.parent / "borrowed"
        borrowed.mkdir()
        for entry in Path(sysconfig.get_path("purelib")).iterdir():
            if not any(name in entry.name for name in ("comfy_sear", *without)):
                (borrowed / entry.name).symlink_to(entry, entry.is_dir())
        (self.site / "borrowed.pth").write_text("".join(f"{folder}\n" for folder in (*ahead, borrowed)))
        assert self.origin("comfy_sear") is None

    def call(self, *command, **environment):
        return call(*command, cwd=self.base, **environment)

    def pip(self, *arguments):
        return self.call(self.python, "-m", "pip", *arguments)

    def sear(self, *arguments, **environment):
        return self.call(shutil.which("comfy-sear", path=self.scripts), *arguments, **environment)

    def origin(self, module):
        code = f"import importlib.util as u, json; s = u.find_spec({module!r}); print(json.dumps(s and s.origin))"
        found = json.loads(self.call(self.python, "-c", code))
        return found and Path(found).resolve()

    def assert_only_sear_was_added(self):
        added = {entry.name for entry in self.site.iterdir()} - {"borrowed.pth"}
        assert added == {"comfy_sear", f"comfy_sear-{__version__}.dist-info"}
        assert self.origin("comfy_sear") == (self.site / "comfy_sear/__init__.py").resolve()
        assert self.origin("nodes") is None and "comfy_sear" not in self.origin("gguf").parts

    def demo_results(self, pictures):
        """The report's back ends, once the picture has been held to those of the other installations."""
        folder = self.base / "sear-output/demo_workflow"
        report = json.loads((folder / "report.json").read_bytes())
        assert {block["status"] for block in report["blocks"]} == {"fused"}
        picture = np.asarray(Image.open(next(folder.glob("*.png"))), dtype=int)
        kitchen = report["backends"]["kitchen"]["version"]
        assert picture.shape == (128, 128, 3) and picture.std() > 10
        for other_kitchen, other in pictures:
            # ComfyUI's own RoPE is kitchen's, whose versions round differently.
            assert np.abs(picture - other).max() <= (0 if other_kitchen == kitchen else 1)
        pictures.append((kitchen, picture))
        return report["backends"]


@pytest.fixture(scope="module")
def pictures():
    return []


@pytest.fixture(scope="module")
def demo_files(module_folder):
    folder = module_folder("demo")
    runpy.run_path(str(ROOT / "scripts/demo.py"))["write_files"](folder)
    return folder


@pytest.fixture
def base(tmp_path, demo_files):
    return shutil.copytree(demo_files, tmp_path / "Mein Öl 模型" / "Comfy UI")


@pytest.fixture(scope="module")
def source(module_folder):
    """The working tree, as a repository: pip would clone only what is committed, and a build litters."""
    folder = module_folder("source") / "sear"
    skip = shutil.ignore_patterns(".*", "__pycache__", "build", "dist", "*.egg-info", "sear-output")
    shutil.copytree(ROOT, folder, ignore=skip)
    author = ["-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], [*author, "commit", "--message=Add all"]):
        call("git", *command, cwd=folder)
    return folder


def served(url):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=60) as response:
        return response.read()


def assert_all_is_served(url):
    page = "docs/SearKernelReport.md"
    (node,) = json.loads(served(f"{url}/object_info/SearKernelReport")).values()
    assert node["python_module"] == "custom_nodes.comfy-sear"
    assert served(f"{url}/extensions/comfy-sear/{page}") == (ROOT / "web" / page).read_bytes()
    scripts = [path for path in json.loads(served(f"{url}/extensions")) if "sear" in path]
    assert {served(url + path) for path in scripts} == {path.read_bytes() for path in ROOT.glob("web/**/*.js")}
    assert len(scripts) == len(set(ROOT.glob("web/**/*.js")))
    names = json.loads(served(f"{url}/workflow_templates"))["comfy-sear"]
    templates = {name: served(f"{url}/api/workflow_templates/comfy-sear/{name}.json") for name in names}
    assert templates == {path.stem: path.read_bytes() for path in ROOT.glob("example_workflows/*.json")}
    assert json.loads(served(f"{url}/sear/status"))["version"] == __version__


LOAD_STUB = "import sys; sys.path.append('custom_nodes'); print(__import__('comfy-sear').NODE_CLASS_MAPPINGS)"


def test_a_wheel_made_visible_to_comfyui_with_no_c_compiler(source, base, pictures, tmp_path, monkeypatch):
    call(sys.executable, "-m", "pip", "wheel", *OFFLINE, "--no-deps", source, cwd=tmp_path)
    (wheel,) = tmp_path.glob("*.whl")
    packed = set(zipfile.ZipFile(wheel).namelist())
    data = [path for name in ("web", "example_workflows") for path in (source / name).rglob("*") if path.is_file()]
    assert {f"comfy_sear/{path.relative_to(source).as_posix()}" for path in data} <= packed
    assert not [name for name in packed if name.startswith("comfy_sear/tests")]

    installation = Installation(base)
    installation.pip("install", *OFFLINE, "--no-compile", wheel)
    installation.assert_only_sear_was_added()
    assert "Restart ComfyUI" in installation.call(installation.python, "-m", "comfy_sear", "install", base)

    environment = dict.fromkeys(NOT_INHERITED, "")
    environment |= {"CC": str(tmp_path / "no-compiler"), "TRITON_CACHE_DIR": str(tmp_path / "triton")}
    with monkeypatch.context() as patch:
        patch.setattr(sys, "executable", installation.python)
        comfyui = Process([*FLAGS, "--base-directory", str(base)], environment, tmp_path / "log", base)
    comfyui.start()
    try:
        asyncio.run(comfyui.ready())
        assert_all_is_served(comfyui.url)
        installation.sear("run", WORKFLOW, "--server", comfyui.url)
    finally:
        comfyui.stop()
    assert installation.demo_results(pictures)["triton"]["version"]

    installation.pip("uninstall", "--yes", "comfy-sear")
    printed = installation.call(installation.python, "-c", LOAD_STUB)
    assert printed.startswith("{}") and "Sear is not installed in ComfyUI's Python" in printed


def test_a_git_url_without_triton(source, base, pictures):
    installation = Installation(base, without=["triton"])
    installation.pip("install", *OFFLINE, "--no-compile", "--no-deps", f"git+{source.as_uri()}")
    installation.assert_only_sear_was_added()
    installation.sear("run", WORKFLOW, "--", *FLAGS)
    assert installation.demo_results(pictures)["triton"]["version"] is None


@pytest.mark.skipif(not NEWEST_KITCHEN.exists(), reason="`scripts/dev.py test` fetches the newest comfy-kitchen")
def test_a_drop_in_with_the_newest_kitchen_and_without_triton(source, base, pictures):
    installation = Installation(base, without=["triton", "comfy_kitchen"], ahead=[NEWEST_KITCHEN])
    pack = base / "custom_nodes" / "Sear ü 1.0"
    call("git", "clone", source, pack, cwd=base)
    installation.call(installation.python, pack, "run", WORKFLOW, "--", *FLAGS)
    backends = installation.demo_results(pictures)
    assert backends["triton"]["version"] is None
    assert (NEWEST_KITCHEN / f"comfy_kitchen-{backends['kitchen']['version']}.dist-info").is_dir()

    checks = json.loads(installation.call(installation.python, pack, "doctor", "--json"))["checks"]
    assert [check["status"] for check in checks] == [
        "found",
        "works",
        "not run",
        "not run",
        "not run",
        "works",
        "found",
        "found",
        "works",
    ]
    assert checks[0]["detail"] == f"Sear is in {pack}" and str(base / "user") in checks[6]["detail"]
