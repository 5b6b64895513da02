"""SearLoadLanguageModel with the stock TextGenerate node."""

import os
import unittest.mock
import weakref

import comfy.model_management
import comfy.utils
import nodes
import pytest
import torch
from comfy_extras.nodes_textgen import TextGenerate

from comfy_sear.bench import models, weights
from comfy_sear.dispatch import DISPATCHER, Settings
from comfy_sear.gguf import GGUFFile, ModelFileError
from comfy_sear.headless.scratch_install import WorkflowError
from comfy_sear.host.load.language import LanguageClip
from comfy_sear.ops import prism
from support import DEVICE, GPU, assert_triton_ran, ops
from support.generation import DEFAULT_SAMPLING, generate, text_node, token_graph
from support.language import miniature, tokenizer
from support.workflows import ProbedServer, new_work, node

PROMPT = "a copper pan on a blue flame"
SMALL = {"width": 256, "ffn": 256, "heads": 2, "layers": 2}
BONSAI = {"rotated": 512, "type_name": "PTQ1_0"}


@pytest.fixture(scope="module")
def model(module_folder):
    return miniature(module_folder("model"), "qwen3", **SMALL)


@pytest.fixture
def clip(model, monkeypatch):
    monkeypatch.setenv("SEAR_TUNE", "off")
    return LanguageClip(str(model[0]), "auto", Settings())


def run(clip, prompt=PROMPT, max_length=8, mode=None, **inputs):
    return TextGenerate.execute(clip, prompt, max_length, mode or {"sampling_mode": "off"}, **inputs).args[0]


def greedy(twin, count, prompt=PROMPT, thinking=False, template=True):
    words, message = tokenizer(), [{"role": "user", "content": prompt}]
    options = {"tokenize": False, "add_generation_prompt": True, "enable_thinking": thinking}
    ids = words.encode(words.apply_chat_template(message, **options) if template else prompt)
    out = twin.generate(torch.tensor([ids]), max_new_tokens=count, do_sample=False, eos_token_id=words.eos_token_id)
    return words.decode(out[0, len(ids) :], skip_special_tokens=True)


def test_the_template_and_thinking_switches_are_honoured(clip, model):
    texts = {
        (thinking, template): run(clip, thinking=thinking, use_default_template=template)
        for thinking, template in ((False, True), (True, True), (False, False))
    }
    assert texts == {key: greedy(model[1], 8, PROMPT, *key) for key in texts} and len(set(texts.values())) == 3


def test_a_seed_fixes_the_text_whatever_ran_before(clip):
    def sampled(seed, **changes):
        return run(clip, mode={"sampling_mode": "on", **DEFAULT_SAMPLING, "temperature": 2.0, "seed": seed, **changes})

    first = sampled(1)
    assert len({first, sampled(2), sampled(1 + (1 << 40))}) == 3
    assert sampled(1, top_k=1, repetition_penalty=1.0) == run(clip)
    run(clip, "something else entirely, and longer than the first prompt was")
    assert sampled(1) == first


def test_penalties_apply_to_what_was_generated(clip):
    options = {"max_length": 24, "top_k": 1, "seed": 0}
    clip.tokenizer.stop_tokens = frozenset()
    plain = clip.generate([5, 6], repetition_penalty=0.2, **options)
    assert len(set(plain)) < 12
    assert len(set(clip.generate([5, 6], presence_penalty=100.0, **options))) == 24


def test_a_stop_token_ends_the_text(clip):
    whole = clip.generate(clip.tokenize(PROMPT), do_sample=False, max_length=8)
    clip.tokenizer.stop_tokens = frozenset({whole[4]})
    assert clip.generate(clip.tokenize(PROMPT), do_sample=False, max_length=8) == whole[: whole.index(whole[4]) + 1]


def test_progress_is_shown_and_cancel_stops_at_once(clip, monkeypatch):
    shown, expected = [], run(clip)
    monkeypatch.setattr(comfy.utils, "PROGRESS_THROTTLE_MIN_INTERVAL", 0)

    def hook(value, total, *_, **__):
        shown.append((value, total))
        comfy.model_management.interrupt_current_processing(value == 4)

    with monkeypatch.context() as patch, pytest.raises(comfy.model_management.InterruptProcessingException):
        patch.setattr(comfy.utils, "PROGRESS_BAR_HOOK", hook)
        run(clip)
    assert shown == [(1, 8), (2, 8), (3, 8), (4, 8)] and run(clip) == expected


def test_the_context_bounds_the_prompt_and_the_text(tmp_path):
    clip = LanguageClip(str(miniature(tmp_path, "llama", context=16, **SMALL)[0]), "auto", Settings(backend="torch"))
    prompt = "Q" * 13
    cut = clip.generate(clip.tokenize(prompt, skip_template=True), do_sample=False, max_length=3)
    assert run(clip, prompt, 3, use_default_template=False) == clip.decode(cut) and len(set(cut)) == 3
    with pytest.raises(ModelFileError, match=r"filled its context of 16 tokens before the text ended: .* to 3 "):
        run(clip, prompt, 4, use_default_template=False)
    clip.tokenizer.stop_tokens = frozenset(cut[-1:])  # so that it ends by itself, in the context's last place
    assert run(clip, prompt, 100, use_default_template=False) == clip.decode(cut)
    with pytest.raises(ModelFileError, match=r"context of 16 tokens, and the prompt alone has 16: shorten"):
        clip.generate([7] * 16)
    with pytest.raises(ModelFileError, match="empty prompt"):
        run(clip, "", use_default_template=False)


@pytest.mark.parametrize("context", [4096, 262_144])
@pytest.mark.parametrize("template", [False, True])
def test_a_huge_prompt_is_refused_before_most_of_it_is_tokenised(tmp_path, context, template):
    clip = LanguageClip(str(miniature(tmp_path, "llama", context=context, **SMALL)[0]), "auto", Settings())
    clip.tokenizer._inner = spy = unittest.mock.Mock(wraps=clip.tokenizer._inner)
    with pytest.raises(ModelFileError, match=f"context of {context} tokens, and the prompt alone has .*: shorten"):
        run(clip, "a copper pan " * 800_000, use_default_template=template)
    read = [len(call.args[0]) for call in spy.encode.call_args_list]
    assert max(read) < 20_000 and sum(read) < 20_000 + 3 * context


def test_a_file_without_a_template_is_given_chatml(tmp_path):
    path, twin = miniature(tmp_path, "qwen3", metadata={"tokenizer.chat_template": None}, **SMALL)
    clip = LanguageClip(str(path), "auto", Settings(backend="torch"))
    chatml = f"<|im_start|>user\n{PROMPT}<|im_end|>\n<|im_start|>assistant\n"
    assert run(clip) == greedy(twin, 8, chatml, template=False) != greedy(twin, 8, template=False)


def test_a_file_without_a_template_or_chatmls_tokens_names_the_switch(tmp_path, model):
    tokens = GGUFFile(model[0]).metadata["tokenizer.ggml.tokens"].read()
    keys = {"tokenizer.chat_template": None, "tokenizer.ggml.tokens": [t.replace("im_start", "user") for t in tokens]}
    clip = LanguageClip(str(miniature(tmp_path, "qwen3", metadata=keys, **SMALL)[0]), "auto", Settings(backend="torch"))
    with pytest.raises(ModelFileError, match=r"has no chat template.*: turn use_default_template off"):
        run(clip)
    assert run(clip, use_default_template=False) == greedy(model[1], 8, template=False)


@pytest.mark.parametrize(("prompt", "skip"), [(PROMPT, True), ("<|im_start|>user\nHi", False)])
def test_a_system_prompt_without_a_place_is_an_error(clip, prompt, skip):
    with pytest.raises(ModelFileError, match="got a system prompt"):
        clip.tokenize(prompt, skip_template=skip, system_prompt="Be brief.")
    ((row,),) = clip.tokenize(prompt, skip_template=skip, system_prompt="").values()
    assert row == [(token, 1.0) for token in tokenizer().encode(prompt)]


@pytest.mark.parametrize("medium", ["image", "video", "audio"])
def test_other_media_are_refused(clip, medium):
    with pytest.raises(ModelFileError, match=f"got {medium} input: disconnect"):
        run(clip, **{medium: torch.zeros(1, 8, 8, 3)})


def test_nodes_for_encoders_say_which_loader_they_need(clip):
    with pytest.raises(ModelFileError, match="Sear Load Text Encoder"):
        nodes.CLIPTextEncode().encode(clip, PROMPT)
    assert not hasattr(clip, "cond_stage_model")


def test_a_diffusion_model_is_sent_to_its_own_loader(tmp_path):
    path = weights.write_gguf(tmp_path / "flux.gguf", models.flux(True), "Q8_0", "llama")
    with pytest.raises(ModelFileError, match="Sear Load Diffusion Model"):
        LanguageClip(str(path), "auto", Settings())


def test_a_scale_that_is_not_finite_is_an_error_and_not_gibberish(tmp_path):
    path, _ = miniature(tmp_path, "qwen3", rotated=256, type_name="PTQ1_0", **SMALL)
    offset = GGUFFile(path).tensors["blk.1.ffn_up.weight"].offset
    with open(path, "r+b") as file:
        file.seek(offset + 26)
        file.write(b"\x00\x7e")
    with pytest.raises(ModelFileError, match="not finite"):
        run(LanguageClip(str(path), "auto", Settings(backend="torch")))


@pytest.mark.skipif(os.name == "nt", reason="Windows does not let a mapped file shrink")
def test_a_file_that_shrank_is_not_read(tmp_path):
    path, _ = miniature(tmp_path, "llama", **SMALL)
    clip = LanguageClip(str(path), "auto", Settings())
    os.truncate(path, 4096)
    with pytest.raises(ModelFileError, match=path.name):
        run(clip)


def test_comfyui_counts_it_evicts_it_and_brings_it_back(clip, model):
    expected, patcher, size = run(clip), clip.patcher, sum(t.nbytes for t in GGUFFile(model[0]).tensors.values())
    assert patcher in comfy.model_management.loaded_models()
    assert patcher.loaded_size() == patcher.model_size() == size + clip.engine.spare_bytes > size
    # On a CPU, only merged matrices are copies of the file's.
    held = [weakref.ref(matrix.resident) for matrix in clip.engine.model.matrices if len(matrix.parts) > 1]
    held += [weakref.ref(clip.engine.session(1).cache.layers[0][0]), weakref.ref(clip.engine.session(1).token)]
    comfy.model_management.free_memory(1e30, DEVICE)
    assert patcher.loaded_size() == 0 and patcher not in comfy.model_management.loaded_models()
    assert len(held) > 2 and all(tensor() is None for tensor in held)
    assert run(clip) == expected and patcher.loaded_size() > size


@pytest.mark.gpu
def test_an_eviction_frees_all_that_comfyui_counted(clip):
    run(clip)
    others = torch.cuda.memory_allocated() - clip.patcher.loaded_size()
    comfy.model_management.free_memory(1e30, DEVICE)
    assert torch.cuda.memory_allocated() <= others


def test_the_cache_goes_before_any_weight(clip):
    run(clip)
    spare = clip.engine.spare_bytes
    assert clip.patcher.partially_unload(clip.patcher.offload_device, 1) == spare and clip.engine.model.fully_loaded


@pytest.mark.parametrize("share", [0.5, 1.0])
def test_a_partly_loaded_model_runs_eagerly_and_gives_the_same_text(clip, share, monkeypatch):
    expected, size = run(clip), clip.engine.model.nbytes
    wanted = clip.engine.spare_bytes + share * size
    assert clip.patcher.partially_unload(clip.patcher.offload_device, wanted) >= wanted
    monkeypatch.setattr(comfy.model_management, "load_models_gpu", lambda *_, **__: None)  # as if there were no room
    assert run(clip) == expected and not clip.engine.model.fully_loaded
    reason = "the model is only partly loaded" if GPU else "a CUDA graph needs a CUDA GPU, got cpu"
    assert DISPATCHER.report(DEVICE)["blocks"][0]["reason"] == reason


@pytest.mark.parametrize("taken", [0, 1 << 20])
@pytest.mark.parametrize("share", [0.5, 1.0])
def test_the_next_prompt_has_room_for_a_cache_that_loading_takes_away(clip, share, taken, monkeypatch):
    """ComfyUI manages a card with room for this share of the weights. Bytes are `taken` after the first prompt."""
    host, engine, patcher = comfy.model_management, clip.engine, clip.patcher
    needed = engine.bytes_needed(len(clip.tokenize(PROMPT)["language_model"][0]), 8)
    card, load = needed + share * engine.model.nbytes, unittest.mock.Mock(wraps=host.load_models_gpu)

    def get_free_memory(device, torch_free_too=False):
        return (card - patcher.loaded_size(), 0) if torch_free_too else card - patcher.loaded_size()

    monkeypatch.setattr(patcher, "load_device", torch.device("meta"))  # the host sets no limit on a CPU
    for name, value in {
        "current_loaded_models": [],
        "vram_state": host.VRAMState.NORMAL_VRAM,
        "MIN_WEIGHT_MEMORY_RATIO": 0,
        "minimum_inference_memory": lambda: 0,
        "extra_reserved_memory": lambda: 0,
        "get_free_memory": get_free_memory,
        "load_models_gpu": load,
    }.items():
        monkeypatch.setattr(host, name, value)
    expected, working = run(clip), needed - engine.spare_bytes
    assert patcher.loaded_size() + working <= card and engine.model.fully_loaded == (share == 1)
    card -= taken
    assert run(clip) == expected
    assert patcher.loaded_size() + working <= card and load.call_count == (3 if taken else 2)


@pytest.mark.gpu
def test_without_kernels_the_graph_holds_torchs_path(model):
    assert run(LanguageClip(str(model[0]), "auto", Settings(backend="torch"))) == greedy(model[1], 8)
    assert DISPATCHER.report(DEVICE)["blocks"][0]["status"] == "fused"


@pytest.mark.gpu
def test_a_fused_decode_changes_no_bit_of_the_logits(tmp_path):
    path, _ = miniature(tmp_path, "qwen35", **BONSAI)
    plain, clip = (LanguageClip(str(path), decode, Settings("fast")) for decode in ("unfused", "tile2"))
    assert run(clip) == run(plain) and torch.equal(clip.engine.session(1).logits, plain.engine.session(1).logits)
    assert not [v for op in ops() for v in op["candidates"] if v["status"] in ("wrong", "raised")]


def load(name, **inputs):
    return node("SearLoadLanguageModel", model_name=name, **inputs)


def test_forgetting_the_choices_ends_the_session_that_holds_them(clip):
    text, session = run(clip), clip.engine.session(1)
    assert clip.engine.session(1) is session
    DISPATCHER.clear(DEVICE)
    assert run(clip) == text and clip.engine.session(1) is not session and ops("sample")


def test_both_folders_are_listed_and_a_bad_file_fails_in_the_loader(server):
    folders = [server.place(folder, "x").parent for folder in ("LLM", "clip")]
    names = [miniature(folder, "llama", name=f"{folder.name}.gguf", **SMALL)[0].name for folder in folders]
    server.place("text_encoders", "other.safetensors").write_bytes(b"")
    listed = server.request("/object_info")["SearLoadLanguageModel"]["input"]["required"]["model_name"][1]["options"]
    assert set(names) <= set(listed) and "other.safetensors" not in listed
    scaling = {"llama.rope.scaling.type": "longrope"}
    path, _ = miniature(server.place("LLM", "x").parent, "llama", name="long.gguf", metadata=scaling, **SMALL)
    with pytest.raises(WorkflowError, match=r"SearLoadLanguageModel: 'long\.gguf' .*longrope"):
        generate(server, text_node(load(path.name), PROMPT, 4))
    assert generate(server, text_node(load(names[0]), PROMPT, 4))[0]


def test_a_rotated_ternary_file_gives_its_twins_text_whatever_decode_is(server):
    path, twin = miniature(server.place("LLM", "x").parent, "qwen35", name="bonsai.gguf", **BONSAI)
    count = 12 if GPU else 3
    text, before = generate(server, text_node(load(path.name, precision="strict"), PROMPT, count))
    assert text == greedy(twin, count)
    texts = set()
    for decode in prism.DECODES if GPU else prism.DECODES[1:3]:
        text, report = generate(server, text_node(load(path.name, decode=decode), PROMPT, 4 * count, seed=5))
        texts.add(text)
        used, before = [op for op in new_work(before, report) if op["op"] == "prism"], report
        assert used and all(f"decode {decode}" in op["key"] for op in used)
        if GPU:
            assert token_graph(report, path.name)["status"] == "fused"
            expected = {"auto": "", "unfused": "unfused"}.get(decode, f"triton.{decode}")
            assert all(op["chosen"].startswith(expected) for op in used)
            assert not [v for op in used for v in op["candidates"] if v["status"] in ("wrong", "raised")]
    assert len(texts) == 1
    if GPU:
        assert_triton_ran([op for op in report["ops"] if op["op"] in ("feed", "delta", "attend", "sample")])
        assert " us before and " in server.log.read_text(encoding="utf-8")


@pytest.mark.gpu
def test_a_server_with_no_room_streams_the_weights(tmp_path):
    server = ProbedServer(tmp_path, "--novram")
    path, twin = miniature(server.place("LLM", "x").parent, "qwen3", **BONSAI)
    with server:
        text, report = generate(server, text_node(load(path.name, precision="strict"), PROMPT, 8))
    assert text == greedy(twin, 8) and token_graph(report, path.name)["reason"] == "the model is only partly loaded"
