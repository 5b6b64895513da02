"""Packed weights under the shortcuts and tags that ComfyUI gained after 0.33."""

import json
import sys
import types

import comfy.ldm.flux.layers
import comfy.memory_management
import comfy.model_management
import comfy.ops
import comfy.sd
import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from comfy_kitchen.tensor import QuantizedTensor

from comfy_sear.dispatch import Settings
from comfy_sear.gguf import GGUFFile, ModelFileError
from comfy_sear.host.load import diffusion, text_encoder
from comfy_sear.host.packed import tensor
from support import DEVICE, error, later_host, noise, write_file
from support.patching import LAYER, LORA, T5_LORA, adapt, run

CONFIG = "double_blocks.0.comfy_attention.config"
CHOICE = [{"attention": "comfy_kitchen_sol", "tau": 1.5, "note": "größe"}]


def gathered(*weights):
    """As dynamic VRAM holds them, side by side in one buffer."""
    memory = comfy.memory_management
    buffer = torch.empty(memory.vram_aligned_size(list(weights)), dtype=torch.uint8)
    return memory.interpret_gathered_like(weights, buffer)


def test_neighbouring_weights_are_never_joined(ours):
    block = ours.model.diffusion_model.double_blocks[0]
    pair = block.img_attn.qkv.weight, block.img_attn.proj.weight
    stock = (QuantizedTensor.from_float(weight.float(), "TensorWiseINT8Layout", per_channel=True) for weight in pair)
    assert later_host.may_join(gathered(*stock))
    assert all(map(tensor.is_packed, gathered(*pair))) and not later_host.may_join(gathered(*pair))


@pytest.mark.parametrize("shortcut", [comfy.ops.linear_input_act, later_host.linear_input_act])
def test_a_lora_survives_an_activation_that_the_host_would_fold_into_the_layer(ours, twin, shortcut):
    x, results = noise(3, 1280), []
    for patcher in (adapt(ours, LORA), adapt(twin, LORA), twin):
        comfy.model_management.load_models_gpu([patcher])
        results.append(shortcut(patcher.model.get_submodule(LAYER), x, "gelu_tanh"))
    assert error(results[0], results[1]) < 1e-5 < 1e-2 < error(results[2], results[1])


def test_a_bare_weight_leaves_the_activation_to_the_host(ours):
    weight = ours.model.get_submodule(LAYER).weight
    if not hasattr(weight, "linear_input_act"):
        pytest.skip("needs a later comfy-kitchen")
    assert weight.linear_input_act(noise(3, 1280), input_act="gelu_tanh") is NotImplemented


def test_rows_of_an_offloaded_table_are_decoded_without_the_rest(our_clip, t5_values, monkeypatch):
    table, ids = our_clip.cond_stage_model.t5xxl.transformer.shared, torch.tensor([[5, 32000, 5]], device=DEVICE)
    rows, decode = [], tensor._decode
    monkeypatch.setattr(tensor, "_decode", lambda raw, *rest: rows.append(len(raw)) or decode(raw, *rest))
    got = table.host_rows(ids, out_dtype=torch.float32)
    assert got.device == DEVICE and rows == [3]
    assert torch.equal(got.cpu(), F.embedding(ids.cpu(), t5_values["shared.weight"]))
    comfy.sd.load_lora_for_models(None, our_clip, T5_LORA, 0, 1)[1].load_model()
    assert torch.equal(table.host_rows(ids, torch.float32), table(ids, torch.float32)) and error(table(ids), got) > 1e-3


def sources_seen(monkeypatch, function):
    """The files that the host finds named in the state dicts that this function of comfy.sd is given."""
    seen, original = set(), getattr(comfy.sd, function)

    def spy(given, **options):
        seen.update(*map(later_host.sources, given if isinstance(given, list) else [given]))
        return original(given, **options)

    monkeypatch.setitem(sys.modules, "comfy.storage", types.SimpleNamespace(annotate_state_dict=later_host.annotate))
    monkeypatch.setattr(comfy.sd, function, spy)
    return seen


def test_a_diffusion_model_names_its_file_for_streaming_from_a_fast_disk(path, monkeypatch):
    seen = sources_seen(monkeypatch, "load_diffusion_model_state_dict")
    diffusion.load(str(path), Settings())
    assert seen == {str(path)}


def test_an_encoder_names_each_of_its_shards(tmp_path, t5_values, monkeypatch):
    seen = sources_seen(monkeypatch, "load_text_encoder_state_dicts")
    shards = write_file(tmp_path / "t5.gguf", t5_values, split_max_tensors=12).parent.glob("t5-*")
    shards = sorted(map(str, shards))
    text_encoder.load(shards[:1], "chroma", None, False, Settings())
    assert len(shards) > 1 and seen == set(shards)


def with_choice(path, target, stored):
    file, encoded = GGUFFile(path), np.frombuffer(json.dumps(CHOICE, ensure_ascii=False).encode(), np.uint8)
    tensors = {
        name: (file.raw(name).numpy().reshape(*info.shape[:-1], -1), info.type.name)
        for name, info in file.tensors.items()
    }
    return str(write_file(target, tensors | {CONFIG: stored(encoded)}))


@pytest.mark.parametrize("kind", ["safetensors", np.int8, np.float16, np.float32])
def test_a_checkpoints_choice_of_attention_reaches_its_block(path, values, ours, tmp_path, monkeypatch, kind):
    if kind == "safetensors":
        encoded = torch.tensor([*json.dumps(CHOICE).encode()], dtype=torch.uint8)
        safetensors.torch.save_file(values | {CONFIG: encoded}, target := str(tmp_path / "flux.safetensors"))
    else:
        target = with_choice(path, tmp_path / "flux.gguf", lambda encoded: encoded.astype(kind))
    assert error(run(diffusion.load(target, Settings())), run(ours)) < 1e-5  # a host without the choice ignores it

    block = comfy.ldm.flux.layers.DoubleStreamBlock
    build = block.__init__

    def with_child(self, *args, **kwargs):
        build(self, *args, **kwargs)
        self.comfy_attention = later_host.AttentionChoice()

    monkeypatch.setattr(block, "__init__", with_child)
    assert diffusion.load(target, Settings()).model.diffusion_model.double_blocks[0].comfy_attention.config == CHOICE


def test_a_choice_that_a_converter_has_rounded_is_refused(path, tmp_path):
    target = with_choice(path, tmp_path / "flux.gguf", lambda encoded: encoded.astype(np.float32) * 0.99)
    with pytest.raises(ModelFileError, match=f"has a damaged choice of attention in the tensor '{CONFIG}'"):
        diffusion.load(target, Settings())
