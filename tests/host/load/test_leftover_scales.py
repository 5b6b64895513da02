"""Scaled fp8 checkpoints whose codes a converter kept as the weights, and other leftovers beside a weight."""

import json

import comfy.sd
import gguf
import numpy as np
import pytest
import safetensors.torch
import torch

from comfy_sear.bench import models, vaes, weights
from comfy_sear.gguf import ModelFileError
from comfy_sear.gguf.inspection import inspect
from comfy_sear.host.load import vae as vae_loading
from comfy_sear.host.packed.tensor import is_packed
from support import DEVICE, GPU, assert_triton_ran, encoders, error, noise, ops, oracle_weights, write_file
from support.diffusion import FAMILIES, diffusers_shapes, load, sample
from support.patching import T5_LORA, adapt, encode, stock_t5

pytestmark = pytest.mark.usefixtures("exact_float32", "float32_models")
FLUX, LAYER = FAMILIES["Flux 1"], "double_blocks.0.img_mlp.0"


def described(**layer):
    return torch.tensor(list(json.dumps(layer).encode()), dtype=torch.uint8)


def scaled(shapes, form="scale_weight", per_row=False):
    """A checkpoint in one of ComfyUI's two forms. Its layers are never quantised on their input."""
    tensors = {"scaled_fp8": torch.zeros(2, dtype=torch.float8_e4m3fn)} if form == "scale_weight" else {}
    for key, shape in shapes.items():
        tensors[key], layer = weights.random_dense(key, shape), key.removesuffix(".weight")
        if len(shape) == 2 and key.endswith(".weight") and "attention_bias" not in key:
            scale = (tensors[key].abs().amax(1, keepdim=True) if per_row else tensors[key].abs().max()) / 448
            tensors |= {key: (tensors[key] / scale).to(torch.float8_e4m3fn), f"{layer}.{form}": scale}
            if form == "weight_scale":
                tensors[f"{layer}.comfy_quant"] = described(format="float8_e4m3fn", full_precision_matrix_mult=True)
            else:
                tensors[f"{layer}.scale_input"] = torch.ones(())
    return tensors


def converted(path, tensors, type_name="F16", prefix="", configure=None):
    """As converters do: every tensor is copied, in a type that GGUF has."""
    stored = {}
    for key, value in tensors.items():
        array = torch.atleast_1d(value.float()).numpy()
        if value.dtype == torch.float8_e4m3fn and value.dim() > 1 and value.shape[-1] % 32 == 0:
            array = gguf.quantize(array, gguf.GGMLQuantizationType[type_name]), type_name
        stored[prefix + key] = array
    return write_file(path, stored, "flux", configure)


def multiplied(values):
    """The plain model that these codes and scales stand for."""
    plain = {key: value.float() for key, value in values.items() if "scale_" not in key and "_scale" not in key}
    for key, scale in values.items():
        layer, _, last = key.rpartition(".")
        if last in ("scale_weight", "weight_scale"):
            weight = plain[f"{layer}.weight"]
            plain[f"{layer}.weight"] = weight * scale.view(-1, *[1] * (weight.dim() - 1))
    return {key: value for key, value in plain.items() if not key.endswith(("comfy_quant", "scaled_fp8"))}


def stock(values):
    return comfy.sd.load_diffusion_model_state_dict(dict(values))


@pytest.mark.parametrize(("form", "prefix"), [("scale_weight", ""), ("weight_scale", "model.diffusion_model.")])
def test_the_file_equals_stock_comfyui_on_the_original_checkpoint(form, prefix, tmp_path, monkeypatch):
    # On a GPU, ComfyUI runs a quantised model in 16 bits despite --fp32-unet.
    monkeypatch.setattr("comfy.model_management.unet_manual_cast", lambda *_: torch.float32)
    original = scaled(FLUX.shapes, form)
    safetensors.torch.save_file(original, tmp_path / "original.safetensors")
    path = converted(tmp_path / "flux.gguf", original, prefix=prefix)
    ours, host = load(path), comfy.sd.load_diffusion_model(str(tmp_path / "original.safetensors"))
    assert error(sample(ours, FLUX), sample(host, FLUX)) < 1e-5
    assert is_packed(ours.get_model_object(f"diffusion_model.{LAYER}.weight"))
    assert inspect(str(path))["fault"] is None


@pytest.mark.parametrize("per_row", [False, True])
@pytest.mark.parametrize("shapes", [FLUX.shapes, diffusers_shapes("Flux 1")], ids=["own names", "diffusers"])
def test_quantised_codes_with_loras(shapes, per_row, tmp_path):
    path = converted(tmp_path / "flux.gguf", scaled(shapes, per_row=per_row), "Q8_0")
    ours, twin = load(path), stock(multiplied(oracle_weights(path)))
    assert ours.model_size() < 1.1 * path.stat().st_size
    lora = weights.random_lora(FLUX.shapes)
    lokr = {f"diffusion_model.{LAYER}.lokr_w{i}": noise(*s).cpu() / 9 for i, s in ((1, (4, 4)), (2, (256, 64)))}
    for patches in ((), (lora, lokr)):
        assert error(sample(adapt(ours, *patches), FLUX), sample(adapt(twin, *patches), FLUX)) < 1e-5
    if GPU:
        assert_triton_ran(ops("decode"))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_in_16_bits_the_codes_do_not_overflow(dtype, tmp_path):
    path = converted(tmp_path / "flux.gguf", scaled(FLUX.shapes), "Q8_0")
    layer, values = load(path).get_model_object(f"diffusion_model.{LAYER}"), multiplied(oracle_weights(path))
    x, (weight, bias) = (
        500 * noise(8, 256, dtype=dtype),
        (values[f"{LAYER}.{n}"].to(DEVICE) for n in ("weight", "bias")),
    )
    exact = torch.nn.functional.linear(x.double(), weight.double(), bias.double())
    dense = torch.nn.functional.linear(x, weight.to(dtype), bias.to(dtype))
    assert error(layer(x), exact) < 1.5 * error(dense, exact)


def test_a_text_encoder_with_a_scaled_embedding(tmp_path):
    path = converted(tmp_path / "t5.gguf", scaled(models.miniature_t5(), per_row=True), "Q8_0")
    ours, twin = encoders.load(path, type="chroma"), stock_t5(multiplied(oracle_weights(path)))
    for lora in ({}, T5_LORA):
        got, expected = (encode(comfy.sd.load_lora_for_models(None, clip, lora, 0, 1.0)[1]) for clip in (ours, twin))
        assert error(got, expected) < 1e-5


@pytest.mark.parametrize("suffix", ["gguf", "safetensors"])
def test_a_vae(suffix, tmp_path):
    family, key, path = vaes.FAMILIES["sd"], "decoder.conv_in.weight", tmp_path / f"vae.{suffix}"
    tensors = vaes.weights(family, True)
    scale = tensors[key].float().abs().max() / 448
    tensors |= {key: (tensors[key] / scale).to(torch.float8_e4m3fn), "decoder.conv_in.scale_weight": scale}
    converted(path, tensors) if suffix == "gguf" else safetensors.torch.save_file(tensors, path)
    with vaes.sized(family, True):
        assert torch.equal(vae_loading.load(str(path), "float32").get_sd()[key], tensors[key].float() * scale)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.bfloat16])
def test_a_safetensors_file_that_lost_its_marker(dtype, tmp_path):
    tensors = {key: v.to(dtype) if v.element_size() == 1 else v for key, v in scaled(FLUX.shapes).items()}
    del tensors["scaled_fp8"]
    safetensors.torch.save_file(tensors, tmp_path / "flux.safetensors")
    # A GPU runs such layers in fp8.
    limit = 0.1 if GPU and dtype.itemsize == 1 else 1e-5
    assert error(sample(load(tmp_path / "flux.safetensors"), FLUX), sample(stock(multiplied(tensors)), FLUX)) < limit


def test_scales_that_were_applied_and_kept_are_not_applied_again(tmp_path):
    tensors = scaled(FLUX.shapes)
    plain = multiplied(tensors)
    assert error(sample(load(converted(tmp_path / "f.gguf", tensors | plain)), FLUX), sample(stock(plain), FLUX)) < 1e-5


def int8_codes(tensors):
    weight = tensors[f"{LAYER}.weight"].float()
    codes = (127 * weight / weight.abs().amax(1, keepdim=True)).round()
    return {f"{LAYER}.weight": codes, f"{LAYER}.comfy_quant": None, f"{LAYER}.weight_scale": torch.ones(1024, 1)}


UNKNOWN = {
    "weight_scale_2": lambda _: {f"{LAYER}.weight_scale_2": torch.ones(1)},
    "pre_quant_scale": lambda _: {f"{LAYER}.pre_quant_scale": torch.ones(256)},
    "weight_zero_point": lambda _: {f"{LAYER}.weight_zero_point": torch.ones(1)},
    "weight.absmax": lambda _: {f"{LAYER}.weight.absmax": torch.ones(16)},
    "lora_down.weight": lambda _: {f"{LAYER}.lora_down.weight": torch.ones(4, 256)},
    "comfy_quant": lambda _: {f"{LAYER}.comfy_quant": described(format="int8_tensorwise", convrot=True)},
    "comfy_quant unread": lambda _: {f"{LAYER}.comfy_quant": torch.full((4,), 0.5)},
    "weight_scale in blocks": lambda _: {f"{LAYER}.weight_scale": torch.ones(8, 2)},
    "weight_scale not finite": lambda _: {f"{LAYER}.weight_scale": torch.tensor(torch.nan)},
    "weight_scale of codes that may be rotated": int8_codes,
}


@pytest.mark.parametrize("case", UNKNOWN)
def test_any_other_leftover_is_refused_by_name_and_the_inspector_says_the_same(case, tmp_path):
    tensors = scaled(FLUX.shapes, "weight_scale")
    tensors = {key: value for key, value in (tensors | UNKNOWN[case](tensors)).items() if value is not None}
    path = converted(tmp_path / "flux.gguf", tensors)
    with pytest.raises(
        ModelFileError, match=f"^'flux.gguf' has the tensor '{LAYER}.{case.split()[0]}', which"
    ) as error:
        load(path)
    assert inspect(str(path))["fault"]["cause"] == error.value.cause


@pytest.mark.parametrize("form", ["scale_weight", "weight_scale"])
@pytest.mark.parametrize("suffix", ["gguf", "safetensors"])
def test_a_lost_scale_is_named(suffix, form, tmp_path):
    tensors, path = scaled(FLUX.shapes, form), tmp_path / f"flux.{suffix}"
    del tensors[f"{LAYER}.{form}"]
    converted(path, tensors) if suffix == "gguf" else safetensors.torch.save_file(tensors, path)
    with pytest.raises(ModelFileError, match=f"^'{path.name}' lacks the tensor '{LAYER}.{form}'"):
        load(path)


def test_a_rotation_that_only_the_header_describes(tmp_path):
    tensors = {key: value for key, value in scaled(FLUX.shapes, "weight_scale").items() if "comfy_quant" not in key}
    layers = json.dumps({"layers": {LAYER: {"format": "int8_tensorwise", "params": {"convrot": True}}}})
    path = converted(tmp_path / "f.gguf", tensors, configure=lambda w: w.add_string("_quantization_metadata", layers))
    with pytest.raises(ModelFileError, match=f"has the tensor '{LAYER}.weight_scale'"):
        load(path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({f"{LAYER}.gain": np.ones(1, np.float32)}, f"has the tensor '{LAYER}.gain'"),
        ({f"{LAYER}.weight": np.ones((1024, 256), np.int8)}, f"stores '{LAYER}.weight' as integers"),
    ],
)
def test_what_only_the_model_shows_to_be_a_leftover(changes, message, tmp_path):
    tensors = {key: weights.random_dense(key, shape).numpy() for key, shape in FLUX.shapes.items()}
    with pytest.raises(ModelFileError, match=message):
        load(write_file(tmp_path / "flux.gguf", tensors | changes))
