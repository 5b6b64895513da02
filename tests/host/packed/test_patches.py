"""Patches and memory management on a GGUF model, against the stock loader on its dequantised twin."""

import gc
import math
import weakref

import comfy.lora
import comfy.model_management
import comfy.model_patcher
import comfy.ops
import comfy.sd
import pytest
import torch
import torch.nn.functional as F
from comfy_extras.nodes_model_merging import ModelMergeBlocks, ModelMergeSimple

from comfy_sear.bench import weights
from comfy_sear.dispatch import Settings
from comfy_sear.gguf import BLOCK_TYPES, GGUFFile
from comfy_sear.host.load import common, diffusion
from comfy_sear.host.packed.layers import Operations
from comfy_sear.host.packed.tensor import is_packed
from support import DEVICE, assert_same, assert_triton_ran, error, noise, ops, oracle_decode, oracle_weights
from support.patching import DORA, LAYER, LOKR, LORA, SHAPES, adapt, factors, predict, run, sample, tensors

# name: (LoRA files, whether the layer stays on the packed op)
PATCHES = {
    "three LoRAs": ([weights.random_lora(SHAPES, rank=rank, seed=str(rank)) for rank in (3, 8, 16)], True),
    "sliced": ([{**factors("transformer.single_transformer_blocks.0.attn.to_k", 256, 256),
                 **factors("transformer.single_transformer_blocks.0.proj_mlp", 1024, 256)}], True),
    "with a bias diff": ([{**factors(LAYER, 256, 1280), **tensors(LAYER, diff_b=(256,))}], True),
    "DoRA": ([DORA], False),
    "LoHa": ([tensors(LAYER, hada_w1_a=(256, 1), hada_w1_b=(1, 1280), hada_w2_a=(256, 1), hada_w2_b=(1, 1280))], False),
    "LoKr": ([LOKR], False),
    "a weight that is set": ([LORA, tensors(LAYER, set_weight=(256, 1280)), LORA], False),
    "OFT": ([tensors(LAYER, oft_blocks=(16, 16, 16))], False),
    "a diff after a LoRA": ([factors(LAYER, 256, 1280), tensors(LAYER, diff=(256, 1280))], False),
}  # fmt: skip


@pytest.mark.parametrize("kind", PATCHES)
def test_patches_match_stock_and_leave_the_base_model_alone(ours, twin, kind):
    loras, stays_packed = PATCHES[kind]
    plain = run(ours)
    adapted = run(adapt(ours, *loras))
    assert error(adapted, run(adapt(twin, *loras))) < 1e-4 * error(adapted, plain) + 2e-6
    assert error(adapted, plain) > 1e-3
    assert bool(ops("decode") or ops("patch")) != stays_packed
    assert any("lora" in op["key"] for op in ops("linear")) == stays_packed
    assert torch.equal(run(ours), plain)


@pytest.mark.parametrize("lora", [LORA, LOKR], ids=["LoRA", "LoKr"])
def test_a_bypass_lora_beside_a_merged_one(ours, twin, lora):
    plain, merged = run(ours), run(adapt(ours, LORA))
    results = [
        run(comfy.sd.load_bypass_lora_for_models(adapt(model, LORA), None, lora, 0.6, 0)[0]) for model in (twin, ours)
    ]
    assert error(*results) < 1e-5 and error(results[1], merged) > 1e-3 and not ops("decode")
    assert torch.equal(run(ours), plain)


def test_a_lora_that_widens_the_input_as_fluxs_control_loras_do(ours, twin):
    stem = "diffusion_model.img_in"
    lora = {**factors(stem, 256, 128), f"{stem}.reshape_weight": torch.tensor([256, 128]), **LORA}
    control = {"concat_latent_image": noise(1, 16, 8, 8, seed=5).cpu()}
    plain = sample(ours)
    result = sample(adapt(ours, lora), **control)
    assert error(result, sample(adapt(twin, lora), **control)) < 1e-5 < 1e-3 < error(result, sample(adapt(ours, lora)))
    assert torch.equal(sample(ours), plain) and is_packed(ours.get_model_object(f"{stem}.weight"))


def test_merges_with_a_gguf_model_first_second_or_both(ours, twin, tmp_path):
    path = weights.write_gguf(tmp_path / "other.gguf", SHAPES, "Q8_0")
    other, other_twin = (
        diffusion.load(str(path), Settings()),
        comfy.sd.load_diffusion_model_state_dict(oracle_weights(path)),
    )

    def merged(first, second):
        return run(ModelMergeSimple().merge(adapt(first, LORA), adapt(second, LOKR), 0.3)[0])

    plain, expected = run(ours), merged(twin, other_twin)
    for first, second in ((ours, other_twin), (twin, other), (ours, other)):
        assert error(merged(first, second), expected) < 1e-5
    assert error(expected, plain) > 0.1 and torch.equal(run(ours), plain)


def test_a_merge_decodes_only_the_blocks_that_it_changes(ours, twin, path):
    second = adapt(diffusion.load(str(path), Settings()), LORA)
    ratios = {"others": 1.0, "single_blocks.0.linear2": 0.25}
    result = run(ModelMergeBlocks().merge(ours, second, **ratios)[0])
    assert [(op["key"].split(",")[0], op["calls"]) for op in ops("decode")] == [("Q4_K 1280 wide", 2)]
    assert error(result, run(ModelMergeBlocks().merge(twin, second, **ratios)[0])) < 1e-5


def test_a_merge_keeps_the_second_models_file_and_not_its_layers(ours, path):
    second = diffusion.load(str(path), Settings())
    expected = run(second)
    merged, layer = ModelMergeSimple().merge(ours, second, 0.5)[0], weakref.ref(second.get_model_object(LAYER))
    assert merged.patches[f"{LAYER}.weight"][0][1][0][0].device.type == "cpu"
    del second
    gc.collect()
    assert layer() is None and error(run(merged), expected) < 1e-5


def test_weight_wrappers_run_after_the_patches(ours, twin):
    wrapped = [adapt(model, factors(LAYER, 256, 1280)) for model in (ours, twin)]
    for model in wrapped:
        model.add_weight_wrapper(f"{LAYER}.weight", lambda weight: weight * 3)
    wrapped[1].force_cast_weights = True
    assert error(run(wrapped[0]), run(wrapped[1])) < 1e-5


def test_the_memory_manager_sees_packed_sizes_and_the_loras_factors(ours, path):
    tensors = GGUFFile(path).tensors.values()
    stored = sum(info.nbytes if info.nbytes > 16 << 10 else 4 * math.prod(info.shape) for info in tensors)
    base = ours.model_size()
    assert base == stored + sum(buffer.nbytes for buffer in ours.model.buffers())
    adapted = adapt(ours, factors(LAYER, 256, 1280)).clone()
    assert adapted.model_size() == base + 8 * (256 + 1280) * 4
    run(adapted)
    assert adapted.loaded_size() == adapted.model_size() and ours.model_size() == base
    comfy.model_management.unload_all_models()
    adapted.detach()
    assert adapted.loaded_size() == 0


def test_weights_are_cast_only_when_they_need_it(ours, twin, monkeypatch):
    cast, casts = comfy.ops.cast_bias_weight, []
    monkeypatch.setattr(
        comfy.ops, "cast_bias_weight", lambda layer, *a, **k: casts.append(layer) or cast(layer, *a, **k)
    )
    assert error(run(ours), run(twin)) < 1e-5
    assert all(isinstance(layer, torch.nn.Linear) and not is_packed(layer.weight) for layer in casts)
    halved = [model.clone() for model in (ours, twin)]
    for model in halved:
        model.set_model_compute_dtype(torch.bfloat16)
    casts.clear()
    result = run(halved[0])
    assert {type(layer).__name__ for layer in casts} >= {"Linear", "RMSNorm"}
    assert 0 < error(result, run(twin)) < 2 * error(run(halved[1]), run(twin))


def test_partial_load_and_unload_give_the_same_output(ours):
    adapted = adapt(ours, weights.random_lora(SHAPES))
    comfy.model_management.load_models_gpu([adapted], force_full_load=True)  # however full other programs keep the card
    size, expected = adapted.model_size(), predict(adapted)

    assert adapted.partially_unload(adapted.offload_device, size // 3) >= size // 3
    assert 0 < adapted.loaded_size() < size
    assert error(predict(adapted), expected) < 1e-6

    adapted.detach()
    adapted.partially_load(DEVICE, size * 0.7)
    assert adapted.model.model_lowvram and 0 < adapted.loaded_size() < size * 0.7
    assert error(predict(adapted), expected) < 1e-6

    adapted.detach()
    adapted.partially_load(DEVICE, 0.1)  # as with --novram: not even the LoRA stays
    assert adapted.loaded_size() == 0 and error(predict(adapted), expected) < 1e-6
    adapted.partially_load(DEVICE, 2 * size)
    assert adapted.loaded_size() == size and torch.equal(predict(adapted), expected)
    assert not ops("decode") and all(op["key"].endswith("lora") for op in ops())


def test_room_is_left_for_a_layer_that_is_merged_on_each_call(ours):
    budget = ours.model_size() + (1 << 20)
    for lora, streamed in ((LORA, False), (DORA, True)):
        adapted = adapt(ours, lora)
        adapted.partially_load(DEVICE, budget)
        assert adapted.model.model_lowvram == streamed
        adapted.detach()


@pytest.mark.gpu
@pytest.mark.parametrize("streams", [0, 2])
def test_offloaded_weights_are_pinned_counted_and_given_back(ours, streams, monkeypatch):
    host = comfy.model_management
    monkeypatch.setattr(host, "NUM_STREAMS", streams)
    adapted, layers = adapt(ours, weights.random_lora(SHAPES)), ours.model.sear_packed.layers.values()
    expected, before = run(adapted), host.TOTAL_PINNED_MEMORY
    assert not any(layer.weight.is_pinned() for layer in layers)
    adapted.partially_unload(adapted.offload_device, adapted.model_size() // 2)
    for _ in range(2):
        offloaded = [layer.weight for layer in layers if layer.weight.device.type == "cpu"]
        assert 0 < len(offloaded) < len(layers) and all(weight.is_pinned() for weight in offloaded)
        assert host.TOTAL_PINNED_MEMORY - before >= sum(weight.nbytes for weight in offloaded)
        assert torch.equal(predict(adapted), expected)
        adapted.clone()  # collecting it unpins them all
        assert torch.equal(predict(adapted), expected)
        adapted.partially_load(DEVICE, 1)
    adapted.detach()
    assert before == host.TOTAL_PINNED_MEMORY
    assert all(layer.weight.data_ptr() == layer.stored().data_ptr() for layer in layers)


def test_an_unloaded_weight_is_the_files_own_bytes_again(ours):
    layer = ours.get_model_object(LAYER)
    address = layer.weight.data_ptr()
    assert layer.weight._qdata.untyped_storage()._comfy_tensor_file_slice.size == layer.weight.nbytes
    run(ours)
    with torch.inference_mode(False):
        ours.detach()
        layer.to("cpu", torch.bfloat16)
    assert is_packed(layer.weight) and layer.weight.dtype == torch.bfloat16 and layer.weight.data_ptr() == address
    assert ours.model.state_dict()[f"{LAYER}.weight"].nbytes == layer.weight.nbytes


def test_a_reloaded_clone_keeps_its_lora(ours):
    adapted = adapt(ours, factors(LAYER, 256, 1280))
    reloaded = adapted.clone(force_deepcopy=True)
    assert reloaded.model is not ours.model and torch.equal(run(reloaded), run(adapted))


def test_host_code_may_use_a_weight_directly(ours, twin):
    x, weight, dense = noise(2, 1280).cpu(), *(m.get_model_object(f"{LAYER}.weight") for m in (ours, twin))
    assert error(F.linear(x, weight), F.linear(x, dense)) < 1e-6 and not ops("decode")
    assert torch.equal(weight[3:5], dense[3:5])


def test_code_that_fetches_a_weight_through_the_host_gets_it_patched(ours, twin):
    fetched = []
    for model in (adapt(ours, LORA), adapt(twin, LORA)):
        run(model)
        fetched.append(comfy.ops.cast_bias_weight(model.get_model_object(LAYER), noise(1, 1280))[0])
        fetched.append(model.model_state_dict()[f"{LAYER}.weight"])
    assert all(error(weight, fetched[-1]) < 1e-6 for weight in fetched)


def one_layer(path, shape, type_name):
    weights.write_gguf(path, {"0.weight": shape}, type_name)
    file, model = GGUFFile(path), torch.nn.Sequential(Operations.Linear(*shape[::-1], bias=False))
    model.load_state_dict(common.read_weights(file, {"0.weight": "0.weight"}, Settings()))
    patcher = comfy.model_patcher.ModelPatcher(model, DEVICE, torch.device("cpu"))
    common.settle(patcher, [file])
    return patcher, oracle_decode(file.raw("0.weight").view(shape[0], -1), type_name)


@pytest.mark.gpu
@pytest.mark.parametrize("type_name", [name for name in BLOCK_TYPES if name.startswith("IQ")])
def test_a_layer_of_a_rare_type_is_decoded_by_a_kernel(type_name, tmp_path):
    patcher, values = one_layer(tmp_path / "iq.gguf", (336, 256), type_name)
    comfy.model_management.load_models_gpu([patcher])
    assert is_packed(patcher.model[0].weight)
    assert_same(patcher.model(torch.eye(256, device=DEVICE)).T, values)
    assert_triton_ran(ops())


@pytest.mark.parametrize("count", [0, 1, 4])
def test_any_number_of_loras_is_one_call_of_the_packed_op(count, tmp_path):
    patcher, merged = one_layer(tmp_path / "q8.gguf", (96, 256), "Q8_0")
    for seed in range(count):
        lora = weights.random_lora({"0.weight": (96, 256)}, "", rank=16, seed=str(seed))
        patcher.add_patches(comfy.lora.load_lora(lora, {"0": "0.weight"}), 0.5)
        merged = merged + 0.5 * 0.15 * lora["0.lora_up.weight"].double() @ lora["0.lora_down.weight"].double()
    comfy.model_management.load_models_gpu([patcher])
    x = noise(40, 256)
    assert error(patcher.model(x), x.cpu().double() @ merged.double().T) < 1e-6
    assert [(op["op"], op["calls"], op["key"].endswith("lora")) for op in ops()] == [("linear", 1, count > 0)]
    assert patcher.loaded_size() == 96 * 272 + 16 * count * (96 + 256) * 4  # the factors stay beside the weight


@pytest.mark.parametrize("assign", [False, True])
def test_modules_that_are_not_ours_get_decoded_values(path, assign):
    key, module = "txt_in.weight", torch.nn.Linear(512, 256, bias=False)
    packed = common.read_weights(GGUFFile(path), {key: "weight"}, Settings())
    assert is_packed(packed["weight"])
    with common.building_from(str(path)):
        module.load_state_dict(packed, assign=assign)
    common.settle(comfy.model_patcher.ModelPatcher(module, DEVICE, torch.device("cpu")))
    assert not is_packed(module.weight) and torch.equal(module.weight, oracle_weights(path)[key])
