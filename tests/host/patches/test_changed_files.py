"""A new download over a loaded file, within one prompt. test_server.py has the same between prompts."""

import os
import shutil

import pytest

from support import ROOT, run_python


@pytest.mark.skipif(os.name == "nt", reason="Windows does not let a mapped file shrink")
def test_no_use_of_a_shortened_file_ends_the_process(path, t5_path, tmp_path):
    shutil.copy(path, tmp_path / "whole.gguf")
    shutil.copy(t5_path, tmp_path / "t5.gguf")
    done = run_python(tmp_path, ROOT / "tests/support/shortened_files.py")
    assert done.returncode == 0, done.stdout + done.stderr[-3000:]
    refused = "has changed on disk since it was loaded: let any download finish, then load the model again."
    outcomes = dict(line.split(" -> ") for line in done.stdout.splitlines() if " -> " in line)
    assert outcomes.pop("making room") == outcomes.pop("loading it again") == "done"
    assert outcomes.pop("encoding").startswith(f"'t5.gguf' {refused}")
    assert len(outcomes) == 8 and all(text.startswith(f"'flux.gguf' {refused}") for text in outcomes.values())
