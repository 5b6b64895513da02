"""Other people's text stays text on a terminal. test_run.py has the same for a running workflow."""

import os
import sys

import pytest

from comfy_sear.cli import main
from comfy_sear.cli.progress import Progress
from support.running import CONTROLS, ESCAPED, is_text, write
from support.workflows import node

posix = pytest.mark.skipif(os.name == "nt", reason="Windows has no such file names")


@pytest.mark.parametrize("terminal", [False, True])
def test_titles_and_generated_text(terminal, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    progress = Progress({"3": node("KSampler") | {"_meta": {"title": f"a\n{CONTROLS}"}}})
    progress("executing", {"node": "3"})
    progress("progress", {"value": 1, "max": 2})
    progress("sear.tuning", {"op": CONTROLS, "step": CONTROLS, "done": 0, "total": 2})
    prose = "one\n\ttwo 鍋\u3000👩\u200d🍳 "
    progress("sear.text", {"first": True, "text": f"{prose}{CONTROLS}\r"})
    progress.close()
    errors = capsys.readouterr().err
    assert f'node 3 "a {ESCAPED}", KSampler:\n{prose}{ESCAPED}\\r\n' in errors and is_text(errors.replace("\r", ""))


@posix
@pytest.mark.parametrize("command", ["run", "install", "doctor"])
def test_a_name_in_a_refusal_or_a_usage_error(command, tmp_path, capsys):
    assert main([command, str(tmp_path / CONTROLS)]) == 1
    with pytest.raises(SystemExit):
        main([command, "a", f"--{CONTROLS}"])
    errors = capsys.readouterr().err
    assert errors.count(ESCAPED) == 2 and is_text(errors)


def test_the_titles_that_a_bad_set_lists(tmp_path, capsys):
    workflow = write(tmp_path / "a.json", a=node("KSampler") | {"_meta": {"title": CONTROLS}})
    assert main(["run", workflow, "--set", "99.seed=1"]) == 1
    errors = capsys.readouterr().err
    assert ESCAPED in errors and is_text(errors)


@posix
def test_the_folders_that_install_and_doctor_name(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("comfy_sear.cli.doctor.CHECKS", {})
    monkeypatch.syspath_prepend(tmp_path)
    for folder in (f"{CONTROLS}/models", f"{CONTROLS}/custom_nodes", "comfy_sear-0.1.0.dist-info"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / folder / "METADATA").touch()
    for command, status in (("doctor", 1), ("install", 0), ("doctor", 0)):
        assert main([command, str(tmp_path / CONTROLS)]) == status
        printed = capsys.readouterr().out
        assert ESCAPED in printed and is_text(printed)
