"""LTX 2.5's Gemma 4 and its projection, in one file or two."""

import functools

import comfy.text_encoders.gemma4
import comfy.text_encoders.lt
import gguf
import numpy as np
import pytest
import safetensors.torch
import torch

from comfy_sear.dispatch import Settings
from comfy_sear.gguf import GGUFFile, ModelFileError
from comfy_sear.host.load import text_encoder
from comfy_sear.host.packed.tensor import is_packed
from support import converted, error, noise, oracle_weights, write_file
from support.encoders import IDS, load, rewritten, tokens_of, with_host_names

pytestmark = [converted.needs_converter, pytest.mark.usefixtures("exact_float32")]
HAS_LTX_2_5 = hasattr(comfy.text_encoders.lt, "ltxav_gemma4_tokenizer")
WIDTH, LAYERS, OUTPUTS = 3840, 4, {"video": 64, "audio": 32}
PREFIX = "text_embedding_projection."


@pytest.fixture(scope="module")
def files(made, module_folder):
    model, folder, projection = made("gemma4-12b"), module_folder("ltx"), {}
    for seed, (name, rows) in enumerate(OUTPUTS.items()):
        values = noise(rows, WIDTH * (LAYERS + 1), seed=seed).cpu().numpy()
        packed = gguf.quantize(values, gguf.GGMLQuantizationType.Q8_0)
        projection[f"{PREFIX}{name}_aggregate_embed.weight"] = packed, "Q8_0"
        projection[f"{PREFIX}{name}_aggregate_embed.bias"] = values[:, 0].copy()
    tokenizer = {"tokenizer_json": np.frombuffer(converted.gemma4_tokenizer().to_str().encode(), np.int8)}
    alone = write_file(folder / "projection.gguf", projection)
    safetensors.torch.save_file(oracle_weights(alone), folder / "projection.safetensors")
    return {
        "llama.cpp's names": [rewritten(model.path, folder / "converted.gguf", **projection, **tokenizer)],
        "ComfyUI's names": [with_host_names(model, folder / "plain.gguf", "gemma4", **projection, **tokenizer)],
        "a GGUF projection": [alone, model.path],
        "a safetensors projection": [model.path, folder / "projection.safetensors"],
    }


ONE_FILE = ["llama.cpp's names", "ComfyUI's names"]


@pytest.mark.parametrize("name", ONE_FILE)
def test_the_host_is_shown_the_projection(files, name):
    shown = text_encoder._part(GGUFFile(files[name][0]), "ltxv", Settings()).shown()
    expected = oracle_weights(files["a GGUF projection"][0])
    assert all(error(shown[key].float(), value) < 1e-2 for key, value in expected.items())
    assert comfy.text_encoders.lt.sd_detect([shown])["text_projection_type"] == "dual_linear"


@pytest.mark.skipif(HAS_LTX_2_5, reason="needs a ComfyUI from before LTX 2.5")
@pytest.mark.parametrize("name", [*ONE_FILE, "a GGUF projection"])
def test_a_host_without_ltx_2_5_is_told_to_update(files, name):
    with pytest.raises(ModelFileError, match=r"(would leave out|needs a ComfyUI that has LTX 2.5): update ComfyUI"):
        load(*files[name], type="ltxv")


@pytest.mark.skipif(not HAS_LTX_2_5, reason="needs ComfyUI 0.32 or later")
@pytest.mark.parametrize("name", [*ONE_FILE, "a GGUF projection", "a safetensors projection"])
def test_the_conditioning_is_projected(made, files, name, monkeypatch):
    host = comfy.text_encoders.gemma4  # which sizes the projection for the released depth
    monkeypatch.setattr(host, "Gemma4_12B_Config", functools.partial(host.Gemma4_12B_Config, num_hidden_layers=LAYERS))
    clip, ids = load(*files[name], type="ltxv"), IDS[:8]  # within the miniature's window, which a file may not state
    got = clip.encode_from_tokens(tokens_of(clip, ids))

    hidden = torch.stack(made("gemma4-12b").twin(torch.tensor([ids]), output_hidden_states=True).hidden_states, 1)
    stock = comfy.text_encoders.lt.DualLinearProjection(WIDTH * (LAYERS + 1), *OUTPUTS.values(), operations=torch.nn)
    values = oracle_weights(files["a GGUF projection"][0])
    stock.load_state_dict({key.removeprefix(PREFIX): value for key, value in values.items()})
    assert error(got, stock(hidden)) < 1e-4
    layer = clip.cond_stage_model.text_embedding_projection.video_aggregate_embed
    assert is_packed(layer.weight) == ("safetensors" not in name)
