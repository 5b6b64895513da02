"""The nodes in a running ComfyUI, through POST /prompt."""

import collections
import functools
import json
import os

import numpy as np
import pytest
import safetensors.torch
import torch

from comfy_sear.bench import models, weights
from comfy_sear.headless.scratch_install import WorkflowError
from support import DEVICE, GPU, assert_triton_ran, error, oracle_weights, write_file
from support.headers import write_shards
from support.loaders import BLOCK_OPS
from support.workflows import ProbedServer, flatten, fusion_states, new_work, node, sampler, with_lora

IMAGE = node("EmptySD3LatentImage", width=64, height=64, batch_size=1)
FAMILIES = {
    "flux": (lambda: models.flux(miniature=True), models.MINIATURE_TEXT_WIDTH, IMAGE),
    "wan": (
        lambda: models.wan(miniature=True),
        4096,
        node("EmptyHunyuanLatentVideo", width=64, height=64, length=5, batch_size=1),
    ),
    "h3": (
        models.miniature_h3,
        models.MINIATURE_TEXT_WIDTH,
        node("EmptyMiniMaxH3LatentAV", width=64, height=64, length=5),
    ),
}
CLIPS = [f"clip_name{i}" for i in (1, 2, 3, 4)]
ALIASES = {
    "UnetLoaderGGUF": ("Unet Loader (GGUF)", ["unet_name"], "MODEL"),
    "UnetLoaderGGUFAdvanced": (
        "Unet Loader (GGUF/Advanced)",
        ["unet_name", "dequant_dtype", "patch_dtype", "patch_on_device"],
        "MODEL",
    ),
    "CLIPLoaderGGUF": ("CLIPLoader (GGUF)", ["clip_name", "type"], "CLIP"),
    "DualCLIPLoaderGGUF": ("DualCLIPLoader (GGUF)", [*CLIPS[:2], "type"], "CLIP"),
    "TripleCLIPLoaderGGUF": ("TripleCLIPLoader (GGUF)", CLIPS[:3], "CLIP"),
    "QuadrupleCLIPLoaderGGUF": ("QuadrupleCLIPLoader (GGUF)", CLIPS, "CLIP"),
}


def load(name, **inputs):
    return node("SearLoadDiffusionModel", unet_name=name, **inputs)


def test_inputs_are_in_the_published_order(server):
    kernels = ["precision", "backend"]
    published = {
        "SearLoadDiffusionModel": (["unet_name"], [*kernels, "fuse", "weight_dtype"], ["MODEL"]),
        "SearLoadTextEncoder": (
            ["clip_name1", "type"],
            ["clip_name2", "clip_name3", "clip_name4", "mmproj", "device", *kernels],
            ["CLIP"],
        ),
        "SearLoadLanguageModel": (["model_name"], ["decode", *kernels, "mmproj"], ["CLIP"]),
        "SearGenerateText": (
            ["clip", "prompt"],
            ["system_prompt", "image", "json_schema", "stop", "max_length", "temperature", "seed"],
            ["STRING"],
        ),
        "SearLoadVAE": (["vae_name"], ["dtype", *kernels, "part"], ["VAE"]),
        "SearFuseModel": (["model"], ["rope", "elementwise", *kernels, "attention"], ["MODEL"]),
        "SearFuseVAE": (["vae"], ["norm", "conv", "rope", *kernels], ["VAE"]),
        "SearKernelReport": (["after"], [], ["STRING"]),
        "SearInspectModel": (["file_name"], [], ["STRING"]),
        "SearSaveGGUF": (["model", "type"], ["filename_prefix", "importance"], []),
        "SearCalibrate": (["model"], [], ["MODEL"]),
        "SearImportance": (["model", "after"], [], ["SEAR_IMPORTANCE"]),
    }
    published |= {name: (inputs, [], [output]) for name, (_, inputs, output) in ALIASES.items()}
    info = server.request("/object_info")
    for name, expected in published.items():
        order = info[name]["input_order"]
        assert (order["required"], order.get("optional", []), info[name]["output"]) == expected
        assert info[name]["category"] == ("bootleg" if name in ALIASES else "sear")
        assert info[name].get("deprecated", False) == (name in ALIASES)
    ours = {name for name in info if info[name]["python_module"] == info["SearLoadVAE"]["python_module"]}
    assert ours == set(published)
    assert all(info[name]["display_name"] == title for name, (title, _, _) in ALIASES.items())
    for name in ("CLIPLoader", "DualCLIPLoader"):
        assert info[f"{name}GGUF"]["input"]["required"]["type"][0] == info[name]["input"]["required"]["type"][0]
    advanced = list(info["UnetLoaderGGUFAdvanced"]["input"]["required"].values())[1:]
    dtypes = (["default", "target", "float32", "float16", "bfloat16"], "default")
    assert [(kind, options["default"]) for kind, options in advanced] == [dtypes, dtypes, ("BOOLEAN", False)]
    stock = {kind for name in ("CLIPLoader", "DualCLIPLoader") for kind in info[name]["input"]["required"]["type"][0]}
    assert set(info["SearLoadTextEncoder"]["input"]["required"]["type"][1]["options"]) == stock


@pytest.mark.parametrize("family", FAMILIES)
def test_a_q4_k_model_matches_the_stock_loader_on_its_dequantised_twin(server, family):
    shapes, width, latent = FAMILIES[family]
    path = weights.write_gguf(server.place("diffusion_models", f"{family}.gguf"), shapes(), "Q4_K", "mislabelled")
    safetensors.torch.save_file(oracle_weights(path), path.with_suffix(".safetensors"))
    lora = weights.write_lora(server.place("loras", f"{family}.safetensors"), shapes()).name
    ours, twin = load(path.name), node("UNETLoader", unet_name=f"{family}.safetensors", weight_dtype="default")

    def sample(model):
        return server.compute(sampler(model, width, latent))

    plain, _ = sample(ours)
    adapted, report = sample(with_lora(ours, lora))
    again, _ = sample(ours)
    assert error(plain, sample(twin)[0]) < 1e-5
    assert error(adapted, sample(with_lora(twin, lora))[0]) < 1e-5
    assert error(adapted, plain) > 0.02 and torch.equal(again, plain)
    packed = [op for op in report["ops"] if op["op"] == "linear" and op["key"].startswith("Q4_K")]
    assert {op["key"].endswith("lora") for op in packed} == {False, True}
    if GPU:
        assert_triton_ran(packed)


@pytest.mark.parametrize("family", ["flux", "wan"])
@pytest.mark.parametrize("kind", ["gguf", "safetensors"])
def test_a_fused_model_matches_with_a_lora_on_either_side_of_the_node(server, family, kind):
    shapes, width, latent = FAMILIES[family]
    path = weights.write_gguf(server.place("diffusion_models", f"fused-{family}-{kind}.gguf"), shapes(), "Q8_0")
    safetensors.torch.save_file(oracle_weights(path), path.with_suffix(".safetensors"))
    # It also changes the q and k norms, whose weights the fused blocks read themselves.
    norms = {name: shape for name, shape in shapes().items() if "norm" in name and name.endswith(".weight")}
    diffs = {f"diffusion_model.{name[:-7]}.diff": weights.random_dense("diff", shape) for name, shape in norms.items()}
    lora = server.place("loras", f"{path.stem}.safetensors")
    safetensors.torch.save_file({**weights.random_lora(shapes()), **diffs}, lora)
    model = load(path.with_suffix(f".{kind}").name, fuse=False)

    expected, before = server.compute(sampler(with_lora(model, lora.name), width, latent))
    fuse = functools.partial(node, "SearFuseModel", backend="triton")
    for fused in (with_lora(fuse(model=model), lora.name), fuse(model=with_lora(model, lora.name))):
        result, report = server.compute(sampler(fused, width, latent))
        assert error(result, expected) < 1e-5
    used = [op for op in new_work(before, report) if op["backend"] == "triton" and op["op"] in BLOCK_OPS]
    assert {op["op"] for op in used} >= {"rms_rope", "add_norm"} and diffs
    assert fusion_states(report, last=1) == {"fused"}
    if GPU:
        assert_triton_ran(used)


def test_one_prompt_samples_a_model_at_two_precisions(server):
    shapes, width, latent = FAMILIES["flux"]
    path = weights.write_gguf(server.place("diffusion_models", "two-precisions.gguf"), shapes(), "Q5_1")
    model = load(path.name)  # without `fuse`, as in a workflow from before there was one
    fast = node("SearFuseModel", model=model, precision="fast")

    def calls(*models):
        """Of the packed layers and of the blocks, by precision, when each model goes on from the one before."""
        work, before, counts = latent, server.compute(IMAGE)[1], collections.Counter()
        for each in models:
            work = sampler(each, width, work)
        for sign, report in ((1, server.compute(work)[1]), (-1, before)):
            for op in report["ops"]:
                counts[op["op"], op["precision"]] += sign * op["calls"]
        return +counts

    first, rest = calls(model), calls(fast, model, fast, model, fast)
    assert {("linear", "strict"), ("rms_rope", "strict")} <= set(first)
    runs = {"strict": 2, "fast": 3}
    expected = {(op, precision): runs[precision] * count for (op, _), count in first.items() for precision in runs}
    expected["activate", "fast"] *= 3  # beside the single block's activation, it takes the double block's two
    assert rest == expected


def test_the_report_is_never_cached_and_covers_the_process(server):
    shapes, width, latent = FAMILIES["flux"]
    path = weights.write_gguf(server.place("diffusion_models", "report.GGUF"), shapes(), "TQ2_0")
    _, before = server.compute(IMAGE)
    server.compute(sampler(load(path.name), width, latent))
    _, after = server.compute(IMAGE)
    assert [any("TQ2_0" in op["key"] for op in report["ops"]) for report in (before, after)] == [False, True]
    if not GPU:
        assert after["backends"]["triton"]["reason"] == "needs a CUDA GPU, got cpu"


def test_stock_loaders_are_not_offered_gguf_files(server):
    server.place("diffusion_models", "listed.gguf").write_bytes(b"")
    info = server.request("/object_info")
    assert "listed.gguf" in info["SearLoadDiffusionModel"]["input"]["required"]["unet_name"][1]["options"]
    assert "listed.gguf" not in info["UNETLoader"]["input"]["required"]["unet_name"][0]


def flux_file(path, **changes):
    shapes = {**models.flux(miniature=True), **changes}
    weights.write_gguf(path, {name: shape for name, shape in shapes.items() if shape}, "Q8_0")


def cut(path):
    flux_file(path)
    os.truncate(path, path.stat().st_size // 2)


def tiny(name, configure=None):
    return lambda path: write_file(path, {name: np.ones((2, 2), np.float32)}, configure=configure)


BAD_FILES = {
    "is incomplete": cut,
    "lacks the tensor 'single_blocks.0.linear2.weight'": lambda p: flux_file(
        p, **{"single_blocks.0.linear2.weight": None}
    ),
    "lacks the tensor 'img_in.bias'": lambda path: flux_file(path, **{"img_in.bias": None}),
    "lacks the tensor 'single_blocks.0.norm.key_norm": lambda p: flux_file(
        p, **{"single_blocks.0.norm.key_norm.weight": None}
    ),
    "instead of [256, 1280]": lambda path: flux_file(path, **{"single_blocks.0.linear2.weight": (256, 512)}),
    "Sear Load Text Encoder": tiny("token_embd.weight"),
    "holds no diffusion model": tiny("something"),
    "JSONDecodeError": lambda path: write_file(
        path,
        {name: np.ones(shape, np.float16) for name, shape in models.miniature_h3().items()},
        configure=lambda writer: writer.add_string("config", "{"),
    ),
    "is shard 1 of 2": lambda path: write_shards(path, dict.fromkeys("ab", np.ones(8, np.float32)), 1)[0].rename(path),
    "rotated weights": tiny("something", lambda writer: writer.add_uint32("prism.hadamard.version", 1)),
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_fails_in_the_loader_and_the_server_goes_on(server, cause):
    path = server.place("diffusion_models", f"bad{list(BAD_FILES).index(cause)}.gguf")
    BAD_FILES[cause](path)
    with pytest.raises(WorkflowError) as caught:
        server.compute(sampler(load(path.name), 512, IMAGE))
    assert caught.value.node == "SearLoadDiffusionModel"
    assert caught.value.message.startswith(f"'{path.name}' ") and cause in caught.value.message
    assert server.compute(IMAGE)[0].shape == (1, 16, 8, 8)


def test_workflows_made_with_comfyui_gguf_run_unchanged(server):
    flux_file(server.place("diffusion_models", "old.gguf"))
    weights.write_gguf(server.place("text_encoders", "old-t5.GGUF"), models.miniature_t5(layers=1), "Q8_0")

    def saved(name, *widgets_values):
        """As the web UI reads a saved node: by position. Like every prompt here, it has no `_meta`."""
        order = server.request(f"/object_info/{name}")[name]["input_order"]["required"]
        return node(name, **dict(zip(order, widgets_values, strict=True)))

    def picture(model, clip):
        text = node("CLIPTextEncode", clip=clip, text="a copper pan")
        graph = sampler(model, 512, IMAGE)
        graph["inputs"].update(positive=text, negative=text)
        return server.compute(graph)[0]

    expected = picture(load("old.gguf"), node("SearLoadTextEncoder", clip_name1="old-t5.GGUF", type="chroma"))
    clip = saved("CLIPLoaderGGUF", "old-t5.GGUF", "chroma")
    assert torch.equal(picture(saved("UnetLoaderGGUF", "old.gguf"), clip), expected)
    assert torch.equal(picture(saved("UnetLoaderGGUFAdvanced", "old.gguf", "target", "float16", True), clip), expected)


def inspected(server, name):
    graph, [output] = flatten(node("SearInspectModel", file_name=name))
    return json.loads(server.run(graph)[output]["text"][0])


def test_a_set_of_shards_is_listed_once_runs_from_any_and_is_watched_whole(server):
    whole = server.place("diffusion_models", "whole.gguf")
    flux_file(whole)
    tensors = {name: value.numpy() for name, value in oracle_weights(whole).items()}
    first, last = write_shards(whole.with_name("split.gguf"), tensors, len(tensors) // 2 + 1)
    for name, field in (("SearLoadDiffusionModel", "unet_name"), ("SearInspectModel", "file_name")):
        options = server.request(f"/object_info/{name}")[name]["input"]["required"][field][1]["options"]
        assert [option.rpartition("/")[2] for option in options if "split-" in option] == [first.name]
    expected, _ = server.compute(sampler(load(whole.name), 512, IMAGE))
    for model in (load(last.name), node("UnetLoaderGGUF", unet_name=last.name), load(first.name)):
        assert error(server.compute(sampler(model, 512, IMAGE))[0], expected) < 1e-5

    for _ in range(2):  # the second comes from the cache
        report = inspected(server, f"diffusion_models/{first.name}")
        assert (report["shards"], report["fault"]) == ([first.name, last.name], None)
    if os.name != "nt":  # where a mapped file cannot shrink
        os.truncate(last, 1 << 16)
        assert inspected(server, f"diffusion_models/{first.name}")["fault"]["file"] == last.name
        with pytest.raises(WorkflowError, match=f"'{last.name}' is incomplete"):
            server.compute(sampler(load(first.name), 512, IMAGE))


@pytest.mark.parametrize(
    "name, field, others",
    [
        ("SearLoadDiffusionModel", "unet_name", {}),
        ("SearLoadTextEncoder", "clip_name1", {"type": "flux"}),
        ("SearLoadTextEncoder", "mmproj", {"type": "flux", "clip_name1": "inside.gguf"}),
        ("SearLoadLanguageModel", "model_name", {}),
        ("SearLoadVAE", "vae_name", {}),
        ("UnetLoaderGGUF", "unet_name", {}),
        ("TripleCLIPLoaderGGUF", "clip_name3", {"clip_name1": "inside.gguf", "clip_name2": "inside.gguf"}),
        ("SearInspectModel", "file_name", {}),
    ],
)
def test_a_workflow_cannot_name_a_file_outside_the_model_folders(server, name, field, others):
    server.place("text_encoders", "inside.gguf").touch()
    outside = server.place(".", "outside.gguf")
    outside.touch()
    for chosen in ("../outside.gguf", "vae/../outside.gguf", str(outside)):
        with pytest.raises(WorkflowError, match=r"was rejected.*outside\.gguf"):
            server.compute(node(name, **others, **{field: chosen}))


@pytest.mark.skipif(os.name == "nt", reason="Windows does not let a mapped file shrink")
def test_a_loaded_file_that_is_downloaded_again_is_not_read_stale(server):
    path = server.place("diffusion_models", "replaced.gguf")
    flux_file(path)
    server.compute(sampler(load(path.name), 512, IMAGE))
    os.truncate(path, 1 << 16)
    with pytest.raises(WorkflowError, match="is incomplete"):
        server.compute(sampler(load(path.name), 512, IMAGE, steps=3))


@pytest.mark.slow
def test_a_compiled_fused_model_with_a_lora_matches_eager(server):
    shapes, width, latent = FAMILIES["flux"]
    path = weights.write_gguf(server.place("diffusion_models", "compiled.gguf"), shapes(), "Q4_0")
    lora = weights.write_lora(server.place("loras", "compiled.safetensors"), shapes()).name
    model, source = (with_lora(load(path.name, fuse=fuse), lora) for fuse in (False, True))
    compiled = node("TorchCompileModel", model=source, backend="inductor" if GPU else "cudagraphs")  # quick on a CPU
    expected, before = server.compute(sampler(model, width, latent))
    result, report = server.compute(sampler(compiled, width, latent))
    assert error(result, expected) < 1e-3
    assert any(op["op"] == "rms_rope" for op in new_work(before, report))


@pytest.mark.gpu
def test_full_size_flux_with_a_lora_under_dynamic_vram_and_after_a_restart(tmp_path):
    shapes, results = models.flux(miniature=False), []
    latent = node("EmptySD3LatentImage", width=1024, height=1024, batch_size=1)
    plain = sampler(load("flux.gguf"), 4096, latent, tokens=512, steps=4)
    adapted = sampler(with_lora(load("flux.gguf"), "lora.safetensors"), 4096, latent, tokens=512, steps=4)
    # The second server has 4 GiB for a 6.3 GiB model, so it pages weights in on every step.
    tight = ["--reserve-vram", str(torch.cuda.get_device_properties(DEVICE).total_memory / 2**30 - 4)]
    for source, flags in (("timed", []), ("saved", tight)):
        server = ProbedServer(tmp_path, *flags)
        if not results:
            weights.write_gguf(server.place("diffusion_models", "flux.gguf"), shapes, "Q4_K", device=DEVICE)
            weights.write_lora(server.place("loras", "lora.safetensors"), shapes, rank=32)
        with server:
            result, report = server.compute(adapted)
            assert result.isfinite().all()
            assert results or error(result, server.compute(plain)[0]) > 0.05
        assert "Flux prepared for dynamic VRAM loading" in server.log.read_text(encoding="utf-8")
        # The one layer in F32 has nothing to decode, so torch's path ties with ours.
        layers = [op for op in report["ops"] if op["op"] == "linear"]
        assert_triton_ran([op for op in layers if not op["key"].startswith("F32")])
        assert all(op["source"] == source and op["key"].endswith("lora") for op in layers)
        assert fusion_states(report) == {"fused"}
        results.append(result)
    assert torch.equal(*results)
