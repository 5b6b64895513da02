"""The optional layouts of converters. Each must equal the plain file."""

import gguf
import numpy as np
import pytest
import safetensors.torch
import torch

from comfy_sear.bench import models, weights
from comfy_sear.dispatch import Settings
from comfy_sear.gguf import GGUFFile
from comfy_sear.gguf.inspection import inspect
from comfy_sear.host.load.language import LanguageClip
from support import converted, language, write_file
from support.encoders import last_hidden, load
from support.generation import teacher_forced


def stored(path):
    return {tensor.name: (tensor.data, tensor.tensor_type.name) for tensor in gguf.GGUFReader(path).tensors}


def with_keys_of(path):
    def configure(writer):
        for key, field in gguf.GGUFReader(path).fields.items():
            if not key.startswith(("GGUF.", "general.architecture")):
                writer.add_key_value(key, field.contents(), *field.types)

    return configure


@converted.needs_converter
@pytest.mark.parametrize("name", ["qwen2.5-vl", "qwen3.5", "ministral", "gemma3-4b", "gemma4-e2b"])
def test_an_encoder_that_llama_cpp_wrote_with_fused_q_k_and_v(name, made, tmp_path):
    plain, fused = made(name).path, converted.miniature(tmp_path, name, fuse_qkv=True).path
    assert len(GGUFFile(fused).tensors) < len(GGUFFile(plain).tensors)
    assert inspect(str(fused))["contents"] == inspect(str(plain))["contents"] and not inspect(str(fused))["fault"]
    ours, expected = (load(path).cond_stage_model.state_dict() for path in (fused, plain))
    assert ours.keys() == expected.keys() and all(torch.equal(ours[key], expected[key]) for key in ours)


@pytest.mark.parametrize("architecture", ["llama", "qwen2", "qwen35"])
def test_a_language_model_with_fused_q_k_and_v(architecture, tmp_path):
    plain, _ = language.miniature(tmp_path, architecture, type_name="Q8_0")
    tensors = stored(plain)
    for name in [name for name in tensors if ".attn_q." in name]:
        parts = [tensors.pop(name.replace("attn_q", f"attn_{part}")) for part in "qkv"]
        tensors[name.replace("attn_q", "attn_qkv")] = np.concatenate([part[0] for part in parts]), parts[0][1]
    fused = write_file(tmp_path / "fused.gguf", tensors, architecture, with_keys_of(plain))
    engines = (LanguageClip(str(path), "auto", Settings(backend="torch")).engine for path in (fused, plain))
    assert torch.equal(*(teacher_forced(engine, [5, 9, 200, 31], 3) for engine in engines))


def encoded(clip):
    return clip.encode_from_tokens(clip.tokenize("a copper pan"), return_pooled=True)


def test_a_checkpoint_that_holds_two_encoders(clip_shapes, tmp_path):
    t5_shapes = models.miniature_t5(layers=1)
    clip_l, t5 = (
        weights.write_gguf(tmp_path / n, s, "Q8_0") for n, s in (("l.gguf", clip_shapes), ("t5.gguf", t5_shapes))
    )
    tensors = {"model.diffusion_model.img_in.weight": np.ones((2, 2), np.float32)}
    for name, path in (("clip_l", clip_l), ("t5xxl", t5)):
        tensors |= {f"text_encoders.{name}.transformer.{key}": value for key, value in stored(path).items()}
    both = write_file(tmp_path / "all.gguf", tensors | {"text_encoders.clip_l.logit_scale": np.ones(1, np.float32)})
    expected = encoded(load(clip_l, t5, type="flux"))
    for files in ([both], [both, both], [t5, both]):
        assert all(map(torch.equal, encoded(load(*files, type="flux")), expected))
    assert inspect(str(both))["fault"] is None
    assert torch.equal(encoded(load(both, type="chroma"))[0], encoded(load(t5, type="chroma"))[0])


@pytest.mark.parametrize("prefix", ["cond_stage_model.transformer.", "conditioner.embedders.0.transformer.", None])
@pytest.mark.parametrize("suffix", ["gguf", "safetensors"])
def test_clip_inside_a_checkpoint_or_without_its_prefix(suffix, prefix, clip_shapes, tmp_path):
    values = {key: weights.random_dense(key, shape).half() for key, shape in clip_shapes.items()}
    renamed = {prefix + key if prefix else key.removeprefix("text_model."): value for key, value in values.items()}
    write = write_file if suffix == "gguf" else lambda path, tensors: safetensors.torch.save_file(tensors, path) or path
    ours, plain = (load(write(tmp_path / f"{n}.{suffix}", tensors)) for n, tensors in (("a", renamed), ("b", values)))
    assert torch.equal(encoded(ours)[0], encoded(plain)[0])


@converted.needs_converter
@pytest.mark.parametrize("part", ["model", "model.language_model"])
def test_an_encoder_under_its_base_models_names(part, made, tmp_path):
    model = made("qwen3-vl-4b")
    text = {key: value for key, value in model.twin.get_submodule(part).state_dict().items() if "visual" not in key}
    base = write_file(tmp_path / "base.gguf", text, "qwen3vl")
    whole = write_file(tmp_path / "whole.gguf", {f"model.{key}": value for key, value in text.items()}, "qwen3vl")
    assert inspect(str(base))["contents"] == inspect(str(whole))["contents"]
    assert torch.equal(last_hidden(load(base)), last_hidden(load(whole)))
