import dataclasses
import json

import pytest

from comfy_sear.dispatch import environment
from support.injected import CARD, Rig, X, kernel, raising


@pytest.fixture
def saved(tmp_path):
    assert Rig(kernel("a", 50), kernel("b", 60)).call() == "a"
    (path,) = (tmp_path / "choices").rglob("*.*")
    return path


def restarted(**options):
    """A new process in which b has become the faster, so the answer tells a saved choice from a new one."""
    return Rig(kernel("a", 50), kernel("b", 10), **options)


def test_a_choice_survives_a_restart(saved):
    rig = restarted()
    assert rig.call() == "a" and rig.ran == ["a"]
    assert rig.choice["source"] == "saved" and rig.verdict("b")["us"] == 60


def test_a_saved_choice_is_used_during_capture(saved):
    rig = restarted()
    rig.capturing = True
    assert rig.call() == "a"


def test_it_holds_for_one_card_precision_backend_and_dtype(saved):
    assert restarted(card=dataclasses.replace(CARD, name="Other card")).call() == "b"
    assert restarted().call(precision="fast") == "b"
    assert restarted().call(backend="kitchen") == "b"
    assert restarted().call(X.half()) == "b"
    assert restarted().call() == "a"


@pytest.mark.parametrize("changed, value", [("source_digest", "edited"), ("versions", {"torch": "99"})])
def test_it_holds_for_one_set_of_versions(saved, monkeypatch, changed, value):
    monkeypatch.setattr(environment, changed, lambda: value)
    assert restarted().call() == "b"


def edit(change):
    def edited(text):
        data = json.loads(text)
        change(data)
        return json.dumps(data).encode()

    return edited


DAMAGE = {
    "empty": lambda text: b"",
    "cut": lambda text: text[:90].encode(),
    "binary": lambda text: b"\xff\xfe\x00\x01",
    "a list": lambda text: b"[1]",
    "deep": lambda text: b"[" * 100_000,
    "later format": edit(lambda data: data.update(format=2)),
    "no candidates": edit(lambda data: data.update(candidates=None)),
    "unknown kernel": edit(lambda data: data["candidates"][1].update(name="gone")),
    "two winners": edit(lambda data: data["candidates"][0].update(status="chosen")),
    "not a number": edit(lambda data: data["candidates"][0].update(us=float("nan"))),
    "text for a number": edit(lambda data: data["candidates"][0].update(error="small")),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_named_measured_again_and_replaced(saved, damage, caplog):
    saved.write_bytes(DAMAGE[damage](saved.read_text()))
    assert restarted().call() == "b" and str(saved) in caplog.text
    rig = restarted()
    assert rig.call() == "b" and rig.choice["source"] == "saved"


def test_an_unwritable_folder_costs_one_warning(tmp_path, caplog):
    (tmp_path / "choices").write_text("a file is in the way")
    rig = restarted()
    assert [rig.call(), rig.call(X[:2])] == ["b", "b"]
    assert caplog.text.count("SEAR_CACHE_DIR") == 1


def test_a_saved_kernel_that_no_longer_runs_is_replaced(saved):
    rig = Rig(kernel("a", 1, raising(RuntimeError("no compiler"))), kernel("b", 60))
    assert rig.call() == "b" and rig.verdict("a")["status"] == "raised"
    assert restarted().call() == "a"


def test_a_choice_made_while_a_whole_backend_fails_is_not_saved(tmp_path, caplog):
    broken = raising(ChildProcessError("Python.h: No such file"))
    rig = Rig(kernel("triton.a", 1, broken), kernel("triton.b", 1, broken))
    assert [rig.call(), rig.call(X[:2])] == ["torch", "torch"] and not (tmp_path / "choices").exists()
    assert caplog.text.count("Python.h") == 1 and "needs a C compiler" in caplog.text


def test_the_host_gives_the_folder_unless_the_variable_does(monkeypatch, tmp_path):
    Rig(kernel("a", 1), cache_dir=lambda: tmp_path / "user").call()
    assert not (tmp_path / "user").exists()
    monkeypatch.delenv("SEAR_CACHE_DIR")
    Rig(kernel("a", 1), cache_dir=lambda: tmp_path / "user").call()
    assert list((tmp_path / "user").rglob("toy-*.json"))
