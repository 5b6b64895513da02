"""What holds for every command."""

import pytest

from comfy_sear.cli import main
from support.making import dense, save, stranger
from support.running import picture, write


@pytest.fixture
def home(tmp_path, monkeypatch):
    (home := tmp_path / "home").mkdir()
    monkeypatch.chdir(tmp_path)
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(home))
    return home


def test_a_tilde_that_the_shell_has_left_is_the_home_folder(home, capsys):
    save(home / "in.safetensors", dense(stranger()))
    assert main(["quantize", "~/in.safetensors", "~/out.gguf", "--type", "BF16"]) == 0 and (home / "out.gguf").exists()
    capsys.readouterr()
    main(["inspect", "~/out.gguf"])
    assert "17 tensors" in capsys.readouterr().out
    assert main(["quantize", "~/in.safetensors", "b.gguf", "--type", "Q8_0", "--imatrix=~/out.gguf"]) == 1
    assert "is not an imatrix file" in capsys.readouterr().err
    assert main(["bench", "vae", "--json=~/a.json", "--chart=~/a.svg", "--file=~/absent"]) == 1
    assert f"cannot read {home / 'absent'}" in capsys.readouterr().err


@pytest.mark.parametrize(
    "words, cause",
    [
        (["run", "a.json", "--csv", "~$rows.csv"], "rows.csv cannot be read"),
        (["run", "absent.json", "--out", "~drafts"], "absent.json cannot be read"),
        (["compare", "absent.json", "--out", "~drafts"], "absent.json cannot be read"),
    ],
)
def test_a_name_may_begin_with_a_tilde(home, capsys, words, cause):
    write(home.with_name("a.json"), **picture())
    assert main(words) == 1 and cause in capsys.readouterr().err


@pytest.mark.parametrize("words", [["doctor"], ["bench"], ["inspect", "a.gguf"]])
def test_ctrl_c_ends_a_command_without_a_traceback(words, monkeypatch, capsys):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    for name in ("headless.locate.find_base", "headless.locate.require_comfyui", "gguf.inspection.inspect"):
        monkeypatch.setattr(f"comfy_sear.{name}", interrupt)
    try:
        status = main(words)
    except KeyboardInterrupt:  # which would end pytest too
        status = None
    assert status == 130 and capsys.readouterr().err == "comfy-sear: interrupted\n"
