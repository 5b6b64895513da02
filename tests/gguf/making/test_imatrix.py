"""Imatrix files, to and from llama.cpp's own programs."""

import shutil
import subprocess

import gguf
import pytest
import torch

from comfy_sear.gguf.making import imatrix
from support import ROOT, error, ggml, language
from support.making import command, dense, quantised, save, stranger

needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-imatrix"), reason="needs llama.cpp's programs on PATH")
LAYER = "blk.0.ffn_down.weight"


def llama(program, *words):
    done = subprocess.run([f"llama-{program}", *map(str, words)], capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stderr[-2000:]


def stored(path, name=LAYER):
    return next(each for each in gguf.GGUFReader(path).tensors if each.name == name).data.tobytes()


@pytest.fixture
def model(tmp_path):
    return language.miniature(tmp_path, "qwen3", type_name="F16", width=256, ffn=256, heads=2, layers=1)[0]


@needs_llama_cpp
def test_both_of_llama_imatrixs_formats_are_read_and_llama_cpp_runs_the_result(model, tmp_path, capsys):
    text = ("-f", ROOT / "LICENSE", "-c", 64, "--chunks", 2, "-t", 1)
    for form in ("gguf", "dat"):
        llama("imatrix", "-m", model, *text, "--output-format", form, "-o", tmp_path / f"imatrix.{form}")
    new, old = (imatrix.read(str(tmp_path / f"imatrix.{form}")).layers[LAYER] for form in ("gguf", "dat"))
    assert new.rows == 128 and error(old.squares / old.rows, new.squares / new.rows) < 1e-5
    path = quantised(model, "--type", "Q4_K", "--imatrix", tmp_path / "imatrix.gguf")
    assert "7 of the 7 quantised tensors had importance" in capsys.readouterr().out
    llama("perplexity", "-m", path, *text)


@needs_llama_cpp
def test_llama_quantize_uses_our_file(model, tmp_path):
    squares = torch.rand(256, generator=torch.Generator().manual_seed(0)).square()
    path = imatrix.write(tmp_path / "imatrix.gguf", {LAYER: imatrix.Inputs(64 * squares, 64)}, 2)
    llama("quantize", "--pure", "--imatrix", path, model, tmp_path / "theirs.gguf", "Q4_K_S", 1)
    weight = torch.frombuffer(bytearray(stored(model)), dtype=torch.float16).view(256, 256)
    plain, weighted = (ggml.quantize(weight, "Q4_K", each).numpy().tobytes() for each in (None, squares))
    assert stored(tmp_path / "theirs.gguf") == weighted != plain


@pytest.mark.parametrize(
    ("name", "squares", "words"),
    [
        ("other.weight", torch.ones(256), "has importance for none of the model's layers"),
        ("tower.0.grow.weight", torch.ones(128), "gives 'tower.0.grow.weight' 128 inputs, and the model gives it 256"),
        ("tower.0.grow.weight", torch.full((256,), torch.nan), "is negative or not finite"),
    ],
)
def test_another_models_importance_is_refused(name, squares, words, tmp_path, capsys):
    source, out = save(tmp_path / "in.safetensors", dense(stranger())), tmp_path / "out.gguf"
    path = imatrix.write(tmp_path / "imatrix.gguf", {name: imatrix.Inputs(squares, 1)}, 1)
    assert command(source, out, "--type", "Q4_0", "--imatrix", path) == 1 and words in capsys.readouterr().err
    for wrong in (source, quantised(source, name="model.gguf")):
        assert command(source, out, "--type", "Q4_0", "--imatrix", wrong) == 1
        assert f"'{wrong.name}' " in capsys.readouterr().err and not out.exists()
