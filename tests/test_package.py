import ast
import functools
import json
import re

import pytest
from comfy_config import config_parser

import comfy_sear
from support import ROOT, run_python

LAYERS = [
    ["convert", "gguf"],
    ["fused"],
    ["dispatch"],
    ["ops"],
    ["llm"],
    ["host"],
    ["headless", "nodes"],
    ["bench"],
    ["cli"],
]
RANKS = {name: rank for rank, names in enumerate(LAYERS) for name in names}
FROM_THE_ROOT = {"__version__", "PACK", "WEB_DIRECTORY", "comfy_entrypoint"}
COMFYUI = {"comfy", "comfy_api", "comfy_extras", "comfy_aimdo", "folder_paths", "nodes", "server", "execution"}
SOURCES = sorted(path.relative_to(ROOT) for layer in RANKS for path in (ROOT / layer).rglob("*.py"))
EVERY_SOURCE = [*SOURCES, *(path.relative_to(ROOT) for path in sorted(ROOT.glob("*.py")))]


def module_name(path):
    return ".".join(("comfy_sear", *path.with_suffix("").parts)).removesuffix(".__init__")


@functools.cache
def syntax(path):
    """The kinds of node that these tests look at."""
    tree = ast.parse((ROOT / path).read_text(encoding="utf-8"))
    kinds = ast.Import | ast.ImportFrom | ast.Call | ast.Attribute | ast.Constant
    return [node for node in ast.walk(tree) if isinstance(node, kinds)]


def imports(path):
    """(whether it is relative, its first component below the pack's root or the top-level name)"""
    for node in syntax(path):
        if isinstance(node, ast.Import):
            yield from ((False, alias.name.split(".")[0]) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = list(path.parts[: -node.level]) if node.level else []
            for alias in node.names:
                yield bool(node.level), [*base, *filter(None, (node.module or "").split(".")), alias.name][0]


@pytest.mark.parametrize("path", SOURCES, ids=str)
def test_imports_run_one_way(path):
    layer = path.parts[0]
    for relative, name in imports(path):
        if relative:
            assert name == layer or name in FROM_THE_ROOT or RANKS[name] < RANKS[layer], name
            assert name != "nodes" or layer == "nodes"
        else:
            assert name != "comfy_sear", "the pack has another name inside ComfyUI"
            assert name not in COMFYUI or RANKS[layer] >= RANKS["host"], name
            assert name != "triton" or path.stem.endswith("_triton")


def test_every_package_is_listed_for_installation():
    listed = (ROOT / "pyproject.toml").read_text(encoding="utf-8")
    for package in {".".join(("comfy_sear", *path.parent.parts)) for path in SOURCES}:
        assert f'"{package}"' in listed


def test_comfyui_reads_the_registrys_metadata():
    config = config_parser.extract_node_configuration(str(ROOT))
    assert (config.project.name, config.project.version) == ("comfy-sear", comfy_sear.__version__)
    assert re.fullmatch(r"\d+\.\d+\.\d+", config.project.version) and config.project.description
    assert config.project.supported_comfyui_version == ">=0.30.0" and config.project.license.text
    assert config.tool_comfy.display_name == "Sear" and config.tool_comfy.web is None


def used_names(path):
    """Modules that it imports, built-ins that it calls, and each `name.attribute`."""
    for node in syntax(path):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
            yield f"{node.func.id}()"
        elif isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
            yield f"{node.value.id}.{node.attr}"


def uses(pattern, paths):
    return {(path.as_posix(), name) for path in paths for name in used_names(path) if re.match(pattern, name)}


def test_nothing_runs_generated_code_or_installs_packages():
    assert not uses(r"(eval|exec|compile|__import__)\(|(pip|ensurepip|pickle|marshal)\b|torch\.load$", EVERY_SOURCE)
    starters = {path for path, _ in uses(OUTSIDE_WORLD, EVERY_SOURCE)}
    assert starters and not [
        path for path in starters for node in syntax(path) if isinstance(node, ast.Constant) and node.value == "pip"
    ]
    for script in (ROOT / "web").rglob("*.js"):
        assert not re.search(r"\beval\(|new Function|https?://(?!www\.w3\.org)", script.read_text(encoding="utf-8"))


# Whatever reaches the network or starts a program. aiohttp.web only answers requests.
OUTSIDE_WORLD = (
    r"(subprocess|multiprocessing|socket|requests|httpx|ray|huggingface_hub|urllib\.request|http\.client|torch\.hub)\b"
    r"|aiohttp(?!\.web)|os\.(system|popen|spawn|exec|startfile)"
)


def test_nothing_assumes_posix():
    posix = r"(fcntl|resource|pwd|grp|termios|pty)\b|mmap\.(MAP|PROT|MADV)_|signal\.(SIG(KILL|ALRM|HUP|USR)|alarm)"
    calls = r"os\.(fork|killpg|setsid|gete?uid|symlink|p(read|write)|posix_|sched_|sysconf|uname|mkfifo)"
    scripts = [path.relative_to(ROOT) for path in (ROOT / "scripts").glob("*.py")]
    assert {path for path, _ in uses(f"{posix}|{calls}", [*EVERY_SOURCE, *scripts])} == {"gguf/sigbus.py"}  # Linux only
    # Windows reads text in a legacy code page, unless told otherwise.
    for path in [*EVERY_SOURCE, *scripts]:
        for call in (node for node in syntax(path) if isinstance(node, ast.Call)):
            function, keywords = ast.unparse(call.func), {keyword.arg for keyword in call.keywords}
            binary = any(isinstance(arg, ast.Constant) and re.fullmatch("[rwax]b", str(arg.value)) for arg in call.args)
            opens = re.fullmatch(r"(.*\.)?open", function) and not re.search(
                r"tarfile|opener|Image|^(os|av)\.", function
            )
            if function.endswith(("read_text", "write_text")) or (opens and not binary):
                assert "encoding" in keywords, f"{path}:{call.lineno}"


WITHOUT_TRITON = """
import json, sys
sys.modules["triton"] = None
import torch
from comfy_sear.dispatch import Dispatcher, Settings
from comfy_sear.dispatch.environment import Device
from comfy_sear.ops import activate, add_norm, conv3d, decode, linear, norm_pad, rms_rope
dispatcher = Dispatcher(describe_device=lambda device: Device("cuda", "card", (8, 9), 99 << 10))
out = dispatcher.call(decode.OP, Settings(), decode.Decode(torch.ones(2, 32).view(torch.uint8), "F32", torch.float16))
assert out.all() and "comfy" not in sys.modules
print(json.dumps(dispatcher.report(torch.device("cpu"))))
"""


def test_the_ops_work_without_triton_or_comfyui_and_say_why_they_are_slower(tmp_path):
    done = run_python(tmp_path, "-c", WITHOUT_TRITON)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert not report["backends"]["triton"]["available"]
    assert report["backends"]["triton"]["remedy"].startswith("Install the triton")
    assert report["ops"][0]["chosen"] == "torch" and "needs Triton" in report["ops"][0]["candidates"][1]["reason"]


LOADING = """
import asyncio, pathlib, sys
sys.modules["triton"] = None
from comfy_sear.headless.locate import import_comfyui
import_comfyui(pathlib.Path.cwd())
import comfy_sear
assert len(asyncio.run(comfy_sear.comfy_entrypoint().get_node_list())) >= 4
assert not [name for name in sys.modules if name.startswith("comfy_sear") and name.endswith("_triton")]
print(*(name for name in sys.modules if name.startswith("comfy_sear.")))
"""


def test_loading_the_nodes_needs_no_triton_and_nothing_that_reaches_outside(tmp_path):
    done = run_python(tmp_path, "-c", LOADING)
    assert done.returncode == 0, done.stderr
    loaded = [path for path in SOURCES if module_name(path) in done.stdout.split()]
    assert len(loaded) > 50 and not uses(OUTSIDE_WORLD, loaded)
