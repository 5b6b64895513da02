"""Patches and memory management on a GGUF model, against the stock loader on its dequantised twin."""

import math

import comfy.model_management
import comfy.model_patcher
import comfy.ops
import comfy.sd
import pytest
import torch
import torch.nn.functional as F
from comfy.cli_args import args
from comfy_extras.nodes_model_merging import ModelMergeSimple

from comfy_sear.bench import models, weights
from comfy_sear.dispatch import Settings
from comfy_sear.gguf import GGUFFile
from comfy_sear.host import diffusion, loading
from comfy_sear.host.packed import is_packed
from support import DEVICE, error, noise, ops, oracle_weights

SHAPES = models.flux(miniature=True)
LAYER = "diffusion_model.single_blocks.0.linear2"


@pytest.fixture(autouse=True)
def in_float32(monkeypatch):
    monkeypatch.setattr(args, "fp32_unet", True)
    monkeypatch.setitem(comfy.model_management.LORA_COMPUTE_DTYPES, DEVICE, torch.float32)
    yield
    comfy.model_management.unload_all_models()


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return weights.write_gguf(tmp_path_factory.mktemp("flux") / "flux.gguf", SHAPES, "Q4_K")


@pytest.fixture
def ours(path):
    return diffusion.load(str(path), Settings())


@pytest.fixture
def twin(path):
    return comfy.sd.load_diffusion_model_state_dict(oracle_weights(path))


def predict(patcher):
    """One forward pass on the model as it is loaded now."""
    inputs = {"c_crossattn": noise(1, 8, 512), "y": noise(1, 768), "guidance": torch.ones(1, device=DEVICE)}
    return patcher.model.apply_model(noise(1, 16, 8, 8), torch.full((1,), 0.7, device=DEVICE), **inputs)


def run(patcher):
    comfy.model_management.load_models_gpu([patcher])
    return predict(patcher)


def adapt(patcher, *loras):
    for lora in loras:
        patcher = comfy.sd.load_lora_for_models(patcher, None, lora, 0.8, 0)[0]
    return patcher


def tensors(stem, **shapes):
    return {
        f"{stem}.{name.replace('__', '.')}": weights.random_dense(name + ".weight", shape)
        for name, shape in shapes.items()
    }


def factors(stem, n, k):
    return tensors(stem, lora_up__weight=(n, 4), lora_down__weight=(4, k))


# name: (LoRA files, whether the layer stays on the packed op)
PATCHES = {
    "three LoRAs": ([weights.random_lora(SHAPES, rank=rank, seed=str(rank)) for rank in (3, 8, 16)], True),
    "sliced": ([{**factors("transformer.single_transformer_blocks.0.attn.to_k", 256, 256),
                 **factors("transformer.single_transformer_blocks.0.proj_mlp", 1024, 256)}], True),
    "with a bias diff": ([{**factors(LAYER, 256, 1280), **tensors(LAYER, diff_b=(256,))}], True),
    "DoRA": ([{**factors(LAYER, 256, 1280), **tensors(LAYER, dora_scale=(256, 1))}], False),
    "LoHa": ([tensors(LAYER, hada_w1_a=(256, 1), hada_w1_b=(1, 1280), hada_w2_a=(256, 1), hada_w2_b=(1, 1280))], False),
    "LoKr": ([tensors(LAYER, lokr_w1=(4, 4), lokr_w2=(64, 320))], False),
    "a diff after a LoRA": ([factors(LAYER, 256, 1280), tensors(LAYER, diff=(256, 1280))], False),
}  # fmt: skip


@pytest.mark.parametrize("kind", PATCHES)
def test_patches_match_stock_and_leave_the_base_model_alone(ours, twin, kind):
    loras, stays_packed = PATCHES[kind]
    plain = run(ours)
    adapted = run(adapt(ours, *loras))
    assert error(adapted, run(adapt(twin, *loras))) < 1e-4 * error(adapted, plain) + 2e-6
    assert error(adapted, plain) > 1e-3
    assert bool(ops("decode")) != stays_packed and any("lora" in op["key"] for op in ops()) == stays_packed
    assert torch.equal(run(ours), plain)


def test_merges_in_either_role_and_weight_wrappers(ours, twin):
    other = comfy.sd.load_diffusion_model_state_dict({n: weights.random_dense(n, shape) for n, shape in SHAPES.items()})
    merge = ModelMergeSimple().merge
    assert error(run(merge(ours, other, 0.3)[0]), run(merge(twin, other, 0.3)[0])) < 1e-5
    assert error(run(merge(other, ours, 0.3)[0]), run(merge(other, twin, 0.3)[0])) < 1e-5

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
    size, expected = adapted.model_size(), run(adapted)

    assert adapted.partially_unload(adapted.offload_device, size // 3) >= size // 3
    assert 0 < adapted.loaded_size() < size
    assert error(predict(adapted), expected) < 1e-6

    adapted.detach()
    adapted.partially_load(DEVICE, size * 0.7)
    assert adapted.model.model_lowvram and 0 < adapted.loaded_size() < size
    assert error(predict(adapted), expected) < 1e-6
    assert not ops("decode") and all(op["key"].endswith("lora") for op in ops())


def test_an_unloaded_weight_is_the_files_own_bytes_again(ours):
    layer = ours.get_model_object(LAYER)
    address = layer.weight.data_ptr()
    assert layer.weight._qdata.untyped_storage()._comfy_tensor_file_slice.size == layer.weight.nbytes
    run(ours)
    with torch.inference_mode(False):
        ours.detach()
        layer.to("cpu", torch.bfloat16)
    assert is_packed(layer.weight) and layer.weight.dtype == torch.bfloat16 and layer.weight.data_ptr() == address
    assert ours.model.state_dict()[f"{LAYER}.weight"].dtype == torch.uint8


def test_a_reloaded_clone_keeps_its_lora(ours):
    adapted = adapt(ours, factors(LAYER, 256, 1280))
    reloaded = adapted.clone(force_deepcopy=True)
    assert reloaded.model is not ours.model and torch.equal(run(reloaded), run(adapted))


def test_host_code_may_use_a_weight_directly(ours, twin):
    x, weight, dense = noise(2, 1280).cpu(), *(m.get_model_object(f"{LAYER}.weight") for m in (ours, twin))
    assert error(F.linear(x, weight), F.linear(x, dense)) < 1e-6 and not ops("decode")
    assert torch.equal(weight[3:5], dense[3:5])


@pytest.mark.parametrize("assign", [False, True])
def test_modules_that_are_not_ours_get_decoded_values(path, assign):
    key, module = "txt_in.weight", torch.nn.Linear(512, 256, bias=False)
    packed = loading.read_weights(GGUFFile(path), {key: "weight"}, Settings())
    assert is_packed(packed["weight"])
    with loading.building_from(str(path)):
        module.load_state_dict(packed, assign=assign)
    loading.settle(str(path), comfy.model_patcher.ModelPatcher(module, DEVICE, torch.device("cpu")))
    assert not is_packed(module.weight) and torch.equal(module.weight, oracle_weights(path)[key])
