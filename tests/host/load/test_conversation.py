"""Both loaders under a later Generate Text, which reads the tokens, and passes lists of media and a model state."""

import pytest
import torch

from comfy_sear.dispatch import Settings
from comfy_sear.gguf import ModelFileError
from comfy_sear.host.load.language import LanguageClip
from support import converted
from support.encoders import load, picture
from support.language import CHAT_TEMPLATE, miniature, tokenizer
from support.later_host import ModelState, generate_text

SMALL = {"width": 256, "ffn": 256, "heads": 2, "layers": 2}
FIRST, SECOND, SYSTEM, COUNT = "a copper pan", "on a blue flame", "Be brief.", 6


@pytest.fixture(scope="module")
def model(module_folder):
    return miniature(module_folder("model"), "qwen3", **SMALL)


@pytest.fixture
def clip(model):
    return LanguageClip(str(model[0]), "auto", Settings(backend="torch"))


def continued(twin, text, special=False):
    words = tokenizer()
    ids = words.encode(text)
    out = twin.generate(torch.tensor([ids]), max_new_tokens=COUNT, do_sample=False, eos_token_id=words.eos_token_id)
    return words.decode(out[0, len(ids) :], skip_special_tokens=not special)


def chat(*messages):
    listed = [{"role": role, "content": text} for role, text in messages]
    return tokenizer().apply_chat_template(listed, tokenize=False, add_generation_prompt=True, enable_thinking=False)


def test_the_node_can_tell_from_the_tokens_that_a_thought_is_open(tmp_path):
    template = CHAT_TEMPLATE + "{{ '<think>\\n' if enable_thinking }}"
    path, _ = miniature(tmp_path, "qwen3", metadata={"tokenizer.chat_template": template}, **SMALL)
    clip = LanguageClip(str(path), "auto", Settings(backend="torch"))
    assert [generate_text(clip, FIRST, 1, thinking=thinking)[1] for thinking in (False, True)] == [False, True]


@pytest.mark.parametrize("keyword", ["state", "model_state"])
def test_a_state_carries_the_conversation_and_can_be_used_again(clip, model, keyword):
    opening = [("system", SYSTEM), ("user", FIRST)]
    reply, _, state = generate_text(clip, FIRST, COUNT, None, keyword, system_prompt=SYSTEM)
    assert reply == continued(model[1], chat(*opening))
    read, generate = [], clip.engine.generate
    clip.engine.generate = lambda ids, *rest: read.append(ids) or generate(ids, *rest)
    for prompt in (SECOND, "something else"):
        whole = chat(*opening, ("assistant", reply), ("user", prompt))
        assert generate_text(clip, prompt, COUNT, state, keyword)[0] == continued(model[1], whole)
        assert read[-1] == tokenizer().encode(whole)


def test_a_turn_without_the_template_goes_on_from_all_that_was_read_and_written(clip, model):
    state = generate_text(clip, FIRST, COUNT)[2]
    whole = chat(("user", FIRST))
    whole += continued(model[1], whole, special=True) + SECOND
    reply, _, state = generate_text(clip, SECOND, COUNT, state, template=False)
    assert reply == continued(model[1], whole) and state.metadata["sear_conversation"]["transcript"].startswith(whole)
    with pytest.raises(ModelFileError, match="in a conversation that has skipped the template: write this prompt"):
        generate_text(clip, FIRST, COUNT, state)


@pytest.mark.parametrize(
    ("state", "cause"),
    [
        (ModelState({"position": 7}), "that another loader's model has written"),
        (ModelState(tensors={"layers.0.key": torch.ones(1)}), "that another loader's model has written"),
        (ModelState({"sear_conversation": {"transcript": "a", "system_prompt": "", "messages": [1, 2]}}), "whose con"),
        (object(), "of a kind that Sear does not know"),
    ],
)
def test_a_state_that_cannot_be_continued_is_refused(clip, state, cause):
    with pytest.raises(ModelFileError, match=f"got a model state {cause}"):
        clip.generate(clip.tokenize(FIRST), state=state)


def test_a_conversation_keeps_its_system_prompt(clip):
    state = generate_text(clip, FIRST, 1, system_prompt=SYSTEM)[2]
    with pytest.raises(ModelFileError, match="got a new system prompt"):
        clip.generate(clip.tokenize(SECOND, system_prompt="Be long."), state=state)


def test_an_input_that_the_language_model_would_drop_is_an_error(clip):
    tokens = clip.tokenize(FIRST, images=[], videos={"video1": None}, audios=None, grammar="", min_length=1)
    assert tokens == clip.tokenize(FIRST) and clip.generate(tokens, max_length=1, mtp="3", no_repeat_ngram_size=0)
    for name in ("images", "videos", "audios"):
        with pytest.raises(ModelFileError, match=f"text-only model, and got {name} input"):
            clip.tokenize(FIRST, **{name: [None, picture(8, 8)]})
    with pytest.raises(ModelFileError, match="got the input 'llama_template', which would have no effect"):
        clip.tokenize(FIRST, llama_template="[INST]{}")
    with pytest.raises(ModelFileError, match="got the input 'no_repeat_ngram_size'"):
        clip.generate(tokens, no_repeat_ngram_size=3)
    with pytest.raises(ModelFileError, match="not one prompt of plain text"):
        clip.generate({"other": [[(5, 1.0), ({"type": "image", "data": picture(8, 8)}, 1.0)]]})


@converted.needs_converter
def test_an_input_that_an_encoder_would_drop_is_an_error(made):
    clip, image = load(made("qwen3-vl-4b").path), picture(64, 64)
    sound = {"waveform": torch.zeros(1, 1, 1600), "sample_rate": 16000}

    def tokenize(prompt=FIRST, **inputs):
        ((row,),) = clip.tokenize(prompt, skip_template=False, min_length=1, thinking=True, **inputs).values()
        return sum(isinstance(token, dict) for token, *_ in row)

    assert tokenize(images=[image, image], videos=[], prevent_empty_text=True) == 2
    one_place = "<|im_start|>user\n<|vision_start|><|image_pad|><|vision_end|>"
    for message, attempt in {
        "got audio input, which ComfyUI does not pass to this model:": lambda: tokenize(image=image, audio=sound),
        "got videos input": lambda: tokenize(images=[image], videos=[image]),
        "got images input, .* in full:": lambda: tokenize(one_place, images=[image, image]),
        "got the input 'grammar'": lambda: tokenize(grammar="root ::= 'a'"),
    }.items():
        with pytest.raises(ModelFileError, match=message):
            attempt()


@converted.needs_converter
def test_an_encoder_takes_reference_images_as_the_stock_one_does_but_not_our_conversation(made, clip):
    encoder = load(made("gemma2").path)
    assert encoder.tokenize(FIRST, images=[picture(8, 8)]) == encoder.tokenize(FIRST)
    encoder.cond_stage_model.set_clip_options({"model_state": ModelState({"position": 7})})
    with pytest.raises(ModelFileError, match="a model state that Sear Load Language Model has written"):
        encoder.cond_stage_model.set_clip_options({"model_state": generate_text(clip, FIRST, 1)[2]})
