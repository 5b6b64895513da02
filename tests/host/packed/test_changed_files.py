"""A new download over a loaded file, within one prompt. test_replaced_files.py has the same between prompts."""

import shutil
import signal
import sys

import pytest

from support import ROOT, run_python


@pytest.mark.skipif(sys.platform != "linux", reason="Windows does not let a mapped file shrink")
def test_no_use_of_a_changed_file_gives_a_result_or_ends_the_process(path, t5_path, tmp_path):
    shutil.copy(path, tmp_path / "whole.gguf")
    shutil.copy(t5_path, tmp_path / "t5.gguf")
    done = run_python(tmp_path, ROOT / "tests/support/changed_files.py")
    outcomes = dict(line.split(" -> ") for line in done.stdout.splitlines() if " -> " in line)
    assert done.returncode == -signal.SIGBUS and "loading it again" in outcomes, done.stdout + done.stderr[-3000:]
    assert {outcomes.pop(name) for name in ("making room", "loading it again", "renaming another over it")} == {"done"}
    refused = "' has changed on disk since it was loaded: let any download finish, then load the model again."
    assert len(outcomes) == 19 and not {name: text for name, text in outcomes.items() if refused not in text}
