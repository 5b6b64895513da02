"""What is finished is in the workflow's folder, and nothing partial is, however a private ComfyUI's run ends."""

import json
import os
import signal

import pytest
from PIL import Image

from support import slow
from support.running import (
    BOTH_SAVERS,
    act,
    command,
    files,
    gone,
    installation,
    listed,
    picture,
    reached,
    results,
    shown,
    two_savers,
    until,
    visitors,
    write,
)
from support.workflows import node

pytestmark = pytest.mark.skipif(os.name == "nt", reason="Windows has no such signals")


def surroundings(tmp_path, case):
    """The flags and the environment."""
    (tmp_path / "own").mkdir()
    own = ["--output-directory", str(tmp_path / "own")] if case == "own output folder" else []
    return [*installation(tmp_path / "base"), *own], {"NO_HARD_LINKS": "1" if case == "no hard links" else ""}


def copies(path, *folders):
    """How many times the disk holds this file."""
    others = (other for folder in folders for other in folder.rglob(f"*{path.suffix}"))
    return len({other.stat().st_ino for other in others if other.read_bytes() == path.read_bytes()})


@pytest.mark.parametrize(
    "stop, victim, case",
    [
        ("SIGKILL", "group", "usual"),
        ("SIGKILL", "command", "no hard links"),
        ("SIGHUP", "group", "own output folder"),
        ("SIGTERM", "command", "usual"),
        slow("SIGKILL", "ComfyUI", "usual"),
        slow("SIGKILL", "group", "own output folder"),
        slow("SIGHUP", "command", "usual"),
        slow("SIGINT", "group", "no hard links"),
    ],
)
def test_a_run_that_is_stopped_while_it_writes(stop, victim, case, tmp_path):
    flags, environment = surroundings(tmp_path, case)
    journal, out = tmp_path / "journal", tmp_path / "sear-output"
    workflow = write(tmp_path / "a.json", **two_savers("stall", journal))
    with command(tmp_path, workflow, "--", *flags, **environment) as process:
        comfyui = reached(process, journal)
        held = [copies(path, out, tmp_path / "own") for path in out.glob("a/batch*")]
        send = os.killpg if victim == "group" else os.kill
        send(comfyui.pid if victim == "ComfyUI" else process.pid, getattr(signal, stop))
        printed, errors = process.communicate(timeout=60)
        until(lambda: gone(comfyui.pid), 60)
    assert results(out / "a") == BOTH_SAVERS and "Traceback" not in errors
    assert case == "no hard links" or held == [1, 1, 1]
    if (stop, victim) != ("SIGKILL", "group"):
        assert [path.name for path in out.iterdir()] == ["a"]
    if stop != "SIGKILL" or victim == "ComfyUI":
        assert process.returncode == (1 if victim == "ComfyUI" else 130)
        assert sorted(printed.splitlines()) == sorted(f"sear-output/{name}" for name in files(out))


@pytest.mark.parametrize("case", ["usual", slow("no hard links"), slow("own output folder")])
def test_each_workflow_of_a_batch_gets_files_of_its_own(case, tmp_path):
    flags, environment = surroundings(tmp_path, case)
    out, pause, costly = tmp_path / "sear-output", tmp_path / "pause", tmp_path / "costly"
    repeated = {**picture(1), "unlisted": node("SaveUnlisted"), "costly": act("pass", costly), **listed(*"221")}
    own = {"bare": {"text": "221"}, "letters": {"text": ["a", "b"]}}
    repeated |= {name: node("Show", ui=json.dumps(ui)) for name, ui in own.items()}
    write(tmp_path / "1.json", **repeated, same=node("SaveUnderOneName", text="first"))
    write(tmp_path / "2.json", pause=act("stall", pause))
    write(tmp_path / "3.json", **repeated, same=node("SaveUnderOneName", text="second"))
    write(tmp_path / "4.json", **two_savers("raise", tmp_path / "raise"))
    write(tmp_path / "5.json", **picture(5, "last"))
    with command(tmp_path, "?.json", "--", *flags, "--cache-lru", "99", **environment) as process:
        reached(process, pause)
        assert copies(out / "1/pic_00001_.png", out, tmp_path / "own") == 1
        (out / "1/pic_00001_.png").rename(tmp_path / "moved.png")
        (tmp_path / "moved.png").write_bytes(b"edited")
        (tmp_path / "pause.go").touch()
        printed, errors = process.communicate(timeout=120)
    assert process.returncode == 1 and "1 of 5 workflows failed: 4.json" in errors, errors

    (again,) = out.glob("3/*.png")
    assert Image.open(again).getpixel((0, 0)) == (0, 0, 1) and len(visitors(costly)) == 1
    for folder, text in ((out / "1", "first"), (out / "3", "second")):
        assert (folder / "same.bin").read_text() == text and not (folder / "frame.png").exists()
        assert (folder / "checkpoints/unlisted.bin").read_bytes() == b"weights"
        assert (folder / "report-2.json").read_text() == "a node's" and len(list(folder.glob("report*"))) == 2
        texts = [shown(folder, name) for name in ("each", *own)]
        assert texts == [["2", "2", "1"], ["221"], ["a", "b"]]
    assert {name.replace("pic_00003", "pic_00001") for name in results(out / "4")} == BOTH_SAVERS
    assert results(out / "5") == {"last_00001_.png"}
    expected = {*files(out), "1/pic_00001_.png"}
    assert sorted(printed.splitlines()) == sorted(f"sear-output/{name}" for name in expected)
