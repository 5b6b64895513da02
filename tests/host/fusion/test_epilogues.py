"""A block's activation in its GEMM, and weights that stay decoded for a run."""

from types import SimpleNamespace

import comfy.hooks
import comfy.model_management
import pytest
import torch
import torch.nn.functional as F

from comfy_sear.bench import weights
from comfy_sear.dispatch import Settings
from comfy_sear.fused.linear.dense import Dense
from comfy_sear.host import spare
from comfy_sear.host.fusion import dit
from comfy_sear.host.fusion.dit import epilogues
from comfy_sear.host.load import diffusion
from comfy_sear.host.packed import decoded
from comfy_sear.ops import dense
from support import GPU, HALVES, error, noise, ops
from support import diffusion as families
from support.blocks import decoding_whole_weights, with_epilogues
from support.loaders import load
from support.patching import DORA, LOKR, LORA, adapt, sample
from support.vaes import notes

pytestmark = pytest.mark.usefixtures("float32_models", "exact_float32")
STEPS = decoded.LEAST_STEPS


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch):
    decoding_whole_weights(monkeypatch)
    with_epilogues(monkeypatch, 4)
    monkeypatch.setattr(epilogues, "_pairs_gain", lambda x: True)
    monkeypatch.setattr(decoded, "LEAST_TOKENS", 4)
    monkeypatch.setattr(spare, "SPARE_BYTES", 0)


def endings():
    return {ending for op in ops("dense") for ending in ("GELU", "SwiGLU") if ending in op["key"] and op["calls"]}


@pytest.mark.parametrize("packed", [True, False], ids=["packed", "dense"])
@pytest.mark.parametrize(
    "name, expected",
    [
        *((name, {"GELU"}) for name in ("Flux 1", "Qwen-Image", "Wan", "LTX 2")),
        *((name, {"SwiGLU"}) for name in ("Flux 2", "Z-Image", "MiniMax H3")),
    ],
)
def test_each_family_gives_stocks_result(name, expected, packed, tmp_path, monkeypatch):
    family = families.FAMILIES[name]
    family.narrow(monkeypatch)
    path = weights.write_gguf(tmp_path / "model.gguf", family.shapes, "Q8_0", metadata=family.metadata)
    stock = families.twin(path, family)
    ours = dit.fuse(diffusion.load(str(path), Settings()) if packed else stock)
    assert error(families.sample(ours, family), families.sample(stock, family)) < 2e-5
    assert endings() == (expected if packed or name != "Z-Image" else set()) and not notes("passed through").keys() - {
        "step graph"
    }


def test_a_hooked_layer_is_called(packed_file):
    ours, seen = load(packed_file), []
    block = ours.model.diffusion_model.single_blocks[0]
    for layer in (block.linear1, block.linear2):
        layer.register_forward_hook(lambda layer, args, out: seen.append(out.shape[2] == layer.out_features))
    sample(ours, 1)
    assert len(seen) >= 2 and all(seen)


@pytest.mark.parametrize("name", ["linear1", "linear2"])
def test_a_layer_that_another_pack_has_wrapped_in_a_module_is_called(name, packed_file):
    expected, ours = sample(load(packed_file, fuse=False)), load(packed_file)
    block = ours.model.diffusion_model.single_blocks[0]
    sample(ours)
    setattr(block, name, torch.nn.Sequential(getattr(block, name)))
    assert error(sample(ours), expected) < 1e-5


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(
    "name, ending",
    [
        ("cublas.gelu", "GELU"),
        *(pytest.param("cuda.wgmma", each, marks=pytest.mark.hopper) for each in ("GELU", "SwiGLU")),
    ],
)
def test_each_candidate_passes_its_check_and_runs(name, ending, dtype, monkeypatch):
    monkeypatch.setitem(vars(dense.OP), "candidates", (dense.OP.named(name),))
    x, weights, biases = (
        noise(2300, 512, dtype=dtype),
        noise(2, 768, 512, dtype=dtype, seed=1) / 16,
        noise(2, 768, dtype=dtype),
    )
    (gate, value), out = x.double() @ weights.double().mT + biases[:, None], x.new_zeros((2300, 768))
    expected = F.gelu(gate, approximate="tanh") if ending == "GELU" else F.silu(gate) * value
    dense.run(Settings(), *Dense(out, x, weights[0], biases[0], *(weights[1], biases[1]) * (ending == "SwiGLU")))
    assert error(out, expected) < 0.25 * torch.finfo(dtype).eps and [op["chosen"] for op in ops("dense")] == [name]


@pytest.fixture
def freed(monkeypatch):
    """The bytes of decoded weights that were given back, each time."""
    sizes, give_back = [], decoded.Decoded._give_back
    monkeypatch.setattr(decoded.Decoded, "_give_back", lambda own: sizes.append(give_back(own)) or sizes[-1])
    return sizes


@pytest.mark.parametrize("patch", [None, LORA, LOKR, DORA], ids=["plain", "LoRA", "LoKr", "DoRA"])
def test_the_bytes_do_not_depend_on_whether_weights_stay_decoded(patch, packed_file, freed, monkeypatch):
    ours = adapt(load(packed_file), *[patch] * bool(patch))
    sample(ours)  # a process's first attention takes another kernel
    kept, nbytes = sample(ours, STEPS), freed[-1]
    monkeypatch.setattr(spare, "SPARE_BYTES", 1 << 60)
    assert torch.equal(sample(ours, STEPS), kept) and freed[-1] == 0 < nbytes


def test_a_short_run_keeps_nothing_and_a_longer_one_only_until_it_ends(packed_file, freed):
    sample(ours := load(packed_file), STEPS - 1)
    assert freed == [0]
    owners = []
    sample(ours, STEPS, callback=lambda *_: owners.append(ours.partially_unload.__self__.owners[0].__self__))
    assert freed[-1] and not owners[0]._kept and "partially_unload" not in vars(ours)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("early", [False, True], ids=["at the end", "for another model"])
def test_under_dynamic_vram_they_do_not_stay_in_torchs_cache(dynamic, early, packed_file, freed, monkeypatch):
    def after(step, *_):
        if step == 4:
            monkeypatch.setattr(ours, "is_dynamic", lambda: dynamic)
            monkeypatch.setattr(spare, "torch", SimpleNamespace(_C=torch._C, cuda=cuda))
            assert not early or ours.partially_unload(ours.offload_device, 1)

    ours, emptied = load(packed_file), []
    cuda = SimpleNamespace(empty_cache=lambda: emptied.append(sum(freed)))
    sample(ours, STEPS, callback=after)
    assert sum(freed) and emptied == [sum(freed)] * dynamic


@pytest.mark.parametrize("cause", ["another model", "no room"])
def test_decoded_weights_are_the_first_to_be_given_back(cause, packed_file, monkeypatch):
    sample(ours := load(packed_file))
    expected, held = sample(ours, STEPS), []

    def after(step, *_):
        held.append(bool(ours.partially_unload.__self__.owners[0].__self__._kept))
        if step == 4 and cause == "another model":
            (entry,) = [each for each in comfy.model_management.current_loaded_models if each.model is ours]
            loaded = ours.loaded_size()
            assert not entry.model_unload(1 << 10) and ours.loaded_size() == loaded
        elif step == 4:
            monkeypatch.setattr(spare.compat, "reserved_bytes", lambda: 1 << 60)

    assert torch.equal(sample(ours, STEPS, callback=after), expected) and held == [True] * 5 + [False] * (STEPS - 5)


def test_hooks_that_change_the_weights_between_calls_keep_their_effect(packed_file):
    hooks = {
        key: comfy.hooks.create_hook_lora(LORA, strength, 0)
        for key, strength in (("hooks", 0.8), ("negative_hooks", -0.8))
    }
    expected = sample(load(packed_file, fuse=False), STEPS, **hooks)
    assert error(sample(load(packed_file), STEPS, **hooks), expected) < (1e-3 if GPU else 1e-4)
