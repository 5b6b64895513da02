"""Steps that are replayed as CUDA graphs give the bytes of those that are not, whatever happens around them."""

import contextlib
import itertools
import shutil

import comfy.controlnet
import comfy.hooks
import comfy.ldm.flux.model
import comfy.model_management
import comfy.samplers
import comfy_extras.nodes_easycache
import pytest
import safetensors.torch
import torch

from comfy_sear.bench import weights
from comfy_sear.dispatch import DISPATCHER, Settings, each_layer, graphs, replay
from comfy_sear.fused.linear import ahead
from comfy_sear.headless.scratch_install import WorkflowError
from comfy_sear.host import compat, int8, spare
from comfy_sear.host.fusion import dit, forward
from comfy_sear.host.fusion.forward import room, run, verdict
from comfy_sear.host.int8 import group
from comfy_sear.host.load import diffusion
from support import DEVICE, assert_triton_ran, noise, ops
from support import diffusion as families
from support.int8 import everywhere
from support.patching import DORA, LOKR, LORA, SHAPES, adapt, sample, tensors
from support.workflows import ProbedServer, node, sampler, with_lora

pytestmark = pytest.mark.gpu
STEPS = 8


@pytest.fixture(autouse=True)
def whatever_the_clock_says(monkeypatch):
    monkeypatch.setattr(verdict.Verdict, "pays", lambda _, replays: replays > 1)
    monkeypatch.setattr(run, "timed", steady)


@contextlib.contextmanager
def steady(device, _readings=itertools.count()):  # noqa: B008
    """Each reading is shorter than the last, so a trial's replay beats its call."""
    seconds = 1 - 1e-6 * next(_readings)
    yield verdict.Clock(seconds, seconds)


def loaded(path, precision="strict"):
    return dit.fuse_loaded(diffusion.load(str(path), Settings(precision)))


@pytest.fixture
def ours(packed_file):
    return loaded(packed_file)


def eagerly(work):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(comfy.model_management.args, "disable_cuda_graphs", True, raising=False)
        return work()


def replays(model, work):
    """In the second of two runs, the first of which makes the trial. Both must give an eager run's bytes."""
    eagerly(work)  # a process's first attention takes another kernel
    expected = eagerly(work)
    assert forward.replays(model) == 0
    assert torch.equal(work(), expected) and torch.equal(work(), expected)
    return forward.replays(model)


def reason():
    return next(note.reason for note in DISPATCHER.notes() if note.block == forward.PART)


@pytest.mark.parametrize("name", ["Flux 1", "Flux 2", "Qwen-Image", "Z-Image", "SDXL", "SD 1.5"])
def test_each_family_is_replayed(name, tmp_path, monkeypatch):
    family = families.FAMILIES[name]
    family.narrow(monkeypatch)
    model = loaded(weights.write_gguf(tmp_path / "model.gguf", family.shapes, "Q8_0"))
    assert replays(model, lambda: families.sample(model, family, steps=STEPS)) == STEPS - 1, reason()


@pytest.mark.parametrize("name", ["MiniMax H3", "LTX 2", "Wan", "Hunyuan Video"])
def test_families_that_may_read_from_the_gpu_stay_right(name, tmp_path):
    family = families.FAMILIES[name]
    model = loaded(weights.write_gguf(tmp_path / "model.gguf", family.shapes, "Q8_0", metadata=family.metadata))
    assert replays(model, lambda: families.sample(model, family, steps=STEPS)) or name == "MiniMax H3" or reason()


def test_replayed_calls_are_counted_and_the_graph_is_freed_with_the_run(ours):
    def calls(work):
        before = sum(op["calls"] for op in ops())
        work()
        return sum(op["calls"] for op in ops()) - before

    assert replays(ours, lambda: sample(ours, STEPS)) and reason() == f"{STEPS - 1} of {STEPS} calls replayed"
    held = torch.cuda.memory_reserved()
    assert calls(lambda: sample(ours, STEPS)) == calls(lambda: eagerly(lambda: sample(ours, STEPS))) > 0
    sample(ours, STEPS)
    assert torch.cuda.memory_reserved() <= held


def test_one_lora_after_another(ours):
    results = []
    for model in (ours, adapt(ours, LORA), adapt(ours, LOKR), adapt(ours, DORA), ours):
        assert replays(model, lambda model=model: sample(model, STEPS)), reason()
        results.append(sample(model, STEPS))
    assert torch.equal(results[0], results[-1]) and len({result.sum().item() for result in results}) == 4


@pytest.mark.parametrize("name", ["Flux 1", "Qwen-Image"])
def test_modulation_that_is_looked_up_is_an_input(name, tmp_path, monkeypatch):
    family = families.FAMILIES[name]
    family.narrow(monkeypatch)
    model = loaded(weights.write_gguf(tmp_path / "model.gguf", family.shapes, "Q8_0"))
    monkeypatch.setattr(compat, "is_streamed", lambda *_: True)
    assert replays(model, lambda: families.sample(model, family, steps=STEPS)) == STEPS - 2, reason()


@pytest.mark.parametrize("name, count", [("euler", STEPS - 2), ("dpm_2", STEPS - 2), ("heun", 2 * STEPS - 3)])
def test_modulation_with_a_patch_to_merge_and_a_sampler_that_asks_for_other_sigmas(ours, name, count):
    stem = "diffusion_model.double_blocks.0.img_mod.lin"
    model = adapt(ours, tensors(stem, lokr_w1=(4, 4), lokr_w2=(384, 64)))
    assert replays(model, lambda: sample(model, STEPS, sampler=name)) == count, reason()


@pytest.fixture
def full_card(monkeypatch):
    monkeypatch.setattr(room.Room, "is_ample", lambda *_: False)
    monkeypatch.setattr(room.Room, "may_be_shared", lambda *_: True)
    monkeypatch.setattr(compat, "is_streamed", lambda *_: True)


def test_on_a_full_card_without_dynamic_vram_a_graph_keeps_no_memory_between_calls(ours, full_card, monkeypatch):
    assert replays(ours, lambda: sample(ours, 20)) == 18
    events, launch, give_back = [], replay.Replay.launch, graphs.give_back
    monkeypatch.setattr(replay.Replay, "launch", lambda self: events.append("launch") or launch(self))
    monkeypatch.setattr(graphs, "give_back", lambda device: events.append("give back") or give_back(device))
    ours.set_model_sampler_post_cfg_function(lambda given: events.append("between") or given["denoised"])
    sample(ours, 20)
    assert events[2:-1] == ["launch", "give back", "between"] * 18


def test_on_a_full_card_calls_that_often_take_the_graphs_memory_end_the_replays(ours, full_card, monkeypatch):
    monkeypatch.setattr(room.Room, "_evicts", True)
    assert replays(ours, lambda: sample(ours, 20)) == 18
    expected = eagerly(lambda: sample(ours, 20, sampler="dpm_2"))
    for count in (run.FREE_TURNS + 1, 0):
        assert torch.equal(sample(ours, 20, sampler="dpm_2"), expected) and forward.replays(ours) == count


def test_hooks_that_change_during_the_run_and_with_the_prompt(ours):
    def group(*strengths):
        hooks = comfy.hooks.create_hook_lora(LORA, 1, 0)
        frames = comfy.hooks.HookKeyframeGroup()
        for at, strength in enumerate(strengths):
            frames.add(comfy.hooks.HookKeyframe(strength, at / len(strengths)))
        hooks.set_keyframes_on_hooks(frames)
        return hooks

    assert replays(ours, lambda: sample(ours, 12, group(1, -1)))
    replays(ours, lambda: sample(ours, 12, group(1, -1), group(0.5)))


class Control(comfy.controlnet.ControlBase):
    """Its residuals depend on the step, and it ends half way."""

    def get_control(self, x, t, *_):
        residual = noise(1, 16, 256).mul(t[0]).to(torch.bfloat16 if x.is_cuda else x.dtype)
        return {"input": [residual], "output": [residual.flip(1)], "middle": []} if t[0] > 0.75 else None


def test_a_controlnets_residuals_are_inputs(ours):
    control = Control()
    assert replays(ours, lambda: sample(ours, 16, control=control)) > 8
    assert not torch.equal(sample(ours, 16, control=control), sample(ours, 16))


def test_a_step_cache_stays_outside(ours):
    cached = comfy_extras.nodes_easycache.EasyCacheNode.execute(ours, 0.5, 0.15, 0.95, False)[0]
    assert replays(cached, lambda: sample(cached, 20)) > 1


def test_calls_that_never_recur_are_not_recorded_in_every_run(ours, monkeypatch):
    assert replays(ours, lambda: sample(ours, STEPS))
    numbers, recorded, record = itertools.count(), [], run.Recording.record
    monkeypatch.setattr(run.Recording, "record", lambda *args: recorded.append(None) or record(*args))

    def numbered(apply, given):
        given["c"]["transformer_options"]["number"] = next(numbers)
        return apply(given["input"], given["timestep"], **given["c"])

    ours.set_model_unet_function_wrapper(numbered)
    assert replays(ours, lambda: sample(ours, STEPS)) == 0 and len(recorded) == run.MOST_KINDS


def test_another_size(ours):
    for side in (8, 16, 8):
        assert replays(ours, lambda side=side: sample(ours, STEPS, side=side))


@pytest.mark.parametrize("kind", ["hook", "patch", "function"])
def test_another_packs_code_runs_once_on_each_step(ours, kind, monkeypatch):
    seen, network = [], ours.model.diffusion_model

    def counting(x):
        seen.append(None)
        return x * (1 + len(seen) % STEPS / 10)

    if kind == "hook":
        network.img_in.register_forward_hook(lambda _, args, out: counting(out))
    elif kind == "patch":
        ours.set_model_post_input_patch(lambda given: given | {"img": counting(given["img"])})
    else:
        rope = comfy.ldm.flux.layers.EmbedND.forward
        monkeypatch.setattr(comfy.ldm.flux.layers.EmbedND, "forward", lambda self, ids: rope(self, counting(ids)))
    assert replays(ours, lambda: sample(ours, STEPS)) == 0 and len(seen) == 4 * STEPS
    assert "may change from step to step" in reason()


@pytest.mark.parametrize("kind", ["hook", "setting", "function"])
def test_a_change_between_two_steps_takes_effect(ours, kind):
    network, plain = ours.model.diffusion_model, eagerly(lambda: sample(ours, 12))

    def work():
        with pytest.MonkeyPatch.context() as monkeypatch:

            def change(step, *_):
                if step == 6 and kind == "hook":
                    monkeypatch.setitem(network.img_in._forward_hooks, -1, lambda _, args, out: out * 2)
                elif step == 6 and kind == "setting":
                    monkeypatch.setattr(network.single_blocks[0].pre_norm, "eps", 10.0)
                elif step == 6:
                    monkeypatch.setattr(comfy.ldm.flux.model, "timestep_embedding", lambda t, n: t.new_ones(len(t), n))

            return sample(ours, 12, callback=change)

    assert replays(ours, work) >= 6 and not torch.equal(work(), plain)


def test_weights_that_leave_the_card_during_the_run(ours):
    def unload(step, *_):
        if step == 5:
            assert ours.partially_unload(ours.offload_device, ours.model_size() // 2)
            torch.cuda.empty_cache()

    assert replays(ours, lambda: sample(ours, 12, callback=unload)) == 5


@pytest.mark.parametrize("step", [0, 3], ids=["before replaying", "while replaying"])
def test_cancel(ours, step, monkeypatch):
    assert replays(ours, lambda: sample(ours, STEPS))
    expected, seen = sample(ours, STEPS), []

    def cancel(done, *_):
        seen.append(done)
        comfy.model_management.interrupt_current_processing(done == step)

    with pytest.raises(comfy.model_management.InterruptProcessingException):
        sample(ours, STEPS, callback=cancel)
    assert seen[-1] == step and torch.equal(sample(ours, STEPS), expected) and forward.replays(ours)


@pytest.mark.parametrize("error", [comfy.model_management.InterruptProcessingException, torch.OutOfMemoryError])
def test_an_error_while_recording(ours, error, monkeypatch):
    expected = eagerly(lambda: sample(ours, STEPS)), eagerly(lambda: sample(ours, STEPS))

    def fail():
        raise error

    with monkeypatch.context() as failing:
        failing.setattr(run.Residence, "settled", lambda _: fail())
        if error is torch.OutOfMemoryError:
            assert torch.equal(sample(ours, STEPS), expected[1]) and "could not be recorded" in reason()
        else:
            with pytest.raises(error):
                sample(ours, STEPS)
    assert torch.equal(sample(ours, STEPS), expected[1]) and forward.replays(ours)


def test_a_capture_that_cuda_ends_leaves_torch_usable():
    x = torch.ones(8, device=DEVICE)
    with pytest.raises(RuntimeError):
        graphs.capture(DEVICE, lambda: (x * 2).sum().item(), warm_up=lambda: None)
    torch.cuda.empty_cache()
    assert torch.randn(4096, device=DEVICE).std().item() == pytest.approx(1, abs=0.1)
    graphs.capture(DEVICE, lambda: x.add_(x * 2)).replay()
    assert x.tolist() == [9] * 8


def test_a_replay_that_differs_is_never_used(ours, monkeypatch):
    monkeypatch.setattr(run.Recording, "result", lambda self: torch.zeros_like(self._result))
    assert replays(ours, lambda: sample(ours, STEPS)) == 0 and reason() == "a replay does not give the same bytes"


def test_lossy_layers_are_checked_as_often(packed_file, monkeypatch):
    monkeypatch.setenv("SEAR_TUNE", "off")
    model, checks, checked = (
        dit.fuse(loaded(packed_file), precision="fast", backend="triton"),
        [],
        each_layer.Layers._checked,
    )
    monkeypatch.setattr(each_layer.Layers, "_checked", lambda *args: checks.append(args[3]) or checked(*args))
    assert replays(model, lambda: sample(model, 24, side=128)) >= 18
    assert len(checks) % 4 == 0 and checks[: len(checks) // 4] * 4 == checks and {0, 10, 20} == set(checks)


def test_weights_that_are_decoded_ahead_give_the_same_bytes(packed_file, monkeypatch):
    monkeypatch.setenv("SEAR_TUNE", "off")
    model, products, product = loaded(packed_file), [], ahead._Decoder.product
    monkeypatch.setattr(ahead, "WEIGHT_BYTES", range(1 << 20))
    monkeypatch.setattr(ahead._Decoder, "product", lambda *args: products.append(None) or product(*args))
    monkeypatch.setattr(spare, "SPARE_BYTES", 1 << 60)  # or they would stay decoded
    assert replays(model, lambda: sample(model, STEPS, side=64)) == STEPS - 1 and len(products) >= 12


@pytest.mark.parametrize("flags", [[], ["--disable-cuda-malloc"], ["--disable-dynamic-vram"]], ids=" ".join)
def test_in_a_server(flags, tmp_path, packed_file):
    server = ProbedServer(tmp_path, *flags)
    shutil.copy(packed_file, server.place("diffusion_models", "flux.gguf"))
    safetensors.torch.save_file(weights.random_lora(SHAPES), server.place("loras", "lora.safetensors"))
    plain = node("SearLoadDiffusionModel", unet_name="flux.gguf")

    def sampled(model, on, side, **more):
        latent = node("EmptySD3LatentImage", width=side, height=side, batch_size=1)
        result, report = server.compute(
            sampler(node("Replaying", model=model, on=on, **more), 512, latent, steps=STEPS)
        )
        return result, report["prompt"]["models"][0]["line"]

    with server:
        sampled(plain, False, 64)
        with pytest.raises(WorkflowError, match=r"(?i)interrupted|cancel"):
            sampled(plain, True, 64, cancel=True)
        for model, side in ((plain, 64), (with_lora(plain, "lora.safetensors"), 64), (plain, 512)):
            expected, line = sampled(model, False, side)
            assert "CUDA graph" not in line
            for _ in range(2):
                result, line = sampled(model, True, side)
                assert torch.equal(result, expected) and "calls replayed as a CUDA graph" in line, line
            result, line = sampled(model, True, side, full=True)
            replayed = "calls replayed as a CUDA graph" in line
            assert torch.equal(result, expected) and replayed == ("--disable-cuda-malloc" not in flags), line
            server.free()


@pytest.mark.parametrize("event", ["none", "no memory to spare", "given back", "drift"])
def test_layers_in_int8(event, packed_file, monkeypatch):
    everywhere(monkeypatch)
    model, drifted = loaded(packed_file, "fast"), group.Group.has_drifted
    monkeypatch.setattr(spare, "SPARE_BYTES", 1 << 60 if event == "no memory to spare" else 0)

    def after(step, *_):
        if step == 4 and event == "given back":
            model.partially_unload(model.offload_device, 1)
        worse = 10 if step == 4 and event == "drift" else 1
        monkeypatch.setattr(group.Group, "has_drifted", lambda own, at, reading: drifted(own, at, reading * worse))

    count = replays(model, lambda: sample(model, 12, callback=after, side=32))
    assert count == (10 if event in ("given back", "drift") else 11) and int8.share_in_8_bits(model) == 1, reason()
    assert_triton_ran(ops("int8_linear"))


def test_a_run_under_fast_is_recorded_after_its_first_call_which_may_check_layers(packed_file, monkeypatch):
    model = loaded(packed_file, "fast")
    assert replays(model, lambda: sample(model, STEPS, side=32)) == STEPS - 1 and int8.share_in_8_bits(model) is None
    everywhere(monkeypatch)
    with monkeypatch.context() as once:  # so that the run which is compared is the first to meet a check
        once.setattr(run.Run, "result_of", lambda _, call: call.begin() or call.eagerly())
        expected = sample(model, STEPS, side=32)
    assert torch.equal(sample(model, STEPS, side=32), expected) and int8.share_in_8_bits(model) == 1
    assert forward.replays(model) == STEPS - 1, reason()
