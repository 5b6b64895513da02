"""Each family of diffusion models, stored as converters store it, against the stock loader on gguf-py's values."""

import dataclasses
import json
import math

import comfy.sd
import comfy.utils
import pytest
import safetensors.torch
import torch

from comfy_sear.bench import models, weights
from comfy_sear.gguf import GGUFFile, ModelFileError
from comfy_sear.host.load.common import SMALL_BYTES
from comfy_sear.host.packed.tensor import is_packed
from support import error
from support.diffusion import (
    DIFFUSERS_NAMES,
    FAMILIES,
    FULL_WIDTH,
    diffusers_shapes,
    load,
    quantised,
    sample,
    twin,
    twin_weights,
    write_careless,
    write_flattened,
    write_sparse,
)
from support.workflows import node, sampler

pytestmark = pytest.mark.usefixtures("exact_float32", "float32_models")
PREFIX = "model.diffusion_model."
SIZE = {"width": 64, "height": 64, "batch_size": 1}


def packed_keys(model):
    return {key for key, weight in model.model.diffusion_model.named_parameters() if is_packed(weight)}


def assert_matches_twin(path, family, prefix=""):
    ours, stock = load(path), twin(path, family, prefix)
    assert type(ours.model.model_config).__name__ == family.host and packed_keys(ours)
    assert error(sample(ours, family), sample(stock, family)) < 1e-5
    return ours, stock


@pytest.mark.parametrize("name", FAMILIES)
def test_a_file_with_no_label_and_ggml_shapes_and_nothing_spared_matches_its_twin(name, tmp_path, monkeypatch):
    family = FAMILIES[name]
    family.narrow(monkeypatch)
    ours, stock = assert_matches_twin(write_careless(tmp_path / "model.gguf", family), family)
    own, expected = (dict(m.model.diffusion_model.state_dict(keep_vars=True)) for m in (ours, stock))
    for key in expected.keys() - packed_keys(ours):  # also those that this input does not reach
        assert torch.equal(own[key].cpu(), expected[key].cpu()), key


@pytest.mark.slow
@pytest.mark.parametrize("name", FULL_WIDTH)
def test_the_same_at_the_widths_that_the_host_fixes(name, tmp_path):
    assert_matches_twin(write_careless(tmp_path / "model.gguf", FULL_WIDTH[name]), FULL_WIDTH[name])


@pytest.mark.parametrize("name", ["SD 1.5", "SDXL"])
def test_flattened_convolutions_and_linears_stay_packed_and_take_a_lora(name, tmp_path, monkeypatch):
    family = FAMILIES[name]
    family.narrow(monkeypatch)
    path = write_flattened(tmp_path / "model.gguf", family, PREFIX)
    ours, stock = assert_matches_twin(path, family, PREFIX)
    large = {i.name.removeprefix(PREFIX): i for i in GGUFFile(path).tensors.values() if i.nbytes > SMALL_BYTES}
    assert packed_keys(ours) == large.keys()
    assert {len(info.shape) for info in large.values() if info.shape[-1] % 256} == {2, 4}
    saved = sum(4 * math.prod(info.shape) - info.nbytes for info in large.values())
    assert ours.model_size() == stock.model_size() - saved

    lora = weights.random_lora({key: (info.shape[0], math.prod(info.shape[1:])) for key, info in large.items()})
    adapted = [sample(comfy.sd.load_lora_for_models(model, None, lora, 1, 0)[0], family) for model in (ours, stock)]
    assert error(*adapted) < 1e-5 and error(adapted[0], sample(ours, family)) > 0.02


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "write", "latent", "bound"),
    [
        (FULL_WIDTH["SD 1.5"], write_flattened, node("EmptyLatentImage", **SIZE), 5e-3),  # convolves in TF32
        (FAMILIES["Wan"], write_careless, node("EmptyHunyuanLatentVideo", **SIZE, length=5), 1e-5),
    ],
    ids=["flattened", "careless"],
)
def test_such_files_under_dynamic_vram(server, family, write, latent, bound):
    path = write(server.place("diffusion_models", f"stored-{family.host}.gguf"), family)
    safetensors.torch.save_file(twin_weights(path, family.shapes), path.with_suffix(".safetensors"))
    ours = node("SearLoadDiffusionModel", unet_name=path.name)
    stock = node("UNETLoader", unet_name=f"{path.stem}.safetensors", weight_dtype="default")
    results = [server.compute(sampler(model, family.text_width, latent))[0] for model in (ours, stock)]
    assert error(*results) < bound


@pytest.mark.parametrize("name", DIFFUSERS_NAMES)
def test_separate_q_k_and_v_are_joined_packed_or_decoded_if_their_types_differ(name, tmp_path, caplog):
    family, shapes = FAMILIES[name], diffusers_shapes(name)
    types = {"transformer_blocks.0.attn.to_v.weight": "Q6_K", "transformer_blocks.0.attn.to_k.bias": "Q8_0"}
    path = weights.write_gguf(tmp_path / "model.gguf", shapes, "Q4_K", other_types=types)
    with caplog.at_level("INFO"):
        ours = load(path)
    stock = comfy.sd.load_diffusion_model_state_dict(twin_weights(path, shapes))
    assert error(sample(ours, family), sample(stock, family)) < 1e-5
    joined = {key for key in family.shapes if key.endswith(("qkv.weight", "linear1.weight"))}
    assert len(joined - packed_keys(ours)) == 1 and "cannot stay packed: 1, which take" in caplog.text


@pytest.mark.parametrize(
    ("lost", "message"),
    [
        ("to_k.weight", "lacks the tensor 'transformer_blocks.0.attn.to_k.weight'"),
        ("to_k.bias", "lacks one of the tensors that make up 'double_blocks.0.img_attn.qkv.bias'"),
        ("to_v.bias", r"'double_blocks.0.img_attn.qkv.bias' has shape \[512\] instead of \[768\]"),
    ],
)
def test_a_lost_part_of_a_joined_tensor_is_not_filled_from_stale_memory(lost, message, tmp_path):
    shapes = diffusers_shapes("Flux 1")
    del shapes[f"transformer_blocks.0.attn.{lost}"]
    with pytest.raises(ModelFileError, match=message):
        load(weights.write_gguf(tmp_path / "model.gguf", shapes, "Q4_K"))


def test_tensors_that_h3_computes_in_float32_stay_so_in_a_bf16_model(tmp_path, bf16_models):
    family = FAMILIES["MiniMax H3"]
    path = write_careless(tmp_path / "model.gguf", family)
    own, expected = (dict(m.model.diffusion_model.named_parameters()) | dict(m.model.diffusion_model.named_buffers())
                     for m in (load(path), twin(path, family)))  # fmt: skip
    assert {key: value.dtype for key, value in own.items()} == {key: value.dtype for key, value in expected.items()}
    assert own["blocks.0.attn.q_norm.weight"].dtype == torch.bfloat16
    assert torch.equal(own["adaln_t_table"], twin_weights(path, family.shapes)["adaln_t_table"])


def test_ltx_2_of_an_unknown_size_needs_its_config(tmp_path):
    path = write_careless(tmp_path / "model.gguf", dataclasses.replace(FAMILIES["LTX 2"], config=None))
    with pytest.raises(ModelFileError, match=r"^'model\.gguf' is an LTX 2 model .* lacks the key 'config'"):
        load(path)


LTX_2_0 = {"rope_type": "split", "frequencies_precision": "float64", "av_ca_timestep_scale_multiplier": 1000.0}
LTX_2_0.update(use_middle_indices_grid=True, causal_temporal_positioning=True, num_layers=1, connector_num_layers=1)
LTX_2_3 = {**LTX_2_0, "apply_gated_attention": True, "cross_attention_adaln": True, "connector_num_attention_heads": 32}
LTX_2_3.update(caption_proj_before_connector=True, caption_projection_first_linear=False)
LTX_2_3.update(connector_apply_gated_attention=True, audio_connector_attention_head_dim=64)


@pytest.mark.parametrize(("release", "config"), [("2.0", LTX_2_0), ("2.3", LTX_2_3)])
def test_ltx_2_of_a_released_size_gets_the_settings_that_its_config_would_give(release, config, tmp_path, caplog):
    shapes = models.declared_shapes(FAMILIES["LTX 2"].model, **config)
    path = write_sparse(tmp_path / "model.gguf", shapes, {key: quantised(shape) for key, shape in shapes.items()})
    settings = load(path).model.model_config.unet_config
    assert {key: settings[key] for key in config} == config
    assert (
        f"model.gguf lacks the key 'config', so it runs with the settings of the released LTX {release}" in caplog.text
    )


def test_ltx_2_without_connectors_runs_on_text_that_has_been_through_them(tmp_path):
    family = FAMILIES["LTX 2"]
    shapes = {key: shape for key, shape in family.shapes.items() if "connector" not in key}
    path = weights.write_gguf(tmp_path / "model.gguf", shapes, "Q8_0", metadata=family.metadata)
    ours, processed = load(path), dataclasses.replace(family, text_width=256, conditioning={})
    stock = comfy.sd.load_diffusion_model_state_dict(twin_weights(path, shapes), metadata=family.metadata)
    assert error(sample(ours, processed), sample(stock, processed)) < 1e-5
    with pytest.raises(ModelFileError, match=r"^'model\.gguf' lacks LTX 2's text connectors"):
        sample(ours, family)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("{", "has damaged settings in 'config'"),
        (json.dumps({"transformer": {"num_layers": 10**9}}), "far too few tensors"),
    ],
)
def test_a_damaged_config_is_refused(config, message, tmp_path):
    with pytest.raises(ModelFileError, match=message):
        load(weights.write_gguf(tmp_path / "model.gguf", FAMILIES["Wan"].shapes, "Q4_0", metadata={"config": config}))
