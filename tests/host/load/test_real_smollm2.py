"""SmolLM2-135M-Instruct's trained weights, converted and quantised by llama.cpp."""

import json
import os
import shutil
from pathlib import Path

import gguf
import pytest
import torch
import torch.nn.functional as F
from comfy_extras.nodes_textgen import TextGenerate

from comfy_sear.dispatch import DISPATCHER, Settings
from comfy_sear.host.load.language import LanguageClip
from support import DEVICE, GPU, ROOT, assert_triton_ran, await_real_files, ops
from support.generation import generate, teacher_forced, text_node, token_graph
from support.language import rotate_file
from support.workflows import node

FOLDER = Path(os.environ.get("SEAR_SMOLLM2_FILES", ROOT / ".dev/real-smollm2"))


def real(name):
    await_real_files()
    if not (FOLDER / name).exists():
        pytest.skip("`scripts/dev.py test` makes this file, given llama.cpp's programs and huggingface.co")
    return FOLDER / name, json.loads((FOLDER / "expected.json").read_text(encoding="utf-8"))


@pytest.mark.parametrize("rotated", [False, True], ids=["plain", "rotated"])
def test_24_greedy_tokens_equal_transformers(server, rotated):
    source, expected = real("smollm2-F16.gguf")
    path = server.place("LLM", f"smollm2-{rotated}.gguf")
    rotate_file(source, path, 64) if rotated else shutil.copy(source, path)
    clip = node("SearLoadLanguageModel", model_name=path.name, precision="strict")
    assert len(expected["prompts"]) == 3
    for case in expected["prompts"][: 1 if rotated and not (GPU or os.environ.get("SEAR_SLOW_TESTS")) else None]:
        text, report = generate(server, text_node(clip, case["text"], 24, use_default_template=case["template"]))
        assert text == case["generated_text"] and len(case["generated_ids"]) == 24
    assert token_graph(report, path.name)["status"] == ("fused" if GPU else "passed through")


def test_a_file_without_its_template_and_with_an_ordinary_end_token_answers_and_stops(tmp_path):
    source, _ = real("smollm2-F16.gguf")
    path = shutil.copy(source, tmp_path)
    with open(path, "r+b") as file:
        header = file.read(4 << 20)
        file.seek(header.index(b"tokenizer.chat_template"))
        file.write(b"forgotten")
        key = b"tokenizer.ggml.token_type"
        file.seek(header.index(key) + len(key) + 16 + 2 * 4)  # past the array's header, to <|im_end|>
        file.write(bytes([gguf.TokenType.NORMAL]))

    def answer(model, prompt, template):
        clip, mode = LanguageClip(str(model), "auto", Settings(backend="torch")), {"sampling_mode": "off"}
        return TextGenerate.execute(clip, prompt, 16, mode, use_default_template=template).args[0]

    question = "Answer in one word: what colour is the sky?"
    chatml = f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"
    assert answer(path, question, True) == answer(source, chatml, False) == "The sky is a shade of blue."


@pytest.mark.parametrize("precision", ["strict", "fast"] if GPU else ["strict"])
@pytest.mark.parametrize("stepwise", [False, pytest.param(True, marks=pytest.mark.gpu)], ids=["prompt", "steps"])
def test_perplexity_is_within_2_percent_of_llama_cpps(precision, stepwise):
    path, expected = real("smollm2-wide-Q4_K_M.gguf")
    engine, oracle = LanguageClip(str(path), "auto", Settings(precision)).engine, expected["perplexity"]
    first, losses = oracle["first_scored"], []
    for ids in oracle["chunks"]:
        logits = teacher_forced(engine, ids, first - 1 if stepwise else len(ids))
        losses.append(F.cross_entropy(logits[first - 1 : -1], torch.tensor(ids[first:], device=DEVICE)))
    perplexity = float(torch.stack(losses).mean().exp())
    print(f"{precision}, stepwise {stepwise}: perplexity {perplexity:.4f}, llama.cpp's {oracle['value']:.4f}")
    assert perplexity == pytest.approx(oracle["value"], rel=0.02)
    if GPU:
        assert_triton_ran(ops())
        assert not stepwise or DISPATCHER.report(DEVICE)["blocks"][0]["status"] == "fused"
