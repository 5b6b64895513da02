"""Tuning, and all that outlives a layer, stays out of the host's allocation recorder."""

import comfy.model_prefetch
import pytest
import torch
from comfy.weight_adapter import LoRAAdapter

from comfy_sear.dispatch import DISPATCHER, Settings
from comfy_sear.fused.token.sample import Sampling
from comfy_sear.gguf import GGUFFile
from comfy_sear.gguf.types.codebooks import codebook
from comfy_sear.host import bridge, compat
from comfy_sear.host.packed.lora import LayerPatches
from comfy_sear.host.packed.rotation import Hadamard
from comfy_sear.host.packed.tensor import Scale
from comfy_sear.llm.engine import Engine
from comfy_sear.ops import linear
from support import DEVICE, GPU, noise, ops
from support.examples import MAKE, MODULES, assert_its_kernels_ran, example, on_triton
from support.injected import Rig, Toy, X, kernel, raising, triple
from support.language import miniature
from support.recorder import Recorder

TRITON = Settings(backend="triton")
ELSEWHERE = DEVICE if GPU else torch.device("meta")  # from the CPU, so that going there makes a copy


@pytest.fixture
def recorder(monkeypatch):
    recorder = Recorder()
    monkeypatch.setattr(comfy.model_prefetch, "pause_malloc_graph", recorder.pause, raising=False)
    monkeypatch.setattr(DISPATCHER, "hooks", DISPATCHER.hooks)  # to have them put back
    bridge.connect()
    return recorder


def watched(recorder, run=triple, **hooks):
    """A rig, and whether the recorder was paused at each run of its candidate."""
    paused = []
    return Rig(
        kernel("a", 1, lambda x: (paused.append(recorder.paused), run(x))[1]), unrecorded=compat.unrecorded, **hooks
    ), paused


def test_the_stand_in_sees_what_survives(recorder):
    with recorder:
        kept = [torch.zeros(3), X[1:], (X + 1).sum()]
        with recorder.pause():
            kept.append(torch.ones(3))
    assert recorder.survivors() == ["zeros", "sum"]


def test_tuning_is_paused_and_later_calls_never_are(recorder):
    rig, paused = watched(recorder)
    with recorder:
        rig.call()
        assert rig.timed and all(paused) and not recorder.allocations
        paused.clear()
        rig.call(), rig.call()
    assert paused == [False, False] and recorder.pauses == 1 and len(recorder.allocations) == 2


def test_choosing_without_calling_is_paused_only_while_it_tunes(recorder):
    rig, paused = watched(recorder)
    assert [rig.dispatcher.choose(rig.op, Settings(), Toy(X)).chosen for _ in range(2)] == ["a", "a"]
    assert paused and all(paused) and recorder.pauses == 1


def test_an_inner_pause_does_not_end_the_outer(recorder):
    inner = Rig(kernel("b", 1), unrecorded=compat.unrecorded)

    def nested(x):
        inner.call(x)
        after.append(recorder.paused)
        return triple(x)

    after, (rig, _) = [], watched(recorder, nested)
    assert rig.call() == "a" and inner.timed and all(after) and recorder.pauses == 1 and not recorder.paused


@pytest.mark.parametrize("error", [KeyboardInterrupt(), torch.OutOfMemoryError()], ids=["cancel", "no memory"])
def test_recording_goes_on_after_an_exception(recorder, error):
    rig = Rig(kernel("a", 1, raising(error)), baseline=raising(error), unrecorded=compat.unrecorded)
    with pytest.raises(type(error)):
        rig.call()
    assert recorder.pauses == 1 and not recorder.paused
    rig, paused = watched(recorder)
    assert rig.call(X[:2]) == "a" and all(paused)


def test_a_capture_is_never_paused(recorder):
    rig, _ = watched(recorder)
    rig.capturing = True
    assert rig.call() == "torch" and recorder.pauses == 0


@pytest.mark.parametrize("name", MODULES)
def test_no_op_leaves_anything_behind_or_allocates_against_its_word(name, recorder, monkeypatch):
    monkeypatch.setenv("SEAR_TUNE", "off")
    (module, call), settings = example(name), on_triton(name, monkeypatch)
    with recorder:
        module.run(settings, *call)
        assert not recorder.allocations
        module.run(settings, *call)
    assert_its_kernels_ran(name)
    assert recorder.pauses == 1 and not recorder.survivors()
    assert bool(recorder.allocations) == module.OP.named(ops(name)[0]["chosen"]).allocates, recorder.allocations


@pytest.mark.parametrize("backend, source", [("torch", "only candidate"), ("triton", "saved")])
def test_a_codebook_is_made_unrecorded_even_where_nothing_is_tuned(backend, source, recorder):
    call = linear.Linear(noise(1, 256), MAKE.packed("IQ2_XS", 8, 256), "IQ2_XS")
    linear.run(Settings(backend=backend), *call)
    DISPATCHER.forget()
    codebook.cache_clear()
    with recorder:
        linear.run(Settings(backend=backend), *call)
    assert ops()[0]["source"] == source and codebook.cache_info().currsize == 1 and not recorder.survivors()


def test_a_layers_signs_and_scales_are_copied_unrecorded_and_once(recorder):
    hadamard, scale, x = Hadamard(32, torch.ones(64)), Scale(torch.ones(5)), torch.ones(2, 64, device=ELSEWHERE)

    def layer():
        hadamard.apply(Settings(backend="torch"), x, False)
        assert scale.on(ELSEWHERE).device == ELSEWHERE
        return recorder.pauses

    with recorder:
        assert 2 <= layer() == layer()
    assert not recorder.survivors()


def test_a_loras_resident_factors_are_unrecorded(recorder):
    adapter = LoRAAdapter(set(), (torch.ones(6, 2), torch.ones(2, 8), None, None, None, None))
    patches = LayerPatches("weight", [(1.0, adapter, 1.0, None, None)], (6, 8), torch.float32, set())
    with recorder:
        patches.keep_on(DEVICE)
    assert patches.resident_bytes and not recorder.survivors()


def test_a_language_models_weights_cache_and_buffers_are_unrecorded(recorder, tmp_path):
    path, _ = miniature(tmp_path, "qwen3", width=256, ffn=256, heads=2, layers=2)
    engine = Engine(GGUFFile(path), DEVICE, Settings(backend="torch"))
    with recorder:
        engine.load(float("inf"))
        assert len(list(engine.generate([5, 6, 7], 3, Sampling(), 0, lambda: None))) == 3
    assert engine.spare_bytes and recorder.allocations and not recorder.survivors()
