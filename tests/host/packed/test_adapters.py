"""LoKr, LoHa and DoRA in the decode pass, against ComfyUI's own merging."""

import comfy.lora
import comfy.model_management
import comfy.weight_adapter
import pytest
import torch

from comfy_sear.dispatch import Settings
from comfy_sear.host.load import diffusion
from comfy_sear.host.packed import adapters
from support import DEVICE, assert_triton_ran, error, noise, ops
from support.patching import DORA, LAYER, LOKR, LORA, adapt, factors, predict, run, tensors

ALPHA = {f"{LAYER}.alpha": torch.tensor(1.5)}
BY_ROW, BY_COLUMN = tensors(LAYER, dora_scale=(256, 1)), tensors(LAYER, dora_scale=(1, 1280))
LOHA = tensors(LAYER, hada_w1_a=(256, 3), hada_w1_b=(3, 1280), hada_w2_a=(256, 5), hada_w2_b=(5, 1280)) | ALPHA
SPLIT_LOKR = tensors(LAYER, lokr_w1_a=(8, 2), lokr_w1_b=(2, 5), lokr_w2_a=(32, 3), lokr_w2_b=(3, 256)) | ALPHA
# Diffusers names the rows of this one layer as four, as SimpleTuner's LoKrs do.
JOINED, PART = "diffusion_model.single_blocks.0.linear1", "transformer.single_transformer_blocks.0."
K_LOKR = tensors(PART + "attn.to_k", lokr_w1=(4, 4), lokr_w2=(64, 64))
MLP_DORA = factors(PART + "proj_mlp", 1024, 256) | tensors(PART + "proj_mlp", dora_scale=(1024, 1))

# name: (files, passes over the layer or over a range of its rows)
CASES = {
    "LoKr, whose alpha does not count": ([LOKR | ALPHA], 1),
    "LoKr in four factors": ([SPLIT_LOKR], 1),
    "LoHa": ([LOHA], 1),
    "DoRA by row": ([DORA | ALPHA], 1),
    "DoRA by column": ([LORA | BY_COLUMN | ALPHA], 1),
    "LoKr with DoRA": ([SPLIT_LOKR | BY_COLUMN], 1),
    "LoHa with DoRA": ([LOHA | BY_ROW], 1),
    "LoRAs around a LoKr": ([LORA, LOKR, LORA], 1),
    "LoRAs around a DoRA": ([LORA, DORA, LORA], 2),
    "all kinds": ([LOKR, DORA, LOHA, LOKR | BY_COLUMN], 4),
    "parts of a layer": ([K_LOKR | MLP_DORA, factors(JOINED, 1792, 256)], 4),
    "parts that overlap": ([K_LOKR, tensors(JOINED, lokr_w1=(4, 4), lokr_w2=(448, 64))], 0),
    "a DoRA scale that is a vector": ([LORA | tensors(LAYER, dora_scale=(1280,))], 0),
    "a LoKr in the transposed shape": ([tensors(LAYER, lokr_w1=(4, 4), lokr_w2=(320, 64))], 0),
}


def weight_of(model, name, dtype=torch.float32):
    comfy.model_management.load_models_gpu([model])
    layer = model.get_model_object(name)
    return layer(torch.eye(layer.in_features, dtype=dtype, device=DEVICE)).T - layer.bias.to(dtype)[:, None]


@pytest.mark.parametrize("case", CASES)
def test_the_weight_is_the_one_that_comfyui_merges(case, ours, twin):
    files, passes = CASES[case]
    name = JOINED if case.startswith("parts") else LAYER
    expected = weight_of(adapt(twin, *files), name)
    assert error(weight_of(adapt(ours, *files), name), expected) < 2e-6 < 1e-4 < error(weight_of(twin, name), expected)
    assert sum(op["calls"] for op in ops("patch")) == passes and bool(ops("decode")) == (passes == 0)


@pytest.mark.parametrize("case", ["all kinds", "parts of a layer"])
def test_the_kernel_rounds_the_weight_only_once(case, path, twin):
    files = [{key: value.half() for key, value in file.items()} for file in CASES[case][0]]
    name, model = (
        JOINED if case.startswith("parts") else LAYER,
        adapt(diffusion.load(str(path), Settings("strict", "triton")), *files),
    )
    expected = weight_of(adapt(twin, *files), name)
    comfy.model_management.load_models_gpu([model])
    layer = model.get_model_object(name)
    merged = layer.sear_patches.decode(layer.weight, torch.float16)
    assert error(merged, expected) < 1.02 * error(expected.half(), expected)
    assert_triton_ran(ops("patch"))


def test_factors_are_counted_and_the_result_is_the_same_wherever_they_are(ours):
    base, model = ours.model_size(), adapt(ours, LOKR, DORA)
    assert model.model_size() == base + 4 * (4 * 4 + 64 * 320 + 4 * (256 + 1280) + 256)
    first = run(model)
    assert model.loaded_size() == model.model_size() and torch.equal(predict(model), first)
    model.detach()
    model.partially_load(DEVICE, 0.1)
    assert model.loaded_size() == 0 and torch.equal(predict(model), first)


@pytest.fixture
def fresh_trial():
    adapters._host_agrees.cache_clear()
    yield
    adapters._host_agrees.cache_clear()


def test_a_host_that_divides_a_dora_by_the_changed_norm_is_followed(ours, twin, fresh_trial, monkeypatch):
    def later(magnitudes, weight, change, alpha, strength, *_):
        changed = weight + alpha * change
        norms = changed.norm(dim=int(len(magnitudes) > 1), keepdim=True)
        return weight.lerp_(changed * magnitudes.to(weight) / norms, strength)

    big = DORA | {f"{LAYER}.alpha": torch.tensor(40.0)}
    before = weight_of(adapt(twin, big), LAYER)
    for module in (comfy.weight_adapter.lora, comfy.weight_adapter.loha, comfy.weight_adapter.lokr):
        monkeypatch.setattr(module, "weight_decompose", later)
    expected = weight_of(adapt(twin, big), LAYER)
    assert error(weight_of(adapt(ours, big), LAYER), expected) < 2e-6 < 1e-2 < error(before, expected) and ops("patch")


def test_a_host_that_reads_an_adapter_in_another_way_merges_it_itself(ours, twin, fresh_trial, monkeypatch):
    merge = comfy.weight_adapter.LoKrAdapter.calculate_weight
    doubled = lambda self, weight, key, strength, *rest: merge(self, weight, key, 2 * strength, *rest)  # noqa: E731
    monkeypatch.setattr(comfy.weight_adapter.LoKrAdapter, "calculate_weight", doubled)
    assert error(run(adapt(ours, LOKR)), run(adapt(twin, LOKR))) < 1e-5 and not ops("patch")


def test_a_dora_on_rows_of_zeros_stays_finite():
    weight, file = noise(8, 12), {"w.dora_scale": torch.ones(8, 1), **factors("w", 8, 12)}
    weight[2], file["w.lora_up.weight"][2] = 0, 0
    patch = (0.5, comfy.lora.load_lora(file, {"w": "w.weight"})["w.weight"], 1.0, None, None)
    expected = comfy.lora.calculate_weight([patch], weight.clone(), "")
    adapters.read(patch, (8, 12)).merge_(weight, lambda tensor: tensor.to(DEVICE))
    assert error(weight, expected) < 1e-6
