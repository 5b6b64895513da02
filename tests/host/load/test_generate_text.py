"""Sear Generate Text: a system prompt, stop strings and JSON schemas."""

import json
import shutil
import sys

import jsonschema
import pytest
from comfy_extras.nodes_textgen import TextGenerate

from comfy_sear.dispatch import Settings
from comfy_sear.gguf import ModelFileError
from comfy_sear.headless.scratch_install import WorkflowError
from comfy_sear.host.load.language import LanguageClip
from comfy_sear.nodes.language import SearGenerateText
from support import GPU
from support.generation import DEFAULT_SAMPLING, generate, token_graph
from support.language import miniature, tokenizer
from support.workflows import node

PROMPT = "a copper pan on a blue flame"
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "minLength": 3, "maxLength": 6},
        "mood": {"enum": ["calm", "狐", 'a "b"']},
        "sizes": {
            "type": "array",
            "items": {"type": "integer", "minimum": 1, "maximum": 99},
            "minItems": 1,
            "maxItems": 2,
        },
    },
    "required": ["name", "mood", "sizes"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def model(module_folder):
    return miniature(module_folder("model"), "qwen3", width=256, ffn=256, heads=2, layers=1)


@pytest.fixture
def clip(model, monkeypatch):
    monkeypatch.setenv("SEAR_TUNE", "off")
    return LanguageClip(str(model[0]), "auto", Settings())


def write(clip, **inputs):
    ((text,),) = SearGenerateText.execute(clip, PROMPT, **{"max_length": 24} | inputs).args
    return text


def test_it_samples_as_generate_text_does_by_default(clip):
    stock = TextGenerate.execute(clip, PROMPT, 24, {"sampling_mode": "on", **DEFAULT_SAMPLING, "seed": 5}).args[0]
    assert write(clip, seed=5) == stock != write(clip, seed=6)


def test_a_system_prompt_gives_transformers_text(clip, model):
    words, chat = tokenizer(), [{"role": "system", "content": "Be brief."}, {"role": "user", "content": PROMPT}]
    ids = words.apply_chat_template(
        chat, add_generation_prompt=True, enable_thinking=False, return_tensors="pt"
    ).input_ids
    expected = words.decode(model[1].generate(ids, max_new_tokens=24, do_sample=False)[0, ids.shape[1] :], True)
    assert write(clip, system_prompt="Be brief.", temperature=0) == expected != write(clip, temperature=0)


def test_the_text_ends_before_its_first_stop_string(clip):
    reply = clip.generate(clip.tokenize(PROMPT), do_sample=False, max_length=24)
    whole, cuts = clip.decode(reply), [len(clip.decode(reply[:count])) for count in range(4, 20)]
    cut = next(cut for cut in cuts if whole[cut - 1 : cut + 1].isascii() and whole[cut - 1 : cut + 1].isprintable())
    across, session = whole[cut - 1 : cut + 1], clip.engine.session(1)  # which lies in two tokens
    assert (
        write(clip, temperature=0, stop=f"never said\r\n\r\n{across}\r\n{whole[-2:]}") == whole[: whole.index(across)]
    )
    assert int(session.cache.position) < len(clip.tokenize(PROMPT)["language_model"][0]) + 22
    assert write(clip, temperature=0, stop="never said") == whole


def test_a_stop_string_can_hold_a_line_break(clip, monkeypatch):
    monkeypatch.setattr(clip.engine, "generate", lambda *_: iter(tokenizer().encode("one\ntwo\n\nthree")))
    assert write(clip, stop="\\n\\n") == "one\ntwo"


@pytest.mark.parametrize("schema", [SCHEMA, {"type": "integer", "maximum": 999, "minimum": 0}, {"type": "boolean"}])
def test_even_random_weights_satisfy_a_schema(clip, schema):
    plain, options = write(clip), {"json_schema": json.dumps(schema), "max_length": 100}
    texts = [write(clip, temperature=2.0, seed=seed, **options) for seed in range(8)]
    for text in (*texts, write(clip, temperature=0, **options)):
        jsonschema.validate(json.loads(text), schema)
    assert len(set(texts)) > 1 or schema["type"] == "boolean"
    assert write(clip, temperature=2.0, seed=0, **options) == texts[0] and write(clip) == plain


def test_running_out_of_tokens_inside_the_json_is_an_error(clip):
    with pytest.raises(ModelFileError, match="reached max_length, 5 tokens, before the JSON was complete: raise"):
        write(clip, json_schema=json.dumps(SCHEMA), max_length=5)


@pytest.mark.parametrize(
    "inputs, message",
    [
        ({"json_schema": "{'type': 'string'}"}, r"not a schema in JSON \(.*line 1 column 2"),
        ({"json_schema": '"{}"'}, "not an object"),
        ({"json_schema": '{"type": "text"}'}, "cannot be enforced.*text"),
        ({"json_schema": '{"type": "array", "uniqueItems": true}'}, "cannot be enforced.*uniqueItems"),
        ({"json_schema": '{"type": "integer", "minimum": 2, "maximum": 1}'}, "cannot be enforced"),
        ({"json_schema": "{}", "stop": "}"}, "leave stop or json_schema empty"),
    ],
)
def test_a_schema_that_cannot_be_kept_is_an_error(clip, inputs, message):
    with pytest.raises(ValueError, match=message):
        write(clip, **inputs)


def test_an_llguidance_that_is_too_old_is_named(clip, monkeypatch):
    monkeypatch.setattr("importlib.metadata.version", lambda name: "1.6.1")
    with pytest.raises(ValueError, match=r"1\.9 or later, and this is 1\.6\.1.*pip install -U llguidance"):
        write(clip, json_schema="{}")


def test_without_llguidance_only_a_schema_is_refused(clip, monkeypatch):
    monkeypatch.setitem(sys.modules, "llguidance", None)
    with pytest.raises(ValueError, match="pip install -U llguidance"):
        write(clip, json_schema="{}")
    assert write(clip, json_schema=" \n") == write(clip)


def test_in_a_workflow(server, model):
    shutil.copy(model[0], server.place("LLM", "writer.gguf"))
    clip = node("SearLoadLanguageModel", model_name="writer.gguf")
    with pytest.raises(WorkflowError, match="not a schema in JSON"):
        generate(server, node("SearGenerateText", clip=clip, prompt=PROMPT, json_schema="{"))
    text, report = generate(server, node("SearGenerateText", clip=clip, prompt=PROMPT, json_schema=json.dumps(SCHEMA)))
    jsonschema.validate(json.loads(text), SCHEMA)
    assert token_graph(report, "writer.gguf")["status"] == ("fused" if GPU else "passed through")
