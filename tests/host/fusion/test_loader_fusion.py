"""The loader fuses by default, and so before every other node. The stock loader, with the same nodes, is the oracle."""

import copy
import gc
import logging
import weakref

import comfy.model_management
import comfy.samplers
import pytest
import torch
from comfy.patcher_extension import CallbacksMP
from comfy_extras import nodes_custom_sampler, nodes_model_merging, nodes_train

from comfy_sear.bench import weights
from comfy_sear.dispatch import DISPATCHER, Settings
from comfy_sear.host.fusion import adapters
from comfy_sear.host.fusion.dit import families
from comfy_sear.host.load import diffusion
from comfy_sear.nodes import aliases
from support import DEVICE, error, noise
from support import diffusion as miniatures
from support.loaders import BLOCK_OPS, FUSED_OPS, listed, load, load_stock, watched
from support.patching import LORA, adapt, sample
from support.vaes import notes

pytestmark = pytest.mark.usefixtures("float32_models", "exact_float32")
BLOCK = "diffusion_model.single_blocks.0"
UNKNOWN = ["SD3"]


@pytest.fixture
def said(caplog):
    """Gives all that Sear has logged."""
    caplog.set_level(logging.INFO, "sear")
    return lambda: [record.getMessage() for record in caplog.records if record.name == "sear"]


@pytest.mark.parametrize("name", miniatures.FAMILIES)
def test_each_family_is_fused_or_left_as_it_was_without_a_word(name, tmp_path, monkeypatch, said):
    family = miniatures.FAMILIES[name]
    family.narrow(monkeypatch)
    path = weights.write_gguf(tmp_path / "model.gguf", family.shapes, "Q8_0", metadata=family.metadata)
    result, ran = watched(miniatures.sample, load(path), family)
    if name in UNKNOWN:
        assert torch.equal(result, miniatures.sample(miniatures.load(path), family))
        assert not BLOCK_OPS & set(ran) and [note["block"] for note in DISPATCHER.report(DEVICE)["blocks"]] == [
            "attention"
        ]
    else:
        assert error(result, miniatures.sample(miniatures.twin(path, family), family)) < 1e-5
        assert ran["norm_pad" if "SD" in name else "rms_rope"] == {("strict", "auto")}
        assert notes("fused") and not notes("passed through")
    assert said() == [] and ran["attention"] == {("strict", "auto")}


def test_a_family_whose_adapter_does_not_fit_this_comfyui_is_named(packed_file, monkeypatch, said):
    monkeypatch.setattr(
        adapters, "load", lambda package: ([], {"flux": "no such class"} if package is families else {})
    )
    load(packed_file)
    assert len(said()) == 1 and all(
        "unless it is of the flux family" in text for text in (*said(), notes("passed through")[""])
    )


@pytest.mark.parametrize("inputs", [{"fuse": False}, {"backend": "torch"}], ids=["fuse off", "backend torch"])
def test_the_unfused_model_is_still_on_offer(inputs, packed_file, dense_file):
    before = diffusion.load(str(packed_file), Settings(backend=inputs.get("backend", "auto")))
    for path, expected in ((packed_file, before), (dense_file, load_stock(dense_file))):
        result, ran = watched(sample, load(path, **inputs))
        assert torch.equal(result, sample(expected)) and not FUSED_OPS & set(ran) and not notes("fused")


def test_the_blocks_take_the_loaders_settings_whatever_the_file(packed_file, dense_file):
    for path in (packed_file, dense_file):
        ran = watched(sample, load(path, precision="fast", backend="kitchen"))[1]
        assert set(ran) == FUSED_OPS | ({"linear"} if path is packed_file else set())
        assert set.union(*ran.values()) == {("fast", "kitchen")}


@pytest.mark.parametrize("alias", [aliases.UnetLoaderGGUF, aliases.UnetLoaderGGUFAdvanced])
def test_comfyui_ggufs_ids_fuse_too(alias, packed_file):
    with listed(packed_file) as name:
        result, ran = watched(sample, *alias().load_unet(name))
    assert torch.equal(result, sample(load(packed_file))) and set(ran) > FUSED_OPS


def _flipped(forward):
    return lambda *args, **kwargs: forward(*args, **kwargs).flip(-1)


def by_an_object_patch(model, block):
    model.add_object_patch(f"{BLOCK}.forward", _flipped(model.get_model_object(f"{BLOCK}.forward")))


def on_the_block_itself(model, block):
    block.forward = _flipped(block.forward)


def by_changing_its_class(model, block):
    block.__class__ = type("Theirs", (type(block),), {"forward": _flipped(type(block).forward)})


def by_replacing_the_block(model, block):
    by_changing_its_class(model, other := copy.copy(block))
    model.add_object_patch(BLOCK, other)


def as_a_run_starts(model, block):
    hooks = []
    model.add_callback(
        CallbacksMP.ON_PRE_RUN, lambda _: hooks.append(block.pre_norm.register_forward_hook(lambda *given: -given[2]))
    )
    model.add_callback(CallbacksMP.ON_CLEANUP, lambda _: hooks.pop().remove())


@pytest.mark.parametrize(
    "patch", [by_an_object_patch, on_the_block_itself, by_changing_its_class, by_replacing_the_block, as_a_run_starts]
)
def test_a_later_nodes_patch_to_a_block_keeps_its_effect(patch, packed_file, dense_file):
    ours, results = load(packed_file), []
    plain = sample(ours)  # as in an earlier prompt, whose loader ComfyUI has cached
    for model in (load_stock(dense_file), ours):
        patch(later := model.clone(), model.get_model_object(BLOCK))
        results += [sample(later), sample(later)]
    assert max(error(result, results[0]) for result in results) < 1e-5 < 1e-2 < error(results[0], plain)
    assert list(notes("passed through")) == [BLOCK]
    assert set(notes("fused")) == {"diffusion_model.double_blocks.0", "attention"}
    if patch not in (on_the_block_itself, by_changing_its_class):
        assert torch.equal(sample(ours), plain) and not notes("passed through")


def test_a_block_that_a_later_node_compiles_stays_compiled_and_fused(packed_file, monkeypatch):
    monkeypatch.setattr(comfy.ldm.flux.math, "optimized_attention", comfy.ldm.modules.attention.attention_pytorch)
    ours, calls = load(packed_file), []

    def backend(graph, inputs):
        return lambda *args: calls.append(graph.code) or graph(*args)

    torch.compiler.reset()
    later = ours.clone()
    later.add_object_patch(BLOCK, torch.compile(ours.get_model_object(BLOCK), backend=backend, fullgraph=True))
    for _ in range(2):
        assert error(sample(later), sample(ours)) < 1e-5
    assert len(calls) == 2 and all("rms_rope" in code for code in calls)


def test_a_run_leaves_nothing_on_the_blocks_and_the_model_goes_without_a_collection(packed_file):
    model = load(packed_file)
    with pytest.raises(ZeroDivisionError):
        sample(model, callback=lambda *_: 1 / 0)
    assert not [module for module in model.model.modules() if "forward" in vars(module)]
    sample(model := load(packed_file))
    block = weakref.ref(model.get_model_object(BLOCK))
    gc.disable()
    try:
        del model
        assert block() is None
    finally:
        gc.enable()


def test_a_model_that_is_loaded_again_during_a_run_stays_fused(packed_file):
    """As by a control patch that encodes its picture in the first step."""

    def calls(callback):
        DISPATCHER.forget()
        result = sample(model, 3, callback=callback)
        return result, sum(op["calls"] for op in DISPATCHER.report(DEVICE)["ops"] if op["op"] in BLOCK_OPS)

    def reload(*_):
        comfy.model_management.unload_all_models()
        comfy.model_management.load_models_gpu([model])

    model = load(packed_file)
    (result, count), (expected, expected_count) = calls(reload), calls(None)
    assert torch.equal(result, expected) and count == expected_count > 0


def test_a_guider_with_two_clones_keeps_the_patches_of_the_one_that_comfyui_loads(packed_file, dense_file):
    def guided(model, negative):
        key, model = f"{BLOCK}.pre_norm.forward", model.clone()
        model.add_object_patch(key, _flipped(model.get_model_object(key)))
        guider = nodes_custom_sampler.Guider_DualModel(model, negative)
        guider.set_conds(*([[noise(1, 8, 512, seed=i).cpu(), {"pooled_output": noise(1, 768).cpu()}]] for i in (0, 1)))
        guider.set_cfg(2.0)
        start, euler = noise(1, 16, 8, 8).cpu(), comfy.samplers.sampler_object("euler")
        return guider.sample(start, torch.zeros_like(start), euler, torch.tensor([1.0, 0.0]), disable_pbar=True, seed=0)

    ours, stock = load(packed_file), load_stock(dense_file)
    expected = guided(stock, stock)
    assert error(guided(ours, ours), expected) < 1e-5 and error(guided(ours.parent, ours), expected) < 1e-5


@pytest.mark.parametrize(
    "reloaded",
    [lambda model: model.clone(force_deepcopy=True), lambda model: model.deepclone_multigpu(DEVICE)],
    ids=["without dynamic VRAM", "for another GPU"],
)
def test_a_clone_that_reads_the_file_again_is_fused_on_its_own_blocks(reloaded, packed_file):
    model = adapt(load(packed_file), LORA)
    expected, other = watched(sample, model), reloaded(model)
    model.get_model_object(BLOCK).linear1.register_forward_hook(lambda *_: pytest.fail("the original ran"))
    result, ran = watched(sample, other)
    assert torch.equal(result, expected[0]) and ran == expected[1] and set(ran) > FUSED_OPS


def test_a_merge_is_fused_as_its_first_model_and_saves_the_same_weights(packed_file, dense_file):
    def merged(first, second):
        return nodes_model_merging.ModelMergeSimple().merge(first, adapt(second, LORA), 0.3)[0]

    def saved(model):
        comfy.model_management.load_models_gpu([model])
        return {key: value.to("cpu") for key, value in model.state_dict_for_saving().items()}

    ours, stock = merged(load(packed_file), load(packed_file)), merged(load_stock(dense_file), load_stock(dense_file))
    result, ran = watched(sample, ours)
    assert error(result, sample(stock)) < 1e-5 and set(ran) > FUSED_OPS
    unfused = merged(load(packed_file, fuse=False), load(packed_file, fuse=False))
    torch.testing.assert_close(saved(ours), saved(unfused), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:In CPU autocast")
def test_train_lora_learns_what_it_learns_from_the_stock_loader(dense_file, said):
    def trained(model):
        schema = nodes_train.TrainLoraNode.define_schema()
        inputs = {each.id: getattr(each, "default", None) for each in schema.inputs}
        inputs |= {"model": model, "latents": {"samples": noise(1, 16, 8, 8).cpu()}, "steps": 2, "rank": 2}
        inputs |= {"gradient_checkpointing": True, "training_dtype": "fp32", "lora_dtype": "fp32"}
        inputs["checkpoint_depth"] = 2  # which wraps the forward of each block
        inputs["positive"] = [[noise(1, 8, 512).cpu(), {"pooled_output": noise(1, 768).cpu()}]]
        torch.manual_seed(0)
        return nodes_train.TrainLoraNode.execute(**{name: [value] for name, value in inputs.items()}).args[:2]

    (lora, losses), ran = watched(trained, load(dense_file))
    expected, expected_losses = trained(load_stock(dense_file))
    torch.testing.assert_close(lora, expected, rtol=0, atol=0)
    assert losses == expected_losses and all(value.any() for key, value in lora.items() if "linear1.lora" in key)
    assert not ran and said() == []


def test_a_call_that_records_gradients_runs_comfyuis_own_blocks(dense_file):
    def recorded(model):
        def with_gradient(apply, given):
            with torch.enable_grad():
                result = apply(given["input"].clone().requires_grad_(), given["timestep"], **given["c"])
            assert result.requires_grad
            return result.detach()

        model.set_model_unet_function_wrapper(with_gradient)
        return sample(model)

    with torch.inference_mode(False), torch.no_grad():
        result, ran = watched(recorded, load(dense_file))
        assert torch.equal(result, recorded(load_stock(dense_file))) and not ran
