"""Safetensors files are held to what GGUF files are, and may still omit what ComfyUI does not run."""

import dataclasses
import re

import comfy.memory_management
import comfy.model_management
import comfy.sd
import comfy.text_encoders.llama
import comfy.text_encoders.qwen_vl
import comfy.utils
import pytest
import safetensors.torch
import torch
from comfy_extras.nodes_textgen import TextGenerate

from comfy_sear.bench import models, weights
from comfy_sear.gguf import ModelFileError
from comfy_sear.host.load import ltx2, opening
from support import encoders, error
from support.diffusion import FAMILIES, diffusers_shapes, load, sample

pytestmark = pytest.mark.usefixtures("exact_float32", "float32_models")
FLUX = FAMILIES["Flux 1"]


def save(path, shapes, lost=(), metadata=None, prefix=""):
    tensors = {
        prefix + key: weights.random_dense(key, s).half() for key, s in shapes.items() if not key.startswith(lost)
    }
    safetensors.torch.save_file(tensors, path, metadata)
    return path


@pytest.mark.parametrize("name", FAMILIES)
def test_a_whole_file_of_each_family_loads_as_in_the_stock_loader(name, tmp_path, monkeypatch):
    family = FAMILIES[name]
    family.narrow(monkeypatch)
    path = save(tmp_path / "model.safetensors", family.shapes, metadata=family.metadata)
    ours, stock = (model.model_state_dict() for model in (load(path), comfy.sd.load_diffusion_model(str(path))))
    assert ours.keys() == stock.keys() and all(torch.equal(ours[key], stock[key]) for key in stock)


@pytest.mark.parametrize("prefix", ["", "model.diffusion_model."])
@pytest.mark.parametrize(
    "lost", ["double_blocks.1.img_attn.proj.weight", "img_in.weight", "guidance_in.in_layer.weight", "single_blocks.1."]
)
def test_a_diffusion_model_that_lacks_a_tensor(lost, prefix, tmp_path):
    shapes = models.declared_shapes(FLUX.model, **{**FLUX.sizes, "depth": 2, "depth_single_blocks": 3})
    with pytest.raises(ModelFileError, match=f"^'flux.safetensors' lacks the tensor '{re.escape(lost)}") as raised:
        load(save(tmp_path / "flux.safetensors", shapes, lost, prefix=prefix))
    assert "download" not in raised.value.remedy


def test_a_buffer_that_comfyui_only_reserves_is_needed(tmp_path):
    with pytest.raises(ModelFileError, match=r"lacks the tensor 'rope.inv_freq'"):
        load(save(tmp_path / "h3.safetensors", FAMILIES["MiniMax H3"].shapes, "rope.inv_freq"))


def test_a_lost_part_of_a_tensor_that_comfyui_joins(tmp_path):
    shapes = diffusers_shapes("Flux 1")
    load(save(tmp_path / "whole.safetensors", shapes))
    with pytest.raises(ModelFileError, match=r"lacks one of the tensors that make up 'double_blocks.0.img_attn.qkv.b"):
        load(save(tmp_path / "flux.safetensors", shapes, "transformer_blocks.0.attn.to_k.bias"))


def test_ltx_2_without_its_config_or_its_connectors(tmp_path, monkeypatch):
    family = FAMILIES["LTX 2"]
    path = save(tmp_path / "ltx.safetensors", family.shapes, prefix="model.diffusion_model.")
    with pytest.raises(ModelFileError, match=r"^'ltx\.safetensors' is an LTX 2 model .* lacks the key 'config'"):
        load(path)
    whole = save(tmp_path / "whole.safetensors", family.shapes, metadata=family.metadata)
    monkeypatch.setattr(ltx2, "_RELEASED_WIDTHS", {key: family.shapes[key] for key in ltx2._RELEASED_WIDTHS})
    monkeypatch.setattr(ltx2, "_RELEASED", family.config)
    assert torch.equal(sample(load(path), family), sample(comfy.sd.load_diffusion_model(str(whole)), family))

    bare = load(save(tmp_path / "bare.safetensors", family.shapes, ltx2._CONNECTORS, family.metadata))
    with pytest.raises(ModelFileError, match="lacks LTX 2's text connectors"):
        sample(bare, family)
    assert sample(bare, dataclasses.replace(family, conditioning={}, text_width=256)).isfinite().all()


def test_clip_l_needs_all_but_its_projection(clip_shapes, tmp_path):
    path, lost = save(tmp_path / "l.safetensors", clip_shapes), "text_model.encoder.layers.1.self_attn.v_proj.weight"
    assert torch.equal(encoders.load(path).encode("a pan"), comfy.sd.load_clip([str(path)]).encode("a pan"))
    with pytest.raises(ModelFileError, match=f"^'lacking.safetensors' lacks the tensor '{lost}'"):
        encoders.load(save(tmp_path / "lacking.safetensors", clip_shapes, lost))
    with pytest.raises(ModelFileError, match=r"^'l.safetensors' is a second clip_l .* flux takes clip_l and t5xxl: ch"):
        encoders.load(path, path, type="flux")


def test_an_encoder_without_its_tower_and_its_head_encodes_and_says_what_it_cannot_do(tmp_path, monkeypatch):
    host = comfy.text_encoders.llama
    sizes = {"hidden_size": 512, "num_hidden_layers": 1, "intermediate_size": 64, "num_attention_heads": 4}
    config, tower = host.Qwen25_7BVLI_Config, comfy.text_encoders.qwen_vl.Qwen2VLVisionTransformer
    monkeypatch.setattr(config, "stop_tokens", [], raising=False)
    monkeypatch.setattr(host, "Qwen25_7BVLI_Config", lambda **_: config(**sizes, lm_head=True))
    monkeypatch.setattr(host.qwen_vl, "Qwen2VLVisionTransformer", lambda **given: tower(**given, num_layers=1))
    shapes = models.declared_shapes(host.Qwen25_7BVLI, {})
    path = save(tmp_path / "qwen.safetensors", shapes, ("visual.", "model.lm_head."))
    ours, stock = encoders.load(path, type="qwen_image"), comfy.sd.load_clip([str(path)])
    assert error(ours.encode("a pan"), stock.encode("a pan")) == 0
    picture, greedy = encoders.picture(56, 56), {"sampling_mode": "off"}
    with pytest.raises(ModelFileError, match=r"^'qwen\.safetensors' cannot read images"):
        ours.encode_from_tokens(ours.tokenize("a pan", images=[picture]))
    with pytest.raises(ModelFileError, match=r"^'qwen\.safetensors' cannot generate text.*'lm_head.weight'"):
        TextGenerate.execute(ours, "a pan", 1, greedy)
    with pytest.raises(ModelFileError, match="got image input, which ComfyUI does not pass to this model: disconnect"):
        TextGenerate.execute(ours, "a pan", 1, greedy, image=picture)
    with pytest.raises(ModelFileError, match=r"lacks the tensor 'visual\.merger"):
        encoders.load(save(tmp_path / "torn.safetensors", shapes, "visual.merger."), type="qwen_image")


def test_without_an_offload_stream_dynamic_vram_is_not_sent_to_the_disk(tmp_path, monkeypatch):
    def tagged(path, **_):
        tensors = safetensors.torch.load_file(path)
        tensors["w"].untyped_storage()._comfy_tensor_file_slice = "as the host's reader for dynamic VRAM leaves it"
        return tensors, {}

    monkeypatch.setattr(comfy.memory_management, "aimdo_enabled", True)
    monkeypatch.setattr(comfy.utils, "load_torch_file", tagged)
    file = opening.open_plain(str(save(tmp_path / "m.safetensors", {"w": (4,)})))
    for streams in (0, 2):
        monkeypatch.setattr(comfy.model_management, "NUM_STREAMS", streams)
        assert hasattr(opening.read_plain(file)[0]["w"].untyped_storage(), "_comfy_tensor_file_slice") == bool(streams)
