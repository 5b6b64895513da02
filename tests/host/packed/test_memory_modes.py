"""Real servers on a GPU: every way in which ComfyUI holds weights, and patches under dynamic VRAM."""

import shutil
import threading

import comfy.sd
import pytest
import safetensors.torch
import torch
from comfy.cli_args import args

from comfy_sear.bench import streamed, weights
from comfy_sear.dispatch import Settings
from comfy_sear.headless.scratch_install import Server, WorkflowError
from comfy_sear.host.load import diffusion
from support import DEVICE, assert_triton_ran, error
from support.patching import DORA, LAYER, LORA, SHAPES, factors, tensors
from support.workflows import ProbedServer, flatten, new_work, node, sampler, with_lora

pytestmark = pytest.mark.gpu
CLASSIC = "--disable-dynamic-vram"
MODES = [
    [],
    ["--disable-async-offload"],
    ["--fast-disk", "--disable-pinned-memory"],
    ["--lowvram"],
    [CLASSIC, "--lowvram"],
    [CLASSIC, "--disable-cuda-malloc"],
    ["--novram", "--disable-async-offload"],
    ["--gpu-only"],
]
IMAGE = node("EmptySD3LatentImage", width=64, height=64, batch_size=1)


@pytest.mark.parametrize("flags", MODES, ids=" ".join)
def test_resident_and_streamed_weights_give_the_same_bytes(flags, tmp_path, monkeypatch):
    monkeypatch.setattr(args, "fp32_unet", False)
    monkeypatch.setenv("SEAR_TUNE", "off")
    for folder in ("diffusion_models", "loras"):
        (tmp_path / "models" / folder).mkdir(parents=True)
    path = weights.write_gguf(tmp_path / "models/diffusion_models/flux.gguf", SHAPES, "Q4_K")
    # Not on the one layer that is too small to stay packed, whose merge the host rounds differently in each mode.
    packed = {name: shape for name, shape in SHAPES.items() if name != "final_layer.linear.weight"}
    lora = weights.write_lora(tmp_path / "models/loras/lora.safetensors", packed)
    chain = [
        node("SearLoadDiffusionModel", unet_name=path.name, fuse=False),
        node("LoraLoaderModelOnly", lora_name=lora.name, strength_model=0.9),
    ]
    sizes = {"side": 32, "text_width": 512, "timed_steps": 2}
    everything = torch.cuda.get_device_properties(DEVICE).total_memory
    with Server(tmp_path, flags, [streamed.NODES]) as server:
        roomy, tight = (streamed.steps(server, chain, reserve=reserve, **sizes) for reserve in (0, everything))
    model = diffusion.load(str(path), Settings())
    model = comfy.sd.load_lora_for_models(model, None, safetensors.torch.load_file(lora), 0.9, 0)[0]
    expected = streamed.timed(model, **sizes).result
    assert (error(roomy.result, expected), error(tight.result, expected)) == (0, 0)
    assert_triton_ran(tight.ops)

    assert roomy.dynamic == (not {CLASSIC, "--novram", "--gpu-only"} & set(flags))
    assert roomy.model_bytes < path.stat().st_size + 2 * lora.stat().st_size
    assert (roomy.resident_bytes >= 0.9 * roomy.model_bytes) == ("--novram" not in flags)
    if "--gpu-only" not in flags:
        assert tight.resident_bytes < tight.model_bytes / 4
        assert (tight.pinned_bytes > tight.model_bytes / 2) == ("--disable-pinned-memory" not in flags)


@pytest.mark.parametrize("flags", MODES, ids=" ".join)
def test_two_precisions_take_turns_on_one_fused_model(flags, tmp_path, path):
    server = ProbedServer(tmp_path, "--cache-classic", *flags)  # which keeps the loader's result, and no older sample
    shutil.copy(path, server.place("diffusion_models", "flux.gguf"))
    safetensors.torch.save_file(LORA, server.place("loras", "lora.safetensors"))
    model = with_lora(node("SearLoadDiffusionModel", unet_name="flux.gguf"), "lora.safetensors")
    models, results = {"strict": model, "fast": node("SearFuseModel", model=model, precision="fast")}, {}
    with server:
        report = server.compute(IMAGE)[1]
        for precision in [*models] * 2:
            before, (result, report) = report, server.compute(sampler(models[precision], 512, IMAGE))
            ran = {(op["op"], op["precision"]) for op in report["ops"] if op not in before["ops"]}
            assert ran >= {("linear", precision), ("rms_rope", precision)} and {each for _, each in ran} == {precision}
            assert torch.equal(results.setdefault(precision, result), result)


@pytest.fixture
def dynamic(tmp_path, path, values):
    """A server, a GGUF model and its twin, and a way to save a LoRA for them."""
    server = ProbedServer(tmp_path, "--fp32-unet")
    server.place("diffusion_models", "flux.gguf").write_bytes(path.read_bytes())
    safetensors.torch.save_file(values, server.place("diffusion_models", "flux.safetensors"))

    def lora(name, content):
        safetensors.torch.save_file(content, server.place("loras", f"{name}.safetensors"))
        return f"{name}.safetensors"

    ours = node("SearLoadDiffusionModel", unet_name="flux.gguf")
    with server:
        yield server, ours, node("UNETLoader", unet_name="flux.safetensors", weight_dtype="default"), lora
    assert "Flux prepared for dynamic VRAM loading" in server.log.read_text(encoding="utf-8")


def test_patches_hooks_merges_and_saving_under_dynamic_vram(dynamic):
    server, ours, twin, lora = dynamic
    plain, dora = lora("plain", {**LORA, **tensors(LAYER, diff_b=(256,))}), lora("dora", DORA)
    stem = "diffusion_model.img_in"
    wider = lora("wider", {**factors(stem, 256, 128), f"{stem}.reshape_weight": torch.tensor([256, 128])})

    def hooked(model):
        hooks = node("CreateHookLora", lora_name=plain, strength_model=0.7, strength_clip=0.0)
        keyframe = node("CreateHookKeyframe", strength_mult=0.5, start_percent=0.0)
        hooks = node("SetHookKeyframes", hooks=hooks, hook_kf=keyframe)
        work = sampler(model, 512, IMAGE)
        text = work["inputs"]["positive"]
        options = {"strength": 1.0, "set_cond_area": "default"}
        work["inputs"]["positive"] = node("ConditioningSetProperties", cond_NEW=text, hooks=hooks, **options)
        return work

    def merged(first, second):
        return sampler(node("ModelMergeSimple", model1=first, model2=with_lora(second, plain), ratio=0.3), 512, IMAGE)

    before = server.compute(sampler(ours, 512, IMAGE))[0]
    for work in (
        hooked,
        lambda model: sampler(with_lora(model, dora), 512, IMAGE),
        lambda model: sampler(with_lora(model, wider), 512, IMAGE),
        lambda model: merged(model, twin),
        lambda model: merged(twin, model),
    ):
        result, expected = (server.compute(work(model))[0] for model in (ours, twin))
        assert error(result, expected) < 1e-3 * error(result, before)
    assert torch.equal(server.compute(sampler(ours, 512, IMAGE))[0], before)

    server.run(flatten(node("ModelSave", model=with_lora(ours, plain), filename_prefix="saved"))[0])
    next((server.base / "output").glob("saved*")).rename(server.place("diffusion_models", "saved.safetensors"))
    saved = node("UNETLoader", unet_name="saved.safetensors", weight_dtype="default")
    result, expected = (server.compute(sampler(model, 512, IMAGE))[0] for model in (saved, with_lora(ours, plain)))
    assert error(result, expected) < 1e-3 * error(result, before)


def test_a_compiled_first_run_under_dynamic_vram_is_tuned(dynamic):
    server, ours, _, lora = dynamic
    model, empty = with_lora(ours, lora("plain", LORA)), server.compute(IMAGE)[1]
    result, report = server.compute(sampler(node("TorchCompileModel", model=model, backend="inductor"), 512, IMAGE))
    assert {op["source"] for op in report["ops"] if op["op"] == "linear"} == {"timed"} and not empty["ops"]
    assert_triton_ran([op for op in new_work(empty, report) if op["key"].startswith("Q4_K")])
    assert error(result, server.compute(sampler(model, 512, IMAGE))[0]) < 1e-5
    assert "recompile_limit" not in server.log.read_text(encoding="utf-8")


def test_a_safetensors_model_is_right_without_an_offload_stream(tmp_path, path, values):
    with ProbedServer(tmp_path, "--fp32-unet", "--disable-async-offload") as server:
        shutil.copy(path, server.place("diffusion_models", "flux.gguf"))
        safetensors.torch.save_file(values, server.place("diffusion_models", "flux.safetensors"))
        loaders = (node("SearLoadDiffusionModel", unet_name=name) for name in ("flux.safetensors", "flux.gguf"))
        assert error(*(server.compute(sampler(model, 512, IMAGE))[0] for model in loaders)) < 1e-4


@pytest.mark.parametrize("flags", [[], [CLASSIC, "--novram", "--disable-pinned-memory"]], ids=["dynamic", "streamed"])
def test_a_file_that_is_rewritten_at_any_moment_never_gives_another_result(flags, tmp_path, path, values):
    safetensors.torch.save_file(values, tmp_path / "flux.safetensors")
    with ProbedServer(tmp_path / "comfyui", *flags) as server:
        for source in (path, tmp_path / "flux.safetensors"):
            target = shutil.copy(source, server.place("diffusion_models", source.name))
            work = sampler(node("SearLoadDiffusionModel", unet_name=source.name), 512, IMAGE, steps=20)
            expected, refused = server.compute(work)[0], 0
            for moment in range(15):
                shutil.copyfile(source, target)
                writer = threading.Timer(moment * 0.03, shutil.copyfile, (source, target))
                writer.start()
                try:
                    assert torch.equal(server.compute(work)[0], expected)
                except WorkflowError as failure:
                    assert failure.message.startswith(f"'{source.name}' ")
                    refused += "has changed on disk" in failure.message
                writer.join()
            assert refused and torch.equal(server.compute(work)[0], expected)
