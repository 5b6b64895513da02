"""Under `fast`, a model's layers run in int8 where they stay within the bound, and a seed gives the same bytes."""

import copy
import dataclasses
import functools

import comfy.hooks
import comfy.model_management
import comfy.model_prefetch
import pytest
import torch

from comfy_sear.bench import models, outliers, weights
from comfy_sear.bench.sampling import Sampler
from comfy_sear.dispatch import DISPATCHER, Settings
from comfy_sear.dispatch.policy import Bound
from comfy_sear.dispatch.records import Choice, Verdict
from comfy_sear.fused.linear.int8_balance import neutral
from comfy_sear.fused.linear.int8_inputs import Activated, Onto
from comfy_sear.host import compat, int8, spare
from comfy_sear.host.fusion import dit
from comfy_sear.host.fusion.dit.steps import Steps
from comfy_sear.host.int8 import group, layers, run
from comfy_sear.host.load import diffusion
from comfy_sear.ops import int8_linear
from support import GPU, assert_triton_ran, error, noise, ops
from support import diffusion as families
from support.int8 import everywhere
from support.loaders import fuse, load, load_stock
from support.patching import DORA, LAYER, LOKR, LORA, SHAPES, adapt, sample
from support.recorder import Recorder
from support.vaes import notes

pytestmark = pytest.mark.usefixtures("float32_models", "exact_float32")
LAYERS = 10  # of the miniature's two blocks, without their modulation


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch):
    everywhere(monkeypatch)
    monkeypatch.setattr(spare, "SPARE_BYTES", 0)


@pytest.fixture
def fast(packed_file):
    return load(packed_file, precision="fast")


def spy(monkeypatch, owner, name):
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: calls.append(args) or function(*args))
    return calls


def in_int8():
    return sum(op["calls"] for op in ops("int8_linear") if op["chosen"] != "torch")


def exactly(work):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(int8_linear, "LEAST_TOKENS", 1 << 30)
        return work()


@pytest.mark.parametrize("kind", ["fused", "unfused", "dense"])
def test_the_layers_of_the_blocks_run_in_int8_and_say_so(kind, packed_file, dense_file):
    stock = load_stock(dense_file)
    expected = sample(stock, 3)
    ours = (
        fuse(stock, precision="fast") if kind == "dense" else load(packed_file, precision="fast", fuse=kind == "fused")
    )
    assert 1e-3 < error(sample(ours, 3), expected) < 3e-2 and in_int8() == 3 * LAYERS
    assert_triton_ran(ops("int8_linear"))
    assert notes("fused")[int8.PART] == f"{LAYERS} of {LAYERS} large layers multiply in 8 bits"
    assert torch.equal(sample(stock, 3), expected) and not any("forward" in vars(m) for m in ours.model.modules())
    assert error(sample(fuse(ours, precision="strict"), 3), expected) < 1e-5 and in_int8() == 3 * LAYERS
    assert int8.PART not in notes("fused") and "partially_unload" not in vars(ours)


@pytest.mark.parametrize(
    "name, shared, producers",
    [
        ("Flux 1", 1, {"AddNorm", "gelu_tanh"}),
        ("Flux 2", 1, {"AddNorm", "silu"}),
        ("Qwen-Image", 3, {"AddNorm", "gelu_tanh"}),
        ("Wan", 3, {"AddNorm", "gelu_tanh"}),
        ("Z-Image", 2, {"AddNorm", "silu"}),
        ("MiniMax H3", 1, {"silu"}),
        ("LTX 2", 1, {"gelu_tanh"}),
        ("SD3", 1, set()),
        ("SDXL", 1, set()),
    ],
)
def test_each_family_quantises_a_shared_input_once_and_in_its_producer(name, shared, producers, tmp_path, monkeypatch):
    family = families.FAMILIES[name]
    family.narrow(monkeypatch)
    path = weights.write_gguf(tmp_path / "model.gguf", family.shapes, "Q8_0", metadata=family.metadata)
    expected, ours = families.sample(families.twin(path, family), family), diffusion.load(str(path), Settings("fast"))
    ours, calls = dit.fuse_loaded(ours), spy(monkeypatch, group.Group, "products")
    assert 1e-5 < error(families.sample(ours, family), expected) < 3e-2 and not notes("passed through").keys() - {
        "step graph"
    }
    assert {getattr(call[2], "function", "AddNorm") for call in calls} - {""} == producers
    assert max(len(call[0].members) for call in calls) == shared and int8.share_in_8_bits(ours) > 0.9


@pytest.mark.parametrize("dense", [False, True], ids=["packed", "dense"])
@pytest.mark.parametrize("kind", ["LoRA", "LoKr", "DoRA", "hook"])
def test_a_patch_keeps_its_effect(kind, dense, fast, dense_file):
    stock, hooks = load_stock(dense_file), comfy.hooks.create_hook_lora(LORA, 0.8, 0) if kind == "hook" else None
    ours = fuse(load_stock(dense_file), precision="fast") if dense else fast
    patches = {"LoRA": [LORA], "LoKr": [LOKR], "DoRA": [DORA]}.get(kind, [])
    more = {"hooks": hooks, "negative_hooks": hooks and comfy.hooks.create_hook_lora(LORA, -0.8, 0)}
    plain, expected = sample(stock, 2), sample(adapt(stock, *patches), 2, **more)
    patched = adapt(ours, *patches)
    assert error(sample(patched, 2, **more), expected) < min(error(plain, expected) / 4, 4e-2)
    assert int8.share_in_8_bits(patched) == 1


def test_the_bytes_depend_neither_on_spare_memory_nor_on_earlier_runs(fast, monkeypatch):
    sample(fast)  # a process's first attention takes another kernel
    made = spy(monkeypatch, group, "_quantize_weight")
    first = sample(fast, 3)
    assert len(made) == LAYERS
    sample(adapt(fast, LORA), 2, side=12)
    made.clear()
    monkeypatch.setattr(spare, "SPARE_BYTES", 1 << 60)
    assert torch.equal(sample(fast, 3), first) and len(made) == 3 * LAYERS


@pytest.mark.parametrize("cause", ["another model", "no room"])
def test_kept_weights_are_the_first_to_be_given_back(cause, fast, monkeypatch):
    sample(fast)
    expected, made, host = sample(fast, 3), spy(monkeypatch, group, "_quantize_weight"), comfy.model_management

    def after(step, *_):
        if step == 0 and cause == "another model":
            (entry,), loaded = [each for each in host.current_loaded_models if each.model is fast], fast.loaded_size()
            assert not entry.model_unload(1 << 20) and fast.loaded_size() == loaded
        elif step == 0:
            monkeypatch.setattr(spare.compat, "reserved_bytes", lambda: 1 << 60)

    assert torch.equal(sample(fast, 3, callback=after), expected) and len(made) == 3 * LAYERS


def test_a_weight_that_is_replaced_during_the_run_is_not_taken_from_before(dense_file):
    def sampled(model):
        layer = model.get_model_object(LAYER)

        def after(step, *_):
            layer.weight = torch.nn.Parameter(-layer.weight, requires_grad=False)

        return sample(model, 2, callback=after)

    assert error(sampled(fuse(load_stock(dense_file), precision="fast")), sampled(load_stock(dense_file))) < 3e-2


def test_layers_that_miss_run_exactly_and_are_checked_once(fast, monkeypatch):
    sample(fast)
    expected, checks, before = exactly(lambda: sample(fast, 3)), spy(monkeypatch, group.Group, "check"), in_int8()
    monkeypatch.setattr(int8_linear, "WIDE_BOUND", Bound(row=1, overall=1e-3))
    assert torch.equal(sample(fast, 3), expected) and in_int8() == before and len(checks) == LAYERS
    assert notes("fused")[int8.PART] == f"0 of {LAYERS} large layers multiply in 8 bits"
    monkeypatch.setattr(int8_linear, "WIDE_BOUND", Bound(row=1e-3, overall=1))
    assert torch.equal(sample(fast, 3), expected)


def test_a_kernel_that_raises_is_left_out(fast, monkeypatch, caplog):
    sample(fast)
    expected = exactly(lambda: sample(fast, 2))
    monkeypatch.setattr(group, "_multiply", lambda *_: 1 / 0)
    assert torch.equal(sample(fast, 2), expected) and "ZeroDivisionError" in caplog.text


def test_narrow_weights_have_the_looser_bound():
    narrow = {
        name for name in ("Q3_K", "Q4_K", "Q5_K", "Q6_K", "Q8_0", "BF16") if int8_linear.bound_for(name) == (8e-2, 3e-2)
    }
    assert narrow == {"Q3_K", "Q4_K", "Q5_K"} and int8_linear.bound_for("Q6_K") == (6e-2, 2e-2)


def test_a_flux_with_published_outliers_stays_in_int8_thanks_to_the_balance(tmp_path, monkeypatch):
    """The layers that make Qwen-Image's outlier may rightly miss: at this width, its noise alone can spoil a token."""
    ours = load(weights.write_gguf(tmp_path / "flux.gguf", SHAPES, "Q8_0", edit=outliers.in_flux), precision="fast")
    checks, names = (
        spy(monkeypatch, group.Group, "check"),
        {module: name for name, module in ours.model.named_modules()},
    )

    def missed():
        checks.clear()
        assert error(sample(ours, 2, side=32), exactly(lambda: sample(ours, 2, side=32))) < 3e-2
        assert len(checks) == LAYERS
        return [names[layer] for call in checks for layer in call[0].missed if not names[layer].endswith("mlp.0")]

    assert not missed()
    monkeypatch.setattr(group, "_balance", lambda table, *_: table.copy_(neutral(table.shape[1], table.device)))
    assert len(missed()) >= 3


@pytest.mark.parametrize("change", ["none", "outliers", "cancelling"])
def test_a_layer_whose_input_drifts_is_balanced_and_checked_again(change, dense_file, monkeypatch):
    ours, errors = fuse(load_stock(dense_file), precision="fast"), []
    layer, checks = ours.get_model_object(LAYER), spy(monkeypatch, group.Group, "check")
    layer.weight.data[:, :2] *= 0.002
    ignored = torch.linalg.svd(layer.weight.data)[2][-64:]

    def disturbed(_, args):
        x = args[0].clone()
        if len(errors) >= 2 and change == "outliers":
            x[..., :2] *= 500
        elif len(errors) >= 2 and change == "cancelling":
            x += 40 * noise(*x.shape[:2], 64) @ ignored.to(x)
        return x

    layer.register_forward_pre_hook(disturbed)
    layer.register_forward_hook(lambda _, args, y: errors.append(error(y, type(layer).forward(layer, *args))))
    sample(ours, 5, side=32)
    assert sum(call[0].members == (layer,) for call in checks) == (1 if change == "none" else 2)
    assert [each > 2e-2 for each in errors] == [False, False, change != "none", False, False]
    assert (errors[-1] == 0) == (change == "cancelling")


def test_rounding_to_16_bits_is_not_taken_for_drift(bf16_models, tmp_path, monkeypatch):
    """Deep in this model all tokens leave attention alike, so at first int8 adds far less error than bf16 does."""
    family = families.FAMILIES["Z-Image"]
    family = dataclasses.replace(family, sizes=family.sizes | {"n_layers": 12})
    family.narrow(monkeypatch)
    monkeypatch.setattr(int8_linear, "LEAST_TOKENS", 200)
    ours = diffusion.load(str(weights.write_gguf(tmp_path / "model.gguf", family.shapes, "Q8_0")), Settings("fast"))
    checks, readings = spy(monkeypatch, group.Group, "check"), spy(monkeypatch, group.Group, "has_drifted")
    Sampler((1, 16, 32, 32), family.text_width, text_tokens=32).sample(dit.fuse_loaded(ours), 6)
    seen = [(own._seen[prompts], reading) for own, prompts, reading in readings]
    assert len(checks) == len({call[0] for call in checks}) > 48
    assert max(at.share * reading / at.reading for at, reading in seen) > group.SLACK


def test_the_balance_and_the_kept_weights_stay_out_of_the_hosts_recorder(packed_file, monkeypatch):
    recorder, model = Recorder(), load(packed_file, precision="fast", fuse=False)
    monkeypatch.setattr(comfy.model_prefetch, "pause_malloc_graph", recorder.pause, raising=False)
    monkeypatch.setattr(DISPATCHER, "hooks", dataclasses.replace(DISPATCHER.hooks, unrecorded=compat.unrecorded))
    layer, left = model.get_model_object(LAYER), []
    layer.register_forward_pre_hook(lambda *_: recorder.__enter__() and None)
    layer.register_forward_hook(lambda *_: recorder.__exit__(None, None, None))
    sample(model, 2, callback=lambda *_: left.extend(recorder.survivors()))
    assert not left and recorder.allocations and in_int8() == 2 * LAYERS


def test_each_prompt_is_checked(fast, monkeypatch):
    checks = spy(monkeypatch, group.Group, "check")
    sample(fast, 3, negative_hooks=comfy.hooks.create_hook_lora(LORA, 0.1, 0))
    assert len(checks) == 2 * LAYERS


@pytest.mark.parametrize("kind", ["hook", "forward", "casting forward", "activation"])
def test_what_another_pack_has_patched_in_a_block_keeps_its_effect(kind, fast, dense_file):
    results = []
    for model in (load_stock(dense_file), fast, fuse(load_stock(dense_file), precision="fast")):
        mlp = model.get_model_object("diffusion_model.double_blocks.0.img_mlp")
        if kind == "hook":
            mlp[0].register_forward_hook(lambda layer, args, out: -out)
        elif kind == "forward":
            mlp[2].forward = lambda x, layer=mlp[2]: -type(layer).forward(layer, x)
        elif kind == "casting forward":
            own, mlp[0].comfy_cast_weights = mlp[0].forward_comfy_cast_weights, True
            mlp[0].forward_comfy_cast_weights = lambda x, own=own: -own(x)
        else:
            mlp[1] = torch.nn.Softplus()
        results.append(sample(model))
    assert (
        max(error(each, results[0]) for each in results[1:])
        < 3e-2
        < error(sample(load_stock(dense_file)), results[0]) / 2
    )


def test_a_layer_that_is_copied_during_the_run_has_its_own_weights(dense_file):
    ours, copies = fuse(load_stock(dense_file), precision="fast"), []
    sample(ours, callback=lambda *_: copies.append(copy.deepcopy(ours.get_model_object(LAYER))))
    copies[0].weight.data.zero_(), copies[0].bias.data.zero_()
    assert not copies[0](torch.ones(1, 1280, device=copies[0].weight.device)).any()


def test_embedders_resized_layers_and_comfyuis_own_8_bit_ones_are_left_alone(dense_file):
    network = load_stock(dense_file).model.diffusion_model
    found = set(layers.in_blocks(network))
    names = {name for name, module in network.named_modules() if module in found}
    assert names and all("_blocks." in name for name in names)
    resized = network.single_blocks[0].linear1
    resized.weight = torch.nn.Parameter(resized.weight.repeat(2, 1))
    assert set(layers.in_blocks(network)) == found - {resized}
    for layer in found:
        layer.__class__ = comfy.ops.fp8_ops.Linear
    assert not layers.in_blocks(network)


@pytest.mark.parametrize(
    "gain_us, steps, fused, taken",
    [
        (100, 20, True, True),
        (100, 4, True, False),
        (20, 20, True, False),
        (100, 20, False, False),
        (500, 20, False, True),
    ],
)
def test_a_layer_is_taken_only_if_it_gains_more_than_it_costs(gain_us, steps, fused, taken, packed_file, monkeypatch):
    gaining(monkeypatch, gain_us)
    sample(fast := load(packed_file, precision="fast", fuse=fused), steps)
    assert int8.share_in_8_bits(fast) == (1 if taken else None)


@pytest.mark.parametrize("chunk_tokens, taken", [(4, True), (8192, False)])
def test_each_chunk_of_a_long_clip_counts_towards_the_gain(chunk_tokens, taken, tmp_path, monkeypatch):
    gaining(monkeypatch, run.CHECK_US / 4)
    monkeypatch.setattr(dit, "Steps", functools.partial(Steps, chunk_tokens=chunk_tokens))
    fast = load(weights.write_gguf(tmp_path / "wan.gguf", models.wan(True), "Q8_0"), precision="fast")
    Sampler((1, 16, 3, 8, 8), 4096, text_tokens=2).sample(fast, 2)
    assert int8.share_in_8_bits(fast) == (1 if taken else None)


def gaining(monkeypatch, gain_us):
    choose = DISPATCHER.choose

    def timed(op, settings, call):
        if op is not int8_linear.OP:
            return choose(op, settings, call)
        verdicts = [Verdict("torch", "passed", "", us=gain_us + 1), Verdict("triton.gather", "chosen", "", us=1)]
        return Choice(op.name, "", *settings, "triton.gather", "timed", 1, verdicts)

    monkeypatch.setattr(DISPATCHER, "choose", timed)
    monkeypatch.setattr(run, "CHECK_TOKENS", 1)


@pytest.mark.skipif(GPU, reason="every test here runs them")
def test_the_kernels_themselves_pass_a_layers_check(packed_file, monkeypatch):
    monkeypatch.undo()
    model = load(packed_file, precision="fast")
    layer = model.get_model_object("diffusion_model.double_blocks.0.img_attn.proj")
    own = group.Group([layer], Settings("fast"), readings := torch.zeros(2))
    x, plan = weights.random_dense("x", (1, 6, 256)) + 0.1, int8_linear.PLANS["triton.gather"]
    with torch.no_grad():
        kept = own.check(plan, Activated(x), (), lambda: True, onto := Onto(x / 100, x[:, :1]))
        assert (
            not own.missed
            and 1e-3 < error(own.products(plan, Activated(x), kept, (), None).results[0], layer(x)) < 2e-2
        )
        assert 0.7 < own._seen[()].noise / own._seen[()].share <= 1
        plain = readings.clone()
        readings.zero_()
        added = own.products(plan, Activated(x), kept, [onto.place()], onto).results[0]
        assert 1e-3 < error(added, onto.stream + layer(x) * onto.gate) < 2e-2
    assert (readings / plain).tolist() == pytest.approx([2**0.5] * 2, rel=0.2)  # it is read off half of the columns


def test_the_last_layer_of_an_mlp_adds_to_the_stream_itself_unless_its_check_shows_a_fault_there(fast, monkeypatch):
    monkeypatch.setitem(vars(int8_linear.OP), "candidates", (int8_linear.OP.named("triton.gather"),))
    expected, calls, multiply = (
        exactly(lambda: sample(fast)),
        spy(monkeypatch, group.Group, "products"),
        group._multiply,
    )
    assert error(sample(fast), expected) < 3e-2 and sum(call[-1] is not None for call in calls) == 3
    monkeypatch.setattr(group, "_multiply", lambda *args: multiply(*args[:5], *(gate * 0 for gate in args[5:])))
    assert error(sample(fast), expected) < 3e-2 and int8.share_in_8_bits(fast) == (LAYERS - 3) / LAYERS


def test_a_run_in_which_layer_after_layer_misses_stops_checking(fast, monkeypatch):
    monkeypatch.setattr(run, "MOST_MISSES", 3)
    expected, checks = exactly(lambda: sample(fast, 2)), spy(monkeypatch, group.Group, "check")
    monkeypatch.setattr(int8_linear, "bound_for", lambda _: Bound(1e-9, 1e-9))
    assert error(sample(fast, 2), expected) < 1e-5 and len(checks) == 3 and int8.share_in_8_bits(fast) == 0
