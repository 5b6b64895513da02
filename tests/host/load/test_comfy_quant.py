"""Files that ComfyUI's own layers run: safetensors, and its int8 and int4 layouts in a GGUF file."""

import gc
import json
import mmap
import os
import pickle
import weakref

import comfy.quant_ops
import comfy.sd
import pytest
import safetensors.torch
import torch
from comfy_kitchen.tensor import QuantizedTensor

from comfy_sear.bench import weights
from comfy_sear.gguf import ModelFileError
from comfy_sear.gguf.mapped import MappedFile
from comfy_sear.host.load import comfy_quant
from comfy_sear.host.load import vae as vae_loading
from support import error, write_file
from support.diffusion import FAMILIES, load, sample

FLUX = FAMILIES["Flux 1"]
LAYERS = ["double_blocks.0.img_mlp.0", "double_blocks.0.txt_attn.proj", "single_blocks.0.linear2"]
PREFIX = "model.diffusion_model."


@pytest.fixture(scope="module")
def dense():
    return {key: weights.random_dense(key, shape).half() for key, shape in FLUX.shapes.items()}


def quantise(dense, format, **options):
    """What ComfyUI's post-training quantisation saves, from comfy-kitchen's quantisers."""
    tensors, layout = dict(dense), comfy.quant_ops.QUANT_ALGOS[format]["comfy_tensor_layout"]
    stated = {"format": format, **{key: value for key, value in options.items() if key.startswith("convrot")}}
    for layer in LAYERS:
        weight = QuantizedTensor.from_float(dense[f"{layer}.weight"].float(), layout, **options)
        tensors |= weight.state_dict(f"{layer}.weight")
        tensors[f"{layer}.comfy_quant"] = torch.tensor(list(json.dumps(stated).encode()), dtype=torch.uint8)
    return {key: value.contiguous() for key, value in tensors.items()}


def save(path, tensors, metadata=None):
    safetensors.torch.save_file(tensors, path, metadata)
    return str(path)


def layouts(model):
    return {weight._layout_cls for weight in model.model.parameters() if isinstance(weight, QuantizedTensor)}


def assert_equals_stock(path, stock_path):
    ours, stock = load(path), comfy.sd.load_diffusion_model(stock_path)
    result = sample(ours, FLUX)
    assert torch.equal(result, sample(stock, FLUX)) and result.isfinite().all()
    assert layouts(ours) == layouts(stock) and ours.model_size() == stock.model_size()
    return ours, stock


@pytest.mark.parametrize("format", [None, "float8_e4m3fn", "int8_tensorwise", "nvfp4"])
def test_a_safetensors_file_equals_the_stock_loader(format, dense, tmp_path):
    path = save(tmp_path / "flux.SAFETENSORS", quantise(dense, format) if format else dense)
    ours, _ = assert_equals_stock(path, path)
    assert len(layouts(ours)) == bool(format)
    reload, arguments = ours.cached_patcher_init
    assert layouts(reload(*arguments, disable_dynamic=True)) == layouts(ours)


def test_quantised_layers_may_be_described_in_the_header(dense, tmp_path):
    tensors = {PREFIX + key: v for key, v in quantise(dense, "float8_e4m3fn").items() if "comfy_quant" not in key}
    described = json.dumps({"layers": {layer: {"format": "float8_e4m3fn"} for layer in LAYERS}})
    path = save(tmp_path / "flux.sft", tensors, {"_quantization_metadata": described})
    assert layouts(assert_equals_stock(path, path)[0])


def cut(path, dense):
    save(path, dense)
    os.truncate(path, path.stat().st_size // 2)


BAD_SAFETENSORS = {
    "is incomplete": cut,
    "is empty": lambda path, _: path.write_bytes(b""),
    "is a web page": lambda path, _: path.write_text("<!DOCTYPE html><html>"),
    "is a GGUF file": lambda path, _: write_file(path, {}),
    "holds no diffusion model": lambda path, _: save(path, {"a": torch.ones(1)}),
    "is a VAE": lambda path, _: save(path, {"decoder.conv_in.weight": torch.ones(1)}),
    "does not fit the model": lambda path, dense: save(path, dense | {"img_in.bias": torch.ones(3)}),
}


@pytest.mark.parametrize("cause", BAD_SAFETENSORS)
def test_a_bad_safetensors_file_is_named_with_its_cause(cause, dense, tmp_path):
    BAD_SAFETENSORS[cause](tmp_path / "bad.safetensors", dense)
    with pytest.raises(ModelFileError, match=f"^'bad.safetensors' {cause}"):
        load(tmp_path / "bad.safetensors")


@pytest.mark.parametrize("loader", [load, vae_loading.load], ids=["diffusion", "vae"])
@pytest.mark.parametrize("suffix", ["ckpt", "pt", "bin", "safetensors", "gguf"])
def test_a_pickle_is_never_loaded(loader, suffix, tmp_path, monkeypatch):
    path, calls = tmp_path / f"model.{suffix}", []
    torch.save({"img_in.weight": torch.ones(1)}, path)
    for module, name in ((torch, "load"), (pickle, "load"), (pickle, "loads")):
        monkeypatch.setattr(module, name, lambda *args, **kwargs: calls.append(args))
    with pytest.raises(ModelFileError, match=f"^'model.{suffix}' .*pickle"):
        loader(str(path))
    assert not calls


ROTATED = {"convrot": True, "convrot_groupsize": 256}
INT8, INT4 = {"format": "int8_tensorwise", **ROTATED}, {"format": "int4_cr", "convrot_groupsize": 256}
# What the GGUF file says of each layer, and the host's format and options for the same bytes.
CONTAINED = {
    "Q8_CR": ({**INT8, "weight_rotated": True}, "int8_tensorwise", {"per_channel": True, **ROTATED}),
    "Q8_CR, not rotated after all": (INT8, "int8_tensorwise", {"per_channel": True}),
    "Q4_CR": ({**INT4, "backing": "w4a4", "quant_group_size": 64}, "convrot_w4a4", {"convrot_groupsize": 256}),
}


def write_contained(path, tensors, stated):
    def describe(writer):
        for layer in LAYERS:
            writer.add_string(f"comfy.gguf.quant.{PREFIX}{layer}.weight", json.dumps(stated))

    stored = {key: value.flatten() if key.endswith("_scale") else value for key, value in tensors.items()}
    stored = {PREFIX + key: value for key, value in stored.items() if not key.endswith("comfy_quant")}
    return write_file(path, stored, "flux", describe)


@pytest.mark.parametrize("name", CONTAINED)
def test_the_hosts_layouts_in_a_gguf_file_equal_their_safetensors_version(name, dense, tmp_path):
    stated, format, options = CONTAINED[name]
    tensors = quantise(dense, format, **options)
    path = write_contained(tmp_path / "flux.gguf", tensors, stated)
    models = assert_equals_stock(path, save(tmp_path / "flux.safetensors", tensors))
    lora = weights.random_lora({f"{layer}.weight": FLUX.shapes[f"{layer}.weight"] for layer in [*LAYERS, "txt_in"]})
    adapted = [sample(comfy.sd.load_lora_for_models(model, None, lora, 1, 0)[0], FLUX) for model in models]
    assert layouts(models[0]) and torch.equal(*adapted) and error(adapted[0], sample(models[0], FLUX)) > 0.01


def test_on_windows_a_writable_mapping_lasts_no_longer_than_its_weight(dense, tmp_path, monkeypatch):
    stated, format, options = CONTAINED["Q8_CR"]
    tensors = quantise(dense, format, **options)
    path = write_contained(tmp_path / "flux.gguf", tensors, stated)
    before, mappings, map_file = path.read_bytes(), weakref.WeakSet(), MappedFile.map

    def listed(file, access, *span):
        mapping = map_file(file, access, *span)
        mappings.update([mapping] if access == mmap.ACCESS_COPY else [])
        return mapping

    monkeypatch.setattr(comfy_quant, "_MAP_EACH", True)
    monkeypatch.setattr(MappedFile, "map", listed)
    model = load(path)
    layers = [model.model.diffusion_model.get_submodule(name) for name in LAYERS]
    assert all(
        torch.equal(layer.weight._qdata, tensors[f"{name}.weight"]) for name, layer in zip(LAYERS, layers, strict=True)
    )
    gc.collect()
    held, size = sum(map(len, mappings)), layers[0].weight._qdata.add_(1).nbytes
    layers[0].weight = None
    gc.collect()
    assert size <= held - sum(map(len, mappings)) < size + mmap.ALLOCATIONGRANULARITY and path.read_bytes() == before


@pytest.mark.parametrize(
    ("stated", "lost", "message"),
    [
        (INT4, "", "in the format 'int4_cr', in a form that ComfyUI cannot run"),
        ({"format": "int4_pytorch"}, "", "in the format 'int4_pytorch'"),
        (7, "", "has no JSON object in"),
        ({**INT8, "convrot_groupsize": 0}, "", "do not fit each other"),
        (INT8, f"{LAYERS[0]}.weight_scale", f"lacks the tensor '{PREFIX}{LAYERS[0]}.weight_scale'"),
        (INT8, "single_blocks.0.linear1.weight", "lacks the tensor 'single_blocks.0.linear1.weight'"),
    ],
)
def test_what_the_host_cannot_run_of_them_is_refused(stated, lost, message, dense, tmp_path):
    tensors = {key: value for key, value in quantise(dense, "int8_tensorwise").items() if key != lost}
    with pytest.raises(ModelFileError, match=f"^'flux.gguf' .*{message}"):
        load(write_contained(tmp_path / "flux.gguf", tensors, stated))
