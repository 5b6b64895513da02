"""Generate Text on a text encoder: Sear's decoder against ComfyUI's own loop, which is held to transformers."""

import copy
import json

import comfy.hooks
import comfy.model_management
import comfy.sd
import comfy.text_encoders.llama
import pytest
import torch
import transformers
from comfy_extras.nodes_hooks import SetClipHooks

from comfy_sear.bench import models, weights
from comfy_sear.dispatch import DISPATCHER
from comfy_sear.gguf import ModelFileError
from comfy_sear.headless.locate import require_comfyui
from comfy_sear.host import generation
from comfy_sear.host.packed.tensor import is_packed
from comfy_sear.llm import prompt, session
from comfy_sear.nodes.language import SearGenerateText
from support import DEVICE, GPU, assert_triton_ran, converted, error, language, ops
from support.drift import replaced, rewrite
from support.encoders import IDS, generated, image_token, load, picture, tokens_of, transformer
from support.workflows import ProbedServer, flatten, node

pytestmark = pytest.mark.usefixtures("exact_float32", "made")
STEPS = 5
SIZES = {"width": 1024, "layers": 2, "ffn": 256, "heads": 2, "kv_heads": 2, "head_size": 128, "yarn": None}


@pytest.fixture(scope="module")
def qwen3(module_folder):
    folder = module_folder("qwen3")
    return language.miniature(folder, "qwen3", **SIZES, vocabulary=converted.VOCABULARY, type_name="Q8_0")[0]


def note():
    return [each for each in DISPATCHER.notes() if each.block == generation.PART][-1]


def greedy(clip, ids=IDS):
    return clip.generate(tokens_of(clip, copy.deepcopy(ids)), do_sample=False, max_length=STEPS)  # images are taken out


def on_the_decoder(clip, ids=IDS):
    """The tokens, and the logits of the last."""
    seen, close = [], session.Session.close
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(session.Session, "close", lambda own: close(own) or seen.append(own.logits.clone()))
        tokens = greedy(clip, ids)
    assert note().status == "fused" and bool(note().reason) != GPU, note().reason
    return tokens, seen[-1]


def assert_as_on_the_hosts_loop(clip, ids=IDS):
    expected, logits = generated(clip, lambda: greedy(clip, ids))
    assert note().status == "native"
    tokens, last = on_the_decoder(clip, ids)
    allowed = logits[-1] > -1e29
    assert tokens == expected and len(tokens) == STEPS and error(last[allowed], logits[-1][allowed]) < 1e-4
    return last


def with_lora(clip, wanted=lambda name: "layers" in name or "lm_head" in name, make=weights.random_lora, as_hook=False):
    state = clip.cond_stage_model.named_parameters()
    shapes = {name: value.shape for name, value in state if ".model." in name and is_packed(value) and wanted(name)}
    if as_hook:
        hooks = comfy.hooks.create_hook_lora(make(shapes, "text_encoders."), 0, 1.0)
        return SetClipHooks().apply_hooks(clip, False, False, hooks)[0]
    adapted = comfy.sd.load_lora_for_models(None, clip, make(shapes, "text_encoders."), 0, 1.0)[1]
    assert len(adapted.patcher.patches) == len(shapes) > 0
    return adapted


@converted.needs_converter
@pytest.mark.parametrize("name", ["ministral", "gemma3-4b", "qwen3.5", "qwen3-vl-4b", "gemma4-e2b", "gemma4-31b"])
def test_each_family_with_and_without_a_lora(made, name):
    clip = load(made(name).path)
    plain = assert_as_on_the_hosts_loop(clip)
    assert error(assert_as_on_the_hosts_loop(with_lora(clip, lambda name: ".layers." in name)), plain) > 0.02
    assert torch.equal(on_the_decoder(clip)[1], plain)


@pytest.mark.parametrize("grouped", [True, False])
def test_a_lora_on_rotated_weights(grouped, tmp_path):
    sizes = SIZES | {"vocabulary": converted.VOCABULARY, "interval": 2, "key_heads": 2, "value_heads": 6}
    path = language.miniature(tmp_path, "qwen35", **sizes, rotated=256, type_name="PTQ1_0", grouped=grouped)[0]
    assert_as_on_the_hosts_loop(with_lora(load(path)))


def test_a_lora_is_in_the_graph_with_its_layers(qwen3):
    assert_as_on_the_hosts_loop(with_lora(load(qwen3)))
    if GPU:
        assert_triton_ran(ops("project"))


def test_a_plain_lora_as_a_hook(qwen3):
    clip = load(qwen3)
    plain = on_the_decoder(clip)[1]
    assert error(assert_as_on_the_hosts_loop(with_lora(clip, as_hook=True)), plain) > 0.02
    assert torch.equal(on_the_decoder(clip)[1], plain)


@pytest.mark.parametrize("flags", [[], pytest.param(["--disable-dynamic-vram"], marks=pytest.mark.gpu)], ids=" ".join)
def test_in_a_server(flags, tmp_path):
    server, text = ProbedServer(tmp_path, *flags), "a copper pan on a blue flame"
    sizes = SIZES | {"vocabulary": 151669, "tied": True, "type_name": "Q8_0"}
    path, twin = language.miniature(server.place("text_encoders", ""), "qwen3", **sizes)
    tokenizer = transformers.Qwen2Tokenizer.from_pretrained(require_comfyui() / "comfy/text_encoders/qwen25_tokenizer")
    ids = tokenizer(text).input_ids
    expected = twin.generate(torch.tensor([ids]), max_new_tokens=6, do_sample=False)[0, len(ids) :]
    clip = node("SearLoadTextEncoder", clip_name1=path.name, type="stable_diffusion")
    with server:
        for kind, length, option in (
            ("TextGenerate", 6, {"sampling_mode": "off"}),
            ("SearGenerateText", 5, {"temperature": 0}),
        ):
            written = node(kind, clip=clip, prompt=text, max_length=length, **option)
            graph, (shown, report) = flatten(
                node("PreviewAny", source=written), node("SearKernelReport", after=written)
            )
            outputs = server.run(graph)
            assert outputs[shown]["text"][0] == tokenizer.decode(expected[:length], skip_special_tokens=True)
            line = json.loads(outputs[report]["text"][0])["prompt"]["models"][0]["line"]
            assert "on Sear's decoder" in line and ("no CUDA graph" in line) != GPU, line
            server.compute(node("CLIPTextEncode", clip=clip, text=text))


@converted.needs_converter
@pytest.mark.parametrize("name", ["qwen3-vl-4b", "qwen3.5", "gemma4-e2b", "gemma4-31b"])
def test_two_images_in_a_prompt_of_several_chunks(made, name, monkeypatch):
    monkeypatch.setattr(prompt, "CHUNK", 8)
    first, second = (image_token(picture(*size)) | {"max_soft_tokens": 70} for size in ((64, 96), (96, 64)))
    assert_as_on_the_hosts_loop(load(made(name).path), [*IDS[:5], first, *IDS[5:8], second, *IDS[8:]])


def test_it_reads_the_encoders_own_bytes_and_keeps_nothing(qwen3, monkeypatch):
    clip, read, run = load(qwen3), set(), session.TokenDecoder.multiply

    def noting(own, group, *rest):
        read.update(matrix.on(DEVICE).data_ptr() for matrix in group)
        return run(own, group, *rest)

    greedy(clip)
    before = GPU and torch.cuda.memory_allocated()
    monkeypatch.setattr(session.TokenDecoder, "multiply", noting)
    greedy(clip)
    layers = (value for name, value in transformer(clip).model.layers.named_parameters() if is_packed(value))
    assert set() < {value._qdata.data_ptr() for value in layers} <= read
    assert before == (GPU and torch.cuda.memory_allocated())


def test_a_seed_gives_one_text_however_much_is_loaded(qwen3, monkeypatch):
    clip = with_lora(load(qwen3))

    def sampled(seed):
        return clip.generate(tokens_of(clip, IDS), max_length=8, temperature=2.0, repetition_penalty=1.2, seed=seed)

    expected = sampled(1)
    assert sampled(2) != expected and note().status == "fused"
    clip.patcher.partially_unload(clip.patcher.offload_device, clip.patcher.model_size() // 2)
    monkeypatch.setattr(comfy.model_management, "load_models_gpu", lambda *_, **__: None)
    assert sampled(1) == expected and note().status == "fused" and ("partly loaded" in note().reason) == GPU


def test_it_stops_where_the_host_would_and_on_cancel(qwen3, monkeypatch):
    clip = load(qwen3)
    tokens = greedy(clip)
    transformer(clip).model.config.stop_tokens = [tokens[2]]
    assert greedy(clip) == tokens[: tokens.index(tokens[2]) + 1]
    with monkeypatch.context() as patch, pytest.raises(comfy.model_management.InterruptProcessingException):
        patch.setattr(
            "comfy.utils.ProgressBar.update", lambda *_: comfy.model_management.interrupt_current_processing()
        )
        transformer(clip).model.config.stop_tokens = []
        greedy(clip)
    assert greedy(clip) == tokens and note().status == "fused"


def test_cancel_within_the_prompt_waits_for_the_gpu_before_the_weights_may_move(qwen3, monkeypatch):
    clip, held, forward = load(qwen3), [], prompt.PromptDecoder.forward
    greedy(clip)

    def cancelled(*args):
        comfy.model_management.interrupt_current_processing()
        return forward(*args)

    monkeypatch.setattr(prompt.PromptDecoder, "forward", cancelled)
    monkeypatch.setattr(session.Session, "close", lambda own: held.append(own.prompt.model.fully_loaded))
    with pytest.raises(comfy.model_management.InterruptProcessingException):
        greedy(clip)
    assert held == [True]


def test_a_damaged_lora_on_the_first_text_is_an_error_and_is_not_held_against_the_encoder(qwen3):
    def damaged(*args):
        return {key: value * torch.nan if value.dim() else value for key, value in weights.random_lora(*args).items()}

    clip = load(qwen3)
    with pytest.raises(ModelFileError, match="not finite"):
        greedy(with_lora(clip, make=damaged))
    assert_as_on_the_hosts_loop(clip)


def lokr(shapes, prefix):
    file = weights.random_adapter("LoKr", shapes, 8)
    return {prefix + key.removeprefix("diffusion_model."): value for key, value in file.items()}


def scaled_norm(clip):
    key, value = next(
        each for each in clip.cond_stage_model.named_parameters() if each[0].endswith("model.norm.weight")
    )
    (clip := clip.clone()).add_patches({key: ("diff", (torch.ones_like(value).cpu(),))})
    return clip


def hooked(clip):
    transformer(clip).model.layers[0].mlp.register_forward_hook(lambda _, __, y: -y)
    return clip


@pytest.mark.parametrize(
    "change, reason",
    [
        (lambda clip: with_lora(clip, make=lokr), "no plain LoRA"),
        (lambda clip: with_lora(clip, lambda name: "embed_tokens" in name), "embed_tokens.weight has a patch"),
        (lambda clip: with_lora(clip, make=lokr, as_hook=True), "no plain LoRA"),
        (lambda clip: with_lora(clip, lambda name: "embed_tokens" in name, as_hook=True), "embed_tokens.weight has a"),
        (scaled_norm, "norm.weight has a patch"),
        (hooked, "another pack"),
    ],
)
def test_what_the_decoder_lacks_runs_on_the_hosts_loop(qwen3, change, reason):
    clip = load(qwen3)
    on_the_decoder(clip)
    clip = change(clip)
    tokens = greedy(clip)
    assert note().status == "native" and reason in note().reason
    assert tokens == generated(clip, lambda: greedy(clip))[0]


@converted.needs_converter
def test_a_family_that_it_lacks(made):
    assert len(greedy(load(made("gemma2").path))) == STEPS and "would not take this file" in note().reason


def test_a_text_beyond_the_context(qwen3):
    clip = load(qwen3)
    transformer(clip).model.config.stop_tokens = greedy(clip)[:1]
    assert len(clip.generate(tokens_of(clip, IDS), do_sample=False, max_length=20000)) == 1
    assert "context" in note().reason


def test_a_comfyui_that_computes_something_else_is_followed(qwen3, monkeypatch):
    clip = load(qwen3)
    on_the_decoder(clip)
    rewrite(
        monkeypatch,
        comfy.text_encoders.llama.MLP.forward,
        replaced("return self.down_proj(", "return 1.05 * self.down_proj("),
    )
    greedy(clip)
    assert note().status == "native" and "computes something else" in note().reason


def test_a_decoder_that_raises_in_its_trial_is_left_out(qwen3, monkeypatch):
    monkeypatch.setattr(session.Session, "start_embedded", lambda *_: 1 / 0)
    assert len(greedy(load(qwen3))) == STEPS and "could not be tried (ZeroDivisionError" in note().reason


def writes(clip, monkeypatch, **inputs):
    """The miniature has fewer tokens than ComfyUI's tokenizer."""
    asked, own = [], language.tokenizer(converted.VOCABULARY)
    monkeypatch.setattr(clip, "decode", own.decode)
    tokens = {key: [[(token, 1.0) for token in IDS]] for key in type(clip).tokenize(clip, "a")}
    monkeypatch.setattr(clip, "tokenize", lambda text, **options: asked.append((text, options)) or tokens)
    return SearGenerateText.execute(clip, "a pan", **inputs)[0], asked


def test_sear_generate_text_with_a_system_prompt_stop_strings_and_a_batch(qwen3, monkeypatch):
    clip, steps, step = load(qwen3), [], session.Session.step
    (whole,), _ = writes(clip, monkeypatch, temperature=0, max_length=24)
    stop = whole.replace("\ufffd", " ").split()[1][-2:]
    monkeypatch.setattr(session.Session, "step", lambda own: steps.append(None) or step(own))
    inputs = {"system_prompt": "Be brief.", "image": torch.zeros(2, 8, 8, 3), "stop": stop}
    texts, asked = writes(clip, monkeypatch, temperature=0, max_length=24, **inputs)
    assert texts == [whole[: whole.index(stop)]] * 2 and len(steps) < 40
    assert all(options["image"].shape == (1, 8, 8, 3) for _, options in asked)
    assert all("Be brief." in (text.partition("\n")[0], options.get("system_prompt")) for text, options in asked)


def test_sear_generate_text_with_a_schema(qwen3, monkeypatch):
    clip, schema = (
        load(qwen3),
        json.dumps({"type": "array", "items": {"enum": ["狐", 7]}, "minItems": 2, "maxItems": 3}),
    )
    for seed in range(3):
        (text,), _ = writes(with_lora(clip) if seed else clip, monkeypatch, json_schema=schema, seed=seed)
        assert len(items := json.loads(text)) in (2, 3) and set(items) <= {"狐", 7}
    with pytest.raises(ModelFileError, match="reached max_length, 2 tokens"):
        writes(clip, monkeypatch, json_schema=schema, max_length=2)
    with pytest.raises(ModelFileError, match="cannot follow a JSON schema, because another pack"):
        writes(hooked(clip), monkeypatch, json_schema=schema)


def test_sear_generate_text_refuses_an_encoder_that_cannot_write(tmp_path):
    clip = load(weights.write_gguf(tmp_path / "t5.gguf", models.miniature_t5(), "Q8_0"), type="chroma")
    with pytest.raises(ModelFileError, match=r"t5\.gguf.* only encodes prompts"):
        SearGenerateText.execute(clip, "a pan")
