"""`comfy-sear install` and its stub. test_installations.py runs them in real installations."""

import asyncio
import hashlib
import runpy
import shutil
import sys

import nodes
import pytest

from comfy_sear.cli import main
from comfy_sear.headless import locate
from comfy_sear.headless.scratch_install import copy_pack
from comfy_sear.host import stub
from support import ROOT


def touch(*paths):
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()


def files(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(autouse=True)
def installed_by_pip(tmp_path, monkeypatch):
    """The tests also run from a bare checkout."""
    touch(tmp_path / "site/comfy_sear-0.1.0.dist-info/METADATA")
    monkeypatch.syspath_prepend(tmp_path / "site")


@pytest.fixture
def comfyui(tmp_path):
    folder = tmp_path / "Mein Öl 模型" / "ComfyUI"
    touch(folder / "main.py", folder / "comfy/sd.py", folder / "custom_nodes/example_node.py.example")
    return folder


@pytest.fixture
def install(capsys):
    def run(*arguments):
        status = main(["install", *map(str, arguments)])
        return status, "".join(capsys.readouterr())

    return run


def test_it_writes_a_stub_and_the_templates_and_can_be_repeated(comfyui, install):
    folder = comfyui / "custom_nodes/comfy-sear"
    status, printed = install(comfyui)
    assert status == 0 and str(folder) in printed
    written = files(comfyui)
    assert files(folder / "example_workflows") == files(ROOT / "example_workflows") != {}
    assert install(comfyui)[0] == 0 and files(comfyui) == written
    folder.rename(folder.with_name("renamed"))
    assert install(comfyui)[0] == 0 and not folder.exists()


@pytest.mark.parametrize("named", ["portable's top folder", "custom_nodes", "Desktop's base", "~/ComfyUI"])
def test_layouts(comfyui, install, named, monkeypatch):
    for home in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(home, str(comfyui.parent))
    if named == "Desktop's base":
        (comfyui / "main.py").unlink()
        (comfyui / "models").mkdir()
    given = {
        "portable's top folder": comfyui.parent,
        "custom_nodes": comfyui / "custom_nodes",
        "Desktop's base": comfyui,
    }
    assert install(given.get(named, named))[0] == 0 and stub.is_stub(comfyui / "custom_nodes/comfy-sear")


@pytest.mark.parametrize(
    "obstacle, words",
    [
        (lambda nodes: touch(nodes / "comfy-sear/__init__.py"), "did not make it"),
        (lambda nodes: touch(nodes / "comfy-sear/notes.txt"), "did not make it"),
        (lambda nodes: touch(nodes / "comfy-sear"), "did not make it"),
        (lambda nodes: copy_pack(nodes / "any name"), "already loads Sear from"),
        (lambda nodes: (nodes.parent / "main.py").unlink(), "is no ComfyUI"),
        (lambda nodes: (shutil.rmtree(nodes), touch(nodes)), "cannot write"),
        (lambda nodes: touch(nodes.parent / ".venv/bin/python"), "a Python of its own"),
        (lambda nodes: touch(nodes.parent / "venv/Scripts/python.exe"), "a Python of its own"),
        (lambda nodes: touch(nodes.parent.parent / "python_embeded/python.exe"), "python_embeded"),
    ],
)
def test_a_refusal_changes_nothing(comfyui, install, obstacle, words):
    obstacle(comfyui / "custom_nodes")
    before = files(comfyui)
    status, printed = install(comfyui)
    assert status == 1 and words in printed and files(comfyui) == before


def test_comfyuis_own_python_or_force_gets_past_the_doubt(comfyui, install, monkeypatch):
    touch(comfyui / ".venv/bin/python", comfyui.parent / "python_embeded/python.exe")
    assert install(comfyui)[0] == 1 and install(comfyui, "--force")[0] == 0
    monkeypatch.setattr(sys, "prefix", str(comfyui / ".venv"))
    assert install(comfyui)[0] == 0


def test_a_python_without_comfyuis_requirements_or_without_sear_is_refused(comfyui, install, monkeypatch):
    monkeypatch.setitem(sys.modules, "torchsde", None)
    status, printed = install(comfyui)
    assert status == 1 and "ComfyUI needs torchsde" in printed
    monkeypatch.setattr(sys, "path", [])
    status, printed = install(comfyui, "--force")
    assert status == 1 and "pip has not installed Sear" in printed


@pytest.mark.parametrize("python", [".venv", "../python_embeded"])
def test_the_comfyui_that_this_python_belongs_to_is_found(comfyui, monkeypatch, python):
    monkeypatch.delenv("COMFYUI_PATH", raising=False)
    monkeypatch.setattr(locate, "PACK", comfyui.parent / "site-packages/elsewhere/comfy_sear")
    monkeypatch.setattr(sys, "prefix", str((comfyui / python).resolve()))
    assert locate.find_comfyui() == locate.find_base() == comfyui.resolve()


def test_the_comfyui_around_the_pack_is_found(tmp_path, monkeypatch):
    monkeypatch.delenv("COMFYUI_PATH", raising=False)
    for name in ("main.py", "comfy/sd.py", "custom_nodes/any name/headless/locate.py"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / "headless/locate.py", tmp_path / name)
    assert runpy.run_path(str(tmp_path / name))["find_comfyui"]() == tmp_path


def test_desktops_code_and_base_are_found_apart(comfyui, tmp_path, monkeypatch):
    touch(tmp_path / "base/models/x", tmp_path / "base/custom_nodes/x")
    monkeypatch.setattr(locate, "PACK", tmp_path / "base/custom_nodes/sear")
    monkeypatch.setenv("COMFYUI_PATH", str(comfyui))
    assert (locate.find_comfyui(), locate.find_base()) == (comfyui, tmp_path / "base")


@pytest.fixture
def load(comfyui, monkeypatch):
    """Has ComfyUI load a new stub, and gives the nodes that it got."""
    for name in ("NODE_CLASS_MAPPINGS", "NODE_DISPLAY_NAME_MAPPINGS", "EXTENSION_WEB_DIRS", "LOADED_MODULE_DIRS"):
        monkeypatch.setattr(nodes, name, {})
    monkeypatch.setattr("comfy_sear.host.folders.publish_gguf_keys", lambda: None)  # it would outlast the test
    stub.write(comfyui / "custom_nodes/comfy-sear")

    def run():
        assert asyncio.run(nodes.load_custom_node(str(comfyui / "custom_nodes/comfy-sear")))
        return nodes.NODE_CLASS_MAPPINGS

    return run


def test_every_node_is_labelled_with_the_stubs_folder(load):
    labels = {name: node.RELATIVE_PYTHON_MODULE for name, node in load().items()}
    assert "UnetLoaderGGUF" in labels and set(labels.values()) == {"custom_nodes.comfy-sear"}


@pytest.fixture
def ship(tmp_path, monkeypatch):
    """Has pip's copy hold these templates."""

    def run(**templates):
        monkeypatch.setattr(stub, "PACK", tmp_path / "pack")
        shutil.rmtree(tmp_path / "pack", ignore_errors=True)
        (tmp_path / "pack/example_workflows").mkdir(parents=True)
        for name, text in templates.items():
            (tmp_path / f"pack/example_workflows/{name}.json").write_text(text)

    return run


def texts(folder):
    return {name.removesuffix(".json"): content.decode() for name, content in files(folder).items()}


def test_an_upgrade_renews_the_templates_and_keeps_the_users_work(comfyui, load, install, ship):
    templates = comfyui / "custom_nodes/comfy-sear/example_workflows"
    ship(plain="1", edited="1", retired="1", edited_and_retired="1", deleted="1")
    assert "SearKernelReport" in load() and set(texts(templates).values()) == {"1"}
    own = dict.fromkeys(["edited", "edited_and_retired", "added", "sub/added", "namesake"], "mine")
    for name in own:
        touch(templates / f"{name}.json")
        (templates / f"{name}.json").write_text("mine")
    (templates / "deleted.json").unlink()
    assert load() and texts(templates) == own | dict.fromkeys(["plain", "retired", "deleted"], "1")
    for version, renew in {"2": load, "3": lambda: install(comfyui)[0] == 0}.items():
        ship(**dict.fromkeys(["plain", "edited", "namesake", "new"], version))
        assert renew() and texts(templates) == own | {"plain": version, "new": version}
    (templates / "edited.json").write_text("1")
    assert load() and texts(templates)["edited"] == "3"


@pytest.mark.parametrize("record", [None, "", "[1]"])
def test_a_stub_without_a_record_loses_nothing_and_is_renewed(record, comfyui, load, ship, monkeypatch):
    folder = comfyui / "custom_nodes/comfy-sear"
    templates = folder / "example_workflows"
    for path in folder.glob(".*"):
        path.unlink() if record is None else path.write_text(record)
    shutil.rmtree(templates)
    templates.mkdir()
    for name, text in {"plain": "1", "edited": "mine", "added": "mine"}.items():
        (templates / f"{name}.json").write_text(text)
    released = dict.fromkeys(["plain.json", "edited.json"], hashlib.sha256(b"1").hexdigest())
    monkeypatch.setattr("comfy_sear.host.templates.UNRECORDED", released)
    ship(plain="2", edited="2")
    assert load() and texts(templates) == {"plain": "2", "edited": "mine", "added": "mine"}


def test_a_template_that_a_full_disk_cuts_short_is_not_taken_for_an_edit(comfyui, load, ship, monkeypatch):
    def fill(path, content):
        path.write_text("half")
        raise OSError(28, "No space left on device")

    templates = comfyui / "custom_nodes/comfy-sear/example_workflows"
    ship(plain="1")
    load()
    ship(plain="2")
    with monkeypatch.context() as patch:
        patch.setattr("pathlib.Path.write_bytes", fill)
        assert load() and texts(templates) == {"plain": "1"}
    assert load() and texts(templates) == {"plain": "2"}


def test_templates_that_cannot_be_renewed_do_not_cost_the_nodes(comfyui, load, caplog):
    shutil.rmtree(comfyui / "custom_nodes/comfy-sear/example_workflows")
    touch(comfyui / "custom_nodes/comfy-sear/example_workflows")
    assert "SearKernelReport" in load() and "could not update its templates" in caplog.text


def test_the_stub_gives_way_to_a_drop_in(comfyui, load, caplog):
    copy = copy_pack(comfyui / "custom_nodes/sear")
    assert load() == {} and f"the copy in {copy} is used" in caplog.text
    copy.rename(copy.with_name("sear.disabled"))
    assert "SearKernelReport" in load()
