"""The report's `prompt` and the lines on the nodes, from a running ComfyUI."""

import json
import re
import uuid

import pytest
import safetensors.torch

from comfy_sear.bench import models, weights
from support import GPU, oracle_weights
from support.diffusion import FAMILIES
from support.generation import text_node
from support.language import miniature
from support.listening import ask, listen
from support.workflows import flatten, node, sampler

REPORT, FUSE, LOADER = "SearKernelReport", "SearFuseModel", "SearLoadDiffusionModel"
SIZE = r"[\d.]+ MiB"


class Run:
    def __init__(self, server, *results, graph=None):
        self.graph = graph or flatten(*(node(REPORT, after=result) for result in results))[0]
        self.events = listen(server, self.graph)
        last = dict(self.events)
        assert "execution_success" in last and "could not follow" not in server.log.read_text(encoding="utf-8")
        self.report = json.loads(last["executed"]["output"]["text"][0])
        self.prompt, self.listed = self.report["prompt"], last.get("sear.lines", {"lines": []})["lines"]
        assert self.prompt["id"] == last["execution_success"]["prompt_id"]
        assert all(self.graph[line["node"]]["class_type"] == line["class_type"] for line in self.listed)
        self.lines = {line["class_type"]: line["text"] for line in self.listed}
        self.nodes = {each["class_type"]: each for each in self.prompt["nodes"]}
        self.models = {each["class_type"]: each for each in self.prompt["models"]}


def ops(model):
    return {op["op"] for op in model["ops"]}


def sampled(model, steps=3, side=64):
    latent = node("EmptySD3LatentImage", width=side, height=side, batch_size=1)
    return sampler(model, models.MINIATURE_TEXT_WIDTH, latent, steps=steps)


@pytest.fixture
def flux(server):
    """A new name each time, so that ComfyUI has nothing cached."""
    path = server.place("diffusion_models", f"{uuid.uuid4().hex}.gguf")
    return weights.write_gguf(path, models.flux(miniature=True), "Q4_K")


@pytest.fixture
def stock(flux):
    safetensors.torch.save_file(oracle_weights(flux), flux.with_suffix(".safetensors"))
    return node("UNETLoader", unet_name=flux.with_suffix(".safetensors").name, weight_dtype="default")


def test_a_picture_has_its_times_and_each_models_own_ops(server, flux):
    vae = node("SearFuseVAE", vae=node("MiniatureVAE", family="sd"))
    latent = sampled(node(LOADER, unet_name=flux.name))
    run = Run(server, node("VAEDecode", samples=latent, vae=vae))
    sampling, decoding = run.prompt["nodes"]
    model, fused_vae = run.prompt["models"]
    assert (sampling["work"], sampling["steps"], sampling["models"]) == ("sample", 3, [model["node"]])
    assert 0 < 2 * sampling["seconds_per_step"] < sampling["seconds"] and not sampling["cached"]
    assert (decoding["work"], decoding["models"]) == ("decode", [fused_vae["node"]]) and decoding["seconds"] > 0
    assert (run.prompt["peak_vram"] is not None) == GPU
    assert {"linear", "rms_rope", "attention"} <= ops(model) and ops(model).isdisjoint(ops(fused_vae))
    assert (model["file"], model["family"], ops(fused_vae)) == (flux.name, "Flux", {"norm_pad", "conv3d"})
    assert run.lines == {each["class_type"]: each["line"] for each in run.prompt["models"]}
    assert re.fullmatch(rf"2 of 2 blocks fused, attention .*{SIZE}( in VRAM)?", model["line"])
    assert fused_vae["line"].startswith("2 of 2 parts fused, ")
    assert GPU or all("plain PyTorch only (Triton needs a CUDA GPU" in line for line in run.lines.values())

    # Twice the steps make twice the calls, whatever the process has counted before.
    calls = [
        sum(op["calls"] for op in Run(server, sampled(latent["inputs"]["model"], steps)).models[LOADER]["ops"])
        for steps in (1, 2)
    ]
    assert 2 * calls[0] == calls[1] > 0


def test_fusion_on_switched_off_and_bypassed_read_differently_in_any_order(server, stock):
    on, off = node(FUSE, model=stock), node(FUSE, model=stock, rope=False, elementwise=False, attention=False)
    for steps in (2, 3):
        run = Run(server, sampled(on, steps))
        assert run.lines[FUSE].startswith("2 of 2 blocks fused, attention ") and "rms_rope" in ops(run.models[FUSE])
        assert {block["status"] for block in run.models[FUSE]["blocks"]} == {"fused"}

        run = Run(server, sampled(off, steps))
        assert re.match(rf"0 of 2 blocks fused, rope, elementwise and attention switched off, {SIZE}", run.lines[FUSE])
        assert {block["status"] for block in run.models[FUSE]["blocks"]} == {"switched off"}
        assert not run.models[FUSE]["ops"] and "switched off" not in {each["status"] for each in run.report["blocks"]}

        run = Run(server, sampled(stock, steps))
        assert not run.models and not run.lines and not run.nodes["KSampler"]["models"] and run.report["ops"]
        assert run.nodes["KSampler"]["seconds_per_step"] > 0


def test_two_clones_of_one_model_in_one_prompt_keep_their_own_lines(server, flux):
    loader = node(LOADER, unet_name=flux.name, fuse=False)
    first = sampled(node(FUSE, model=loader))
    assert re.fullmatch(rf"{SIZE}, run with a later Sear node's settings", (run := Run(server, first)).lines[LOADER])
    assert list(run.models) == [FUSE]
    second = sampler(loader, models.MINIATURE_TEXT_WIDTH, first)
    run = Run(server, second)
    assert run.lines[LOADER].startswith("Not fused, fuse switched off, ") and ops(run.models[LOADER]) == {"linear"}
    assert run.lines[FUSE].startswith("2 of 2 blocks fused, ")
    assert [each["cached"] for each in run.prompt["nodes"]] == [True, False]


def test_a_cached_run_gives_the_figures_that_made_its_result_also_under_other_ids_and_after_forget(server, flux):
    result = sampled(node(LOADER, unet_name=flux.name))
    first = Run(server, result)
    shifted, _ = flatten(node("PrimitiveString", value=""), node(REPORT, after=result))
    again = Run(server, graph=shifted)
    moved = str(int(first.nodes["KSampler"]["node"]) + 1)
    expected = {"cached": True, "node": moved, "display_node": moved, "models": [again.models[LOADER]["node"]]}
    assert again.nodes["KSampler"] == first.nodes["KSampler"] | expected and again.lines == first.lines
    assert again.models[LOADER]["ops"] == first.models[LOADER]["ops"] and not again.models[LOADER]["forgotten"]

    assert ask(server, "/sear/cache/clear", "POST")[0] == 200
    after = Run(server, result)
    assert after.report["ops"] == [] and after.report["forgotten"] == first.report["forgotten"] + 1
    assert after.models[LOADER] == first.models[LOADER] | {"forgotten": True}
    assert not Run(server, sampled(result["inputs"]["model"], steps=1)).models[LOADER]["forgotten"]

    # No node of Sear's runs at all.
    saved = flatten(node("SaveTensor", value=result))[0]
    lines = [dict(listen(server, saved))["sear.lines"]["lines"] for _ in range(2)]
    assert lines[0] == lines[1] and lines[0][0]["text"].startswith("2 of 2 blocks fused, ")


def test_another_workflows_warning_stays_out_though_its_nodes_had_the_same_ids(server, flux):
    other = weights.write_gguf(flux.with_name(f"sd3-{flux.name}"), FAMILIES["SD3"].shapes, "Q8_0")
    run = Run(server, node(FUSE, model=node(LOADER, unet_name=other.name)))
    assert run.lines[FUSE].endswith("not run yet") and run.models[FUSE]["blocks"][0]["status"] == "passed through"
    run = Run(server, sampled(node(FUSE, model=node(LOADER, unet_name=flux.name))))
    assert other.name in json.dumps(run.report["blocks"]) and other.name not in json.dumps(run.prompt)


def test_a_switchs_other_branch_is_left_out_and_a_cached_loader_behind_one_is_found(server, flux, stock):
    loader, fused = node(LOADER, unet_name=flux.name), node(FUSE, model=stock)

    def switch(on, on_true, on_false):
        return node("ComfySwitchNode", switch=on, on_true=on_true, on_false=on_false)

    both = sampled(loader, 1), sampled(fused, 1)
    assert list(Run(server, switch(True, *both)).lines) == [LOADER]
    run = Run(server, switch(False, *both))
    assert list(run.lines) == [FUSE] and len(run.prompt["nodes"]) == 1
    for on, expected in ((True, LOADER), (False, FUSE)):
        run = Run(server, sampled(switch(on, loader, fused), 1))
        assert list(run.lines) == [expected] and run.lines[expected].startswith("2 of 2 blocks fused")


def test_unconnected_nodes_in_a_loop_and_a_prompt_from_a_png_do_no_harm(server, flux):
    graph, (report,) = flatten(
        node(
            REPORT,
            after=sampled(
                node(
                    "UnetLoaderGGUFAdvanced",
                    unet_name=flux.name,
                    dequant_dtype="default",
                    patch_dtype="default",
                    patch_on_device=False,
                )
            ),
        )
    )
    graph["0"] |= {"is_changed": [1], "_meta": {"title": "Mine"}}
    graph[report]["is_changed"] = [2]
    graph = {
        "a": node(FUSE, model=["b", 0]),
        "b": node(FUSE, model=["a", 0]),
        "c": node(FUSE, model=["none", 0]),
    } | graph
    (line,) = Run(server, graph=graph).listed
    assert line["title"] == "Mine" and line["text"].startswith("2 of 2 blocks fused, attention ")


def test_a_text_encoder_and_a_language_model_have_lines(server):
    path = server.place("text_encoders", f"{uuid.uuid4().hex}.gguf")
    miniature(path.parent, "qwen3", name=path.name, width=256, ffn=256, heads=2, layers=2)
    text = text_node(node("SearLoadLanguageModel", model_name=path.name), "a pan", 12)
    t5 = weights.write_gguf(path.with_name(f"t5-{path.name}"), models.miniature_t5(layers=1), "Q8_0")
    encoder = node("SearLoadTextEncoder", clip_name1=t5.name, type="chroma")
    run = Run(server, node("CLIPTextEncode", clip=encoder, text=text))
    writing, encoding = run.prompt["nodes"]
    assert (writing["work"], encoding["work"]) == ("generate", "other")
    assert [(each["kind"], each["file"]) for each in run.prompt["models"]] == [
        ("text_encoder", t5.name),
        ("language_model", path.name),
    ]
    speed = f"{1 / writing['seconds_per_step']:,.1f} tokens a second, "
    assert run.lines["SearLoadLanguageModel"].startswith(speed) and "CUDA graph" in run.lines["SearLoadLanguageModel"]
    assert "linear" in ops(run.models["SearLoadTextEncoder"])
    assert run.lines["SearLoadTextEncoder"].startswith("Layers on " if GPU else "Plain PyTorch only")


def explained(server, result):
    error = dict(listen(server, flatten(node("PreviewAny", source=result))[0]))["execution_error"]
    return ask(server, "/sear/explain", "POST", json.dumps(error).encode())[1]["explained"]


def test_sears_errors_are_explained_in_whichever_node_they_are_raised_and_others_are_not(server, flux, stock):
    cut = flux.with_name(f"cut {flux.name}")
    cut.write_bytes(flux.read_bytes()[:100_000])
    found = explained(server, node(LOADER, unet_name=cut.name))
    assert found["cause"].startswith(f"'{cut.name}' is incomplete") and found["remedy"].startswith("download it again")

    latent = node("EmptyLatentImage", width=64, height=64, batch_size=1)
    found = explained(server, sampler(node(LOADER, unet_name=flux.name), 77, latent))
    assert found["cause"].endswith("of width 77") and found["remedy"].startswith("encode the prompt with")
    assert explained(server, sampler(stock, 77, latent)) is None

    vae = node("SearFuseVAE", vae=node("MiniatureVAE", family="sd"))
    assert explained(server, node("VAEDecode", samples=latent, vae=vae)) == {
        "cause": "The latent has 4 channels, and this VAE takes 16",
        "remedy": "use the VAE of the model that made it.",
    }
    for body in (b"", b"[]", b"{}", b"\xff"):
        assert ask(server, "/sear/explain", "POST", body)[0] == 400


@pytest.mark.gpu
def test_the_peak_holds_a_decodes_activations_and_the_card_is_said_to_be_on(server):
    server.free()
    vae = node("SearFuseVAE", vae=node("MiniatureVAE", family="sd"))
    latents = (node("EmptySD3LatentImage", width=side, height=side, batch_size=1) for side in (64, 2048))
    small, large = (Run(server, node("VAEDecode", samples=latent, vae=vae)) for latent in latents)
    pixels = 2048 * 2048 * 3 * 2
    assert small.prompt["peak_vram"] + pixels < large.prompt["peak_vram"] <= large.report["device"]["memory"]
    assert ask(server, "/sear/status")[1]["verdict"]["state"] == "on"
