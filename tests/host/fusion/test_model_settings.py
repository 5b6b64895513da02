"""Sear Fuse Model's settings govern the whole model that it returns, and no other."""

import copy
import json

import comfy.hooks
import comfy.ldm.flux.math
import comfy.ldm.modules.attention
import comfy.model_management
import comfy.model_patcher
import comfy.quant_ops
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from comfy_extras import nodes_model_merging
from comfy_extras.nodes_torch_compile import TorchCompileModel
from comfy_kitchen.tensor import QuantizedTensor
from torch._dynamo.utils import counters

from comfy_sear.bench import weights
from comfy_sear.dispatch import DISPATCHER
from support import DEVICE, GPU, error, noise
from support import diffusion as miniatures
from support.loaders import BLOCK_OPS, FUSED_OPS, fuse, load, load_stock, watched
from support.patching import DORA, LAYER, LORA, adapt, run, sample
from support.vaes import notes

pytestmark = pytest.mark.usefixtures("float32_models", "exact_float32")
STRICT, FAST = {("strict", "auto")}, {("fast", "auto")}


def settings(model, **more):
    """All with which any op ran."""
    return set.union(*watched(sample, model, **more)[1].values())


@pytest.mark.parametrize("loaded, given", [("strict", "fast"), ("fast", "strict")])
def test_precision_on_the_node_chooses_the_kernels_that_it_does_on_the_loader(loaded, given, packed_file, monkeypatch):
    def lossy(model):
        comfy.model_management.load_models_gpu([model])
        with DISPATCHER.watching() as choices:  # one small layer, since Triton may be interpreted
            result = model.get_model_object("diffusion_model.img_in")(noise(16, 64))
        return result, "triton.bf16+cublas" in {choice.chosen for choice in choices}

    monkeypatch.setenv("SEAR_TUNE", "off")
    model = load(packed_file, precision=loaded, backend="triton")
    before, changed = lossy(model), fuse(model, precision=given, backend="triton")
    expected = lossy(load(packed_file, precision=given, backend="triton"))
    result, after = lossy(changed), lossy(model)
    assert torch.equal(result[0], expected[0]) and torch.equal(after[0], before[0])
    assert (result[1], after[1]) == (given == "fast", loaded == "fast") and 1e-4 < error(result[0], after[0]) < 5e-2


@pytest.mark.parametrize("fused", [True, False], ids=["fused", "unfused"])
@pytest.mark.parametrize("case", ["plain", "LoRA", "DoRA", "hooks", "offloaded"])
def test_input_and_output_take_turns(case, fused, packed_file, dense_file, monkeypatch):
    if case == "offloaded":  # on a CPU, the host would load it whole
        host = comfy.model_management.LoadedModel
        monkeypatch.setattr(host, "model_load", lambda self, *_, load=host.model_load, **more: load(self, 0.1, **more))
    loras = {"LoRA": [LORA], "DoRA": [DORA]}.get(case, [])
    hooks = comfy.hooks.create_hook_lora(LORA, 0.7, 0) if case == "hooks" else None
    expected = sample(adapt(load_stock(dense_file), *loras), hooks=hooks)
    loaded = load(packed_file, fuse=fused)
    model = adapt(loaded, *loras)
    before, ran_before = watched(sample, model, hooks=hooks)
    for fast in (fuse(model, precision="fast"), adapt(fuse(loaded, precision="fast"), *loras)):
        result, ran = watched(sample, fast, hooks=hooks)
        assert set(ran) >= {"linear", *BLOCK_OPS} and set.union(*ran.values()) == FAST
        assert error(result, expected) < (5e-2 if GPU else 1e-5) and ("patch" in ran) == (case == "DoRA")
        result, ran = watched(sample, model, hooks=hooks)
        assert torch.equal(result, before) and ran == ran_before and set.union(*ran.values()) == STRICT
    assert model.model.model_lowvram == (case == "offloaded")


def test_taking_turns_moves_no_weight_and_stacks_no_lora_again(packed_file, monkeypatch):
    model = adapt(load(packed_file), LORA)
    sample(model)
    layer = model.get_model_object(LAYER)
    weight, patches = layer.weight, layer.sear_patches
    monkeypatch.setattr(comfy.model_patcher.ModelPatcher, "load", lambda *args, **kwargs: pytest.fail("loaded again"))
    assert [settings(each) for each in (fuse(model, precision="fast"), model)] == [FAST, STRICT]
    assert layer.weight is weight and layer.sear_patches is patches is not None


def test_the_settings_hold_without_a_sampler_on_a_bare_weight_and_in_a_copy(packed_file):
    model = load(packed_file)
    fast, x = fuse(model, precision="fast"), noise(3, 1280)
    for patcher, expected in ((fast, FAST), (model, STRICT)):
        assert watched(run, patcher)[1] == {"linear": expected}
        assert watched(F.linear, x, model.get_model_object(LAYER).weight)[1] == {"linear": expected}
    twin = copy.deepcopy(model.get_model_object(LAYER))
    run(fast)
    assert watched(twin, x)[1] == {"linear": STRICT}


def test_a_merge_decodes_its_second_model_as_that_one_is_set(packed_file, dense_file):
    second = load(packed_file, backend="torch")
    merged = nodes_model_merging.ModelMergeSimple().merge(load_stock(dense_file), second, 0.5)[0]
    sample(fuse(second, backend="kitchen"))
    assert watched(sample, merged)[1] == {"decode": {("strict", "torch")}}


def test_compiled_models_take_turns_without_compiling_again(packed_file, monkeypatch):
    monkeypatch.setattr(comfy.ldm.flux.math, "optimized_attention", comfy.ldm.modules.attention.attention_pytorch)
    torch.compiler.reset()
    counters.clear()
    model = adapt(load(packed_file), LORA)
    (compiled,) = TorchCompileModel.execute(model, "inductor" if GPU else "eager").args  # quick on a CPU
    fast, unfused = fuse(compiled, precision="fast"), fuse(compiled, rope=False, elementwise=False, precision="fast")
    whole, expected = {"linear", *BLOCK_OPS}, sample(model)
    for _ in range(2):
        for each, ops, used in ((compiled, whole, STRICT), (fast, whole, FAST), (unfused, {"linear"}, FAST)):
            result, ran = watched(sample, each)
            assert ran == dict.fromkeys(ops, used) | {"attention": STRICT}  # no layer can be checked in a graph
            assert error(result, expected) < (5e-2 if GPU and used == FAST else 1e-5)
        assert counters["stats"]["unique_graphs"] == 3 and not counters["graph_break"]


def test_a_clone_that_reads_the_file_again_keeps_the_nodes_settings(packed_file):
    fast = fuse(load(packed_file), precision="fast")
    assert settings(fast.clone(force_deepcopy=True)) == settings(fast.deepclone_multigpu(DEVICE)) == FAST


def test_inherit_takes_the_inputs_precision(packed_file, dense_file):
    assert settings(fuse(load_stock(dense_file))) == STRICT
    assert settings(fuse(adapt(fuse(load_stock(dense_file), precision="fast"), LORA))) == FAST
    for path in (packed_file, dense_file):
        model = load(path, precision="fast", fuse=False)
        strict = fuse(model, precision="strict")
        sample(strict)  # which leaves its settings on the layers
        assert (settings(fuse(model)), settings(fuse(strict))) == (FAST, STRICT)


@pytest.mark.parametrize(
    "loaded, given, layers",
    [
        ("torch", ["auto"], "torch"),
        ("kitchen", ["auto"], "kitchen"),
        ("auto", ["torch"], "torch"),
        ("torch", ["kitchen"], "kitchen"),
        ("auto", ["torch", "auto"], "torch"),
    ],
)
def test_a_named_backend_governs_the_packed_layers_and_auto_keeps_theirs(loaded, given, layers, packed_file):
    model = source = load(packed_file, backend=loaded)
    for backend in given:
        model = fuse(model, backend=backend)
    ran = watched(sample, model)[1]
    ops = BLOCK_OPS if given[-1] == "torch" else FUSED_OPS  # which leaves attention to ComfyUI
    assert ran == {"linear": {("strict", layers)}} | {op: {("strict", given[-1])} for op in ops}
    assert settings(source) == {("strict", loaded)}


def test_the_node_replaces_the_loaders_fusion(packed_file):
    model, unfused = load(packed_file), load(packed_file, fuse=False)
    expected, expected_ran = watched(sample, model)
    for again in (fuse(model), fuse(fuse(model)), fuse(fuse(model, rope=False, elementwise=False)), fuse(unfused)):
        result, ran = watched(sample, again)
        assert torch.equal(result, expected) and ran == expected_ran
        assert len(again.get_all_callbacks("on_pre_run")) == len(model.get_all_callbacks("on_pre_run"))
    ran = watched(sample, fuse(model, elementwise=False))[1]
    assert ran["rms_rope"] == STRICT and ran["add_norm"] == {("strict", "torch")}


def test_with_all_switches_off_it_unfuses_and_the_report_follows(packed_file):
    model = load(packed_file)
    off = fuse(model, rope=False, elementwise=False, attention=False)
    assert set(watched(sample, model)[1]) > FUSED_OPS and len(notes("fused")) == 3
    result, ran = watched(sample, off)
    assert ran == {"linear": STRICT} and not notes("fused")
    assert torch.equal(result, sample(load(packed_file, fuse=False)))


def test_a_family_with_no_fused_block_still_takes_the_settings(tmp_path):
    family = miniatures.FAMILIES["SD3"]
    model = load(weights.write_gguf(tmp_path / "sd3.gguf", family.shapes, "Q8_0"))
    for each, expected in ((fuse(model, precision="fast"), FAST), (model, STRICT)):
        assert watched(miniatures.sample, each, family)[1] == dict.fromkeys(("linear", "attention"), expected)


def write_quantised(path, family, format, **options):
    """Every matrix of the blocks, as ComfyUI's post-training quantisation saves it."""
    tensors = {key: weights.random_dense(key, shape) for key, shape in family.shapes.items()}
    for key in [key for key, shape in family.shapes.items() if format and "blocks." in key and len(shape) == 2]:
        layout = comfy.quant_ops.QUANT_ALGOS[format]["comfy_tensor_layout"]
        tensors |= QuantizedTensor.from_float(tensors[key], layout, **options).state_dict(key)
        stated = json.dumps({"format": format, "convrot": options.get("convrot", False)}).encode()
        tensors[key.removesuffix("weight") + "comfy_quant"] = torch.tensor(list(stated), dtype=torch.uint8)
    safetensors.torch.save_file({key: value.contiguous() for key, value in tensors.items()}, path)
    return path


@pytest.mark.parametrize("name", ["Flux 1", "Flux 2", "Wan", "Qwen-Image"])
@pytest.mark.parametrize(
    "format, options",
    [
        ("int8_tensorwise", {}),
        ("int8_tensorwise", {"per_channel": True, "convrot": True}),
        ("float8_e4m3fn", {}),
        (None, {}),
    ],
    ids=["int8", "rotated int8", "scaled fp8", "weight_dtype fp8"],
)
def test_comfyuis_own_quantised_files_from_the_stock_loader(name, format, options, tmp_path, monkeypatch):
    family = miniatures.FAMILIES[name]
    family.narrow(monkeypatch)
    path = write_quantised(tmp_path / "model.safetensors", family, format, **options)
    stock = load_stock(path, "default" if format else "fp8_e4m3fn")
    stored = {getattr(weight, "_qdata", weight).dtype for weight in stock.model.parameters()}
    assert (torch.int8 if format == "int8_tensorwise" else torch.float8_e4m3fn) in stored
    expected = miniatures.sample(stock, family)
    result, ran = watched(miniatures.sample, fuse(stock, precision="fast"), family)
    assert ran["rms_rope"] == ran["add_norm"] == FAST and not notes("passed through")
    # A layer that rounds its input to 8 bits turns the least difference into a whole step, so compare the errors.
    dense = miniatures.sample(load_stock(write_quantised(tmp_path / "dense.safetensors", family, None)), family)
    assert error(result, dense) <= 1.1 * error(expected, dense) < 0.5
    if not GPU and format != "int8_tensorwise":
        assert error(result, expected) < 1e-5
    again, ran = watched(miniatures.sample, stock, family)
    assert torch.equal(again, expected) and not ran
