"""What other packs do to a packed weight: a copy is a dense tensor, and the original takes no write."""

import copy
import logging

import comfy.lora
import comfy.model_management
import comfy.model_patcher
import pytest
import torch

from comfy_sear.host.packed.tensor import is_packed
from support import DEVICE, assert_same, error
from support.patching import LAYER, LOKR, LORA, adapt, factors, run, sample, tensors

KEY = f"{LAYER}.weight"
cast = comfy.model_management.cast_to_device

WRITES = {
    "add_": lambda w: w.add_(1),
    "data": lambda w: w.data.add_(1),
    "detach": lambda w: w.detach().mul_(2),
    "no-op conversion": lambda w: w.to(w.device, w.dtype).zero_(),
    "copy_": lambda w: w.copy_(torch.ones(w.shape)),
    "copy_ of itself": lambda w: w.copy_(w.detach()),
    "assigning to a slice": lambda w: w.__setitem__((slice(None), slice(4)), 0),
    "a view": lambda w: w.view(-1).add_(1),
    "a view of a view": lambda w: w.t().narrow(0, 0, 4)[1].fill_(0),
    "a chunk": lambda w: w.chunk(2)[1].neg_(),
    "out": lambda w: torch.add(torch.ones(w.shape), 1, out=w),
    "foreach": lambda w: torch._foreach_add_([w], 1),
    "init": lambda w: torch.nn.init.zeros_(w),
}
COPIES = {
    "clone": lambda w: w.clone(),
    "data": lambda w: w.data.clone(),
    "deepcopy": copy.deepcopy,
    "to": lambda w: w.to(torch.float32, copy=True),
    "double": lambda w: w.double(),
    "cast_to_device": lambda w: cast(w, DEVICE, torch.float32, copy=True),
    "of a view": lambda w: w.t().contiguous().t(),
    "empty_like": lambda w: torch.empty_like(w).copy_(w),
}


@pytest.fixture(params=["parameter", "state dict"])
def weight(request, ours):
    return ours.get_model_object(KEY) if request.param == "parameter" else ours.model_state_dict()[KEY]


@pytest.fixture
def expected(values):
    return values[KEY.removeprefix("diffusion_model.")]


def test_every_write_to_the_original_raises(weight, expected):
    for name, write in WRITES.items():
        with pytest.raises(RuntimeError, match="change a GGUF model's weight in place"):
            write(weight)
            pytest.fail(name)
    assert_same(weight.clone(), expected)
    assert_same(weight.t()[:3] @ torch.eye(256), expected.T[:3])
    assert weight[2].tolist() == weight[2].numpy().tolist() == expected[2].tolist()


def test_its_data_cannot_be_replaced(ours):
    weight = ours.get_model_object(KEY)
    with pytest.raises(RuntimeError, match="change a GGUF model's weight in place"):
        weight.data = weight.data + 1


def test_every_copy_takes_a_write(weight, expected):
    for name, make in COPIES.items():
        made = make(weight)
        made[:5].add_(1)
        made.mul_(2)
        assert error(made[5:], 2 * expected[5:]) == 0 and error(made[:5], 2 * expected[:5] + 2) < 1e-6, name
    assert_same(weight.clone(), expected)


def test_the_same_outside_inference_mode(path, expected, request):
    with torch.inference_mode(False), torch.no_grad():
        weight = request.getfixturevalue("ours").get_model_object(KEY)
        test_every_write_to_the_original_raises(weight, expected)
        test_every_copy_takes_a_write(weight, expected)


def test_a_float32_copy_is_patched_as_a_dense_weight_is(ours, twin):
    patched = []
    for model in (adapt(ours, LORA, LOKR), adapt(twin, LORA, LOKR)):
        weight = cast(model.get_model_object(KEY), DEVICE, torch.float32, copy=True)
        patched.append(comfy.lora.calculate_weight(model.patches[KEY], weight, KEY))
    assert torch.equal(*patched) and error(patched[0], twin.get_model_object(KEY)) > 0.1


def test_a_copied_layer_stays_packed(ours):
    layer, x = ours.get_model_object(LAYER), torch.ones(2, 1280)
    twin = copy.deepcopy(layer)
    assert is_packed(twin.weight) and twin.bias is not layer.bias and torch.equal(twin(x), layer(x))


def test_a_pack_may_wrap_calculate_weight_with_four_arguments(ours, twin, monkeypatch):
    host, calls = comfy.lora.calculate_weight, []

    def wrapped(patches, weight, key, intermediate_dtype=torch.float32):
        calls.append(key)
        return host(patches, weight, key, intermediate_dtype)

    monkeypatch.setattr(comfy.lora, "calculate_weight", wrapped)
    result = run(adapt(ours, LOKR))
    assert calls == [KEY] and error(result, run(adapt(twin, LOKR))) < 1e-5


def test_a_pack_may_wrap_patch_weight_to_device_with_the_arguments_that_comfyui_passes(ours, twin, monkeypatch):
    host = comfy.model_patcher.ModelPatcher.patch_weight_to_device
    wrapped = lambda self, key, device_to=None: host(self, key, device_to=device_to)  # noqa: E731
    monkeypatch.setattr(comfy.model_patcher.ModelPatcher, "patch_weight_to_device", wrapped)
    assert error(run(adapt(ours, LORA)), run(adapt(twin, LORA))) < 1e-5


@pytest.mark.parametrize(
    "misfit",
    [factors(LAYER, 128, 1280), tensors(LAYER, lokr_w1=(4, 4), lokr_w2=(64, 64)), tensors(LAYER, diff=(8, 8))],
    ids=["lora", "lokr", "diff"],
)
def test_a_patch_of_the_wrong_size_is_left_out_and_logged_once_as_stock_does(misfit, ours, twin, caplog):
    results, logged = [], []
    for model in (ours, twin):
        caplog.clear()
        results.append(sample(adapt(model, misfit, LORA), steps=3))
        logged.append(
            [r.getMessage() for r in caplog.records if r.levelno >= logging.WARNING and KEY in r.getMessage()]
        )
    assert error(*results) < 1e-5 and logged[0] == logged[1] and len(logged[0]) == 1
