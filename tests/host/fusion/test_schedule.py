"""Modulation that is computed for all steps at once gives each step's own bytes, and its weights stay off the card."""

import collections
import contextlib

import comfy.hooks
import comfy.sample
import pytest
import torch

from comfy_sear.bench import weights
from comfy_sear.dispatch import Settings
from comfy_sear.host import compat
from comfy_sear.host.fusion import dit
from comfy_sear.host.fusion.dit import schedule
from comfy_sear.host.load import diffusion
from comfy_sear.host.packed import at_hand
from comfy_sear.host.packed.layers import PackedLayer
from support import DEVICE, GPU, noise
from support import diffusion as families
from support.patching import adapt, factors, sample, tensors

MODULATION = "diffusion_model.double_blocks.0.img_mod.lin"
STEPS = 6


def loaded(path):
    return dit.fuse_loaded(diffusion.load(str(path), Settings()))


def fetches(model, work):
    """How often a modulation layer's weight is asked for when it is streamed. The result must be the usual one."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(schedule.Schedule, "result", lambda _, module, vector, rows: module(vector[rows]))
        work()  # a process's first attention takes another kernel
        expected, counts, layers = work(), collections.Counter(), model.model.sear_packed.seldom_used
    copy, project = PackedLayer.fetched_copy, PackedLayer.project

    def projected(layer, x):
        counts[layer] += (at_hand.CURRENT.get() or {}).get(layer) is None
        return project(layer, x)

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(compat, "is_streamed", lambda *_: True)
        monkeypatch.setattr(PackedLayer, "project", projected)
        monkeypatch.setattr(PackedLayer, "fetched_copy", lambda layer, *a: counts.update([layer]) or copy(layer, *a))
        assert torch.equal(work(), expected)
    assert layers
    return max(counts[layer] for layer in layers)


@pytest.mark.parametrize("name, references", [("Flux 1", 0), ("Qwen-Image", 0), ("Qwen-Image", 1)])
def test_each_weight_is_fetched_once_in_a_run(name, references, tmp_path, monkeypatch):
    family = families.FAMILIES[name]
    family.narrow(monkeypatch)
    model = loaded(weights.write_gguf(tmp_path / "model.gguf", family.shapes, "Q8_0"))
    given = {"reference_latents": [noise(1, 16, 1, 4, 4).cpu()]} if references else {}
    assert fetches(model, lambda: families.sample(model, family, steps=STEPS, **given)) == 1


@pytest.mark.parametrize(
    "patch", [factors(MODULATION, 1536, 256), tensors(MODULATION, lokr_w1=(4, 4), lokr_w2=(384, 64))]
)
def test_with_a_patch_on_it(packed_file, patch):
    model = adapt(loaded(packed_file), patch)
    assert fetches(model, lambda: sample(model, STEPS)) == 1


def test_a_long_run_holds_the_results_of_only_so_many_steps(packed_file, monkeypatch):
    model, held, find = loaded(packed_file), [], schedule.Schedule._find

    def counted(own, vector):
        found = find(own, vector)
        held.append(sum(len(table.vectors) for table in own._tables))
        return found

    monkeypatch.setattr(schedule, "MOST_STEPS", 3)
    monkeypatch.setattr(schedule.Schedule, "_find", counted)
    assert fetches(model, lambda: sample(model, 18)) == 6 and max(held) == 3


def test_a_sampler_that_asks_for_other_sigmas(packed_file):
    model = loaded(packed_file)
    assert fetches(model, lambda: sample(model, STEPS, sampler="dpm_2")) == STEPS  # once, and at each middle


@pytest.fixture
def prepared(monkeypatch):
    """Each call that looks its modulation up is prepared as for a graph. Has its addresses, or None, for each."""
    following, result, calls = schedule.Schedule.following, schedule.Schedule.result, []

    @contextlib.contextmanager
    def preparing(own, *arguments):
        with following(own, *arguments):
            if own.unused:
                calls.append([] if own.prepare() else None)
            yield

    def noted(own, *arguments):
        found = result(own, *arguments)
        if calls[-1] is not None:
            calls[-1] += [tensor.data_ptr() for tensor in schedule._tensors(found)]
        return found

    monkeypatch.setattr(schedule.Schedule, "following", preparing)
    monkeypatch.setattr(schedule.Schedule, "result", noted)
    monkeypatch.setattr(compat, "has_cuda_graphs", lambda _: False)
    return calls


@pytest.mark.parametrize("name, references", [("Flux 1", 0), ("Qwen-Image", 0), ("Qwen-Image", 1)])
def test_prepared_results_lie_at_the_same_addresses_on_each_step(name, references, prepared, tmp_path, monkeypatch):
    family = families.FAMILIES[name]
    family.narrow(monkeypatch)
    model = loaded(weights.write_gguf(tmp_path / "model.gguf", family.shapes, "Q8_0"))
    given = {"reference_latents": [noise(1, 16, 1, 4, 4).cpu()]} if references else {}
    assert fetches(model, lambda: families.sample(model, family, steps=STEPS, **given)) == 1
    assert prepared[1] and prepared == [None, *[prepared[1]] * (STEPS - 1)]


def test_a_graph_would_still_read_the_layers_of_a_block_that_is_not_fused(packed_file, prepared, monkeypatch):
    model, following, called = loaded(packed_file), schedule.Schedule.following, []
    block = model.model.diffusion_model.single_blocks[0]
    block.pre_norm.register_forward_hook(lambda *_: None)

    @contextlib.contextmanager
    def noting(own, *arguments):
        with following(own, *arguments):
            yield
            called.append(set(own.unused) - own.served)

    monkeypatch.setattr(schedule.Schedule, "following", noting)
    assert fetches(model, lambda: sample(model, STEPS)) == STEPS and called[-1] == {block.modulation.lin}


def test_a_timestep_that_another_node_has_changed_is_not_prepared_for(packed_file, prepared):
    def sooner(apply, given):
        return apply(given["input"], given["timestep"] * (1 if given["timestep"][0] > 0.8 else 0.99), **given["c"])

    model = loaded(packed_file)
    model.set_model_unet_function_wrapper(sooner)
    assert fetches(model, lambda: sample(model, STEPS)) > 1 and prepared[1] and prepared[-1] is None


def test_a_vector_that_is_not_the_prepared_one_gets_its_own_result(packed_file, prepared, monkeypatch):
    model, embed = loaded(packed_file), comfy.ldm.flux.model.timestep_embedding
    monkeypatch.setattr(comfy.ldm.flux.model, "timestep_embedding", lambda t, n: embed(t * (t > 0.8), n))
    assert fetches(model, lambda: sample(model, STEPS)) > 1 and prepared[-1] not in (None, prepared[1])


def test_hooks_may_change_it_from_step_to_step(packed_file):
    model, hooks = loaded(packed_file), comfy.hooks.create_hook_lora(factors(MODULATION, 1536, 256), 1, 0)
    frames = comfy.hooks.HookKeyframeGroup()
    for at, strength in ((0, 1), (0.5, -1)):
        frames.add(comfy.hooks.HookKeyframe(strength, at))
    hooks.set_keyframes_on_hooks(frames)
    assert fetches(model, lambda: sample(model, STEPS, hooks)) == STEPS


@pytest.mark.parametrize("path", [MODULATION, "diffusion_model.time_in"])
def test_another_packs_hook_is_called_once_on_each_step(packed_file, path):
    model, seen = loaded(packed_file), []
    model.model.get_submodule(path).register_forward_hook(lambda *_: seen.append(None))
    assert fetches(model, lambda: sample(model, STEPS)) == STEPS and len(seen) == 3 * STEPS


def test_a_comfyui_that_makes_the_vector_another_way(packed_file, monkeypatch):
    model, embed = loaded(packed_file), comfy.ldm.flux.model.timestep_embedding
    monkeypatch.setattr(comfy.ldm.flux.model, "timestep_embedding", lambda t, n: embed(t / 2, n))
    assert fetches(model, lambda: sample(model, STEPS)) == STEPS


def test_those_layers_are_the_first_to_leave_the_card_and_the_last_to_return(packed_file):
    model = loaded(packed_file)
    packed = model.model.sear_packed
    others = set(packed.layers.values()) - packed.seldom_used

    def resident():
        return {layer for layer in packed.layers.values() if compat.is_resident(layer)}

    comfy.model_management.load_models_gpu([model], force_full_load=True)
    expected = sample(model, STEPS)
    model.partially_unload(model.offload_device, 1)
    assert others <= resident() < set(packed.layers.values())
    model.detach()
    model.partially_load(DEVICE, model.model_size() - 1)
    assert model.model.model_lowvram and (others <= resident() or not resident() & packed.seldom_used)
    assert GPU or torch.equal(sample(model, STEPS), expected)
