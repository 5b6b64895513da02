"""Text encoders that `comfy-sear quantize` has made, against llama.cpp's conversion of the same weights."""

import copy
import importlib.util
import os
import sys

import gguf
import pytest
import safetensors.torch
import torch

from support import converted, error, slow
from support.encoders import last_hidden, load
from support.making import quantised, save, types

INCUMBENT = os.environ.get("SEAR_INCUMBENT")
pytestmark = [converted.needs_converter, pytest.mark.usefixtures("exact_float32", "made")]
TOKENIZERS = {"umt5": converted.umt5_pieces, "gemma3-4b": converted.gemma_pieces}


@pytest.fixture
def model(made, name, tmp_path, monkeypatch):
    """A safetensors file has no settings, so this Gemma has those that ComfyUI assumes."""
    if name != "gemma3-4b":
        return made(name)
    (kind, config), *tokenizer = copy.deepcopy(converted.RECIPES[name])
    config["text_config"] |= {"head_dim": 256, "query_pre_attn_scalar": 256, "sliding_window": 1024}
    config["text_config"]["rope_parameters"]["full_attention"]["factor"] = 8.0
    monkeypatch.setitem(converted.RECIPES, name, ((kind, config), *tokenizer))
    return converted.miniature(tmp_path, name)


def as_comfyui_ships_it(model, name, folder):
    tensors = safetensors.torch.load_file(model.source / "model.safetensors")
    tensors = {key.removeprefix("language_model.").removeprefix("vision_tower."): each for key, each in tensors.items()}
    if name in TOKENIZERS:
        tensors["spiece_model"] = torch.frombuffer(bytearray(TOKENIZERS[name]()), dtype=torch.uint8)
    return save(folder / "in.safetensors", tensors)


def encoded(path, name):
    clip = load(path, type="wan" if name == "umt5" else "stable_diffusion")
    return clip.encode_from_tokens(clip.tokenize("a copper pan")) if name == "umt5" else last_hidden(clip)


@pytest.mark.parametrize("name", ["umt5", slow("gemma3-4b"), slow("qwen2.5-vl"), slow("qwen3.5")])
def test_from_safetensors_and_from_a_wider_gguf(model, name, tmp_path):
    expected, source = encoded(model.path, name), as_comfyui_ships_it(model, name, tmp_path)
    assert error(encoded(quantised(source, "--type", "BF16"), name), expected) < 1e-4  # which holds these weights
    (wider := tmp_path / "wider.gguf").symlink_to(model.path)
    for given in (source, wider):
        path = quantised(given, "--type", "Q5_1", name=f"from-{given.stem}.gguf")
        assert "Q5_1" in types(path).values() and 0 < error(encoded(path, name), expected) < 0.25


@pytest.mark.skipif(not INCUMBENT, reason="needs SEAR_INCUMBENT to name a ComfyUI-GGUF checkout")
@pytest.mark.parametrize("name", ["umt5", "qwen3-vl-4b", "gemma3-4b"])
def test_comfyui_gguf_hands_comfyui_the_same_tensors(made, name, tmp_path, monkeypatch):
    spec = importlib.util.spec_from_file_location("incumbent", f"{INCUMBENT}/__init__.py")
    monkeypatch.setitem(sys.modules, "incumbent", importlib.util.module_from_spec(spec))
    loader, dequant = (importlib.import_module(f"incumbent.{each}") for each in ("loader", "dequant"))
    path = quantised(as_comfyui_ships_it(made(name), name, tmp_path), "--type", "Q5_1")
    theirs = loader.gguf_clip_loader(str(path))
    expected = {each.name: each for each in gguf.GGUFReader(path).tensors}
    assert theirs.keys() == expected.keys()
    for key, value in theirs.items():
        if key == "spiece_model":
            assert value.numpy().tobytes() == TOKENIZERS[name]()
        else:
            decoded = torch.tensor(gguf.dequantize(expected[key].data, expected[key].tensor_type))
            assert error(dequant.dequantize_tensor(value, torch.float32).flatten(), decoded.flatten()) < 2e-3, key
