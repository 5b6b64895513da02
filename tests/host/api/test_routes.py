"""The /sear routes and the websocket events of a running ComfyUI."""

import json
import uuid
from pathlib import Path

import pytest

import comfy_sear
from comfy_sear.bench import models, weights
from support import GPU
from support.diffusion import FAMILIES
from support.generation import text_node
from support.language import miniature
from support.listening import ask, listen
from support.workflows import flatten, node, sampler


def picture(server, steps=1):
    name = f"{uuid.uuid4().hex}.gguf"  # so that ComfyUI has nothing cached
    weights.write_gguf(server.place("diffusion_models", name), models.flux(miniature=True), "Q4_K")
    latent = node("EmptySD3LatentImage", width=64, height=64, batch_size=1)
    result = sampler(node("SearLoadDiffusionModel", unet_name=name), models.MINIATURE_TEXT_WIDTH, latent, steps=steps)
    return flatten(result, node("SearKernelReport", after=result))


def test_a_model_that_is_not_fused_says_so_on_the_node(server):
    name = f"{uuid.uuid4().hex} %s.gguf"
    weights.write_gguf(server.place("diffusion_models", name), FAMILIES["SD3"].shapes, "Q8_0")
    model = node("SearFuseModel", model=node("SearLoadDiffusionModel", unet_name=name))
    graph, (fusing, _) = flatten(model, node("SearKernelReport", after=model))
    shown = {line["node"]: line["text"] for line in dict(listen(server, graph))["sear.lines"]["lines"]}
    assert shown[fusing].startswith("OpenAISignatureMMDITWrapper has no block that Sear fuses, ")
    assert ask(server, "/sear/report")[1]["blocks"][-1]["file"] == name


def test_status_report_history_and_clearing_agree(server):
    assert ask(server, "/sear/cache/clear", "POST")[0] == 200
    graph, (sampling, reporting) = picture(server)
    events = listen(server, graph)
    prompt_id = dict(events)["execution_success"]["prompt_id"]
    (in_history,) = ask(server, f"/history/{prompt_id}")[1][prompt_id]["outputs"][reporting]["text"]
    _, report = ask(server, "/sear/report")
    assert report == json.loads(in_history) == ask(server, "/api/sear/report")[1] and report["ops"]

    _, status = ask(server, "/sear/status")
    assert (status["schema"], status["version"]) == (1, comfy_sear.__version__)
    assert (status["device"], status["backends"]) == (report["device"], report["backends"])
    choices, timed = status["choices"], [op for op in report["ops"] if op["source"] == "timed"]
    assert Path(choices["folder"]).is_relative_to(server.base) and choices["problem"] is None
    assert sorted((c["key"], c["chosen"]) for c in choices["saved"]) == sorted((c["key"], c["chosen"]) for c in timed)
    tuning = [data for kind, data in events if kind == "sear.tuning"]
    assert {(step["key"], step["node"]) for step in tuning} == {(op["key"], sampling) for op in timed}
    assert bool(timed) == GPU

    foreign = Path(choices["folder"], "0" * 16, f"linear-{'0' * 16}.json")
    foreign.parent.mkdir(parents=True)
    foreign.write_text("{}")
    assert ask(server, "/sear/status")[1]["choices"]["others"] == 1
    assert ask(server, "/sear/cache/clear")[0] in (404, 405) and foreign.exists()
    assert ask(server, "/sear/cache/clear", "POST") == (200, {"schema": 1, "removed": len(timed) + 1})
    assert ask(server, "/sear/report")[1]["ops"] == [] and not list(Path(choices["folder"]).iterdir())


def test_a_choice_that_cannot_be_deleted_is_named(server):
    stuck = Path(ask(server, "/sear/status")[1]["choices"]["folder"], "1" * 16, f"linear-{'1' * 16}.json")
    stuck.mkdir(parents=True)  # not even root can unlink a folder
    code, answer = ask(server, "/sear/cache/clear", "POST")
    stuck.rmdir(), stuck.parent.rmdir()
    assert code == 500 and str(stuck) in answer["error"] and "SEAR_CACHE_DIR" in answer["error"]


@pytest.mark.parametrize("when", ["progress", pytest.param("sear.tuning", marks=pytest.mark.gpu)])
def test_clearing_is_refused_during_a_prompt_which_cancel_then_stops(server, when):
    ask(server, "/sear/cache/clear", "POST")
    answers = []

    def on_event(kind):
        if kind == when and not answers:
            answers.append(ask(server, "/sear/cache/clear", "POST"))
            server.request("/interrupt", {})

    events = listen(server, picture(server, steps=5000)[0], on_event)
    assert answers[0][0] == 409 and "cancel" in answers[0][1]["error"]
    assert "execution_interrupted" in dict(events) and (when == "progress" or "progress" not in dict(events))
    assert [data["step"] for kind, data in events if kind == "sear.tuning"][-1:] == ["done"] * GPU


def test_text_streams_before_its_node_ends_and_joins_to_the_output(server):
    small = {"width": 256, "ffn": 256, "heads": 2, "layers": 2}
    path, _ = miniature(server.place("LLM", "x").parent, "qwen3", name="streamed.gguf", **small)
    text = text_node(node("SearLoadLanguageModel", model_name=path.name), "a copper pan", 40, seed=1)
    graph, (writing, shown) = flatten(text, node("PreviewAny", source=text))
    unowned = text_node(text["inputs"]["clip"], "for nobody", 4)
    events = listen(server, graph, earlier=flatten(node("PreviewAny", source=unowned))[0])
    pieces = [data for kind, data in events if kind == "sear.text"]
    assert {piece["prompt_id"] for piece in pieces} == {dict(events)["execution_success"]["prompt_id"]}
    assert len(pieces) > 1 and {(piece["node"], piece["display_node"]) for piece in pieces} == {(writing, writing)}
    result = dict(events)["executed"]
    assert result["node"] == shown and ["".join(piece["text"] for piece in pieces)] == result["output"]["text"]
