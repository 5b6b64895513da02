import dataclasses
import errno
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from subprocess import CalledProcessError

import pytest

from comfy_sear.dispatch import backends
from support.injected import CARD, InPlace, Rig, X, kernel, raising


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


@pytest.mark.parametrize("name", backends.TABLE)
def test_it_holds_for_one_version_of_each_back_end(saved, monkeypatch, name):
    upgrade(monkeypatch, name)
    assert restarted().call() == "b"


def upgrade(monkeypatch, name):
    monkeypatch.setitem(backends.TABLE, name, dataclasses.replace(backends.TABLE[name], version=lambda: "99"))


def test_the_file_names_what_it_holds_for(saved):
    assert set(json.loads(saved.read_text())["environment"]) == {
        "device",
        "torch",
        "cuda",
        "cuda back end",
        "cudnn",
        "triton",
        "kitchen",
        "source",
    }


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
    assert caplog.text.count("Python.h") == 1 and backends.TRITON.remedy() in caplog.text


@pytest.mark.parametrize(
    "error, kept",
    [(OSError("No space"), False), (CalledProcessError(1, "gcc"), False), (ValueError("bad kernel"), True)],
)
def test_a_kernel_loses_for_good_only_by_its_own_fault(error, kept):
    assert Rig(kernel("own.a", 1, raising(error)), kernel("own.b", 90)).call() == "own.b"
    assert Rig(kernel("own.a", 1), kernel("own.b", 90)).call() == ("own.b" if kept else "own.a")


def test_a_saved_kernel_that_fails_half_way_leaves_no_trace_in_the_result():
    def in_place(run):
        rig = Rig(kernel("a", 1, run), baseline=lambda x: x.mul_(3))
        rig.op = dataclasses.replace(rig.op, arguments=InPlace)
        return rig.call(x := X.clone()), x.tolist()

    assert in_place(lambda x: x.mul_(1.5).mul_(2)) == ("a", (X * 1.5 * 2).tolist())
    assert in_place(lambda x: raising(OSError("no compiler"))(x.mul_(1.5))) == ("torch", (X * 3).tolist())


def test_the_host_gives_the_folder_unless_the_variable_does(monkeypatch, tmp_path):
    Rig(kernel("a", 1), cache_dir=lambda: tmp_path / "user").call()
    assert not (tmp_path / "user").exists()
    monkeypatch.delenv("SEAR_CACHE_DIR")
    Rig(kernel("a", 1), cache_dir=lambda: tmp_path / "user").call()
    assert list((tmp_path / "user").rglob("toy-*.json"))


def test_choices_for_other_versions_are_mentioned_once_and_left_alone(saved, monkeypatch, caplog):
    caplog.set_level("INFO")
    assert restarted().call() == "a" and not caplog.text
    upgrade(monkeypatch, "torch")
    rig = restarted()
    assert [rig.call(), rig.call(X[:2])] == ["b", "b"] and saved.exists()
    assert caplog.text.count("other versions") == 1 and str(saved.parent.parent) in caplog.text


def test_a_copy_of_the_folder_serves_an_identical_machine_even_read_only(saved, monkeypatch, tmp_path, caplog):
    monkeypatch.setenv("SEAR_CACHE_DIR", str(shutil.copytree(tmp_path / "choices", tmp_path / "shipped é")))
    monkeypatch.setattr(Path, "write_text", refuse)  # root ignores a folder's permissions
    rig = restarted()
    assert [rig.call(), rig.call(X[:2]), rig.call(X[:1])] == ["a", "b", "b"]
    assert caplog.text.count("Read-only") == 1 and "SEAR_CACHE_DIR" in rig.dispatcher.saved(X.device)["problem"]


def refuse(*_, **__):
    raise OSError(errno.EROFS, "Read-only file system")


@pytest.mark.parametrize("links", [True, False])
def test_processes_that_tune_side_by_side_end_on_one_kernel(links, monkeypatch):
    if not links:
        monkeypatch.setattr(os, "link", refuse)
    other = Rig(kernel("a", 50), kernel("b", 60))
    rig = restarted(check_cancel=other.call)
    assert rig.call() == other.call() == restarted().call() == "a" and rig.timed


def test_another_process_cannot_impose_a_kernel_that_failed_here():
    other = Rig(kernel("a", 50), kernel("b", 60))
    assert Rig(kernel("a", 1, lambda x: x), kernel("b", 60), check_cancel=other.call).call() == "b"
    assert restarted().call() == "b"


def test_many_writers_lose_no_choice_and_leave_no_draft(tmp_path, caplog):
    rigs = [Rig(kernel("a", 10 + 20 * (i % 2)), kernel("b", 20)) for i in range(6)]
    inputs = [X.repeat(2**i, 1) for i in range(8)]
    with ThreadPoolExecutor(len(rigs)) as pool:
        answers = list(pool.map(lambda rig: [rig.call(x) for x in inputs], rigs))
    assert all(answer == [restarted().call(x) for x in inputs] for answer in answers)
    assert len(list((tmp_path / "choices").rglob("*.*"))) == len(inputs) and not caplog.text


def test_the_survey_tells_usable_damaged_and_foreign_choices_apart(saved, tmp_path):
    restarted(card=dataclasses.replace(CARD, name="Other card")).call()
    saved.with_name("toy-0123456789abcdef.json").write_text("{")
    entry = {"op": "toy", "key": "up to 8 rows, float32, bias", "precision": "strict", "backend": "auto", "chosen": "a"}
    assert restarted().dispatcher.saved(X.device) == {
        "folder": str(tmp_path / "choices"), "tuning": True, "problem": None, "others": 1, "damaged": 1,
        "saved": [entry],
    }  # fmt: skip


def test_clearing_forgets_memory_and_disk_and_deletes_nothing_else(saved, tmp_path):
    foreign = [saved.with_name("notes.json"), tmp_path / "choices" / saved.name, tmp_path / "choices/a" / saved.name]
    for path in foreign:
        path.parent.mkdir(exist_ok=True)
        path.write_text("{}")
    rig = restarted()
    assert rig.call() == "a" and rig.dispatcher.clear(X.device) == 1 and rig.report["ops"] == []
    assert set((tmp_path / "choices").rglob("*.json")) == set(foreign)
    assert rig.call() == "b" and rig.choice["source"] == "timed"
