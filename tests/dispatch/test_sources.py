"""Which edits make a user tune again, tried on a copy of the pack."""

import ast
import re
import shutil

import pytest

from comfy_sear.dispatch import sources
from comfy_sear.headless.scratch_install import copy_pack
from support import ROOT
from support.injected import Rig, kernel


@pytest.fixture(scope="module")
def pristine(module_folder):
    return copy_pack(module_folder("sources") / "pack")


@pytest.fixture
def pack(pristine, tmp_path, monkeypatch):
    """A copy for which a choice has been saved."""
    copy = shutil.copytree(pristine, tmp_path / "Sear (1)", ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.setattr(sources, "PACK", copy)
    assert tunes_after_a_restart()
    yield copy
    sources.digest.cache_clear()


def tunes_after_a_restart():
    sources.digest.cache_clear()
    rig = Rig(kernel("a", 50))
    rig.call()
    return rig.choice["source"] == "timed"


def append(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file:
        file.write(b"\n\xff")


RETUNING = [
    "fused/linear/gemm_triton.py", "fused/runtime/launch_triton.py", "fused/kitchen.py", "ops/linear.py",
    "gguf/types/decoders.py", "dispatch/policy.py", "dispatch/tuning/timing.py", "fused/attention/flash.cu",
    "fused/attention/include/sm_90/wgmma.cuh", "fused/attention/tile.sm90.h",
]  # fmt: skip
HARMLESS = [
    "gguf/models/signatures.py", "gguf/reader.py", "gguf/making/mixes.py", "host/packed/layers.py", "llm/step.py",
    "dispatch/store.py", "dispatch/backends/triton.py", "README.md", "fused/README.md", "fused/linear/stray.pyc",
    "fused/__pycache__/kitchen.cpython-311.pyc", "fused/kitchen.py~", "fused/kitchen.py.orig", "fused/.kitchen.py.swp",
    "fused/#kitchen.py#", "fused/._kitchen.py", "fused/kitchen - Copy.py", "ops/.ipynb_checkpoints/linear.py",
]  # fmt: skip


def test_a_choice_is_measured_again_after_an_edit_to_what_it_depends_on_and_no_other(pack):
    retuned = []
    for name in [*HARMLESS, *RETUNING, *RETUNING]:  # the second time, each new file exists
        append(pack / name)
        retuned += [name] * tunes_after_a_restart()
    assert retuned == RETUNING * 2


def test_moving_or_deleting_a_kernel_counts(pack):
    moved = (pack / "fused/kitchen.py").rename(pack / "fused/kitchen2.py")
    assert tunes_after_a_restart()
    moved.unlink()
    assert tunes_after_a_restart()


def test_line_endings_and_the_packs_place_do_not_count(pack, monkeypatch):
    for path in pack.rglob("*.py"):
        path.write_bytes(path.read_bytes().replace(b"\r\n", b"\n").replace(b"\n", b"\r\n"))
    assert not tunes_after_a_restart()
    monkeypatch.setattr(sources, "PACK", ROOT)
    assert not tunes_after_a_restart()


def test_no_file_among_the_kernels_is_in_a_language_that_the_digest_does_not_know():
    files = (path for folder in sources.FOLDERS for path in (ROOT / folder).rglob("*") if path.is_file())
    names = {path.relative_to(ROOT).as_posix() for path in files}
    assert {name for name in names if not re.search(r"/\.|__pycache__|\.md$", name)} <= set(sources.covered(ROOT))


# These carry a call to its kernel, or work out what the key holds in so many words.
ROUTING = {
    f"dispatch/{name}.py"
    for name in ("entry", "dispatcher", "environment", "gates", "hooks", "records", "backends/__init__")
}


def imported_by(name):
    """The pack's files that this one imports from, and those that it names to `launcher`."""

    def module(path):
        return next((each for each in (path.with_suffix(".py"), path / "__init__.py") if each.is_file()), None)

    for node in ast.walk(ast.parse((ROOT / name).read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.level:
            source = (ROOT / name).parents[node.level - 1].joinpath(*(node.module or "").split("."))
            yield from (module(source / alias.name) or module(source) for alias in node.names)
        elif isinstance(node, ast.Call) and ast.unparse(node.func) == "launcher":
            yield module(ROOT.joinpath("fused", *node.args[0].value.split(".")))


def test_every_module_that_the_ops_and_kernels_import_is_covered():
    """As the imports of covered files are checked too, this holds at any depth."""
    covered = set(sources.covered(ROOT))
    imported = {
        name: {path.relative_to(ROOT).as_posix() for path in imported_by(name)}
        for name in covered
        if name.endswith(".py")
    }
    assert {"fused/linear/gemm_triton.py", "gguf/types/blocks.py", "dispatch/op.py"} <= imported["ops/linear.py"]
    assert set().union(*imported.values()) - covered == ROUTING
    kernels = [name for name in imported if name.startswith(("fused/", "gguf/"))]
    assert set().union(*map(imported.get, kernels)) <= covered
