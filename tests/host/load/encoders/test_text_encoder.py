import json
import os

import comfy.clip_model
import comfy.ops
import comfy.sd
import numpy as np
import pytest
import safetensors.torch
import torch

from comfy_sear.bench import models, weights
from comfy_sear.dispatch import Settings
from comfy_sear.gguf import ModelFileError
from comfy_sear.host.load import text_encoder
from support import error, ops, oracle_weights, write_file
from support.encoders import transformers_t5

PROMPT = "a copper pan"


def load(*paths, type="chroma", mmproj=None, on_cpu=False):
    return text_encoder.load([str(path) for path in paths], type, mmproj, on_cpu, Settings())


def expected(values, clip, layers=2, kind="gated-gelu"):
    ids = [token for token, _ in clip.tokenize(PROMPT)["t5xxl"][0]]
    return transformers_t5(values, layers, kind)(input_ids=torch.tensor([ids])).last_hidden_state


@pytest.fixture(scope="module")
def t5_file(module_folder):
    return weights.write_gguf(module_folder("t5") / "t5.gguf", models.miniature_t5(), "Q6_K")


@pytest.fixture(scope="module")
def clip_l(module_folder):
    with open(os.path.join(os.path.dirname(comfy.sd.__file__), "sd1_clip_config.json")) as file:
        template = comfy.clip_model.CLIPTextModel(json.load(file), torch.float32, "meta", comfy.ops.disable_weight_init)
    values = {name: weights.random_dense(name, tuple(t.shape)).half() for name, t in template.state_dict().items()}
    del values["text_projection.weight"]  # as in the published file
    path = module_folder("clip") / "clip_l.safetensors"
    safetensors.torch.save_file(values, path)
    return path


def test_weights_stay_packed_and_the_embedding_gathers_rows(t5_file):
    clip = load(t5_file)
    assert error(clip.encode(PROMPT), expected(oracle_weights(t5_file), clip)) < 1e-5
    assert clip.patcher.model_size() < t5_file.stat().st_size
    assert [op["key"] for op in ops("decode")] == ["Q6_K 512 wide, up to 8 rows, float32"]


def test_24_layers_of_another_width_than_xxl(tmp_path):
    path = weights.write_gguf(tmp_path / "deep.gguf", models.miniature_t5(layers=24), "Q8_0")
    values = oracle_weights(path)
    # Random T5 attention is so sharp that 24 layers would amplify rounding into noise.
    tensors = {name: (value * 0.05 if ".q." in name else value).numpy() for name, value in values.items()}
    clip = load(write_file(tmp_path / "calm.gguf", tensors))
    assert error(clip.encode(PROMPT), expected(oracle_weights(tmp_path / "calm.gguf"), clip, layers=24)) < 1e-5


def test_the_original_t5_without_a_gate(tmp_path):
    shapes = {name.replace("wi_1", "wi"): shape for name, shape in models.miniature_t5().items() if "wi_0" not in name}
    path = weights.write_gguf(tmp_path / "relu.gguf", shapes, "Q4_1")
    clip = load(path, on_cpu=True)
    assert error(clip.encode(PROMPT), expected(oracle_weights(path), clip, kind="relu")) < 1e-5


def test_flux_takes_a_safetensors_clip_beside_the_t5(t5_file, clip_l):
    clip, stock = load(clip_l, t5_file, type="flux"), comfy.sd.load_clip([str(clip_l)])
    text, pooled = clip.encode_from_tokens(clip.tokenize(PROMPT), return_pooled=True)
    assert error(text, expected(oracle_weights(t5_file), clip)) < 1e-5
    assert error(pooled, stock.encode_from_tokens(stock.tokenize(PROMPT), return_pooled="unprojected")[1]) < 1e-5
    assert clip.patcher.model_size() < 1.02 * (t5_file.stat().st_size + clip_l.stat().st_size)


def test_clip_l_as_gguf(t5_file, clip_l, tmp_path):
    values = safetensors.torch.load_file(clip_l)
    tensors = {f"text_encoders.clip_l.transformer.{name}": value.numpy() for name, value in values.items()}
    clip, stock = load(t5_file, write_file(tmp_path / "l.GGUF", tensors, "pig"), type="flux"), load(clip_l)
    got = clip.encode_from_tokens(clip.tokenize(PROMPT), return_pooled=True)[1]
    assert error(got, stock.encode_from_tokens(stock.tokenize(PROMPT), return_pooled="unprojected")[1]) < 1e-5
    assert "clip_l.transformer.text_model.embeddings.token_embedding.weight" in clip.patcher.model.sear_packed.layers

    del tensors["text_encoders.clip_l.transformer.text_model.encoder.layers.3.layer_norm1.bias"]
    with pytest.raises(
        ModelFileError, match=r"'holed.gguf' lacks the tensor 'text_model.encoder.layers.3.layer_norm1.b"
    ):
        load(write_file(tmp_path / "holed.gguf", tensors))
    with pytest.raises(
        ModelFileError, match=r"'clip_l.safetensors' is a second clip_l .* takes clip_l and t5xxl: choose"
    ):
        load(tmp_path / "l.GGUF", clip_l, type="flux")


def test_a_lora_on_the_encoder(t5_file):
    shapes = {name: shape for name, shape in models.miniature_t5().items() if "relative" not in name}
    lora, values = weights.random_lora(shapes, "text_encoders.t5xxl.transformer."), oracle_weights(t5_file)
    clip = load(t5_file)
    adapted = comfy.sd.load_lora_for_models(None, clip, lora, 0, 1.0)[1]
    plain = expected(values, clip)
    for key in (key for key in lora if key.endswith(".alpha")):
        stem = key.removesuffix(".alpha")
        change = (
            lora[f"{stem}.lora_up.weight"].double() @ lora[f"{stem}.lora_down.weight"].double() * float(lora[key]) / 8
        )
        values[stem.removeprefix("text_encoders.t5xxl.transformer.") + ".weight"] += change
    assert error(adapted.encode(PROMPT), expected(values, clip)) < 1e-5 < 0.05 < error(expected(values, clip), plain)
    assert error(clip.encode(PROMPT), plain) < 1e-5


def test_what_cannot_be_loaded_is_refused_by_name(t5_file, clip_l, tmp_path):
    other = write_file(tmp_path / "phi.gguf", {"blk.0.attn_norm.weight": np.ones(2, np.float32)}, "phi3")
    rotated = write_file(
        tmp_path / "rotated.gguf",
        {"enc.blk.0.attn_k.weight": np.ones((2, 2), np.float32)},
        "t5encoder",
        lambda writer: writer.add_uint32("prism.hadamard.version", 1),
    )
    holed = {name: shape for name, shape in models.miniature_t5().items() if "block.1.layer.1.layer_norm" not in name}
    for message, attempt in {
        r"'phi.gguf' has an architecture for which ComfyUI has no text encoder .*phi3": lambda: load(other),
        "'rotated.gguf' holds rotated weights": lambda: load(rotated),
        "'holed.gguf' lacks the T5 tensor 'encoder.block.1.layer.1.layer_norm.weight'": lambda: load(
            weights.write_gguf(tmp_path / "holed.gguf", holed, "Q4_0")
        ),
        "'t5.gguf' is a T5 encoder, and type wan needs UMT5": lambda: load(t5_file, type="wan"),
        "'t5.gguf' is a T5 encoder, which type sdxl does not use": lambda: load(t5_file, clip_l, type="sdxl"),
        "set mmproj to none": lambda: load(t5_file, mmproj="mmproj.gguf"),
    }.items():
        with pytest.raises(ModelFileError, match=message):
            attempt()
